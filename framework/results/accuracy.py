"""How far a prediction was from a measurement, beside how far it was expected to be."""

import math
import re
from dataclasses import dataclass

from inferlab.contracts.metrics import CONVENTIONS
from inferlab.results.pairs import Pair


@dataclass(frozen=True)
class Accuracy:
    """Of one metric. The percentages are of the measurement, and positive if the prediction is higher."""

    error_percent: float | None  # None if only the measurement is 0
    # The least and the most error that the expected one allows. That is a share of the prediction, so the
    # two are not quite of one size, and from 100% on there is no most.
    expected_percent: tuple[float, float | None] | None
    is_within: bool | None  # None if no error is known to be expected


def accuracy(pair: Pair, metric: str) -> Accuracy:
    prediction, measurement = (pair.a, pair.b) if pair.a.is_predicted else (pair.b, pair.a)
    predicted, measured = prediction.mean(metric) or 0, measurement.mean(metric) or 0
    error = 100 * (predicted - measured) / abs(measured) if measured else None if predicted else 0.0
    if (share := prediction.expected_error(metric)) is None:
        return Accuracy(error, None, None)
    allowed = 100 * (1 / (1 + share) - 1), 100 * (1 / (1 - share) - 1) if share < 1 else None
    gap, most = abs(predicted - measured), share * abs(predicted)
    return Accuracy(error, allowed, gap <= most or math.isclose(gap, most, abs_tol=1e-9))


def usual_metrics(pair: Pair) -> list[str]:
    """What a prediction is checked by: the throughputs, and the mean latencies with all their percentiles."""
    usual = [CONVENTIONS.request_rate, CONVENTIONS.token_rate, *CONVENTIONS.gated, CONVENTIONS.token_time]
    return [*usual, *(name for name in pair.a.metric_names if re.sub(r"^p[\d.]+_", "mean_", name) in usual)]
