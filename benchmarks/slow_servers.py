"""How often the sentence on a slow point is wrong, on the tests' batching server with known faults.

    python benchmarks/slow_servers.py [SEEDS]

Each load also runs on servers without the fault. The fault must be named if it made the mean latency 1.5
times as long. A server without a fault must get no sentence, and no sentence may name another cause.
The loads run in virtual time, so a busy machine changes nothing. It exits with 1 on a wrong sentence.
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.batching import Settings
from support.slow_servers import Varied, causes, sampled, sentences

SLOWDOWN = 1.5
WELL = Settings(token_budget=8192)
LOADS = {
    "8 users": {"concurrency": 8},
    "32 users": {"concurrency": 32},
    "64 users who begin together": {"concurrency": 64, "window": "all"},
    "12 a second": {"rate": 12},
}


@dataclass(frozen=True)
class Fault:
    cause: str
    servers: list[Settings]
    input_len: int = 200
    output_len: int = 100


FAULTS = {
    "4 sequences at most": Fault("queue", [replace(WELL, max_running=4)]),
    "2 sequences on each of 2 replicas": Fault("queue", [replace(WELL, max_running=2)] * 2),
    # Answers this short hardly grow beyond the blocks of their prompts, so few are preempted.
    "a cache for 4 long prompts": Fault("cache", [replace(WELL, kv_tokens=2560, step_s=0.04)], 600, 8),
    "a cache that answers outgrow": Fault("preemption", [replace(WELL, kv_tokens=640)], 32, 200),
    "1 slow replica of 4": Fault("replica", [WELL, WELL, replace(WELL, step_s=0.05), WELL]),
    "1 narrow replica of 3": Fault("replica", [WELL, replace(WELL, max_running=1), WELL]),
}
# Servers that look busy and are well: their settings, the lengths of prompts and answers, and the load.
HEALTHY = {
    "an opening burst": ([Settings()], 1000, 300, {"concurrency": 64, "window": "all"}),
    "a batch job": ([Settings()], 500, 200, {"concurrency": 128, "window": "all"}),
    "short answers": ([Settings()], 200, 4, {"concurrency": 16}),
    "a passing preemption": ([Settings(kv_tokens=4400)], 200, 100, {"concurrency": 16}),
    "a full batch now and then": ([Settings(max_running=16)], 200, 100, {"rate": 10}),
    "a nearly idle fleet": ([WELL] * 4, 200, 100, {"rate": 3}),
}


def outcomes(fault: Fault, load: str, seed: int) -> list[str]:
    """Of the load without the fault, and with it."""
    dataset = Varied(256, fault.input_len, fault.output_len, spread=0.5 if seed % 3 else 0.1)
    options = {"program": ("vllm", "sglang")[seed % 2], "seed": seed, **LOADS[load]}
    mended = replace(WELL, step_s=min(server.step_s for server in fault.servers))
    well, ill = (sampled(each, dataset, **options) for each in ([mended] * len(fault.servers), fault.servers))
    slowdown = ill.metrics["mean_e2el_ms"] / well.metrics["mean_e2el_ms"]
    found = ["false alarm" if causes(well) else "healthy and silent"]
    if causes(ill):
        found.append("named" if causes(ill) == [fault.cause] else "wrong cause")
    else:
        found.append("missed" if slowdown >= SLOWDOWN else "harmless and silent")
    if {"false alarm", "wrong cause", "missed"} & set(found):
        print(f"    {load}, seed {seed}, {slowdown:.2f} times slower: {sentences(well)}, {sentences(ill)}")
    return found


def main(seeds: int = 6) -> bool:
    total: Counter[str] = Counter()
    for name, fault in FAULTS.items():
        counts = Counter(
            each for load, seed in product(LOADS, range(seeds)) for each in outcomes(fault, load, seed)
        )
        print(f"{name}: {dict(counts)}", flush=True)
        total += counts
    for name, (servers, input_len, output_len, load) in HEALTHY.items():
        dataset = Varied(128, input_len, output_len)
        said = [
            text for seed in range(seeds) for text in sentences(sampled(servers, dataset, seed=seed, **load))
        ]
        print(f"{name}: {len(said)} sentences in {seeds} loads", *said, sep="\n    ", flush=True)
        total.update({"false alarm": len(said), "healthy and silent": seeds - len(said)})
    print(f"in all: {dict(total)}")
    return not (total["false alarm"] or total["wrong cause"] or total["missed"])


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
