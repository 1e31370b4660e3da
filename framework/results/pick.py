"""Which point to ship, and the sentence that says why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from inferlab.config.options import Limit, PickOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.metrics import CONVENTIONS, MetricSpec
from inferlab.measure.bounds import Bounds, percent_of, samples_needed
from inferlab.results.measured import PointResults, SweepResults, how_predicted
from inferlab.results.pairs import Pair
from inferlab.results.wording import figure, show, with_error, with_unit

MOST_NAMED = 3  # of the points in a tie
RUN_TO_RUN = 0.2  # one load cannot show how much the next would differ, so this much is allowed for it
QUEUEING = ("queue_grew", "slot_wait")


@dataclass(frozen=True)
class Pick:
    point: PointResults | None  # None if none qualifies
    sentence: str
    tied: Sequence[PointResults] = ()  # `point` and all that the data cannot tell from it, or none

    def mark(self, point: PointResults) -> str | None:
        """What to call a point wherever the pick is shown."""
        if any(point is each for each in self.tied):
            return "tied"
        return "picked" if point is self.point else None


def pick_point(sweep: SweepResults) -> Pick | None:
    """None if the sweep asks for no pick."""
    if not (objective := sweep.index.pick.objective):
        return None
    if how_predicted(sweep.points) != "partly predicted":
        return _pick_among(sweep, objective)
    # A prediction may be of the very server that was measured, so it never displaces a measurement.
    measured, predicted = (
        _pick_among(replace(sweep, points=[p for p in sweep.points if p.is_predicted == kind]), objective)
        for kind in (False, True)
    )
    if not measured.point:
        return replace(
            predicted, sentence=f"{predicted.sentence} Of the measured points: {measured.sentence}"
        )
    aside = "Predictions are left out, as a measured point qualifies."
    if rival := predicted.point:
        best = _ranked([measured.point, rival], objective, bool(sweep.index.pick.lowest))[0]
        if best is rival and _is_told_apart(rival, measured.point, objective, 1):
            aside = f"But {rival.label} is predicted to have {_means(rival, [objective])}, so measure it too."
    return replace(measured, sentence=f"{measured.sentence} {aside}")


def _pick_among(sweep: SweepResults, objective: str) -> Pick:
    """Its points were all measured, or all predicted."""
    options, kind = sweep.index.pick, _kind(sweep.points)
    valid = [point for point in sweep.points if point.is_valid and not _is_unsustained(point)]
    candidates = [point for point in valid if all(map(point.values, options.metrics))]
    if not candidates:
        return Pick(None, _why_none(sweep, valid))
    qualified = [point for point in candidates if all(_keeps(point, limit) for limit in options.limits)]
    ranked = _ranked(qualified, objective, bool(options.lowest))
    limits = " and ".join(limit_text(limit, sweep.spec(limit.metric)) for limit in options.limits)
    others = len(sweep.points) - len(candidates)
    unsustained = "not surely sustained" if sweep.has_predictions else "not sustained"
    causes = f"not valid, {unsustained}" if any(map(_is_unsustained, sweep.points)) else "not valid"
    left_out = f" ({others} left out, as {causes} or lacking a figure)" if others else ""
    # The likeliest winner is the one worth measuring.
    by_promise = _ranked(candidates, objective, bool(options.lowest)) if sweep.has_predictions else candidates
    unproven = _unproven(by_promise, options)
    if not ranked and unproven:
        return Pick(None, f"No {kind} point is shown to have {limits}{left_out}: {unproven}.")
    if not ranked:
        nearest = min(candidates, key=lambda point: _shortfall(point, options))
        has = _means(nearest, [limit.metric for limit in options.limits])
        return Pick(
            None, f"No {kind} point has {limits}{left_out}: the nearest is {nearest.label}, with {has}."
        )
    if refusal := _needs_capacity(ranked, objective):
        return Pick(None, refusal)

    conditions, behind = [limits] * bool(limits), None
    if metric := options.as_good_as_best:
        if not (spec := sweep.spec(metric)).sign:
            return Pick(None, f"Nothing is picked, as neither more nor less {metric} is known to be better.")
        best = _ranked(ranked, metric, spec.sign < 0)[0]
        ranked, behind = _as_good_as(best, ranked, metric)
        conditions.append(f"{spec.title} that the data cannot tell from the best")

    winner = ranked[0]
    within = f" with {' and '.join(conditions)}" * bool(conditions) + left_out
    doubts = "".join(
        f"; {doubt}" for doubt in [*_doubts(winner, options.limits), *filter(None, [behind, unproven])]
    )
    by = ", by prediction" * winner.is_predicted
    if len(ranked) == 1:
        reason = f"it is the only {kind} point{within}, and has {_means(winner, options.metrics)}"
        return Pick(winner, f"Pick {winner.label}{by}: {reason}{doubts}.")
    tied = _tied(ranked, objective)
    opening, subject = f"Pick {winner.label}", "it"
    if tied:
        more = f" and {len(tied) - MOST_NAMED} more" * (len(tied) > MOST_NAMED)
        opening, subject = f"A tie of {' and '.join(p.label for p in tied[:MOST_NAMED])}{more}", "the first"
    reason = f"of the {len(ranked)} {kind} points{within}, {subject} has "
    reason += _lead(ranked, objective, bool(options.lowest))
    return Pick(winner, f"{opening}{by}: {reason}{doubts}.", tied)


def fastest(sweep: SweepResults) -> str | None:
    """What a report opens with where nothing is picked."""
    metric = CONVENTIONS.latency
    valid = [point for point in sweep.points if point.is_valid and point.values(metric)]
    ranked = _ranked([point for point in valid if not point.is_predicted] or valid, metric, True)
    kind = "measured" if sweep.has_predictions and not how_predicted(ranked) else _kind(ranked)
    if len(ranked) > 1:
        return f"Of the {len(ranked)} {kind} points, {ranked[0].label} has {_lead(ranked, metric, True)}."
    if not ranked:
        return None
    shown = [name for name in (metric, CONVENTIONS.request_rate) if ranked[0].values(name)]
    which = f", {ranked[0].label}," * bool(ranked[0].swept)
    return f"The only {kind} point{which} has {_means(ranked[0], shown)}."


def limit_text(limit: Limit, spec: MetricSpec) -> str:
    if spec.outcomes and limit.is_least and 0 < limit.value <= 1:
        return f"the judgement '{spec.outcomes[1]}'"
    bound = with_unit(f"{limit.value:,.12g}", spec)
    return f"{spec.title} of at {'least' if limit.is_least else 'most'} {bound}"


def _kind(points: list[PointResults]) -> str:
    """The verdict of those that count."""
    return "predicted" if how_predicted(points) else "valid"


def _is_unsustained(point: PointResults) -> bool:
    """A trial of a capacity search that was not shown to keep its limits."""
    return point.decision is not None and (point.decision.outcome != "sustained" or point.is_in_doubt)


def _ranked(points: list[PointResults], metric: str, lowest_first: bool) -> list[PointResults]:
    return sorted(points, key=lambda point: point.mean(metric) or 0, reverse=not lowest_first)


def _lead(ranked: list[PointResults], metric: str, is_lowest: bool) -> str:
    """By how much the first leads, and whether that is more than chance."""
    winner, second, *_ = ranked
    best, next_best = winner.mean(metric) or 0, second.mean(metric) or 0
    side = "below" if is_lowest else "above"
    if best == next_best:
        gap = "level with"
    elif next_best > 0:
        percent = 100 * abs(best / next_best - 1)
        gap = f"{percent:,.{0 if percent >= 10 else 1 if percent >= 0.1 else 3}f}% {side}"
    else:
        gap = f"{with_unit(figure(abs(best - next_best)), winner.spec(metric))} {side}"
    tied, pair = _tied(ranked, metric), Pair(second, winner)
    whom = "them apart" if len(tied) < 2 or tied[1] is second else f"it from {tied[1].label}"
    if pair.has_prediction and tied:
        is_known = all(point.expected_error(metric) is not None for point in tied)
        surety = f"but with {'the expected' if is_known else 'an unknown'} error, nothing can tell {whom}"
    elif pair.has_prediction:
        surety = "which is more than the expected error"
    elif pair.change(metric, 1) is None and not pair.is_over_prompts(metric):
        surety = f"but one repeat cannot tell {whom}{'' if tied else ' for certain'} (set repeats=3)"
    else:
        surety = f"but the data cannot tell {whom}" if tied else "and the data can tell them apart"
    return (
        f"the {'lowest' if is_lowest else 'highest'} {winner.spec(metric).title}, {_mean(winner, metric)}, "
        f"{gap} the runner-up ({second.label}), {surety}"
    )


def _tied(ranked: list[PointResults], metric: str) -> list[PointResults]:
    """The leader and all that it cannot be told from, or none."""
    leader, *others = ranked
    level = [other for other in others if not _is_told_apart(leader, other, metric, len(others))]
    return [leader, *level] if level else []


def _as_good_as(
    best: PointResults, ranked: list[PointResults], metric: str
) -> tuple[list[PointResults], str | None]:
    """Those that an interval cannot tell from the best, and how far the first of them may be behind it."""
    changes = [Pair(best, point).change(metric, max(1, len(ranked) - 1)) for point in ranked]
    level = [
        (point, change)
        for point, change in zip(ranked, changes, strict=True)
        if point is best or (change and change[0] <= 0 <= change[1])
    ]
    (first, change), remark = level[0], None
    if first is not best and change:
        most = figure(abs(change[best.spec(metric).sign < 0] * (best.mean(metric) or 0)))
        remark = (
            f"its {best.spec(metric).title}, {_mean(first, metric)}, may be up to "
            f"{with_unit(most, best.spec(metric))} behind the best, {_mean(best, metric)} at {best.label}"
        )
    elif lacking := sum(
        each is None for point, each in zip(ranked, changes, strict=True) if point is not best
    ):
        remark = (
            f"no interval holds {lacking} of the others against it, for lack of repeats or shared prompts"
        )
    return [point for point, _ in level], remark


def _needs_capacity(ranked: list[PointResults], objective: str) -> str | None:
    """Servers that keep up with one offered load all serve the same requests in the same time."""
    spec = ranked[0].spec(objective)
    if not spec.needs_capacity or not (offer := _offer_kept_up_with(ranked[0])):
        return None
    if (count := sum(_offer_kept_up_with(point) == offer for point in ranked)) < 2:
        return None
    return (
        f"Nothing is picked, as {spec.needs_capacity} needs capacity: {count} points all "
        f"kept up with {offer}, so their {spec.title} shows that load, and not what each could serve. "
        "Set capacity.limits to find the most that each can, or use load.concurrency and no timed arrivals."
    )


def _offer_kept_up_with(point: PointResults) -> str | None:
    if point.decision or any(warning.code in QUEUEING for warning in point.warnings):
        return None  # it is at its capacity, or past it
    settings = point.settings
    if settings.get("load.self_timed"):
        return f"the trace at dataset.time_scale={show(settings.get('dataset.time_scale', 1))}"
    return f"load.rate={show(rate)}" if (rate := settings.get("load.rate")) else None


def _unproven(candidates: list[PointResults], options: PickOptions) -> str | None:
    """Of the points whose means are within the limits, but which cannot show that the truth is."""
    within = [point for point in candidates if not _shortfall(point, options)]
    lacking = [(point, limit) for point in within for limit in options.limits if not _keeps(point, limit)]
    if not lacking:
        return None
    point, limit = lacking[0]
    others = len({id(each) for each, _ in lacking}) - 1
    key = "load.duration_s" if point.settings.get("load.duration_s") else "dataset.num_prompts"
    likewise = f" (likewise at {others} more)" * bool(others)
    if not _keeps_despite_error(point, limit):
        error = "an unknown" if point.expected_error(limit.metric) is None else "its expected"
        return (
            f"{point.label} has {_means(point, [limit.metric])}, but with {error} error it may miss the "
            f"limit{likewise}. Measure it to know"
        )
    return (
        f"{point.label} has {_means(point, [limit.metric])}, but its "
        f"{_requests_measured(point, min(point.results))} requests are too few to show that the true one "
        f"keeps the limit{likewise}. Raise {key}"
    )


def _doubts(winner: PointResults, limits: list[Limit]) -> Iterator[str]:
    for limit in limits:
        mean, spread = winner.mean(limit.metric) or 0, winner.margin(limit.metric) or 0
        if limit.shortfall(mean - spread if limit.is_least else mean + spread):
            spec = winner.spec(limit.metric)
            amount = with_unit(f"{figure(mean, mean)} ±{figure(spread, mean)}", spec)
            yield f"its {spec.title}, {amount}, may yet miss the limit"
    if winner.warnings:
        yield f"it has a warning ({', '.join(warning.code for warning in winner.warnings)})"


def _why_none(sweep: SweepResults, valid: list[PointResults]) -> str:
    if not valid:
        is_search = any(point.decision for point in sweep.points)
        despite = " despite the expected error" * any(point.is_in_doubt for point in sweep.points)
        return f"Nothing is picked, as no point is valid{' and sustained' * is_search}{despite}."
    measured = {name for point in valid for name in point.metric_names}
    for metric in sweep.index.pick.metrics:
        if metric not in measured and any(metric in point.judgements for point in valid):
            return f"Nothing is picked, as {metric} is undecided at every valid point."
        if metric not in measured:
            return f"Nothing is picked, as no valid point has {metric}.{suggestion(metric, measured)}"
    return f"Nothing is picked, as no valid point has all of {', '.join(sweep.index.pick.metrics)}."


def _shortfall(point: PointResults, options: PickOptions) -> float:
    return sum(limit.shortfall(point.mean(limit.metric) or 0) for limit in options.limits)


def _mean(point: PointResults, metric: str) -> str:
    text = with_unit(figure(point.mean(metric)), point.spec(metric))
    return with_error(text, point.expected_error(metric)) if point.is_predicted else text


def _means(point: PointResults, metrics: Sequence[str]) -> str:
    return " and ".join(
        f"the judgement '{point.outcome(metric)}'"
        if metric in point.judgements
        else f"{point.spec(metric).title} of {_mean(point, metric)}"
        for metric in metrics
    )


def _keeps(point: PointResults, limit: Limit) -> bool:
    """A percentile keeps a limit only if its bound does. A few requests say nothing of a rare slow one."""
    if limit.shortfall(point.mean(limit.metric) or 0) or not _keeps_despite_error(point, limit):
        return False
    if percent_of(limit.metric) is None:
        return True
    bounds = _bounds(point, limit.metric)
    bound = bounds.low if limit.is_least else bounds.high
    return bound is not None and not limit.shortfall(bound)


def _keeps_despite_error(point: PointResults, limit: Limit) -> bool:
    if not point.is_predicted:
        return True
    ends = point.expected_range(limit.metric)
    return ends is not None and not any(map(limit.shortfall, ends))


def _is_told_apart(winner: PointResults, other: PointResults, metric: str, comparisons: int) -> bool:
    """Whether the winner's lead is more than noise, and than any expected error."""
    pair = Pair(other, winner)
    if (change := pair.change(metric, comparisons)) is not None:
        return not change[0] <= 0 <= change[1]
    if pair.is_over_prompts(metric) or pair.has_prediction:
        return False
    lower, higher = sorted((winner, other), key=lambda point: point.mean(metric) or 0)
    top, bottom = _bounds(lower, metric).high, _bounds(higher, metric).low
    is_far = (higher.mean(metric) or 0) > (1 + RUN_TO_RUN) * (lower.mean(metric) or 0)
    return is_far and top is not None and bottom is not None and top < bottom


def _bounds(point: PointResults, metric: str) -> Bounds:
    """The means of its repeats' own bounds."""
    each = [
        _bounds_of_repeat(point, n, metric) for n, result in point.results.items() if metric in result.metrics
    ]
    sides = [bounds.low for bounds in each], [bounds.high for bounds in each]
    return Bounds(*(None if None in side else fmean(bound or 0 for bound in side) for side in sides))


def _requests_measured(point: PointResults, repeat: int) -> int:
    metrics = point.results[repeat].metrics
    count = metrics.get(CONVENTIONS.measured_requests) or metrics.get(CONVENTIONS.completed_requests)
    return int(count or len(point.requests(repeat)))


def _bounds_of_repeat(point: PointResults, repeat: int, metric: str) -> Bounds:
    result = point.results[repeat]
    value = result.metrics[metric]
    if metric in result.bounds:
        return result.bounds[metric]
    if (percent := percent_of(metric)) and _requests_measured(point, repeat) < samples_needed(percent):
        return Bounds()
    # A metric with no samples of its own is taken to be as uncertain as the latency.
    spread, latency = 0.0, CONVENTIONS.latency
    if (high := result.bounds.get(latency, Bounds()).high) and (mean := result.metrics[latency]):
        spread = abs(value) * (high / mean - 1)
    return Bounds(value - spread, value + spread)
