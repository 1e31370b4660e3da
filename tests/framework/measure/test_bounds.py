"""The bounds on one load's figures, against distributions and a queue whose truth is known."""

import math

import numpy as np
import pytest
from scipy import stats

from inferlab.measure.bounds import bounds_of, percent_of, samples_needed, slope_bounds

TRIALS = 200


def bounds(metric, samples, risk=0.05):
    return bounds_of([metric], {"x_ms": samples}, risk)[metric]


def queue_latencies(seed, count, load):
    """Of an M/M/1 queue that serves one a second. They are exponential, with a mean of 1 / (1 - load)."""
    chance = np.random.default_rng(seed)
    arrivals, services = chance.exponential(1 / load, count).cumsum(), chance.exponential(1, count)
    work = services.cumsum()
    return work + np.maximum.accumulate(arrivals - work + services) - arrivals


@pytest.mark.parametrize(
    ("metric", "percent"), [("p99.9_x", 99.9), ("median_x", 50), ("mean_x", None), ("px", None)]
)
def test_a_name_says_which_percentile_it_is(metric, percent):
    assert percent_of(metric) == percent


def test_p99_needs_299_samples():
    assert samples_needed(99) == 299
    assert bounds("p99_x_ms", np.ones(298)).high is None
    assert bounds("p99_x_ms", np.ones(299)).high == 1


def test_for_independent_samples_they_are_no_narrower_than_scipys_exact_ones():
    samples = np.random.default_rng(0).lognormal(size=2000)
    exact, found = stats.quantile_test(samples, p=0.9).confidence_interval(0.9), bounds("p90_x_ms", samples)
    assert found.low <= exact.low and exact.high <= found.high
    assert found.high - found.low < 2 * (exact.high - exact.low)


@pytest.mark.parametrize("count", [32, 300, 1000])
def test_a_rare_slow_answer_is_almost_never_ruled_out(count):
    slow = np.random.default_rng(count).random((TRIALS, count)) < 0.02
    highs = [bounds("p99_x_ms", np.where(each, 520.0, 20.0)).high for each in slow]
    assert sum(high is not None and high < 100 for high in highs) <= 2


@pytest.mark.parametrize(("metric", "truth"), [("mean_x_ms", 1 / 0.3), ("p90_x_ms", math.log(10) / 0.3)])
def test_they_allow_for_a_queues_slow_spells(metric, truth):
    """The same samples in a random order stand for a method that takes them as independent."""
    loads = [queue_latencies(seed, 4000, 0.7) for seed in range(TRIALS)]
    shuffled = map(np.random.default_rng(0).permutation, loads)
    too_low, if_independent = (
        sum(bounds(metric, x).high < truth for x in each) for each in (loads, shuffled)
    )
    assert too_low <= 0.12 * TRIALS
    assert if_independent > 0.3 * TRIALS


def test_a_slope_is_bounded_as_by_least_squares():
    times_s = np.arange(10.0)
    values = 0.3 * times_s + np.random.default_rng(0).normal(size=10)
    fit = stats.linregress(times_s, values)
    margin = stats.t.ppf(0.95, 8) * fit.stderr
    assert slope_bounds(times_s, values, 0.05) == pytest.approx((fit.slope - margin, fit.slope + margin))
