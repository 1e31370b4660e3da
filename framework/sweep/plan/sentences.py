"""A plan's answer, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inferlab.results.measured import PointResults
from inferlab.results.plans import PlanAnswer, Status, worst
from inferlab.results.table import mean_text
from inferlab.results.wording import heading, show
from inferlab.sweep.plan.confirming import Comparison
from inferlab.sweep.plan.fleets import Fleets
from inferlab.sweep.plan.names import NAMES
from inferlab.sweep.plan.search import MOST_TIMES

OUTSIDE_PROFILE = "outside_profile"


@dataclass(frozen=True)
class Conclusion:
    status: Status
    why: str = ""
    needed: int | None = None


def in_words(
    answer: PlanAnswer, conclusion: Conclusion, fleets: Fleets | None, comparisons: Sequence[Comparison]
) -> list[str]:
    """A paragraph each, the answer first."""
    why = conclusion.why.rstrip(".")
    if fleets and answer.needed:
        first, *rest = _need(answer), *_grounds(answer, answer.needed, fleets)
        rest += [*_earlier_replays(comparisons), _confirmation(answer, why, comparisons)]
        rest += _warnings(answer, answer.needed, fleets)
    else:
        first = (
            _unreachable(answer, fleets) if fleets and answer.status == "unreachable" else _unpredictable(why)
        )
        rest = [f"Replayed {comparison.in_words()}" for comparison in comparisons if comparison.figures]
    whose = " ".join(f"{key}={show(value)}" for key, value in answer.swept.items())
    return [f"With {whose}, {first}" if whose else heading(first), *rest]


def replicas_in_words(count: int) -> str:
    return f"{count} replica{'s' * (count != 1)}"


def _need(answer: PlanAnswer) -> str:
    need = f"you need {replicas_in_words(answer.replicas or 0)}"
    need += f" ({answer.needed} and {answer.spare} spare)" * bool(answer.spare)
    if answer.monthly_usd is None:
        return f"{need}. For the cost, set {NAMES.price_keys[0]} to a replica's price."
    return f"{need}, at {answer.monthly_usd:,.{0 if answer.monthly_usd >= 100 else 2}f} USD a month."


def _grounds(answer: PlanAnswer, needed: int, fleets: Fleets) -> Iterator[str]:
    point = fleets.results[needed]
    figures = (
        f"{metric} {mean_text(point, worst(metric))} (limit {limit:g})"
        for metric, limit in answer.limits.items()
    )
    fewer = fleets.decision(needed - 1).reason if needed > 1 else ""
    yield (
        f"Predicted for {replicas_in_words(needed)} with load.routing={answer.routing}, in the worst "
        f"{answer.window_s:g} s: {', '.join(figures)}." + f" With {needed - 1}, {fewer}." * bool(fewer)
    )
    headroom, more = answer.headroom or 0, "users" if fleets.traffic.arrivals == "users" else "traffic"
    amount = (
        f"{'at least' if headroom >= MOST_TIMES - 1 else 'about'} {headroom:.0%}"
        if headroom
        else "hardly any"
    )
    yield f"Headroom: {replicas_in_words(needed)} can take {amount} more {more} within the limits."


def _earlier_replays(comparisons: Sequence[Comparison]) -> Iterator[str]:
    for comparison in comparisons[:-1]:
        yield f"The profile was fitted again after a first replay, of {comparison.in_words()}"


def _confirmation(answer: PlanAnswer, why: str, comparisons: Sequence[Comparison]) -> str:
    if answer.status == "unconfirmed":
        return f"This is a prediction alone, as {why}."
    last = comparisons[-1]
    if answer.status == "confirmed":
        return f"Confirmed on the server, with {last.in_words()}"
    replayed = f"The server did as predicted, within the error, with {last.in_words()}"
    if why:
        return f"{replayed} But {why}, and the answer is one more."
    return (
        f"{replayed} By itself that replica missed the limit on {' and '.join(last.missed)}. The limits "
        "are for the whole fleet's requests together, so add a replica if each must keep them alone."
    )


def _warnings(answer: PlanAnswer, needed: int, fleets: Fleets) -> Iterator[str]:
    point, more = fleets.results[needed], needed + max(1, answer.spare)
    if (decision := fleets.decision(more)).outcome != "sustained":
        yield f"warning: with {replicas_in_words(more)}, {decision.reason}. Try another load.routing."
    if any(point.expected_error(worst(metric)) is None for metric in answer.limits):
        yield "warning: the profile states no error for a limit, so the answer has no margin for one."
    for warning in (each for each in point.notes if each.code == OUTSIDE_PROFILE):
        yield f"warning: the answer lies outside the profile: {warning.message}."
    if (span_s := _span_s(point)) < answer.window_s * 0.95:
        yield f"note: the simulated traffic lasts only {span_s:,.0f} s, so all of it was one window."
    if fleets.traffic.is_repeated:
        yield "note: the dataset was repeated to fill the time, each time with prompts that were not cached."


def _span_s(point: PointResults) -> float:
    return float(max((row["sent_s"] for row in point.requests(0)), default=0))


def _unreachable(answer: PlanAnswer, fleets: Fleets) -> str:
    most = max(fleets.results)
    decision = fleets.decision(most)
    if decision.outcome == "invalid":
        return f"no number of replicas can meet the limits: {decision.reason}."
    sure = "is sure to meet" if decision.outcome == "near" else "meets"
    advice = "Raise plan.max_replicas" if most < decision.in_flight else "Loosen the limits"
    sticky = ", or try load.routing=sticky if prompts share prefixes" * (answer.routing != "sticky")
    why = f"with {most}, {decision.reason}. {advice}{sticky}."
    return f"no number of replicas up to {most} {sure} the limits: {why}"


def _unpredictable(why: str) -> str:
    return f"this server cannot be predicted, so there is no number of replicas: {why}."
