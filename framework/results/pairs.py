"""Pairs the points of two sweeps, and works out how a metric differs within a pair."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from inferlab.contracts.errors import ConfigError
from inferlab.results.folder import PointResults, SweepResults
from inferlab.results.intervals import Ratio, difference, ratio

_LOWER_IS_BETTER = re.compile(
    r"_(ms|s|mb|gb)$|^duration$|^failed$|^retries$|^error_share$|joules|preemptions"
)
_HIGHER_IS_BETTER = re.compile(r"throughput|goodput|efficiency|_per_s$|hit_share|busy_share")


@dataclass(frozen=True)
class Pair:
    a: PointResults
    b: PointResults

    @property
    def label(self) -> str:
        return self.a.label if self.a.label == self.b.label else f"A: {self.a.label}, B: {self.b.label}"

    def shared(self, metrics: Sequence[str]) -> list[str]:
        return [metric for metric in metrics if self.a.values(metric) and self.b.values(metric)]

    def ratio(self, metric: str, comparisons: int) -> Ratio | None:
        return ratio(self.b.values(metric), self.a.values(metric), comparisons)

    def change(self, metric: str, comparisons: int) -> tuple[float, float] | None:
        """The interval of B less A, as a share of A. Any change from 0 is an infinite one."""
        if gain := self.ratio(metric, comparisons):
            return gain.interval and (gain.interval[0] - 1, gain.interval[1] - 1)
        if (interval := difference(self.b.values(metric), self.a.values(metric), comparisons)) is None:
            return None
        size = abs(self.a.mean(metric) or 0)
        low, high = (end / size if size else end and math.copysign(math.inf, end) for end in interval)
        return low, high

    def direction(self, metric: str) -> int:
        """1 if more is better, -1 if less is, and 0 if neither its plugin nor its name says."""
        for result in (*self.b.results.values(), *self.a.results.values()):
            if metric in result.better:
                return 1 if result.better[metric] == "higher" else -1
        return 1 if _HIGHER_IS_BETTER.search(metric) else -1 if _LOWER_IS_BETTER.search(metric) else 0


def pair_points(a: SweepResults, b: SweepResults) -> list[Pair]:
    """By the keys that both sweep. A lone point is set against each point of the other side."""
    keys = [key for key in a.swept_keys if key in b.swept_keys]
    lone = 1 in (len(a.points), len(b.points))
    pairs = [
        Pair(one, other)
        for one in a.points
        for other in b.points
        if len(a.points) == len(b.points) == 1
        or ((keys or lone) and all(one.swept.get(key) == other.swept.get(key) for key in keys))
    ]
    if not pairs:
        raise ConfigError(
            f"no point of A (sweeping {', '.join(a.swept_keys) or 'nothing'}) matches one of B "
            f"(sweeping {', '.join(b.swept_keys) or 'nothing'}). Name two points' folders instead."
        )
    return pairs
