"""Finds the highest request rate that stays within latency limits."""

import math
from collections.abc import Callable, Sequence

from inferlab.config.options import CapacityOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.measure.verdict.trends import queue_growth
from inferlab.results.folder import PointResults, show
from inferlab.results.table import figure

RATE = "load.rate"
LIKELY_GROWTH = 0.5

MeasureBatch = Callable[[Sequence[Sequence[str]]], list[PointResults]]


def search_capacity(options: CapacityOptions, overrides: Sequence[str], measure: MeasureBatch) -> str:
    """Halve the range of rates, on a logarithmic scale, and say what was found."""
    low, high = options.min_rate, options.max_rate
    best = objection = None
    while True:
        rate = float(f"{math.sqrt(low * high):.4g}")
        (point,) = measure([[*overrides, f"{RATE}={rate}"]])
        others = " ".join(f"{key}={show(value)}" for key, value in point.swept.items() if key != RATE)
        subject = f"Capacity with {others}" if others else "Capacity"
        if not point.results and not best and not objection:
            return f"{subject}: unknown, as the first point failed."
        if reason := _objection(point, options.set_limits):
            high, objection = rate, reason
        else:
            low, best = rate, point
        if high / low <= 1 + options.tolerance:
            break
    if best is None:
        return f"{subject}: below {high:g} requests/s, where {objection}. Lower capacity.min_rate."
    served = best.mean("request_throughput")
    found = f"{low:g} requests/s" + (f" ({figure(served)} served)" if served else "")
    if objection is None:
        return f"{subject}: at least {found}. Raise capacity.max_rate."
    return f"{subject}: {found}. At {high:g}, {objection}."


def _objection(point: PointResults, limits: dict[str, float]) -> str | None:
    """Why this rate is too high, if it is."""
    if point.failures:
        return "the point failed"
    values = {metric: point.mean(metric) for metric in limits}
    for metric, value in values.items():
        if value is not None and value > limits[metric]:
            return f"{metric} is {figure(value)}, over the limit of {limits[metric]:g}"
    if point.reasons:
        return f"the point is invalid ({', '.join(reason.code for reason in point.reasons)})"
    for metric, value in values.items():
        if value is None:
            hint = suggestion(metric, point.metric_names)
            causes = "".join(f" {warning.code}: {warning.message}." for warning in point.warnings)
            raise ConfigError(f"capacity.limits.{metric}: the points have no such metric.{causes or hint}")
    if any(warning.code == "slot_wait" for warning in point.warnings):
        return "requests waited for a slot (load.concurrency), which the limits do not see"
    return next(filter(None, (_growth(point, repeat) for repeat in point.results)), None)


def _growth(point: PointResults, repeat: int) -> str | None:
    """A rate within the limits only because the load ended in time is too high. Here a doubt is enough."""
    growth = queue_growth(point.requests(repeat))
    if growth and growth.size > LIKELY_GROWTH:
        rates = f"{growth.offered_per_s:.3g} requests/s offered, {growth.served_per_s:.3g} served"
        return f"the queue grew ({rates})"
    if growth and growth.backlog > 3 * LIKELY_GROWTH:
        return "the backlog was still growing when the load ended (a longer one may settle)"
    return None
