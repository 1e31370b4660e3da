"""Fits the cost of a step to spans of time. It takes the simplest form that explains them."""

import math
from dataclasses import astuple, dataclass, replace

import numpy as np

from inferlab.probe.spans import Spans
from inferlab.probe.timeline import Floats
from inferlab.simulation.costs import Costs, Terms, Work

OUTLIER = 0.15  # a span that is further off than this counts less, as after a pause of the server or client
CLEARLY_BETTER = 0.88  # a richer form must leave at most this much of the misfit
UNEXPLAINED = 0.004  # a span's misfit is never taken to be less, so exact times call for no richer form
PADDING_PRIOR = 0.04  # how firmly a batch is held to its own size, where the spans say little
SMALLEST_SHARE = 1e-3  # a term that adds less to every step is left out
# Batches are padded to powers of two and the sizes halfway between, so a cost may jump right after those.
KNOTS = sorted({size + above for n in range(11) for size in (2**n, 3 * 2**n) for above in (0, 1)})


@dataclass(frozen=True)
class Fit:
    costs: Costs
    misfit: float


def fit_linear(spans: Spans) -> Costs:
    return _linear(spans).costs


def fit_costs(spans: Spans) -> Costs:
    linear = _linear(spans)
    roofline = min((_fit(spans, start) for start in _rooflines(linear.costs, spans)), key=lambda f: f.misfit)
    largest = max(1, int(spans.work.decoded_tokens.max()))
    knots = {size: float(size) for size in (*KNOTS, largest) if size <= largest}
    best = linear
    padded = [_fit(spans, replace(each.costs, padded_batches=knots)) for each in (linear, roofline)]
    for richer in (roofline, *padded):
        best = richer if richer.misfit < CLEARLY_BETTER * best.misfit else best
    return best.costs


def _linear(spans: Spans) -> Fit:
    """It starts from the weighted linear solution, which outliers may have pulled aside."""
    from scipy.optimize import nnls

    columns = [np.ones(len(spans.span_of_step)), *spans.work]
    sums = [np.bincount(spans.span_of_step, column) for column in columns]
    design = np.array([*sums, spans.lone_prompt_tokens > 0, spans.lone_prompt_tokens]).T
    design = design / (1000 * spans.seconds[:, None])
    scales = np.maximum(design.max(axis=0), 1e-12)
    *terms, request_ms, request_token_ms = nnls(design / scales, np.ones(len(design)))[0] / scales
    terms[0] += 1e-3
    return _fit(spans, Costs([Terms(*terms)], {}, request_ms, request_token_ms))


def _rooflines(linear: Costs, spans: Spans) -> list[Costs]:
    """Starting points: compute takes the tokens, and memory takes the fixed part and the context."""
    (terms,) = linear.step
    memory = Terms(terms.fixed_ms, context_token_ms=terms.context_token_ms)
    decoded_ms = max(terms.decoded_token_ms, terms.prompt_token_ms)
    compute = replace(terms, fixed_ms=0.3 * terms.fixed_ms, decoded_token_ms=1.3 * decoded_ms)
    return [replace(linear, step=[each, memory]) for each in (compute, replace(compute, context_token_ms=0))]


def _fit(spans: Spans, start: Costs) -> Fit:
    """Least squares on the logarithms of the spans' lengths, with no cost below 0."""
    from scipy.optimize import least_squares

    knots, weights = np.array(list(start.padded_batches), float), spans.weights
    units = _units(spans, start)

    def costs_of(scaled: Floats) -> Costs:
        values = (scaled * units).tolist()
        terms, rest = np.reshape(values[: -2 - len(knots)], (len(start.step), -1)), values[-2 - len(knots) :]
        padded = dict(zip(start.padded_batches, rest[2:], strict=True))
        return Costs([Terms(*each) for each in terms.tolist()], padded, *rest[:2])

    def residuals(scaled: Floats) -> Floats:
        misses = weights * np.log(spans.modelled_s(costs_of(scaled)) / spans.seconds)
        return np.concatenate([misses, PADDING_PRIOR * (scaled[len(scaled) - len(knots) :] - 1)])

    given = [*(ms for terms in start.step for ms in astuple(terms)), start.request_ms, start.request_token_ms]
    first = np.maximum(np.array([*given, *start.padded_batches.values()]) / units, SMALLEST_SHARE)
    found = least_squares(
        residuals, first, bounds=(0, np.inf), loss="soft_l1", f_scale=OUTLIER, ftol=1e-4, max_nfev=40
    )
    kept = np.where(found.x > SMALLEST_SHARE / 10, found.x, 0)
    return Fit(costs_of(kept), math.sqrt(2 * found.cost / len(weights)) + UNEXPLAINED)


def _units(spans: Spans, start: Costs) -> Floats:
    """For each parameter, the value at which it would double the step on which it weighs most."""
    steps_ms = 1000 * start.step_s(spans.work)
    of_terms = [1 / max(np.max(amounts / steps_ms), 1e-9) for amounts in (1, *Work(*spans.work))]
    lone_ms = 1000 * spans.seconds
    of_request = [lone_ms.min(), 1 / max(np.max(spans.lone_prompt_tokens / lone_ms), 1e-9)]
    return np.array([*of_terms * len(start.step), *of_request, *start.padded_batches])
