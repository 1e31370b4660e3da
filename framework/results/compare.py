"""Says whether B is better or worse than A, by how much, and what else differs between them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from inferlab.config.options import SWEEP_KEYS
from inferlab.config.schema import flatten, suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.results.folder import INDEX, PointResults, SweepResults, read_any, show
from inferlab.results.gate import GATE_METRICS, gate
from inferlab.results.pairs import Pair, pair_points
from inferlab.results.table import ABSENT, Table, figure, ratio_text
from inferlab.results.terminal import print_table, say

TAIL_METRICS = ("p99_e2el_ms", "p99_ttft_ms")
NO_DIFFERENCE = "no detectable difference"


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
    return gate(pairs, lacking, gated, fail_if_worse, all_directed="all" not in named)


def judge(pair: Pair, metric: str, comparisons: int) -> str:
    if (change := pair.change(metric, comparisons)) is None:
        return ABSENT
    low, high = change
    if low <= 0 <= high:
        return NO_DIFFERENCE
    if not (direction := pair.direction(metric)):
        return "higher" if low > 0 else "lower"
    return "better" if (low > 0) == (direction > 0) else "worse"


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
