"""Fails a comparison in which B is surely worse than A."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from inferlab.contracts.errors import ConfigError
from inferlab.results.measured import PointResults
from inferlab.results.pairs import Pair
from inferlab.results.wording import figure, ratio_text


@dataclass(frozen=True)
class Gate:
    verdict: Literal["passed", "failed", "undecided"]
    reasons: list[str]


def read_limits(given: Sequence[str]) -> dict[str | None, float]:
    """The percentages of --fail-if-worse by metric, and under None the one that names no metric."""
    limits: dict[str | None, float] = {}
    for text in given:
        name, _, number = text.rpartition("=")
        try:
            percent = float(number.strip().removesuffix("%"))
        except ValueError:
            percent = -1
        if not percent >= 0:
            raise ConfigError(f"--fail-if-worse takes PERCENT or METRIC=PERCENT, of 0 or more, not {text}")
        limits[name.strip() or None] = percent
    return limits


def gated(pairs: list[Pair], limits: Mapping[str, float]) -> list[tuple[Pair, str]]:
    """The checks that go by an interval."""
    shared = ((pair, name) for pair in pairs if not pair.has_prediction for name in pair.shared(list(limits)))
    return [(pair, name) for pair, name in shared if pair.direction(name) and name not in pair.judgements]


def judge_gate(pairs: list[Pair], lacking: list[PointResults], limits: Mapping[str, float]) -> Gate:
    """It fails if a whole interval lies past its limit, if a judgement is bad, or if B lacks what A has.

    A prediction can neither pass it nor fail it.
    """
    measured = [pair for pair in pairs if not pair.has_prediction]
    gate = _judge_measured(measured, [point for point in lacking if not point.is_predicted], limits)
    if len(measured) == len(pairs) or (measured and gate.verdict == "failed"):
        return gate
    first = next(pair for pair in pairs if pair.has_prediction)
    side, point = ("A", first.a) if first.a.is_predicted else ("B", first.b)
    reason = (
        f"--fail-if-worse judges only measurements, and {side} ({point.label}) is a prediction. Measure it."
    )
    return Gate("undecided", [reason])


def _judge_measured(pairs: list[Pair], lacking: list[PointResults], limits: Mapping[str, float]) -> Gate:
    checks = gated(pairs, limits)
    faults = list(_gaps(pairs, lacking, limits))
    faults += filter(None, (_loss(pair, name, limits[name], len(checks)) for pair, name in checks))
    judged = [(pair, name) for pair in pairs for name in pair.judgements if name in limits]
    faults += filter(None, (_bad_judgement(pair, name) for pair, name in judged))
    if faults:
        return Gate("failed", faults)
    if open_ones := [f"{pair.label}: {name}" for pair, name in judged if not pair.b.values(name)]:
        return Gate("undecided", [f"{each} is undecided in B, so nothing is shown" for each in open_ones])
    if not (checks or judged) or any(pair.change(name, len(checks)) is None for pair, name in checks):
        need = "a shared metric, and at least 2 repeats on both sides or, for quality, 2 shared prompts"
        return Gate("undecided", [f"--fail-if-worse needs {need}"])
    percents = {name: f"{limits[name]:g}%" for _, name in [*checks, *judged]}
    each = ", ".join(f"{percent} in {name}" for name, percent in percents.items())
    distinct = set(percents.values())
    within = each if len(distinct) > 1 else f"{min(distinct)} in {', '.join(percents)}"
    return Gate("passed", [f"nothing is surely worse by more than {within}."])


def _gaps(pairs: list[Pair], lacking: list[PointResults], limits: Mapping[str, float]) -> Iterator[str]:
    for pair in pairs:
        a, b = pair.a, pair.b
        if a.results and (b.failures or not b.results or (b.reasons and not a.reasons)):
            yield f"{pair.label}: B {b.status}"
        for name in (name for name in limits if name not in b.judgements):
            if pair.direction(name) and b.results and a.values(name) and not b.values(name):
                yield f"{pair.label}: B lacks {name}"
    yield from (f"{point.label}: B lacks it" for point in lacking if point.results)


def _bad_judgement(pair: Pair, name: str) -> str | None:
    """No percentage excuses a bad one, or the loss of a good one."""
    before, after = pair.a.mean(name), pair.b.mean(name)
    if name not in pair.b.judgements or not (after == 0 or (after is None and before == 1)):
        return None
    was = f", where A's is '{pair.a.outcome(name)}'" if name in pair.a.judgements else ""
    return f"{pair.label}: B's {name} is '{pair.b.outcome(name)}'{was}"


def _loss(pair: Pair, metric: str, percent: float, comparisons: int) -> str | None:
    before, after, more_is_better = pair.a.mean(metric), pair.b.mean(metric), pair.direction(metric) > 0
    low, high = pair.change(metric, comparisons) or (0, 0)
    if high < -percent / 100 if more_is_better else low > percent / 100:
        change = pair.ratio(metric, comparisons)
        moved = ratio_text(change) if change else f"{figure(after)} for {figure(before)}"
        return f"{pair.label}: {metric} is {moved}, worse by over {percent:g}%"
    if more_is_better and (before or 0) > 0 and not after and not pair.is_over_prompts(metric):
        return f"{pair.label}: {metric} fell to 0"
    return None
