"""What a plan answered, as sweep.json holds it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal[
    "confirmed",  # the server did as predicted, and kept every limit
    "agreed",  # it did as predicted, but this one replica was over a limit that the whole fleet keeps
    "unconfirmed",  # there was no valid replay on the server
    "disagreed",  # with this and the next two, there is no number
    "unpredictable",
    "unreachable",
]


@dataclass(frozen=True)
class Figures:
    """One metric of the replay that confirms a plan."""

    predicted: float
    error: float | None  # of the prediction, as a share, if it is known
    measured: float


@dataclass(frozen=True)
class Confirmation:
    figures: dict[str, Figures]
    predicted: str  # these two name points' folders in the sweep's
    measured: str


@dataclass(frozen=True, kw_only=True)
class PlanAnswer:
    status: Status
    swept: dict[str, Any]  # what sets it apart from the sweep's other plans
    limits: dict[str, float]
    window_s: float
    routing: str
    profile: str
    needed: int | None = None  # the fewest replicas that keep the limits
    spare: int = 0
    replicas: int | None = None  # both together
    monthly_usd: float | None = None
    headroom: float | None = None  # the share of more traffic that the needed replicas take
    prediction: str | None = None  # the folder of the point with the needed replicas
    confirmations: list[Confirmation] = field(default_factory=list)  # a second follows a new fit

    @property
    def numbers(self) -> dict[str, float]:
        """By the names that MLflow shows."""
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        for metric, figures in self.confirmations[-1].figures.items() if self.confirmations else ():
            numbers |= {f"predicted.{metric}": figures.predicted, f"measured.{metric}": figures.measured}
        return {f"plan.{name}": value for name, value in numbers.items()}


def worst(metric: str) -> str:
    """The name of a metric's value in the window where it is highest."""
    return f"worst_{metric}"
