"""Whether a plan gives the fewest replicas with which a real fleet keeps the limits, or one more.

    python benchmarks/plan_truth.py [CASE ...]

Each plan probes a batching server that it knows nothing of, searches and confirms. Then fleets of such
servers get the same traffic over real sockets, in virtual time, from the plan's answer down until two in a
row miss a limit, as routing may suit a smaller fleet better. It exits with 1 if an answer is too low, or
more than one too high.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.batching_kinds import NAMED, server_of
from support.models import SHARED_DATA
from support.planning import as_long_as_planned, plan, worst_of_fleet

# The server, the traffic, the limits and the window in seconds.
CASES = {
    "rate": (
        "fast",
        "load.rate=40 dataset.input_len=2000 dataset.output_len=40 dataset.range_ratio=0.5",
        {"p99_ttft_ms": 400},
        30,
    ),
    "azure": (
        "odd",
        f"dataset=azure dataset.path={SHARED_DATA / 'azure_code_trace.csv'}",
        {"p99_ttft_ms": 5000},
        300,
    ),
    "users": (
        "tight",
        "client=chat load.concurrency=120 load.think_time_s=[5,15] load.routing=sticky dataset.turns=4 "
        "dataset.input_len=200 dataset.output_len=60 dataset.range_ratio=0.5",
        {"p90_ttft_ms": 500, "p90_tpot_ms": 45},
        60,
    ),
    "mooncake": (
        "tight",
        f"dataset=mooncake dataset.path={SHARED_DATA / 'mooncake_conversation_trace.jsonl'} "
        "dataset.length_scale=0.1 dataset.num_prompts=4000",
        {"p90_ttft_ms": 1500, "p90_tpot_ms": 80},
        300,
    ),
}


def is_right(case: str, folder: Path) -> bool:
    name, keys, limits, window_s = CASES[case]
    traffic, goal = keys.split(), [f"plan.limits.{metric}={limit}" for metric, limit in limits.items()]
    with server_of(name, virtual_time=True) as server:
        answer, sentences = plan(
            folder, f"engine.url={server.url}", f"plan.window_s={window_s}", *goal, *traffic
        )
    print(f"{case}, on the {name} server:\n{sentences}", flush=True)
    if answer.needed is None:
        return False
    least = None
    for replicas in range(answer.needed, 0, -1):
        worst = worst_of_fleet(
            NAMED[name], replicas, traffic + as_long_as_planned(folder, answer), limits, window_s
        )
        figures = ", ".join(f"{metric} {value:,.1f}" for metric, value in worst.items())
        print(f"  A real fleet of {replicas}, in its worst window: {figures}", flush=True)
        if all(worst[metric] <= limit for metric, limit in limits.items()):
            least = replicas
        elif least is None or least == replicas + 2:
            break
    print(f"  The plan says {answer.needed}, and the least is {least or 'higher'}.\n", flush=True)
    return least is not None and answer.needed <= least + 1


def main(cases: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        wrong = [case for case in cases or CASES if not is_right(case, Path(folder, case))]
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
