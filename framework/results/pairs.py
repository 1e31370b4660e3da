"""Pairs the points of two sweeps, and works out how a metric differs within a pair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from inferlab.contracts.errors import ConfigError
from inferlab.results import bootstrap
from inferlab.results.counterparts import counterparts
from inferlab.results.intervals import Ratio, difference, paired_difference, ratio
from inferlab.results.measured import PointResults, SweepResults, how_predicted, spec_among


@dataclass(frozen=True)
class Pair:
    a: PointResults
    b: PointResults

    @property
    def label(self) -> str:
        return self.a.label if self.a.label == self.b.label else f"A: {self.a.label}, B: {self.b.label}"

    @property
    def has_prediction(self) -> bool:
        return self.a.is_predicted or self.b.is_predicted

    @property
    def is_mixed(self) -> bool:
        """Whether one is a prediction and the other a measurement."""
        return bool(self.a.results and self.b.results) and self.a.is_predicted != self.b.is_predicted

    @property
    def judgements(self) -> list[str]:
        return list(dict.fromkeys([*self.a.judgements, *self.b.judgements]))

    def shared(self, metrics: Sequence[str]) -> list[str]:
        return [metric for metric in metrics if self.a.values(metric) and self.b.values(metric)]

    def is_over_prompts(self, metric: str) -> bool:
        return (metric in self.a.scores and metric in self.b.scores) or self.is_of_corpus(metric)

    def is_of_corpus(self, metric: str) -> bool:
        return metric in self.a.corpus_scores or metric in self.b.corpus_scores

    def corpus_gain(self, metric: str, comparisons: int) -> bootstrap.Gain | None:
        """B less A. None unless both scored the same corpus in the same way."""
        one, other = self.a.corpus_scores.get(metric), self.b.corpus_scores.get(metric)
        difference = (self.b.mean(metric) or 0) - (self.a.mean(metric) or 0)
        return bootstrap.paired_gain(one, other, difference, comparisons) if one and other else None

    def ratio(self, metric: str, comparisons: int) -> Ratio | None:
        if self.has_prediction:
            return self._predicted_ratio(metric)
        if not self.is_over_prompts(metric):
            return ratio(self.b.values(metric), self.a.values(metric), comparisons)
        if self.is_of_corpus(metric):
            before, after = self.a.mean(metric) or 0, self.b.mean(metric) or 0
        else:
            before, after = map(sum, self._shared_scores(metric))
        if before <= 0:
            return None
        change = self.change(metric, comparisons)
        return Ratio(after / before, change and (max(0, 1 + change[0]), 1 + change[1]))

    def change(self, metric: str, comparisons: int) -> tuple[float, float] | None:
        """The interval of B less A, as a share of A. Any change from 0 is an infinite one."""
        if self.has_prediction:
            ones, one, other = self.a.values(metric), *self._ranges(metric)
            interval = one and other and (other[0] - one[1], other[1] - one[0])
        elif self.is_of_corpus(metric):
            ones, paired = self.a.values(metric), self.corpus_gain(metric, comparisons)
            interval = paired.interval if paired else None
        elif self.is_over_prompts(metric):
            ones, others = self._shared_scores(metric)
            interval = paired_difference([b - a for a, b in zip(ones, others, strict=True)], comparisons)
        elif gain := self.ratio(metric, comparisons):
            return gain.interval and (gain.interval[0] - 1, gain.interval[1] - 1)
        else:
            ones = self.a.values(metric)
            interval = difference(self.b.values(metric), ones, comparisons)
        if interval is None:
            return None
        size = abs(fmean(ones))
        low, high = (end / size if size else end and math.copysign(math.inf, end) for end in interval)
        return low, high

    def direction(self, metric: str) -> int:
        """1 if more is better, -1 if less is, and otherwise 0."""
        return spec_among([self.b, self.a], metric).sign

    def _predicted_ratio(self, metric: str) -> Ratio | None:
        """Its interval allows the two to be off in opposite directions, which repeats would never show."""
        gain, (one, other) = ratio(self.b.values(metric), self.a.values(metric)), self._ranges(metric)
        interval = (other[0] / one[1], other[1] / one[0]) if one and other and one[0] > 0 else None
        return gain and Ratio(gain.value, interval)

    def _ranges(self, metric: str) -> tuple[tuple[float, float] | None, tuple[float, float] | None]:
        return self.a.expected_range(metric), self.b.expected_range(metric)

    def _shared_scores(self, metric: str) -> tuple[list[float], list[float]]:
        """A's and B's, for the prompts that both had."""
        one, other = self.a.scores[metric], self.b.scores[metric]
        prompts = [prompt for prompt in one if prompt in other]
        return [one[prompt] for prompt in prompts], [other[prompt] for prompt in prompts]


def pair_with_baseline(sweep: SweepResults) -> list[Pair]:
    pairs = [Pair(base, p) for p in sweep.points if (base := sweep.baseline_of(p)) and base is not p]
    if not pairs and how_predicted(sweep.points) == "partly predicted":
        predicted = [point for point in sweep.points if point.is_predicted]
        measured = [point for point in sweep.points if point.results and not point.is_predicted]
        pairs = [Pair(*both) for both in counterparts(predicted, measured)]
    if not pairs:
        raise ConfigError(
            f"{sweep.folder} has no baseline point with another to set against it. Name B too, or run the "
            "sweep again with baseline.KEY=VALUE and this output_dir, which measures nothing anew."
        )
    return pairs


def pair_points(a: SweepResults, b: SweepResults) -> list[Pair]:
    """By the keys that both sweep. A lone point is set against each point of the other side."""
    if pairs := _pair_counterparts(a.points, b.points):
        return pairs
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


def _pair_counterparts(a: list[PointResults], b: list[PointResults]) -> list[Pair]:
    """None unless one side was predicted and the other measured."""
    kinds = how_predicted(a), how_predicted(b)
    if kinds == ("predicted", None):
        return [Pair(predicted, measured) for predicted, measured in counterparts(a, b)]
    if kinds == (None, "predicted"):
        return [Pair(measured, predicted) for predicted, measured in counterparts(b, a)]
    return []
