"""What each routing policy reaches on four simulated batching servers, in virtual time.

    python benchmarks/routing.py [SEEDS]

Each seed draws 30 conversations under one system prompt, and sends them from 30 users and from 8.
"""

import itertools
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.conversations import Conversations, run_on_fleet


def main(seeds: int = 20) -> None:
    print("users  routing      hits/ideal: mean  least   busiest: mean  most   later ttft   wrong counts")
    for users, routing in itertools.product((30, 8), ("round_robin", "least_busy", "sticky")):
        hits, busiest, ttfts_ms, wrong = [], [], [], 0
        for dataset in map(Conversations, range(seeds)):
            measurement, servers = run_on_fleet(dataset, routing, concurrency=users)
            metrics = measurement.metrics
            hits.append(metrics["cache_hit_share"] / dataset.ideal_hit_share())
            busiest.append(metrics["busiest_replica_load"])
            ttfts_ms.append(metrics["later_turns_mean_ttft_ms"])
            for number, counters in enumerate(server.scheduler.counters for server in servers):
                wrong += metrics[f"replica_{number}_requests"] != counters["request_success"]
                wrong += metrics[f"replica_{number}_cached_tokens"] != counters["prefix_cache_hits"]
        print(
            f"{users:5}  {routing:11}  {fmean(hits):16.3f}  {min(hits):.3f}  {fmean(busiest):14.2f}  "
            f"{max(busiest):.2f}  {fmean(ttfts_ms):8.1f} ms  {wrong:13}",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
