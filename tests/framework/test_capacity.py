import re
from pathlib import Path

import pytest

from inferlab import ConfigError
from inferlab.config.options import CapacityOptions
from inferlab.contracts.findings import Finding, Verdict
from inferlab.results.files import Result
from inferlab.results.folder import PointResults
from inferlab.sweep.capacity import search_capacity


def search(service_rate, limits=None, errors_above=1e9):
    """Against an M/M/1 queue, whose mean latency is 1 / (service rate - arrival rate)."""
    tried = []

    def launch(batch):
        tried.append(rate := float(batch[0][0].removeprefix("load.rate=")))
        reasons = [Finding("errors", "some failed")] if rate > errors_above else []
        metrics = {"mean_e2el_ms": 1000 / max(service_rate - rate, 1e-3)}
        result = Result(config={}, environment={}, metrics=metrics, verdict=Verdict(not reasons, reasons, []))
        return [PointResults(Path("point"), {"load.rate": rate}, {0: result}, {})]

    return search_capacity(CapacityOptions(limits or {"mean_e2el_ms": 500}), [], launch), tried


@pytest.mark.parametrize("service_rate", [2.5, 7, 42, 200])
def test_seven_points_find_the_rate_to_within_a_tenth(service_rate):
    finding, tried = search(service_rate)
    found = float(re.match(r"Capacity: ([\d.]+) requests/s", finding)[1])
    assert (service_rate - 2) / 1.1 <= found <= service_rate - 2
    assert len(tried) == 7


def test_it_says_when_the_answer_lies_outside_the_range():
    assert "Lower capacity.min_rate" in search(2.1)[0]
    assert "Raise capacity.max_rate" in search(1000)[0]


def test_a_rate_with_failed_requests_is_too_high():
    assert re.match(r"Capacity: 9\.\d+ requests/s.*invalid \(errors\)", search(1000, errors_above=10)[0])


def test_a_limit_on_no_metric_is_an_error():
    with pytest.raises(ConfigError, match="Did you mean mean_e2el_ms"):
        search(10, {"mean_e2e_ms": 500})


@pytest.mark.parametrize(("over", "unit"), [("rate", "sessions/s"), ("concurrency", "users")])
def test_a_load_of_sessions_that_was_never_reached_is_no_pass(over, unit):
    def launch(batch):
        load = float(batch[0][0].partition("=")[2])
        notes = [Finding("load_not_reached", "too few sessions")] if load > 8 else []
        metrics = {"mean_e2el_ms": 1, "sessions_completed": 8}
        result = Result(config={}, environment={}, metrics=metrics, verdict=Verdict(True, [], notes))
        return [PointResults(Path("point"), {f"load.{over}": load}, {0: result}, {})]

    finding = search_capacity(CapacityOptions({"mean_e2el_ms": 500}, over=over), [], launch)
    assert re.fullmatch(rf"Capacity: at least 8 {unit}\. At .*, too few sessions\.", finding)
