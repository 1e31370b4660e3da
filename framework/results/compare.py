"""Says whether B is better or worse than A, by how much, and what else differs between them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferlab.config.options import SWEEP_KEYS
from inferlab.config.schema import flatten, suggestion
from inferlab.errors import ConfigError
from inferlab.results.folder import INDEX, PointResults, SweepResults, read_any, show
from inferlab.results.intervals import Ratio, difference, ratio
from inferlab.results.table import ABSENT, Table, figure, ratio_text
from inferlab.results.terminal import print_table, say

GATE_METRICS = ("mean_e2el_ms", "mean_ttft_ms", "output_throughput")
TAIL_METRICS = ("p99_e2el_ms", "p99_ttft_ms")
NO_DIFFERENCE = "no detectable difference"
_LOWER_IS_BETTER = re.compile(
    r"_(ms|s|mb|gb)$|^duration$|^failed$|^retries$|^error_share$|joules|preemptions"
)
_HIGHER_IS_BETTER = re.compile(r"throughput|goodput|efficiency|_per_s$|hit_share|busy_share")


@dataclass(frozen=True)
class Pair:
    a: PointResults
    b: PointResults

    @property
    def label(self) -> str:
        return self.a.label if self.a.label == self.b.label else f"A: {self.a.label}, B: {self.b.label}"

    def shared(self, metrics: Sequence[str]) -> list[str]:
        return [metric for metric in metrics if self.a.values(metric) and self.b.values(metric)]

    def ratio(self, metric: str, comparisons: int) -> Ratio | None:
        return ratio(self.b.values(metric), self.a.values(metric), comparisons)

    def difference(self, metric: str, comparisons: int) -> tuple[float, float] | None:
        return difference(self.b.values(metric), self.a.values(metric), comparisons)


def compare(path_a: Path, path_b: Path, named: Sequence[str], fail_if_worse: float | None) -> int:
    """Print the comparison, and return the exit status."""
    if fail_if_worse is not None and not fail_if_worse >= 0:
        raise ConfigError(f"--fail-if-worse takes a percentage of 0 or more, not {fail_if_worse}")
    a, b = read_any(path_a), read_any(path_b)
    pairs = pair_points(a, b)
    metrics = _choose_metrics(a, b, pairs, named)
    comparisons = sum(len(pair.shared(metrics)) for pair in pairs)
    for pair in pairs:
        say(f"\n{pair.label}")
        if pair.a.results and pair.b.results:
            print_table(_table(pair, metrics, comparisons))
        for remark in _remarks(pair):
            say(remark)
        for damage in dict.fromkeys([*pair.a.damaged, *pair.b.damaged]):
            say(f"warning: {damage}, and is left out")
    say("")
    only_a, only_b = (
        [point for point in sweep.points if not any(point is pair.a or point is pair.b for pair in pairs)]
        for sweep in (a, b)
    )
    for side, points in (("A", only_a), ("B", only_b)):
        for point in points:
            say(f"warning: only {side} has {point.label}")
    say(f"With 95% confidence all intervals hold at once (comparisons: {comparisons}).")
    if fail_if_worse is None:
        return 0
    # Naming one point's folder as B asks about that point alone.
    lacking = only_a if (path_b / INDEX).exists() else []
    gated = metrics if named else GATE_METRICS
    return _gate(pairs, lacking, gated, fail_if_worse, all_directed="all" not in named)


def pair_points(a: SweepResults, b: SweepResults) -> list[Pair]:
    """By the keys that both sweep. A lone point is set against each point of the other side."""
    keys = [key for key in a.swept_keys if key in b.swept_keys]
    lone = 1 in (len(a.points), len(b.points))
    pairs = [
        Pair(one, other)
        for one in a.points
        for other in b.points
        if len(a.points) == len(b.points) == 1
        or ((keys or lone) and all(one.swept.get(key) == other.swept.get(key) for key in keys))
    ]
    if not pairs:
        raise ConfigError(
            f"no point of A (sweeping {', '.join(a.swept_keys) or 'nothing'}) matches one of B "
            f"(sweeping {', '.join(b.swept_keys) or 'nothing'}). Name two points' folders instead."
        )
    return pairs


def judge(pair: Pair, metric: str, comparisons: int) -> str:
    if (change := _relative_change(pair, metric, comparisons)) is None:
        return ABSENT
    low, high = change
    if low <= 0 <= high:
        return NO_DIFFERENCE
    if not (direction := _direction(metric)):
        return "higher" if low > 0 else "lower"
    return "better" if (low > 0) == (direction > 0) else "worse"


def _relative_change(pair: Pair, metric: str, comparisons: int) -> tuple[float, float] | None:
    """The interval of B less A, as a share of A. Any change from 0 is an infinite one."""
    if change := pair.ratio(metric, comparisons):
        return change.interval and (change.interval[0] - 1, change.interval[1] - 1)
    if (interval := pair.difference(metric, comparisons)) is None:
        return None
    size = abs(pair.a.mean(metric) or 0)
    low, high = (end / size if size else end and math.copysign(math.inf, end) for end in interval)
    return low, high


def _direction(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    return 1 if _HIGHER_IS_BETTER.search(metric) else -1 if _LOWER_IS_BETTER.search(metric) else 0


def _choose_metrics(a: SweepResults, b: SweepResults, pairs: list[Pair], named: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(name for pair in pairs for name in pair.shared(pair.a.metric_names)))
    if "all" in named:
        return known
    for name in named:
        if known and name not in known:
            raise ConfigError(f"--metric: A and B share no metric {name}.{suggestion(name, known)}")
    return list(dict.fromkeys(named or [*a.main_metrics, *b.main_metrics, *TAIL_METRICS]))


def _table(pair: Pair, metrics: list[str], comparisons: int) -> Table:
    rows = []
    for metric in pair.shared(metrics):
        change = pair.ratio(metric, comparisons)
        means = figure(pair.a.mean(metric)), figure(pair.b.mean(metric))
        rows.append(
            [metric, *means, ratio_text(change) if change else ABSENT, judge(pair, metric, comparisons)]
        )
    return Table(["metric", "A", "B", "B / A", "B is"], rows, range(1, 4), [])


def _remarks(pair: Pair) -> Iterator[str]:
    for side, point in (("A", pair.a), ("B", pair.b)):
        for cause in {failure.cause for failure in point.failures.values()}:
            yield f"warning: {side} failed: {cause}"
        for reason in point.reasons:
            yield f"warning: {side} is invalid: {reason.code}: {reason.message}"
        for warning in point.warnings:
            yield f"warning: {side} has {warning.code}: {warning.message}"
        if point.status == "not run":
            yield f"warning: {side} was not run"
    if not (pair.a.results and pair.b.results):
        return
    if min(len(pair.a.results), len(pair.b.results)) < 2:
        yield "warning: one repeat cannot tell a difference from run-to-run noise. Run both with repeats=5."
    one, other = _conditions(pair.a), _conditions(pair.b)
    for key in {**one, **other}:
        if one.get(key) != other.get(key):
            yield f"Differs: {key}: {show(one.get(key))} -> {show(other.get(key))}"
    yield _outputs(pair)


def _conditions(point: PointResults) -> dict[str, Any]:
    result = next(iter(point.results.values()))
    settings = {key: value for key, value in result.config.items() if key not in SWEEP_KEYS}
    lasting = {key: value for key, value in result.environment.items() if key != "load"}
    return flatten(settings) | flatten(lasting, "environment.")


def _outputs(pair: Pair) -> str:
    one, other = (
        {row["index"]: row["outputs"] for row in point.requests(min(point.results)) if row["error"] is None}
        for point in (pair.a, pair.b)
    )
    both = one.keys() & other.keys()
    if not any(any(one[index]) or any(other[index]) for index in both):
        return "Outputs: none to compare"
    different = sum(one[index] != other[index] for index in both)
    if different:
        return f"Outputs: differ in {different} of the {len(both)} requests that both answered"
    return f"Outputs: identical in the {len(both)} requests that both answered"


def _gate(
    pairs: list[Pair],
    lacking: list[PointResults],
    metrics: Sequence[str],
    percent: float,
    *,
    all_directed: bool,
) -> int:
    """1 if a whole interval lies past the limit, or if B lacks a result, or a valid one, that A has."""
    if all_directed and (unclear := [metric for metric in metrics if not _direction(metric)]):
        raise ConfigError(f"--fail-if-worse cannot tell from its name whether more {unclear[0]} is better")
    checks = [(pair, metric) for pair in pairs for metric in pair.shared(metrics) if _direction(metric)]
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
        if _direction(metric) and pair.b.results and pair.a.values(metric) and not pair.b.values(metric)
    ]
    blind = not checks
    for pair, metric in checks:
        blind |= min(len(pair.a.values(metric)), len(pair.b.values(metric))) < 2
        low, high = _relative_change(pair, metric, len(checks)) or (0, 0)
        if high < -percent / 100 if _direction(metric) > 0 else low > percent / 100:
            change = pair.ratio(metric, len(checks))
            moved = (
                ratio_text(change)
                if change
                else f"{figure(pair.b.mean(metric))} for {figure(pair.a.mean(metric))}"
            )
            faults.append(f"{pair.label}: {metric} is {moved}, worse by over {percent:g}%")
        elif _direction(metric) > 0 and (pair.a.mean(metric) or 0) > 0 and not pair.b.mean(metric):
            faults.append(f"{pair.label}: {metric} fell to 0")
    for fault in faults:
        say(f"failed: {fault}")
    if faults:
        return 1
    if blind:
        raise ConfigError("--fail-if-worse needs a shared metric, and at least 2 repeats on both sides")
    say(f"Passed: nothing is surely worse by more than {percent:g}%.")
    return 0
