"""The workload of `beam_sweep_qwen3` through the Python API, with random weights. It needs no Hydra.

python benchmarks/gpu_beams.py MODEL [DEVICE]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from inferlab.engine import LLM, EngineOptions

PROMPTS, CONCURRENCY, INPUT_LEN, OUTPUT_LEN = 20, 4, 512, 32


def latency_s(llm: LLM, width: int, prompt: list[int]) -> float:
    started = time.perf_counter()
    llm.generate(prompt, use_beam_search=True, n=width, max_tokens=OUTPUT_LEN, ignore_eos=True)
    return time.perf_counter() - started


def model_s(llm: LLM) -> float:
    lines = llm.metrics().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("inferlab:model_seconds_total"))


def main(model: str, device: str = "cuda") -> None:
    with (
        LLM(model, EngineOptions(device=device, weights="random")) as llm,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        print(llm.setup)
        if llm.setup.notes:
            sys.exit("Nothing was timed, as this is not the fast path.")

        def load(width: int, count: int) -> list[float]:
            prompts = [random.choices(range(llm.setup.vocab_size), k=INPUT_LEN) for _ in range(count)]
            return list(pool.map(partial(latency_s, llm, width), prompts))

        for width in (20, 60):
            load(width, CONCURRENCY)  # to warm up
            started, busy_s = time.perf_counter(), model_s(llm)
            mean_ms = 1000 * statistics.fmean(load(width, PROMPTS))
            busy_share = (model_s(llm) - busy_s) / (time.perf_counter() - started)
            print(f"width {width}: mean latency {mean_ms:,.1f} ms, device busy {busy_share:.0%} of the time")


if __name__ == "__main__":
    main(*sys.argv[1:])
