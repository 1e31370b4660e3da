"""How near a closed loop's figures come to the truth, under default settings, on the tests' batching server.

    python benchmarks/steady_state.py [SEEDS]

The loads go over real sockets in virtual time, so a busy machine changes nothing. It exits with 1 on a miss.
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
from support.batching_server import BatchingServer
from support.batching_truth import Lengths, closed_loop
from support.measuring import alarms, run
from support.models import write_model

TOLERANCES = {"mean_ttft_ms": 0.15, "p99_ttft_ms": 0.40, "output_throughput": 0.04}
SHARE_WITHIN = 0.8  # of the seeds, with varied lengths


def measured(tokenizer: str, users: int, lengths: Lengths, seed: int) -> tuple[list[float], list[str]]:
    with BatchingServer(virtual_time=True) as server:
        dataset = RandomDataset(**vars(lengths))
        result = run(server, dataset, tokenizer=tokenizer, seed=seed, concurrency=users, warmups=1)
    return [result.metrics[name] for name in TOLERANCES], list(alarms(result))


def main(seeds: int = 20) -> bool:
    all_met, tolerances = True, np.array(list(TOLERANCES.values()))
    print(f"users  lengths  truth ({', '.join(TOLERANCES)})  median over truth  seeds within all three")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        tokenizer = write_model(Path(folder))
        for users, ratio in product((8, 64, 256), (0, 0.5)):
            lengths = Lengths(1024, 128, ratio)
            computing = pool.submit(closed_loop, Settings(), users, lengths, seeds=max(20, 2560 // users))
            figures, found = zip(
                *pool.map(partial(measured, tokenizer, users, lengths), range(seeds)), strict=True
            )
            truth = np.array([computing.result()[name] for name in TOLERANCES])
            ratios = np.array(figures) / truth
            medians, within = np.median(ratios, axis=0), (abs(ratios - 1) <= tolerances).all(axis=1).sum()
            all_met &= bool(
                (abs(medians - 1) <= tolerances).all() and (not ratio or within >= SHARE_WITHIN * seeds)
            )
            kind, codes = "varied" if ratio else "fixed", [code for each in found for code in each]
            print(
                f"{users:5}  {kind:7}  {truth.round()}  {medians.round(3)}  {within} of {seeds}",
                *codes,
                flush=True,
            )
    return all_met


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
