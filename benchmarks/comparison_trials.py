"""How often `inferlab compare` claims a difference, against a server with seeded, noisy timing.

Each trial has three points of 5 repeats: a setting, the same again, and one that is 20% slower.
"""

import asyncio
import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.cli import main as inferlab_main
from inferlab.cli import run
from support.scripted_server import ScriptedServer

TRIALS = 100
REQUESTS = 16
LATENCY_S = 0.05
NOISE = 0.15  # of each request's latency, log-normal
EXPERIMENT = """
engine: {url: "%s"}
defaults: [{override /engine: remote}, {override /dataset: prompts}]
dataset: {path: prompts.txt, output_len: 1}
load: {concurrency: %d, warmups: 0}
tracking: {uri: null}
repeats: 5
cases: {a: {}, same: {}, slower: {request.extra_body.slowdown: 1.2}}
"""


def main() -> None:
    random = np.random.default_rng(0)

    async def wait(request: object, body: dict[str, float]) -> None:
        await asyncio.sleep(LATENCY_S * body.get("slowdown", 1) * random.lognormal(0, NOISE))

    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        ScriptedServer(script=wait) as server,
    ):
        Path("prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(REQUESTS)))
        Path("experiments").mkdir()
        Path("experiments/trials.yaml").write_text(EXPERIMENT % (server.url, REQUESTS))
        false_claims = found = 0
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert run(["+experiment=trials", f"seed=range({TRIALS})", "output_dir=out"]) == 0
        for trial in range(TRIALS):
            false_claims += bool(re.search(r"(better|worse) *$", compare(trial, "same"), re.M))
            found += bool(re.search(r"^ mean_e2el_ms .* worse", compare(trial, "slower"), re.M))
    print(f"a difference claimed in any metric where there is none: {false_claims} of {TRIALS}")
    print(f"20% more mean latency found: {found} of {TRIALS}")


def compare(trial: int, case: str) -> str:
    folders = [str(next(Path("out").glob(f"case={name}+seed={trial}-*"))) for name in ("a", case)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        inferlab_main(["compare", *folders])
    return printed.getvalue()


if __name__ == "__main__":
    main()
