"""Fails a comparison in which B is surely worse than A."""

from collections.abc import Sequence

from inferlab.contracts.errors import ConfigError
from inferlab.results.folder import PointResults
from inferlab.results.pairs import Pair
from inferlab.results.table import figure, ratio_text
from inferlab.results.terminal import say

GATE_METRICS = ("mean_e2el_ms", "mean_ttft_ms", "output_throughput")


def gate(
    pairs: list[Pair],
    lacking: list[PointResults],
    metrics: Sequence[str],
    percent: float,
    *,
    all_directed: bool,
) -> int:
    """1 if a whole interval lies past the limit, or if B lacks a result, or a valid one, that A has."""
    if all_directed and (
        unclear := [metric for metric in metrics if not any(pair.direction(metric) for pair in pairs)]
    ):
        raise ConfigError(f"--fail-if-worse cannot tell from its name whether more {unclear[0]} is better")
    checks = [(pair, metric) for pair in pairs for metric in pair.shared(metrics) if pair.direction(metric)]
    faults = [
        f"{pair.label}: B {pair.b.status}"
        for pair in pairs
        if pair.a.results
        and (pair.b.failures or not pair.b.results or (pair.b.reasons and not pair.a.reasons))
    ]
    faults += [f"{point.label}: B lacks it" for point in lacking if point.results]
    faults += [
        f"{pair.label}: B lacks {metric}"
        for pair in pairs
        for metric in metrics
        if pair.direction(metric) and pair.b.results and pair.a.values(metric) and not pair.b.values(metric)
    ]
    blind = not checks
    for pair, metric in checks:
        blind |= min(len(pair.a.values(metric)), len(pair.b.values(metric))) < 2
        low, high = pair.change(metric, len(checks)) or (0, 0)
        if high < -percent / 100 if pair.direction(metric) > 0 else low > percent / 100:
            change = pair.ratio(metric, len(checks))
            moved = (
                ratio_text(change)
                if change
                else f"{figure(pair.b.mean(metric))} for {figure(pair.a.mean(metric))}"
            )
            faults.append(f"{pair.label}: {metric} is {moved}, worse by over {percent:g}%")
        elif pair.direction(metric) > 0 and (pair.a.mean(metric) or 0) > 0 and not pair.b.mean(metric):
            faults.append(f"{pair.label}: {metric} fell to 0")
    for fault in faults:
        say(f"failed: {fault}")
    if faults:
        return 1
    if blind:
        raise ConfigError("--fail-if-worse needs a shared metric, and at least 2 repeats on both sides")
    say(f"Passed: nothing is surely worse by more than {percent:g}%.")
    return 0
