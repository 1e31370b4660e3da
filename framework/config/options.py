"""The keys that steer a sweep and change no measurement."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from inferlab.errors import ConfigError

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
    """A search for the highest `load.rate` that stays within `limits`. No limits, no search."""

    limits: dict[str, float | None] = field(default_factory=dict)  # the most that a metric may be
    min_rate: float = 0.25
    max_rate: float = 256.0
    tolerance: float = 0.1  # stop when a rate that fails is at most this share above one that passes

    def __post_init__(self) -> None:
        if not 0 < self.min_rate < self.max_rate < math.inf:
            raise ConfigError("capacity.min_rate must be above 0 and below capacity.max_rate")
        if not self.tolerance >= 0.01:
            raise ConfigError(f"capacity.tolerance must be 0.01 or more, not {self.tolerance}")

    @property
    def set_limits(self) -> dict[str, float]:
        return {metric: limit for metric, limit in self.limits.items() if limit is not None}


@dataclass(frozen=True)
class SweepOptions:
    """What holds for all points alike."""

    output_dir: str | None = None  # None: outputs/<experiment>/<time>
    repeats: int = 1
    interleave: bool = False  # points of different engines take turns too, each on a newly started one
    strict: bool = False
    objective: str = "mean_e2el_ms"
    cases: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    baseline: dict[str, Any] | None = None
    columns: list[str] = field(default_factory=list)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    tracking: TrackingOptions = field(default_factory=TrackingOptions)

    def __post_init__(self) -> None:
        if self.repeats < 1:
            raise ConfigError(f"repeats must be 1 or more, not {self.repeats}")


SWEEP_KEYS = tuple(option.name for option in fields(SweepOptions))
