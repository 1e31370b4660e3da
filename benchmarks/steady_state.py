"""How near a closed loop's figures come to the truth, under default settings, on the tests' batching server.

    python benchmarks/steady_state.py [SEEDS]

The loads run in virtual time, so a busy machine changes nothing. It exits with 1 on a miss.
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.plugins import RandomDataset
from support.batching import Settings
from support.batching_server import BatchingServer, Shortcut
from support.batching_truth import Lengths, closed_loop
from support.measuring import alarms, run
from support.models import write_model

TOLERANCES = {"mean_ttft_ms": 0.15, "p99_ttft_ms": 0.40, "output_throughput": 0.04}
TOKEN_BUDGETS = (2048, 8192)  # vLLM's defaults for a step, on most cards and on an H100
SHARE_WITHIN = 0.8  # of the seeds, with varied lengths


def measured(tokenizer: str, settings: Settings, users: int, lengths: Lengths, seed: int) -> list[float]:
    with BatchingServer(settings, virtual_time=True) as server:
        dataset, client = RandomDataset(**vars(lengths)), Shortcut(server)
        result = run(server, dataset, client, tokenizer=tokenizer, seed=seed, concurrency=users, warmups=1)
    for code, message in alarms(result).items():
        print(f"    seed {seed}: {code}: {message}")
    return [result.metrics[name] for name in TOLERANCES]


def main(seeds: int = 20) -> bool:
    all_met, tolerances = True, np.array(list(TOLERANCES.values()))
    print(f"budget, users, lengths, truth of {', '.join(TOLERANCES)}, median over truth, seeds within all")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        tokenizer = write_model(Path(folder))
        for budget, users, ratio in product(TOKEN_BUDGETS, (8, 64, 256), (0, 0.5)):
            case = Settings(token_budget=budget), users, Lengths(1024, 128, ratio)
            computing = pool.submit(closed_loop, *case, seeds=5 if ratio else max(10, 2560 // users))
            figures = list(pool.map(partial(measured, tokenizer, *case), range(seeds)))
            truth = np.array([computing.result()[name] for name in TOLERANCES])
            ratios = np.array(figures) / truth
            medians, within = np.median(ratios, axis=0), (abs(ratios - 1) <= tolerances).all(axis=1).sum()
            all_met &= bool((abs(medians - 1) <= tolerances).all())
            all_met &= not ratio or bool(within >= SHARE_WITHIN * seeds)
            kind = "varied" if ratio else "fixed"
            print(budget, users, kind, truth.round(), medians.round(3), f"{within} of {seeds}", flush=True)
    return all_met


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
