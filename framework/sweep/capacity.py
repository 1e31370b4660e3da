"""Finds the highest rate, or the most users, that stay within latency limits."""

import math
from collections.abc import Callable, Sequence

from inferlab.config.options import CapacityOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.measure.verdict.trends import queue_growth
from inferlab.results.folder import PointResults, show
from inferlab.results.wording import figure

LIKELY_GROWTH = 0.5

MeasureBatch = Callable[[Sequence[Sequence[str]]], list[PointResults]]


def search_capacity(options: CapacityOptions, overrides: Sequence[str], measure: MeasureBatch) -> str:
    """Halve the range of loads, on a logarithmic scale, and say what was found."""
    over, key = options.over, f"load.{options.over}"
    # Users are whole, so their range's own ends can be tried too.
    low, high = (
        (options.min_rate, options.max_rate)
        if over == "rate"
        else (options.min_concurrency - 0.5, options.max_concurrency + 0.5)
    )
    best = objection = None
    is_untested = False  # whether the lowest load that did not pass only failed to be reached
    while not (best or objection) or not _is_narrow(low, high, options):
        middle = math.sqrt(low * high)
        load = float(f"{middle:.4g}") if over == "rate" else max(math.floor(low) + 1, math.floor(middle))
        (point,) = measure([[*overrides, f"{key}={load}"]])
        others = " ".join(f"{name}={show(value)}" for name, value in point.swept.items() if name != key)
        subject = f"Capacity with {others}" if others else "Capacity"
        if not point.results and not best and not objection:
            return f"{subject}: unknown, as the first point failed."
        fault = _objection(point, options)
        if reason := fault or _unreached(point, options):
            high, objection, is_untested = load, reason, not fault
        else:
            low, best = load, point
    unit = "users" if over == "concurrency" else _rate_unit(best or point)
    if best is None and is_untested:
        return f"{subject}: unknown. At {high:g} {unit}, {objection}."
    if best is None:
        return f"{subject}: below {high:g} {unit}, where {objection}." + f" Lower capacity.min_{over}." * (
            high != 1
        )
    served = best.mean("request_throughput")
    found = f"{low:g} {unit}" + (
        f" ({figure(served)} {'requests/s ' * (unit != 'requests/s')}served)" if served else ""
    )
    if objection is None:
        return f"{subject}: at least {found}. Raise capacity.max_{over}."
    return f"{subject}: {'at least ' * is_untested}{found}. At {high:g}, {objection}."


def _is_narrow(low: float, high: float, options: CapacityOptions) -> bool:
    return high / low <= 1 + options.tolerance or (
        options.over == "concurrency" and math.floor(low) + 1 >= high
    )


def _objection(point: PointResults, options: CapacityOptions) -> str | None:
    """Why this load is too high, if it is."""
    limits = options.set_limits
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
    if options.over == "concurrency":
        return None
    if any(warning.code == "slot_wait" for warning in point.warnings):
        return "requests waited for a slot (load.concurrency), which the limits do not see"
    return next(filter(None, (_growth(point, repeat) for repeat in point.results)), None)


def _unreached(point: PointResults, options: CapacityOptions) -> str | None:
    """Users who were never there at once prove nothing. Plain requests offer their rate from the first."""
    if options.over == "rate" and _rate_unit(point) == "requests/s":
        return None
    return next((warning.message for warning in point.warnings if warning.code == "load_not_reached"), None)


def _rate_unit(point: PointResults) -> str:
    return "requests/s" if point.mean("sessions_completed") is None else "sessions/s"


def _growth(point: PointResults, repeat: int) -> str | None:
    """A rate within the limits only because the load ended in time is too high. Here a doubt is enough."""
    growth = queue_growth(point.requests(repeat))
    if growth and growth.size > LIKELY_GROWTH:
        rates = f"{growth.offered_per_s:.3g} {_rate_unit(point)} offered, {growth.served_per_s:.3g} served"
        return f"the queue grew ({rates})"
    if growth and growth.backlog > 3 * LIKELY_GROWTH:
        return "the backlog was still growing when the load ended (a longer one may settle)"
    return None
