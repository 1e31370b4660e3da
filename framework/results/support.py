"""What a point's samples support: that it keeps a limit, or that it differs from another point."""

from statistics import fmean

from inferlab.config.options import Limit
from inferlab.contracts.metrics import CONVENTIONS
from inferlab.measure.bounds import Bounds, percent_of, samples_needed
from inferlab.results.folder import PointResults
from inferlab.results.pairs import Pair

RUN_TO_RUN = 0.2  # one load cannot show how much the next would differ, so this much is allowed for it


def keeps(point: PointResults, limit: Limit) -> bool:
    """A percentile keeps a limit only if its bound does. A few requests say nothing of a rare slow one."""
    if limit.shortfall(point.mean(limit.metric) or 0):
        return False
    if percent_of(limit.metric) is None:
        return True
    bounds = bounds_of_point(point, limit.metric)
    bound = bounds.low if limit.is_least else bounds.high
    return bound is not None and not limit.shortfall(bound)


def is_told_apart(winner: PointResults, other: PointResults, metric: str, comparisons: int) -> bool:
    """Whether the winner's lead is more than noise."""
    pair = Pair(other, winner)
    if (change := pair.change(metric, comparisons)) is not None:
        return not change[0] <= 0 <= change[1]
    if pair.is_over_prompts(metric):
        return False
    lower, higher = sorted((winner, other), key=lambda point: point.mean(metric) or 0)
    top, bottom = bounds_of_point(lower, metric).high, bounds_of_point(higher, metric).low
    is_far = (higher.mean(metric) or 0) > (1 + RUN_TO_RUN) * (lower.mean(metric) or 0)
    return is_far and top is not None and bottom is not None and top < bottom


def bounds_of_point(point: PointResults, metric: str) -> Bounds:
    """The means of its repeats' own bounds."""
    each = [_of_repeat(point, n, metric) for n, result in point.results.items() if metric in result.metrics]
    sides = [bounds.low for bounds in each], [bounds.high for bounds in each]
    return Bounds(*(None if None in side else fmean(bound or 0 for bound in side) for side in sides))


def requests_measured(point: PointResults, repeat: int) -> int:
    counts = map(
        point.results[repeat].metrics.get, (CONVENTIONS.measured_requests, CONVENTIONS.completed_requests)
    )
    return int(next(filter(None, counts), 0) or len(point.requests(repeat)))


def _of_repeat(point: PointResults, repeat: int, metric: str) -> Bounds:
    result = point.results[repeat]
    value = result.metrics[metric]
    if metric in result.bounds:
        return result.bounds[metric]
    if (percent := percent_of(metric)) and requests_measured(point, repeat) < samples_needed(percent):
        return Bounds()
    # A metric with no samples of its own is taken to be as uncertain as the latency.
    spread, latency = 0.0, CONVENTIONS.latency
    if (high := result.bounds.get(latency, Bounds()).high) and (mean := result.metrics[latency]):
        spread = abs(value) * (high / mean - 1)
    return Bounds(value - spread, value + spread)
