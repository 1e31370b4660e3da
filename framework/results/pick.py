"""Which point to ship, and the sentence that says why."""

from dataclasses import dataclass

from inferlab.config.options import Limit, PickOptions
from inferlab.config.schema import suggestion
from inferlab.results.folder import PointResults, SweepResults
from inferlab.results.pairs import Pair
from inferlab.results.wording import figure, with_unit, words


@dataclass(frozen=True)
class Pick:
    point: PointResults | None  # None if none qualifies
    sentence: str


def pick_point(sweep: SweepResults) -> Pick | None:
    """None if the sweep asks for no pick."""
    options = sweep.index.pick
    if not (objective := options.objective):
        return None
    valid = [point for point in sweep.points if point.status == "valid"]
    candidates = [point for point in valid if all(map(point.values, options.metrics))]
    if not candidates:
        return Pick(None, _why_none(sweep, valid))
    ranked = _ranked([p for p in candidates if not _shortfall(p, options)], objective, bool(options.lowest))
    limits = " and ".join(map(limit_text, options.limits))
    others = len(sweep.points) - len(candidates)
    left_out = f" ({others} left out, as not valid or lacking a figure)" if others else ""
    if not ranked:
        nearest = min(candidates, key=lambda point: _shortfall(point, options))
        has = " and ".join(
            f"{words(each.metric)} of {_mean(nearest, each.metric)}" for each in options.limits
        )
        return Pick(
            None, f"No valid point has {limits}{left_out}: the nearest is {nearest.label}, with {has}."
        )

    winner, within = ranked[0], f" with {limits}" * bool(limits) + left_out
    if len(ranked) == 1:
        has = " and ".join(f"{words(metric)} of {_mean(winner, metric)}" for metric in options.metrics)
        reason = f"it is the only valid point{within}, and has {has}"
    else:
        lead = _lead(ranked, objective, bool(options.lowest))
        reason = f"of the {len(ranked)} valid points{within}, it has {lead}"
    return Pick(winner, f"Pick {winner.label}: {reason}{_doubts(winner, options.limits)}.")


def fastest(sweep: SweepResults) -> str | None:
    """What a report opens with where nothing is picked."""
    metric = "mean_e2el_ms"
    ranked = _ranked([p for p in sweep.points if p.status == "valid" and p.values(metric)], metric, True)
    if len(ranked) > 1:
        return f"Of the {len(ranked)} valid points, {ranked[0].label} has {_lead(ranked, metric, True)}."
    if not ranked:
        return None
    shown = [name for name in (metric, "request_throughput") if ranked[0].values(name)]
    has = " and ".join(f"{words(name)} of {_mean(ranked[0], name)}" for name in shown)
    return f"The only valid point{f', {ranked[0].label},' * bool(ranked[0].swept)} has {has}."


def limit_text(limit: Limit) -> str:
    bound = with_unit(f"{limit.value:,.12g}", limit.metric)
    return f"{words(limit.metric)} of at {'least' if limit.is_least else 'most'} {bound}"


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
        gap = f"{with_unit(figure(abs(best - next_best)), metric)} {side}"
    pair = Pair(second, winner)
    if (change := pair.change(metric, 1)) is None and not pair.is_over_prompts(metric):
        surety = "but one repeat cannot tell them apart (set repeats=3)"
    elif change is None or change[0] <= 0 <= change[1]:
        surety = "but the data cannot tell them apart"
    else:
        surety = "and the data can tell them apart"
    return (
        f"the {'lowest' if is_lowest else 'highest'} {words(metric)}, {_mean(winner, metric)}, {gap} the "
        f"runner-up ({second.label}), {surety}"
    )


def _doubts(winner: PointResults, limits: list[Limit]) -> str:
    doubts = []
    for limit in limits:
        mean, spread = winner.mean(limit.metric) or 0, winner.margin(limit.metric) or 0
        if limit.shortfall(mean - spread if limit.is_least else mean + spread):
            amount = with_unit(f"{figure(mean, mean)} ±{figure(spread, mean)}", limit.metric)
            doubts.append(f"its {words(limit.metric)}, {amount}, may yet miss the limit")
    if winner.warnings:
        doubts.append(f"it has a warning ({', '.join(warning.code for warning in winner.warnings)})")
    return "".join(f"; {doubt}" for doubt in doubts)


def _why_none(sweep: SweepResults, valid: list[PointResults]) -> str:
    if not valid:
        return "Nothing is picked, as no point is valid."
    measured = {name for point in valid for name in point.metric_names}
    for metric in sweep.index.pick.metrics:
        if metric not in measured:
            return f"Nothing is picked, as no valid point has {metric}.{suggestion(metric, measured)}"
    return f"Nothing is picked, as no valid point has all of {', '.join(sweep.index.pick.metrics)}."


def _shortfall(point: PointResults, options: PickOptions) -> float:
    return sum(limit.shortfall(point.mean(limit.metric) or 0) for limit in options.limits)


def _mean(point: PointResults, metric: str) -> str:
    return with_unit(figure(point.mean(metric)), metric)
