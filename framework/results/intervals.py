"""Confidence intervals.

For speed a repeat is the unit, as the requests of one share its luck. For quality a prompt is, as a repeat
asks the same ones again.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from inferlab.measure.bounds import RISK, t_quantile


@dataclass(frozen=True)
class Ratio:
    """How many times one mean is another. It has no interval without two repeats on each side."""

    value: float
    interval: tuple[float, float] | None

    @property
    def error(self) -> float | None:
        """How far the interval reaches from it, as a share."""
        return max(abs(end / self.value - 1) for end in self.interval) if self.interval else None


def margin(values: Sequence[float], risk: float = RISK) -> float | None:
    """Half the width of the 95% interval of the mean."""
    if len(values) < 2:
        return None
    return t_quantile(len(values) - 1, risk / 2) * statistics.stdev(values) / math.sqrt(len(values))


def margin_over_prompts(scores: Sequence[float]) -> float | None:
    """Scores of right and wrong get two more of each (Agresti and Coull), or 20 of 20 would seem certain."""
    return margin([*scores, 0, 0, 1, 1] if len(scores) > 1 and set(scores) <= {0, 1} else scores)


def paired_difference(differences: Sequence[float], comparisons: int = 1) -> tuple[float, float] | None:
    """The interval of the mean of each prompt's difference between two points.

    It is Student's, with the largest difference added once each way (after Bonett and Price). Otherwise
    four prompts that alone differ, and all one way, would pass for proof, which chance gives once in eight.
    """
    if len(differences) < 2:
        return None
    largest = max(map(abs, differences))
    padded = [*differences, largest, -largest]
    middle, spread = statistics.fmean(padded), margin(padded, RISK / comparisons) or 0.0
    return middle - spread, middle + spread


def ratio(above: Sequence[float], below: Sequence[float], comparisons: int = 1) -> Ratio | None:
    """The ratio of two means, or None unless both are positive.

    The interval is Welch's, on the ratio's logarithm. Bonferroni's correction widens it so that
    `comparisons` such intervals all hold at once with 95% confidence.
    """
    sides = (above, below)
    if not all(side and statistics.fmean(side) > 0 for side in sides):
        return None
    value = statistics.fmean(above) / statistics.fmean(below)
    if min(map(len, sides)) < 2:
        return Ratio(value, None)
    variances = [statistics.variance(side) / len(side) / statistics.fmean(side) ** 2 for side in sides]
    factor = math.exp(min(_welch_margin(variances, sides, comparisons), 700))  # e to the 710 is no float
    return Ratio(value, (value / factor, value * factor))


def difference(
    one: Sequence[float], other: Sequence[float], comparisons: int = 1
) -> tuple[float, float] | None:
    """The interval of one mean less the other, for where they have no ratio."""
    sides = (one, other)
    if min(map(len, sides)) < 2:
        return None
    value = statistics.fmean(one) - statistics.fmean(other)
    spread = _welch_margin([statistics.variance(side) / len(side) for side in sides], sides, comparisons)
    return value - spread, value + spread


def _welch_margin(variances: list[float], sides: Sequence[Sequence[float]], comparisons: int) -> float:
    """`variances` are those of the sides' means."""
    if not any(variances):
        return 0.0
    freedom = sum(variances) ** 2 / sum(
        v**2 / (len(side) - 1) for v, side in zip(variances, sides, strict=True)
    )
    return t_quantile(freedom, RISK / 2 / comparisons) * math.sqrt(sum(variances))
