"""Installs and starts the engines that peers.py times, and knows which of their settings are worth a try."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sides.turns import CORES, Work

from inferlab.engine import measure_limits
from inferlab.plugins.metrics.efficiency import roofline_s

HERE = Path(__file__).parent
Settings = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    version: str
    seconds: float
    answers: Sequence[Any] = ()
    peak_mb: int = 0


Side = Callable[[Work], Turn]


def ctranslate2_settings(work: Work) -> list[Settings]:
    def settings(workers: int, threads: int, beams: int) -> Settings:
        return {"inter_threads": workers, "intra_threads": threads, "batch": max(beams // work.width, 1)}

    if not work.together:
        return [settings(1, threads, 1) for threads in {1, CORES}]
    return [settings(1, CORES, beams) for beams in (128, 256)] + [
        settings(CORES, 1, beams) for beams in (64, 128)
    ]


def llamacpp_settings(work: Work) -> list[Settings]:
    return [{"flash_attn_type": is_on} for is_on in (0, 1)]


@dataclass(frozen=True)
class Peer:
    script: str
    packages: Sequence[str] = ()  # with none, it runs in this Python
    settings_for: Callable[[Work], list[Settings]] = lambda work: [{}]
    precision: str | None = None  # if it is not that of the comparison
    commit: str | None = None  # of this repository


OURS = Peer("inferlab_side.py")
PEERS = {
    "ctranslate2": Peer("ctranslate2_side.py", ["ctranslate2==4.8.5"], ctranslate2_settings),
    # It is compiled for this processor, which takes minutes.
    "llamacpp": Peer(
        "llamacpp_side.py", ["--no-binary=llama-cpp-python", "llama-cpp-python==0.3.36"], llamacpp_settings
    ),
    "openvino": Peer("openvino_side.py", ["openvino-genai==2026.4.*", "optimum-intel", "nncf"]),
    "float32": Peer(OURS.script, precision="float32"),
}


def roofline(model: str, precision: str, work: Work) -> Turn:
    """The least time that the hardware allows, by the peaks that it reaches just now."""
    limits = measure_limits(
        model, "cpu", *(["auto", "int8", "float16"] if precision == "int8" else ["float32"])
    )
    answers = {
        "choices": [None] * work.width,
        "output_tokens": work.width * work.max_tokens,
        "cached_tokens": 0,
    }
    records: list[Any] = [SimpleNamespace(prompt_tokens=len(prompt), **answers) for prompt in work.prompts]
    peaks = f"{limits.operations_per_s / 1e9:.0f} GOP/s, {limits.bytes_per_s / 1e9:.1f} GB/s"
    return Turn(f"the roofline, last at {peaks}", roofline_s(records, len(records), limits))


@contextmanager
def started(peer: Peer, environment: Path, model: str, precision: str) -> Iterator[Side]:
    python = installed(peer, environment) if peer.packages or peer.commit else sys.executable
    command = [python, HERE / "sides" / peer.script, model, peer.precision or precision]
    log = environment.parent / f"{environment.name}.log"
    with (
        log.open("a") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as side,
    ):
        yield partial(ask, side, log)


def ask(side: subprocess.Popen[str], log: Path, work: Work) -> Turn:
    assert side.stdin and side.stdout
    print(json.dumps(asdict(work)), file=side.stdin, flush=True)
    return Turn(**json.loads(side.stdout.readline() or sys.exit(f"An engine ended early. {log} says why.")))


def installed(peer: Peer, environment: Path) -> Path:
    """The Python of the peer's own environment. It borrows our packages, such as torch, where it can."""
    python, ready = environment / "bin/python", environment / "ready"
    if ready.exists():
        return python
    print(f"Installing into {environment}", file=sys.stderr)
    venv.create(environment, with_pip=True, symlinks=True)
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    with tempfile.TemporaryDirectory() as scratch:
        packages = peer.packages
        if peer.commit:
            archive = Path(scratch, "inferlab.tar")
            run("git", "-C", HERE.parent, "archive", "--output", archive, peer.commit)
            packages = ["--no-deps", "--ignore-installed", archive]
        run(python, "-m", "pip", "install", "--quiet", *packages)
    ready.touch()
    return python


def run(*command: str | os.PathLike[str]) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
