"""Works out whether B is better or worse than A, by how much, and what else differs between them.

Between a prediction and a measurement there is no better, but only the prediction's error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from inferlab.config.schema import flatten, suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.metrics import CONVENTIONS
from inferlab.results.accuracy import Accuracy, accuracy, usual_metrics
from inferlab.results.counterparts import mismatches
from inferlab.results.files import INDEX
from inferlab.results.folder import read_any
from inferlab.results.gate import Gate, gated, judge_gate, read_limits
from inferlab.results.intervals import Ratio
from inferlab.results.measured import PointResults
from inferlab.results.pairs import Pair, pair_points, pair_with_baseline
from inferlab.results.wording import ERROR_KEY, show

NO_DIFFERENCE = "no detectable difference"
WITHIN = {True: "within the expected error", False: "outside the expected error", None: None}
SPECULATION_AND_PROMPTS = ("environment.engine.speculation", "environment.dataset_digest")


@dataclass(frozen=True)
class Difference:
    metric: str
    a: float | None
    b: float | None
    ratio: Ratio | None
    over: Literal["repeats", "prompts", "expected error", "judgement"]
    judgement: str | None  # None if there is no interval
    limit_percent: float | None
    a_expected_error: float | None = None  # as shares, of the sides that are predictions
    b_expected_error: float | None = None
    accuracy: Accuracy | None = None  # if just one side is
    p_value: float | None = None  # of the paired bootstrap, for a metric that scores a whole corpus


@dataclass(frozen=True)
class ComparedPair:
    label: str
    a: str
    b: str
    differences: list[Difference]
    remarks: list[str]
    a_predicted: bool
    b_predicted: bool


@dataclass(frozen=True)
class Comparison:
    pairs: list[ComparedPair]
    remarks: list[str]
    gate: Gate | None


def compare(path_a: Path, path_b: Path | None, named: Sequence[str], gates: Sequence[str]) -> Comparison:
    """With no B, each point of A is set against its baseline. `gates` are the values of --fail-if-worse."""
    given = read_limits(gates)
    a = read_any(path_a)
    b = read_any(path_b) if path_b else a
    pairs = pair_points(a, b) if path_b else pair_with_baseline(a)
    checked = [name for pair in pairs if pair.is_mixed for name in usual_metrics(pair)]
    metrics = _choose_metrics(pairs, named, [*checked, *a.main_metrics, *b.main_metrics, *CONVENTIONS.tails])
    limits = _limits(pairs, given, metrics, named)
    metrics = list(dict.fromkeys([*metrics, *limits]))

    # A metric has one interval, in the table and in the gate. The gate's hold at once, and so do the others.
    in_gate = len(gated(pairs, limits))
    others = sum(len(pair.shared(metrics)) for pair in pairs if not pair.has_prediction) - in_gate

    def difference(pair: Pair, metric: str) -> Difference:
        if pair.has_prediction:
            return _predicted_difference(pair, metric)
        if metric in pair.judgements:
            means = pair.a.mean(metric), pair.b.mean(metric)
            return Difference(metric, *means, None, "judgement", pair.b.outcome(metric), limits.get(metric))
        limit = limits.get(metric) if pair.direction(metric) else None
        return _difference(pair, metric, others if limit is None else in_gate, limit)

    compared = [
        ComparedPair(
            pair.label,
            pair.a.label,
            pair.b.label,
            [difference(pair, metric) for metric in pair.shared(metrics)],
            [*_of_corpora(pair, pair.shared(metrics)), *_remarks(pair), *_damage(pair)],
            pair.a.is_predicted,
            pair.b.is_predicted,
        )
        for pair in pairs
    ]
    paired = {id(point) for pair in pairs for point in (pair.a, pair.b)}
    only_a, only_b = ([point for point in side.points if id(point) not in paired] for side in (a, b))
    match = "baseline" if a.index.baseline else "counterpart"
    lone = {"only A has": only_a, "only B has": only_b} if path_b else {f"there is no {match} for": only_a}
    remarks = [f"warning: {fault} {point.label}" for fault, points in lone.items() for point in points]
    judged = [each for pair in compared for each in pair.differences if each.judgement]
    remarks += _confidence([each for each in judged if each.over in ("repeats", "prompts")])
    remarks += _of_predictions(compared)
    # Naming one point's folder as B asks about that point alone.
    lacking = only_a if path_b and (path_b / INDEX).exists() else []
    return Comparison(compared, remarks, judge_gate(pairs, lacking, limits) if given else None)


def _choose_metrics(pairs: list[Pair], named: Sequence[str], usual: list[str]) -> list[str]:
    known = list(dict.fromkeys(name for pair in pairs for name in pair.shared(pair.a.metric_names)))
    if "all" in named:
        return known
    for name in named:
        if known and name not in known:
            raise ConfigError(f"--metric: A and B share no metric {name}.{suggestion(name, known)}")
    return list(dict.fromkeys(named or usual))


def _limits(
    pairs: list[Pair], given: Mapping[str | None, float], shown: list[str], named: Sequence[str]
) -> dict[str, float]:
    """A bare percentage holds for the metrics that are named, or else for speed, quality and judgements."""
    own = {name: percent for name, percent in given.items() if name}
    judgements = [name for pair in pairs for name in pair.judgements]
    known = {*judgements, *(name for pair in pairs for name in pair.a.metric_names)}
    for name in own:
        if known and name not in known:
            raise ConfigError(f"--fail-if-worse: A has no metric {name}.{suggestion(name, known)}")
    for name in [*own, *(named if None in given and "all" not in named else ())]:
        if known and not any(pair.direction(name) for pair in pairs):
            raise ConfigError(f"--fail-if-worse cannot tell from its name whether more {name} is better")
    if None not in given:
        return own
    scored = [
        name for name in shown if any(name in p.a.scored_metrics and p.a.spec(name).is_gated for p in pairs)
    ]
    return dict.fromkeys(shown if named else [*CONVENTIONS.gated, *scored, *judgements], given[None]) | own


def _difference(pair: Pair, metric: str, comparisons: int, limit: float | None) -> Difference:
    change, direction = pair.change(metric, comparisons), pair.direction(metric)
    if change is None:
        judgement = None
    elif change[0] <= 0 <= change[1]:
        judgement = NO_DIFFERENCE
    elif direction:
        judgement = "better" if (change[0] > 0) == (direction > 0) else "worse"
    else:
        judgement = "higher" if change[0] > 0 else "lower"
    over: Literal["repeats", "prompts"] = "prompts" if pair.is_over_prompts(metric) else "repeats"
    means = pair.a.mean(metric), pair.b.mean(metric)
    gain, ratio = pair.corpus_gain(metric, comparisons), pair.ratio(metric, comparisons)
    return Difference(metric, *means, ratio, over, judgement, limit, p_value=gain.p_value if gain else None)


def _of_corpora(pair: Pair, metrics: list[str]) -> Iterator[str]:
    for metric in filter(pair.is_of_corpus, metrics):
        one, other = pair.a.corpus_scores.get(metric), pair.b.corpus_scores.get(metric)
        if one and (gain := pair.corpus_gain(metric, 1)):
            yield f"Paired bootstrap: {metric} {gain.value:+.2f}, p = {gain.p_value:.4f} ({one.signature})"
        elif one and other and one.signature != other.signature:
            yield (
                f"warning: {metric} cannot be compared, as A's is {one.signature} and B's is "
                f"{other.signature}. Score both in one way."
            )
        else:
            yield (
                f"warning: {metric} cannot be compared unless every repeat of A and B scored the same "
                "prompts, at least two, in the same order."
            )


def _predicted_difference(pair: Pair, metric: str) -> Difference:
    plain = replace(
        _difference(pair, metric, 1, None),
        over="expected error",
        a_expected_error=pair.a.expected_error(metric),
        b_expected_error=pair.b.expected_error(metric),
    )
    if pair.is_mixed:
        found = accuracy(pair, metric)
        ratio = plain.ratio and Ratio(plain.ratio.value, None)
        return replace(plain, ratio=ratio, judgement=WITHIN[found.is_within], accuracy=found)
    if plain.judgement == NO_DIFFERENCE:
        return replace(plain, judgement=WITHIN[True])
    return replace(plain, judgement=plain.judgement and f"predicted {plain.judgement}")


def _of_predictions(compared: list[ComparedPair]) -> Iterator[str]:
    accuracies = [each.accuracy for pair in compared for each in pair.differences if each.accuracy]
    if checks := [each.is_within for each in accuracies if each.is_within is not None]:
        yield f"Within the expected error: {sum(checks)} of the {len(checks)} figures that have one."
    if accuracies:
        yield "An error is the prediction less the measurement, in percent of the measurement."
    if any(pair.a_predicted and pair.b_predicted for pair in compared):
        yield "Where both are predictions, the interval of B / A allows each to be off by its expected error."
    if any(pair.a_predicted or pair.b_predicted for pair in compared):
        yield ERROR_KEY


def _confidence(judged: list[Difference]) -> Iterator[str]:
    in_gate = sum(each.limit_percent is not None for each in judged)
    if 0 < in_gate < len(judged):
        yield f"With 95% confidence the gate's {in_gate} intervals hold at once, and so do the others."
    elif judged:
        yield f"With 95% confidence all intervals hold at once (comparisons: {len(judged)})."
    if scored := dict.fromkeys(each.metric for each in judged if each.over == "prompts"):
        yield f"Paired by prompt: {', '.join(scored)}."


def _damage(pair: Pair) -> list[str]:
    return [f"warning: {each}, and is left out" for each in dict.fromkeys([*pair.a.damaged, *pair.b.damaged])]


def _remarks(pair: Pair) -> Iterator[str]:
    for side, point in (("A", pair.a), ("B", pair.b)):
        for cause in {failure.cause for failure in point.failures.values()}:
            yield f"warning: {side} failed: {cause}"
        yield from (f"warning: {side} is invalid: {reason}" for reason in point.reasons)
        yield from (f"warning: {side} has {warning}" for warning in point.warnings)
        if point.status == "not run":
            yield f"warning: {side} was not run"
    if not (pair.a.results and pair.b.results):
        return
    repeats = [len(point.results) for point in (pair.a, pair.b) if not point.is_predicted]
    if pair.is_mixed and repeats == [1]:
        yield "note: the measurement has one repeat, so a part of each error is its noise. Set repeats=3."
    elif min(repeats, default=2) < 2:
        yield "warning: one repeat cannot tell a difference in speed from run-to-run noise. Set repeats=5."
    if pair.a.window != pair.b.window:
        yield (
            f"warning: the windows differ: A's is {pair.a.window} and B's is {pair.b.window}, so only one "
            "has the load's ramp and drain in its metrics. Measure both with the same load.window."
        )
    if pair.is_mixed:
        yield from mismatches(pair.a, pair.b)
        return
    one, other = _conditions(pair.a), _conditions(pair.b)
    if all(one.get(key) != other.get(key) for key in SPECULATION_AND_PROMPTS):
        yield (
            "warning: only one of the servers speculates, and they had different prompts. Measure both in "
            "one sweep, or with the same dataset.text."
        )
    for key in {**one, **other}:
        if one.get(key) != other.get(key):
            yield f"Differs: {key}: {show(one.get(key))} -> {show(other.get(key))}"
    if not pair.has_prediction:  # a simulation's outputs say nothing
        yield _outputs(pair)


def _conditions(point: PointResults) -> dict[str, Any]:
    result = next(iter(point.results.values()))
    lasting = {key: value for key, value in result.environment.items() if key != "load"}
    return flatten(result.point_config) | flatten(lasting, "environment.") | {"load.window": point.window}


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
