"""How often the verdict misses a wrong figure, or flags a healthy run, against the tests' simulated server.

    python benchmarks/known_truth.py [SCENARIOS [FIRST_SEED]] [--virtual]

Half of the scenarios are healthy. They take real time, four at once, unless --virtual is given.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.simulated_server import Scenario, examine

AT_ONCE = 4


def main(count: int = 200, first_seed: int = 0, *, virtual_time: bool) -> None:
    seeds = range(first_seed, first_seed + count)
    healthy = flagged = missed = 0
    with ProcessPoolExecutor(AT_ONCE) as pool:
        outcomes = pool.map(partial(examine, virtual_time=virtual_time), seeds)
        for scenario, (alarms, wrong) in zip(map(Scenario.of, seeds), outcomes, strict=True):
            is_false_alarm = scenario.fault is None and bool(alarms)
            healthy, flagged, missed = (
                healthy + (scenario.fault is None),
                flagged + is_false_alarm,
                missed + bool(wrong),
            )
            if wrong or is_false_alarm:
                print(f"{scenario}\n    alarms: {alarms}\n    wrong: {wrong}", flush=True)
    print(f"scenarios with a wrong figure and no finding on it: {missed} of {count}")
    print(f"healthy scenarios flagged: {flagged} of {healthy}")


if __name__ == "__main__":
    main(*map(int, filter(str.isdecimal, sys.argv[1:])), virtual_time="--virtual" in sys.argv)
