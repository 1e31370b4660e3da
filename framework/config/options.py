"""The keys that steer a sweep and change no measurement."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import Positive

DEFAULT_URI = "sqlite:///outputs/mlflow.db"


@dataclass(frozen=True)
class TrackingOptions:
    """Where in MLflow a sweep is logged."""

    uri: str | None = f"${{oc.env:MLFLOW_TRACKING_URI,{DEFAULT_URI}}}"  # None: nowhere
    experiment: str | None = None  # None: the experiment's name
    run_name: str | None = None  # None: the name of the sweep's folder
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CapacityOptions:
    """A search for the highest `load.rate` or `load.concurrency` within `limits`. No limits, no search."""

    limits: dict[str, float | None] = field(default_factory=dict)  # the most that a metric may be
    min_rate: Positive = 0.25
    max_rate: Positive = 256.0
    # Stop when a load that fails is at most this share above one that passes.
    tolerance: Annotated[float, Field(ge=0.01)] = 0.1
    over: Literal["rate", "concurrency"] = "rate"
    min_concurrency: PositiveInt = 1
    max_concurrency: PositiveInt = 1024

    def __post_init__(self) -> None:
        if self.min_rate >= self.max_rate:
            raise ConfigError("capacity.min_rate must be below capacity.max_rate")
        if self.min_concurrency > self.max_concurrency:
            raise ConfigError("capacity.min_concurrency must not be above capacity.max_concurrency")

    @property
    def set_limits(self) -> dict[str, float]:
        return {metric: limit for metric, limit in self.limits.items() if limit is not None}


@dataclass(frozen=True)
class SweepOptions:
    """What holds for all points alike."""

    output_dir: str | None = None  # None: outputs/<experiment>/<time>
    repeats: PositiveInt = 1
    interleave: bool = False  # points of different engines take turns too, each on a newly started one
    strict: bool = False
    objective: str = "mean_e2el_ms"
    cases: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    baseline: dict[str, Any] | None = None
    columns: list[str] = field(default_factory=list)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    tracking: TrackingOptions = field(default_factory=TrackingOptions)


SWEEP_KEYS = tuple(option.name for option in fields(SweepOptions))
