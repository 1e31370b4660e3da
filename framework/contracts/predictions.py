"""What sets a prediction apart from a measurement."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prediction:
    """Stored with a result that a simulation gave."""

    # How far a measurement is expected to lie from each metric, either way, as a share of the prediction.
    # A metric that is not listed has no known error.
    errors: dict[str, float] = field(default_factory=dict)
