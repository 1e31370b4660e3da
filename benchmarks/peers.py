"""The built-in engine beside OpenVINO GenAI, on the workloads of the `peers` experiment.

python benchmarks/peers.py ENVIRONMENT [--model MODEL] [--rounds N] [--precision float32|int8] [--case CASE]

ENVIRONMENT is a virtual environment with openvino-genai, optimum-intel and nncf. The model is exported into
it. OpenVINO GenAI has no server, so both engines are called in process. They get the same prompts, in turns.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import yaml

from inferlab.contracts.specs import SMALL_MODEL
from inferlab.engine import LLM, EngineOptions

# Our options, and OpenVINO's format for the weights. It keeps its cache in 8 bits with both.
PRECISIONS = {
    "float32": (EngineOptions(device="cpu", dtype="float32"), "fp32"),
    "int8": (EngineOptions(device="cpu", quantization="int8", cache_dtype="float16"), "int8"),
}
KEYS = ("dataset.num_prompts", "dataset.input_len", "dataset.output_len", "request.beam_width")
WARM_UP = [[list(range(100, 164))], 4, 4]

# Takes prompts, the tokens to make and the beam width, and gives seconds.
Timer = Callable[[list[list[int]], int, int], float]


def main() -> None:
    cases = workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--case", action="append", choices=cases)
    arguments = parser.parse_args()
    python, model = arguments.environment / "bin/python", arguments.model
    if not python.exists():
        parser.error(f"{arguments.environment} is no virtual environment: it has no bin/python")

    for precision in arguments.precision or PRECISIONS:
        options, weight_format = PRECISIONS[precision]
        exported = arguments.environment / "models" / f"{model.replace('/', '--')}-{weight_format}"
        if not (exported / "openvino_model.bin").exists():
            export(python, model, weight_format, exported)
        with LLM(model, options) as llm, openvino_timer(python, exported) as theirs:
            timers = timer_of(llm), theirs
            for timer in timers:
                timer(*WARM_UP)
            for case in arguments.case or cases:
                times = take_turns(timers, cases[case], llm.setup.vocab_size, arguments.rounds)
                shown = [", ".join(f"{seconds:.2f}" for seconds in each) for each in times]
                ratio = statistics.mean(times[1]) / statistics.mean(times[0])
                print(f"{precision} {case}: {shown[0]} s, OpenVINO {shown[1]} s: {ratio:.2f}x", flush=True)


def workloads() -> dict[str, list[int]]:
    """Each case's values of KEYS."""
    experiment = yaml.safe_load((files("inferlab.experiments") / "peers.yaml").read_text())
    shared = {f"dataset.{key}": value for key, value in experiment["dataset"].items()}
    return {name: [(shared | own).get(key, 1) for key in KEYS] for name, own in experiment["cases"].items()}


def take_turns(
    timers: tuple[Timer, ...], sizes: list[int], vocab_size: int, rounds: int
) -> list[list[float]]:
    count, input_len, output_len, width = sizes
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        prompts = [random.choices(range(100, vocab_size), k=input_len) for _ in range(count)]
        for timer, own in zip(timers, times, strict=True):
            own.append(timer(prompts, output_len, width))
    return times


def timer_of(llm: LLM) -> Timer:
    def seconds(prompts: list[list[int]], output_len: int, width: int) -> float:
        search = {"use_beam_search": True, "n": width} if width > 1 else {"temperature": 0}
        started = time.perf_counter()
        llm.generate(prompts, max_tokens=output_len, ignore_eos=True, **search)
        return time.perf_counter() - started

    return seconds


@contextmanager
def openvino_timer(python: Path, exported: Path) -> Iterator[Timer]:
    command = [python, Path(__file__).with_name("openvino_peer.py"), exported]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def seconds(*work: object) -> float:
            print(json.dumps(work), file=peer.stdin, flush=True)
            return float(peer.stdout.readline() or sys.exit("OpenVINO's process ended early."))

        yield seconds


def export(python: Path, model: str, weight_format: str, folder: Path) -> None:
    command = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", model]
    command += ["--task", "text-generation-with-past", "--weight-format", weight_format, folder]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"{model} could not be exported. Does {python} have optimum-intel and nncf?")


if __name__ == "__main__":
    main()
