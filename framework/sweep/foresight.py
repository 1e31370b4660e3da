"""Refuses, before any load, a sweep whose question its metrics cannot answer."""

from collections.abc import Sequence

from inferlab.config.options import SweepOptions
from inferlab.config.registry import Registry
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.metrics import MetricPlugin, MetricSpec
from inferlab.contracts.specs import spec_of
from inferlab.measure.metering import specs_of
from inferlab.sweep.assignment import Assignment

Specs = dict[str, dict[str, MetricSpec]]  # by the plugin's name, and then the metric's


def check_question(options: SweepOptions, assignments: Sequence[Assignment], registry: Registry) -> None:
    _check_searches(options, assignments)
    if any(assignment.expected_metrics is None for assignment in assignments):
        return
    expected = {name for assignment in assignments for name in assignment.expected_metrics or ()}
    plugins = {name: metric for each in assignments for name, metric in each.point.metrics.items()}
    chosen = {name: spec_of(metric, MetricPlugin).specs() for name, metric in plugins.items()}
    for plugin, specs in chosen.items():
        agreement = {name for name, spec in specs.items() if spec.is_agreement}
        if agreement and not options.baseline and not expected & specs.keys():
            needs = next((spec.needs for spec in specs.values() if spec.needs), "references")
            raise ConfigError(
                f"metric={plugin} has nothing to hold the answers against. It needs {needs}, or the point "
                "to agree with in baseline.KEY=VALUE."
            )
        expected |= agreement if options.baseline else set()
    for name in options.pick.metrics:
        if name not in expected:
            offered = {o.name: specs_of(o.cls, {}) for o in registry.offers if o.kind == "metric"}
            hint = _hint(name, chosen, offered) or suggestion(name, expected)
            raise ConfigError(
                f"pick: no point will have the metric {name}."
                + (hint or f" They will have {', '.join(sorted(expected))}.")
            )


def _check_searches(options: SweepOptions, assignments: Sequence[Assignment]) -> None:
    """A search needs each point's metrics before it chooses the next."""
    late = {
        name for each in assignments for plugin in each.point.auditors.values() for name in plugin.specs()
    }
    searched = {f"capacity.limits.{name}": name for name in options.capacity.set_limits}
    searched |= {f"plan.limits.{name}": name for name in options.plan.set_limits}
    for key, name in (searched | {"objective": options.objective}).items():
        if name in late:
            raise ConfigError(
                f"{key}: no search can go by {name}, as that is scored only after the last load. Name it in "
                "pick, which chooses among the search's points."
            )


def _hint(name: str, chosen: Specs, offered: Specs) -> str | None:
    """What would give the metric."""
    for plugin, specs in (offered | chosen).items():
        if spec := specs.get(name):
            if spec.is_agreement:
                return f" It needs +metric={plugin} and a baseline."
            if plugin not in chosen:
                return f" Add +metric={plugin}."
            return f" It needs {spec.needs}." if spec.needs else None
        if like := next((spec for spec in specs.values() if spec.is_like(name)), None):
            return f" It needs +metric={plugin}, with that number in metric.{plugin}.{like.number_in}."
    return None
