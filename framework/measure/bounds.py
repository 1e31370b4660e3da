"""How far a metric of one load may be from what an endless load would give.

Requests that queue together share their luck, so they say less than as many independent ones would. Each
bound is therefore the wider of two. One is exact for independent samples, and guards against a rare slow
answer that has not shown itself yet. The other is the jackknife's over ten consecutive parts of the load,
and guards against slow spells.
"""

import bisect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RISK = 0.05  # that a claim is false
PARTS = 10
STATISTIC = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(.+)")

Samples = NDArray[np.float64]  # in the order in which their requests were sent


@dataclass(frozen=True)
class Bounds:
    """None where the samples are too few to set one."""

    low: float | None = None
    high: float | None = None


def percent_of(metric: str) -> float | None:
    """99 for p99_ttft_ms, and None for a metric that is no percentile."""
    if not (match := STATISTIC.fullmatch(metric)) or match[1] == "mean":
        return None
    return 50.0 if match[1] == "median" else float(match[1][1:]) or None


def samples_of(metric: str, distributions: Mapping[str, Samples]) -> Samples | None:
    """The samples of ttft_ms for p99_ttft_ms."""
    return distributions.get(match[2]) if (match := STATISTIC.fullmatch(metric)) else None


def samples_needed(percent: float, risk: float = RISK) -> int:
    """The fewest of which the most extreme bounds the percentile: 299 for p99."""
    return math.ceil(math.log(risk) / math.log(max(percent, 100 - percent) / 100))


def bounds_of(metrics: Iterable[str], distributions: Mapping[str, Samples], risk: float) -> dict[str, Bounds]:
    """Of each metric that is the mean or a percentile of a distribution."""
    names, bounds = list(metrics), dict[str, Bounds]()
    for samples in distributions.values():
        own = [name for name in names if samples_of(name, distributions) is samples]
        bounds |= {name: _of_mean(samples, risk) for name in own if name.startswith("mean_")}
        if percents := {name: percent for name in own if (percent := percent_of(name)) is not None}:
            bounds |= zip(percents, _of_percentiles(samples, list(percents.values()), risk), strict=True)
    return {name: bounds[name] for name in names if name in bounds}


def slope_bounds(times_s: Samples, values: Samples, risk: float) -> tuple[float, float]:
    """Of how fast the values rise with time, by a line through the means of the parts."""
    if len(times_s) < 4 or not np.ptp(times_s):
        return -math.inf, math.inf
    x, y = (np.array([part.mean() for part in _parts(each)]) for each in (times_s, values))
    x, y = x - x.mean(), y - y.mean()
    slope = float(x @ y / (x @ x))
    error = math.sqrt(np.sum((y - slope * x) ** 2) / (len(x) - 2) / (x @ x))
    margin = t_quantile(len(x) - 2, risk) * error
    return slope - margin, slope + margin


def t_quantile(freedom: float, risk: float) -> float:
    """What Student's t exceeds with that probability."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - risk))


def _of_mean(samples: Samples, risk: float) -> Bounds:
    if len(samples) < 2:
        return Bounds()
    count, mean = len(samples), float(samples.mean())
    without = [(count * mean - part.sum()) / (count - len(part)) for part in _parts(samples)]
    if_independent = t_quantile(count - 1, risk) * float(samples.std(ddof=1)) / math.sqrt(count)
    # A load that met no slow spell has a low mean and a narrow margin, so the risk is halved.
    margin = max(if_independent, _jackknife_margin(without, risk / 2))
    return Bounds(mean - margin, mean + margin)


def _of_percentiles(samples: Samples, percents: list[float], risk: float) -> list[Bounds]:
    """All at once, as the samples may be millions, and sorting them is the work."""
    if len(samples) < 2:
        return [Bounds()] * len(percents)
    ordered, parts = np.sort(samples), _parts(samples)
    rests = (np.sort(np.concatenate(parts[:n] + parts[n + 1 :])) for n in range(len(parts)))
    without = np.array([[_percentile(rest, percent) for percent in percents] for rest in rests])
    margins = (_jackknife_margin(each.tolist(), risk) for each in without.T)
    return [_of_percentile(ordered, *pair, risk) for pair in zip(percents, margins, strict=True)]


def _percentile(ordered: Samples, percent: float) -> float:
    below, share = divmod((len(ordered) - 1) * percent / 100, 1)
    return float(np.quantile(ordered[int(below) :][:2], share))


def _of_percentile(ordered: Samples, percent: float, margin: float, risk: float) -> Bounds:
    from scipy.special import bdtr

    count, value = len(ordered), _percentile(ordered, percent)

    def most_below(chance: float) -> int:
        """The number of samples below the true percentile is binomial, and at most this with that chance."""
        return bisect.bisect_left(range(count + 1), chance, key=lambda k: bdtr(k, count, percent / 100))

    low, high = most_below(risk) - 1, most_below(1 - risk)
    return Bounds(
        min(float(ordered[low]), value - margin) if low >= 0 else None,
        max(float(ordered[high]), value + margin) if high < count else None,
    )


def _jackknife_margin(without_each_part: Sequence[float], risk: float) -> float:
    freedom = len(without_each_part) - 1
    return t_quantile(freedom, risk) * math.sqrt(freedom * np.var(without_each_part))


def _parts(samples: Samples) -> list[Samples]:
    return np.array_split(samples, min(PARTS, len(samples)))
