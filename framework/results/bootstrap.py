"""Intervals and tests for a metric that scores a whole corpus, from the resamples that its plugin gave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferlab.contracts.metrics import CorpusScore
from inferlab.measure.bounds import RISK, t_quantile


@dataclass(frozen=True)
class Gain:
    """One score less another."""

    value: float
    interval: tuple[float, float]
    p_value: float


def paired_gain(one: CorpusScore, other: CorpusScore, value: float, comparisons: int) -> Gain | None:
    """`value` is the other's score less the one's. None unless their resamples drew the same prompts.

    The p-value is that of sacrebleu's `--paired-bs`. The interval takes the resamples' standard deviation,
    as their percentiles do not reach as far into the tails as many comparisons need.
    """
    if not _are_paired(one, other) or one.size < 2:
        return None
    differences = np.subtract(other.resamples, one.resamples)
    spread = t_quantile(one.size - 1, RISK / 2 / comparisons) * float(differences.std(ddof=1))
    by_chance = np.abs(differences) - np.abs(differences).mean()
    # A tie counts as chance. Otherwise two equal sets of answers would get the least p-value of all.
    p_value = (int((by_chance >= abs(value)).sum()) + 1) / (len(differences) + 1)
    return Gain(value, (value - spread, value + spread), p_value)


def margin(score: CorpusScore) -> float | None:
    """Half the width of the middle 95% of the resamples."""
    ordered, tail = sorted(score.resamples), int(len(score.resamples) * RISK / 2)
    return (ordered[-1 - tail] - ordered[tail]) / 2 if score.size > 1 else None


def mean_of_repeats(repeats: Sequence[CorpusScore | None]) -> CorpusScore | None:
    """Each resample's mean, so repeats that give the same answers narrow no interval."""
    scores = [score for score in repeats if score]
    if len(scores) < len(repeats) or not all(_are_paired(scores[0], score) for score in scores):
        return None
    return replace(scores[0], resamples=np.mean([score.resamples for score in scores], axis=0).tolist())


def _are_paired(one: CorpusScore, other: CorpusScore) -> bool:
    is_alike = replace(one, resamples=()) == replace(other, resamples=())
    return is_alike and len(one.resamples) == len(other.resamples)
