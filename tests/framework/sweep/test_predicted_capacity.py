"""How far a predicted capacity may be off, for trials whose latency is a formula of the load."""

import re
from pathlib import Path

import pytest

from inferlab.config.options import CapacityOptions
from inferlab.contracts.findings import Verdict
from inferlab.contracts.predictions import Prediction
from inferlab.measure.trials import Decision
from inferlab.results.files import Result
from inferlab.results.measured import PointResults
from inferlab.sweep.capacity import search_capacity

LIMITS = {"p90_ttft_ms": 100}


def search(latency_ms, errors, ceiling=1000, **options):
    def measure(batch):
        key, _, value = batch[0][0].partition("=")
        load = float(value)
        is_sustained = latency_ms(load) <= 100 and load <= ceiling
        result = Result(
            config={"capacity": {"limits": LIMITS}},
            environment={},
            metrics={"p90_ttft_ms": latency_ms(load), "request_throughput": min(load, ceiling)},
            verdict=Verdict.of([]),
            decision=Decision("sustained" if is_sustained else "failed", "too slow"),
            prediction=Prediction(errors),
        )
        return [PointResults(Path(value), {key: load}, {0: result}, {})]

    return search_capacity(CapacityOptions(LIMITS, tolerance=0.02, **options), [], measure)


def ends(sentence):
    assert sentence.startswith("Predicted capacity: ")
    return tuple(map(float, re.search(r"between ([\d.]+) and ([\d.]+)", sentence).groups()))


@pytest.mark.parametrize("over", ["rate", "concurrency"])
def test_the_range_is_where_the_expected_error_meets_the_limit(over):
    # 60 + load is 100 at 40, 100 / 1.25 at 20, and 100 / 0.75 at 73.3.
    low, high = ends(search(lambda load: 60 + load, {"p90_ttft_ms": 0.25}, over=over))
    assert 19.5 <= low <= 20
    assert 73.3 <= high <= 75


def test_a_ceiling_is_as_uncertain_as_the_throughput():
    low, high = ends(search(lambda load: 10, {"p90_ttft_ms": 0.25, "request_throughput": 0.1}, ceiling=50))
    assert 44 <= low <= 45
    assert 55 <= high <= 56.2


@pytest.mark.parametrize(
    ("idle_ms", "errors", "ending"),
    [
        (90, {"p90_ttft_ms": 0.25}, "if any load meets the limits."),
        (60, {}, "is not known, as a limited metric has no expected error."),
    ],
)
def test_no_range_is_claimed_that_the_error_does_not_support(idle_ms, errors, ending):
    assert search(lambda load: idle_ms + load, errors).endswith(ending)
