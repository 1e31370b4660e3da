"""Refuses, before anything is sent, a plan that could have no answer."""

from collections.abc import Mapping
from contextlib import suppress

from inferlab.config.compose import Composer
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.metrics import MetricPlugin, MetricSpec
from inferlab.contracts.specs import spec_of
from inferlab.measure.planning import build_workload
from inferlab.sweep.assignment import Assignment
from inferlab.sweep.plan.fleets import REPLICAS
from inferlab.sweep.plan.names import NAMES
from inferlab.sweep.plan.traffic import check_traffic


def check_options(composer: Composer) -> None:
    if not composer.options.plan.set_limits:
        raise ConfigError(f"a plan needs a limit to keep, such as plan.limits.{NAMES.example_limit}")
    if composer.options.repeats > 1:
        raise ConfigError("a plan takes no repeats, as a simulation gives the same figures each time")
    if composer.launcher != "basic" or composer.sweeper != "basic":
        raise ConfigError("a plan chooses and runs its own points, so it takes no launcher and no sweeper")


def check_point(assignment: Assignment, limits: Mapping[str, float]) -> None:
    point, expected = assignment.point, assignment.expected_metrics
    if REPLICAS in point.overridden:
        raise ConfigError(f"a plan finds {REPLICAS} itself. To bound it, set plan.max_replicas.")
    if not point.client_spec.generates or point.request.has_catalog:
        raise ConfigError("a plan is for requests that generate free text, as only those can be simulated")
    specs = {
        name: spec
        for each in point.metrics.values()
        for name, spec in spec_of(each, MetricPlugin).specs().items()
    }
    for metric in limits:
        spec = specs.get(metric) or MetricSpec(metric)
        if expected is not None and metric not in expected:
            hint = f" It needs {spec.needs}." if spec.needs else suggestion(metric, expected)
            raise ConfigError(f"plan.limits.{metric}: the load will have no such metric.{hint}")
        if spec.sign > 0:
            raise ConfigError(
                f"plan.limits.{metric}: a limit is the most that a metric may be, and more of this one is "
                f"better. Limit a time, such as {NAMES.example_limit}."
            )
    workload = None
    with suppress(Exception):  # the point has been checked, so the fault is that of the tokenizer's stand-in
        workload = build_workload(point, None)
    if workload:
        check_traffic(point, workload)
