"""How near a capacity search comes to the truth, under default settings, on three batching servers.

    python benchmarks/capacity_search.py [SEEDS [SERVER ...]]

The truth is the highest rate at which 100,000 requests meet the limits. The searches run in virtual time, so
a busy machine changes nothing. It exits with 1 if fewer than 9 in 10 land between 85% and 105% of it.
"""

import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.plugins import RandomDataset
from support.batching import Settings
from support.batching_server import BatchingServer, Shortcut
from support.batching_truth import Lengths, capacity
from support.models import write_model
from support.searching import search

SERVERS = {
    "batches": (Settings(), Lengths(512, 32, 0.5), {"p99_ttft_ms": 500, "p90_tpot_ms": 50}),
    "queues": (Settings(max_running=4), Lengths(128, 16, 0.5), {"p90_ttft_ms": 1000}),
    "preempts": (Settings(kv_tokens=4096), Lengths(256, 32, 0.5), {"p99_e2el_ms": 2000}),
}


def found(tokenizer: str, name: str, seed: int) -> tuple[float, float]:
    """The capacity, and the seconds that the search would have taken."""
    settings, lengths, limits = SERVERS[name]
    with BatchingServer(settings, virtual_time=True) as server:
        dataset, client = RandomDataset(**vars(lengths)), Shortcut(server)
        result = search(server, dataset, client, {"limits": limits}, tokenizer=tokenizer, seed=seed)
    return result.capacity or 0.0, result.took_s


def says_none(tokenizer: str, seed: int) -> bool:
    """Whether a search finds that no rate keeps p99 under 100 ms, where 2% of the answers take 0.5 s."""
    chance, dataset = random.Random(seed), RandomDataset(input_len=8, output_len=8)
    with BatchingServer(Settings(step_s=0.002), virtual_time=True) as server:
        client = Shortcut(server, delay_s=lambda request: 0.5 * (chance.random() < 0.02))
        result = search(
            server, dataset, client, {"limits": {"p99_ttft_ms": 100}}, tokenizer=tokenizer, seed=seed
        )
    return result.sentence.startswith("Capacity: no rate")


def main(seeds: int, names: list[str]) -> bool:
    all_met = True
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        tokenizer = write_model(Path(folder))
        for name in names:
            computing = pool.submit(capacity, *SERVERS[name])
            rates, took_s = np.array(list(pool.map(partial(found, tokenizer, name), range(seeds)))).T
            shares = rates / (truth := computing.result())
            within = ((shares >= 0.85) & (shares <= 1.05)).sum()
            all_met &= bool(within >= 0.9 * seeds)
            print(
                f"{name}: truth {truth:.3g} requests/s; {within} of {seeds} within 85% to 105%; from "
                f"{shares.min():.0%} to {shares.max():.0%}, median {np.median(shares):.0%}; a search takes "
                f"{np.median(took_s) / 60:.0f} minutes",
                flush=True,
            )
        right = sum(pool.map(partial(says_none, tokenizer), range(seeds)))
    print(f"rare slow answers: {right} of {seeds} say that no rate meets the limit")
    return all_met and right == seeds


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 20, sys.argv[2:] or list(SERVERS)))
