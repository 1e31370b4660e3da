"""What a catalog costs a search, with 1,000 tokens in, width 256 and 3 steps. The weights are random.

python benchmarks/catalog_search.py MODEL [DEVICE [DTYPE]]

It needs no Hydra. Searches with and without the catalog take turns, so that the machine's moods hit both.
"""

import random
import statistics
import sys
import time

from inferlab.engine import LLM, EngineOptions

WIDTH, STEPS, ROUNDS = 256, 3, 15


def latency_ms(llm: LLM, input_len: int, **fields: str) -> float:
    prompt = random.choices(range(llm.setup.vocab_size), k=input_len)
    started = time.perf_counter()
    beams = llm.generate(prompt, beam_width=WIDTH, n=WIDTH, max_tokens=STEPS, ignore_eos=True, **fields)
    assert len(beams) == WIDTH
    return 1000 * (time.perf_counter() - started)


def main(model: str, device: str = "auto", dtype: str = "auto") -> None:
    options = EngineOptions(device=device, dtype=dtype, weights="random", catalogs={"a": "random:1000000x3"})
    with LLM(model, options) as llm:
        print(llm.setup)
        for input_len in (1000,) if llm.setup.device == "cpu" else (1000, 5000):
            rounds = [
                (latency_ms(llm, input_len), latency_ms(llm, input_len, catalog="a"))
                for _ in range(1 + ROUNDS)
            ]
            free, bound = (statistics.median(times[1:]) for times in zip(*rounds, strict=True))
            print(f"{input_len} in: {free:,.1f} ms with no catalog, and {bound:,.1f} ms with one")


if __name__ == "__main__":
    main(*sys.argv[1:])
