"""What a recurrent model's beams hold of the cache, and what a next turn reuses. The weights are random.

python benchmarks/recurrent_cache.py MODEL
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from inferlab.engine import LLM, EngineOptions

CACHE_GB, INPUT_LEN, OUTPUT_LEN = 4, 512, 32


def figure(llm: LLM, name: str) -> float:
    lines = llm.metrics().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"inferlab:{name} "))


def most_held_mb(llm: LLM, prompt: list[int], width: int) -> float:
    most = 0.0
    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(llm.generate, prompt, beam_width=width, max_tokens=OUTPUT_LEN, ignore_eos=True)
        while not search.done():
            most = max(most, figure(llm, "kv_cache_usage_perc"))
            time.sleep(0.05)
    search.result()
    return most * CACHE_GB * 2**30 / 1e6


def main(model: str) -> None:
    with LLM(model, EngineOptions(weights="random", cache_gb=CACHE_GB)) as llm:
        history = random.choices(range(llm.setup.vocab_size), k=INPUT_LEN)
        for width in (20, 200):
            print(f"width {width}: {most_held_mb(llm, history, width):,.0f} MB in use", flush=True)
        for _ in range(3):
            hits = figure(llm, "prefix_cache_hits_total")
            (answer,) = llm.generate([*history, 5, 6], max_tokens=OUTPUT_LEN, ignore_eos=True)
            reused = figure(llm, "prefix_cache_hits_total") - hits
            print(f"a turn reused {reused:.0f} of the {len(history)} tokens before it")
            history += [5, 6, *answer.token_ids]


if __name__ == "__main__":
    main(*sys.argv[1:])
