"""Finds the highest request rate that stays within latency limits."""

import math
from collections.abc import Callable, Sequence

from inferlab.config.options import CapacityOptions
from inferlab.config.schema import suggestion
from inferlab.errors import ConfigError
from inferlab.results.folder import PointResults, show
from inferlab.results.table import figure

RATE = "load.rate"

Launch = Callable[[Sequence[Sequence[str]]], list[PointResults]]


def search_capacity(options: CapacityOptions, overrides: Sequence[str], launch: Launch) -> str:
    """Halve the range of rates, on a logarithmic scale, and say what was found."""
    low, high = options.min_rate, options.max_rate
    best = objection = None
    while True:
        rate = float(f"{math.sqrt(low * high):.4g}")
        (point,) = launch([[*overrides, f"{RATE}={rate}"]])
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
    for metric, limit in limits.items():
        value = point.mean(metric)
        if value is None:
            hint = suggestion(metric, point.metric_names)
            raise ConfigError(f"capacity.limits.{metric}: the points have no such metric.{hint}")
        if value > limit:
            return f"{metric} is {figure(value)}, over the limit of {limit:g}"
    if point.reasons:
        return f"the point is invalid ({', '.join(reason.code for reason in point.reasons)})"
    return None
