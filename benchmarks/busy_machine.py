"""How much slower the CPU engine is beside one busy process, and with each of several compilers.

python benchmarks/busy_machine.py [--dtype DTYPE] [--rounds N] [COMPILER ...]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from inferlab.contracts.specs import SMALL_MODEL
from inferlab.engine import LLM, EngineOptions

# Prompts, their length, and the request's fields.
WORKLOADS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "greedy": (1, 128, {"max_tokens": 128, "temperature": 0}),
    "width 20": (4, 512, {"max_tokens": 32, "use_beam_search": True, "n": 20}),
    "32 samples": (1, 128, {"max_tokens": 16, "n": 32, "top_p": 0.9}),
}


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds(llm: LLM, workload: str) -> float:
    count, length, fields = WORKLOADS[workload]
    prompts = [random.choices(range(100, llm.setup.vocab_size), k=length) for _ in range(count)]
    started = time.perf_counter()
    llm.generate(prompts, ignore_eos=True, **fields)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compilers", nargs="*", default=["c++"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    times: dict[tuple[str, str], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with ExitStack() as stack:
        engines = {}
        for compiler in arguments.compilers:
            os.environ["CXX"] = compiler
            llm = LLM(SMALL_MODEL, EngineOptions(device="cpu", dtype=arguments.dtype))
            engines[f"{compiler} ({llm.setup.backend})"] = stack.enter_context(llm)
        for _ in range(arguments.rounds):  # all take turns, as the machine's own speed drifts
            for workload in WORKLOADS:
                for busy in (False, True):
                    for name, llm in engines.items():
                        with busy_process() if busy else nullcontext():
                            times[workload, name][busy].append(seconds(llm, workload))

    for (workload, name), both in times.items():
        idle_s, busy_s = map(statistics.median, both)
        print(
            f"{workload:12}{name:20} idle {idle_s:6.2f} s, busy {busy_s:6.2f} s: {busy_s / idle_s:.2f} times"
        )


if __name__ == "__main__":
    main()
