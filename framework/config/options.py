"""The keys that steer a sweep and change no measurement."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, PositiveInt

from inferlab.contracts.errors import ConfigError
from inferlab.contracts.metrics import CONVENTIONS
from inferlab.contracts.options import NonNegative, Positive
from inferlab.measure.bounds import percent_of
from inferlab.measure.point import Question

DEFAULT_URI = "sqlite:///outputs/mlflow.db"


@dataclass(frozen=True)
class TrackingOptions:
    """Where in MLflow a sweep is logged."""

    uri: str | None = f"${{oc.env:MLFLOW_TRACKING_URI,{DEFAULT_URI}}}"
    """The MLflow store to log to. Null turns MLflow off, and then it need not be installed."""
    experiment: str | None = None
    """The MLflow experiment to log to. Null takes the name of the experiment that is run."""
    run_name: str | None = None
    """The name of the sweep's parent run. Null takes the name of the sweep's folder."""
    tags: dict[str, str] = field(default_factory=dict)
    """Tags for the parent run and for the child run of every point."""


class _Limited:
    limits: dict[str, float | None]

    @property
    def set_limits(self) -> dict[str, float]:
        return {metric: limit for metric, limit in self.limits.items() if limit is not None}


@dataclass(frozen=True)
class CapacityOptions(_Limited):
    """A search for the highest `load.rate` or `load.concurrency` within `limits`. No limits, no search."""

    limits: dict[str, float | None] = field(default_factory=dict)
    """The most that each metric may be, by its name. Any limit starts a search, and null removes one."""
    min_rate: Positive = 0.25
    """The lowest rate to search, in requests or sessions per second."""
    max_rate: Positive = 256.0
    """The highest rate to search, in requests or sessions per second."""
    tolerance: Annotated[float, Field(ge=0.01)] = 0.1
    """The search stops when a load that fails is at most this share above one that passes."""
    over: Literal["rate", "concurrency"] = "rate"
    """The `load` key to search: `rate`, or `concurrency` for the number of users."""
    min_concurrency: PositiveInt = 1
    """The fewest users to search."""
    max_concurrency: PositiveInt = 1024
    """The most users to search."""

    def __post_init__(self) -> None:
        if self.min_rate >= self.max_rate:
            raise ConfigError("capacity.min_rate must be below capacity.max_rate")
        if self.min_concurrency > self.max_concurrency:
            raise ConfigError("capacity.min_concurrency must not be above capacity.max_concurrency")


@dataclass(frozen=True)
class PlanOptions(_Limited):
    """How many replicas keep `limits` under the traffic, and what they cost. Any key here starts a plan."""

    limits: dict[str, NonNegative | None] = field(default_factory=dict)
    """The most that each metric may be in any window, by its name. Null removes a limit."""
    usd_per_hour: NonNegative | None = None
    """The price of one replica for an hour, in USD. Null takes the cost metric's, or else gives no cost."""
    spare: Annotated[int, Field(ge=0, le=256)] = 0
    """How many replicas to add to those that the limits need, for failures and upgrades."""
    window_s: Annotated[Positive, Field(ge=1)] = 300.0
    """The limits must hold for the requests of any stretch of so many seconds."""
    profile: str | None = None
    """The folder in which `inferlab probe` left a profile of the server. With null, the plan probes it."""
    confirm: bool = True
    """Whether the busiest replica's worst window is replayed on the real server, to confirm the answer."""
    max_replicas: Annotated[int, Field(ge=1, le=256)] = 256
    """The most replicas to try."""

    @property
    def is_asked(self) -> bool:
        return self != PlanOptions()


@dataclass(frozen=True)
class PickOptions:
    """Which point to ship: the best in one metric, among the valid ones that keep within limits on others."""

    lowest: str | None = None
    """Pick the point with the lowest value of this metric. Set this or `pick.highest`, or neither."""
    highest: str | None = None
    """Pick the point with the highest value of this metric. Set this or `pick.lowest`, or neither."""
    at_least: dict[str, FiniteFloat | None] = field(default_factory=dict)
    """The least that each metric may be in the picked point, by its name. Null removes a limit."""
    at_most: dict[str, FiniteFloat | None] = field(default_factory=dict)
    """The most that each metric may be in the picked point, by its name. Null removes a limit."""
    as_good_as_best: str | None = None
    """Pick only among the points that the data cannot tell from the best one in this metric."""

    def __post_init__(self) -> None:
        if self.lowest and self.highest:
            raise ConfigError("pick.lowest and pick.highest both say what wins: set one of them to null")
        if (self.limits or self.as_good_as_best) and not self.objective:
            raise ConfigError(
                "pick has limits, and nothing to minimize or maximize within them. "
                f"Add pick.lowest={CONVENTIONS.latency}, or another metric in pick.lowest or pick.highest."
            )

    @property
    def objective(self) -> str | None:
        return self.lowest or self.highest

    @property
    def limits(self) -> list["Limit"]:
        sides = ((self.at_least, True), (self.at_most, False))
        return [
            Limit(metric, value, is_least)
            for given, is_least in sides
            for metric, value in given.items()
            if value is not None
        ]

    @property
    def metrics(self) -> list[str]:
        """Those that it names, the objective first."""
        names = [self.objective, self.as_good_as_best, *(limit.metric for limit in self.limits)]
        return list(dict.fromkeys(filter(None, names)))


@dataclass(frozen=True)
class Limit:
    metric: str
    value: float
    is_least: bool

    def shortfall(self, measured: float) -> float:
        """By what share of the limit a measured value misses it, or 0."""
        if math.isclose(measured, self.value):  # a mean of shares is rounded
            return 0.0
        missed = self.value - measured if self.is_least else measured - self.value
        return max(0.0, missed) / (abs(self.value) or 1)


@dataclass(frozen=True)
class SweepOptions:
    """What holds for all points alike."""

    output_dir: str | None = None
    """The folder for the results; an earlier sweep's resumes it. Null is `outputs/<experiment>/<time>`."""
    repeats: PositiveInt = 1
    """How many times each point is measured. With two or more, the table shows 95% intervals."""
    interleave: bool = False
    """Whether points of different engines take turns too, each on a newly started engine."""
    strict: bool = False
    """Whether an invalid point makes the exit status 1, as a failed one always does."""
    objective: str = CONVENTIONS.latency
    """The metric that a sweeper such as Optuna's minimizes or maximizes."""
    cases: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """Named sets of overrides, which are crossed with the grid. Any text is a name.

    On the command line, `cases.NAME.KEY=VALUE` defines one, and `case=a,b` runs only those.
    """
    baseline: dict[str, Any] | None = None
    """The swept values of the point that speed-up and agreement are measured against. Null is none."""
    columns: list[str] = field(default_factory=list)
    """More metrics to show in the table and the report."""
    pick: PickOptions = field(default_factory=PickOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    plan: PlanOptions = field(default_factory=PlanOptions)
    tracking: TrackingOptions = field(default_factory=TrackingOptions)

    def with_one_search(self) -> "SweepOptions":
        """A plan takes the limits of a capacity search for its own, unless it sets the same metrics."""
        if not self.plan.is_asked:
            return self
        plan = replace(self.plan, limits=self.plan.limits | self.capacity.set_limits | self.plan.set_limits)
        return replace(self, plan=plan, capacity=CapacityOptions())

    @property
    def metrics(self) -> list[str]:
        """Those that its limits, columns, pick and objective name."""
        limited = [*self.capacity.set_limits, *self.plan.set_limits]
        return [*limited, *self.columns, *self.pick.metrics, self.objective]

    @property
    def question(self) -> Question:
        limits = self.capacity.set_limits
        for metric in [*limits, *(limit.metric for limit in self.pick.limits)]:
            if metric.startswith("p100_"):
                raise ConfigError(
                    f"no load can show that {metric} keeps a limit, as a longer one may have a higher one. "
                    "Limit a percentile such as p99.9."
                )
        percents = filter(None, map(percent_of, [*limits, *self.pick.metrics]))
        return Question(max((max(percent, 100 - percent) for percent in percents), default=None), limits)


SWEEP_KEYS = tuple(option.name for option in fields(SweepOptions))


def is_sweep_key(key: str) -> bool:
    return key.partition(".")[0] in SWEEP_KEYS
