"""Runs independent, time-limited stages on a GPU, the most telling first. It needs no network or weights."""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from gpu_check import ROOT
from gpu_check.stages import Stage, run_stages

MINUTES = 9  # some rented machines end a command after ten
REHEARSAL_LIMIT_S = 1800  # for each stage: Triton's interpreter is slow, and the machine may be busy


def main():
    arguments, started = read_arguments(), time.monotonic()
    every = {stage.name: stage for stage in stages(arguments.rehearse, arguments.overrides)}
    if unknown := [name for name in arguments.stages if name not in every]:
        sys.exit(f"There is no stage {unknown[0]}. The stages are: {' '.join(every)}")
    chosen = [every[name] for name in arguments.stages or every]
    if not arguments.rehearse and not has_gpu():
        sys.exit("torch sees no CUDA GPU. `make rehearse-gpu` runs the stages without one.")
    out = Path(os.environ.get("OUT") or ROOT / "outputs" / time.strftime("gpu-%Y-%m-%d-%H%M%S"))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped too
    with tempfile.TemporaryDirectory() as folder:
        link_engine(Path(folder))
        paths = [folder, str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
        os.environ |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}
        if arguments.rehearse:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        minutes = arguments.minutes or (math.inf if arguments.rehearse else MINUTES)
        outcomes = run_stages(chosen, out.resolve(), 60 * minutes - (time.monotonic() - started))
    if left := [name for name, outcome in outcomes.items() if outcome == "not finished"]:
        print(f'The {minutes:g} minutes are up. Go on with STAGES="{" ".join(left)}"')
    return any(outcome not in ("passed", "skipped") for outcome in outcomes.values())


def stages(rehearse, overrides):
    def script(name, limit_s, module, *arguments):
        device = "cpu" if rehearse else "cuda"
        return Stage(name, limit_s, [sys.executable, "-m", f"gpu_check.{module}", device, *arguments])

    def tests(name, limit_s, *files, parallel=True):
        pytest = [sys.executable, "-m", "pytest", "--verbose", "-p", "gpu_check.findings"]
        if parallel and find_spec("xdist"):  # a process compiles one kernel at a time
            pytest += ["--numprocesses", "logical", "--maxprocesses", "8"]
        paths = [f"tests/engine/backends/cuda/test_{file}.py" for file in files]
        return Stage(name, limit_s, [*pytest, *paths])

    on_a_gpu = [
        script("machine", 60, "machine"),
        script("beams", 210, "timings", "beams"),  # its start-up compiles the kernels for the later ones
        script("greedy", 120, "timings", "greedy"),
        tests("kernels", 210, "kernels"),
        tests("engine", 210, "answers"),
        tests("encoder-decoders", 150, "encoder_decoders"),
        script("translation", 120, "timings", "translation"),
        script("catalog", 120, "timings", "catalog"),
        script("long-prompt", 120, "timings", "long-prompt"),
        script("8b", 180, "timings", "8b"),
        script("beam-sweep", 210, "sweeps", "beam_sweep_qwen3", *overrides),
        script("catalog-sweep", 180, "sweeps", "catalog_search", *overrides),
    ]
    if not rehearse:
        return on_a_gpu
    return [
        *(replace(stage, limit_s=REHEARSAL_LIMIT_S) for stage in on_a_gpu),
        tests("stand-ins", REHEARSAL_LIMIT_S, "engine", "memory", "faults"),
        tests("compiling", REHEARSAL_LIMIT_S, "compiling", parallel=False),
    ]


def link_engine(folder):
    """Lay out `inferlab.engine` without the packages' exports, which alone need pydantic and orjson."""
    engine = folder / "inferlab" / "engine"
    engine.mkdir(parents=True)
    for package in (engine, engine.parent):
        (package / "__init__.py").touch()
    for part in (ROOT / "engine").glob("[!_]*"):
        (engine / part.name).symlink_to(part)


def has_gpu():
    """Asked in a process of its own, so that this one holds none of the GPU's memory."""
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code]).returncode == 0


def read_arguments():
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__)
    names = " ".join(stage.name for stage in stages(rehearse=False, overrides=[]))
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: {names}")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny models")
    parser.add_argument("--minutes", type=float, help=f"for all stages together; {MINUTES} on a GPU")
    parser.add_argument("--overrides", nargs=argparse.REMAINDER, default=[], help="for the sweeps")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted")
