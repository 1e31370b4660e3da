"""Fits the cost of a step to spans of time. It takes the simplest form that explains them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields, replace

import numpy as np

from inferlab.probe.spans import Spans
from inferlab.probe.timeline import Floats
from inferlab.simulation.costs import Costs, Terms

OUTLIER = 0.15  # a span that is further off than this counts less, as after a pause of the server or client
CLEARLY_BETTER = 0.9  # a richer form must leave at most this much of the misfit
UNEXPLAINED = 0.004  # a span's misfit is never taken to be less, so exact times call for no richer form
PADDING_PRIOR = 0.06  # how firmly a batch is held to its own size, where the spans say little
SOME = 1e-9  # in a form, a term that is to be fitted, and of which nothing is known yet
SMALLEST_SHARE = 1e-3  # of a step; a term begins with at least so much, and is dropped if it ends far below
PROMPT_MULTIPLES, SMALL_STEPS = (16, 64, 128, 256), (16, 32, 64)
# Batches are padded to powers of two and the sizes halfway between, so a cost may jump right after those.
KNOTS = sorted({size + above for n in range(11) for size in (2**n, 3 * 2**n) for above in (0, 1)})


@dataclass(frozen=True)
class Fit:
    costs: Costs
    misfit: float
    penalty: float  # what its parameters multiply the misfit by, under the Bayesian information criterion


def fit_costs(spans: Spans) -> Costs:
    largest = max(1, int(spans.work.decoded_tokens.max()))
    knots = {size: float(size) for size in (*KNOTS, largest) if size <= largest}
    linear = _fit(spans, _first_guess(spans))
    linear = _best_for_prompts(spans, linear, (_first_guess(spans, tokens) for tokens in SMALL_STEPS))
    roofline = min((_fit(spans, each) for each in _rooflines(linear.costs, largest)), key=_misfit)
    padded = (_fit(spans, replace(fit.costs, padded_batches=knots)) for fit in (linear, roofline))
    best = _simplest(_simplest(linear, roofline), min(padded, key=_misfit))
    multiples = (replace(_with_attention(best.costs), prompt_multiple=n) for n in PROMPT_MULTIPLES)
    best = _best_for_prompts(spans, best, multiples)
    if len(best.costs.step) > 1:  # on a real GPU, attention overlaps with neither compute nor memory
        compute, memory = best.costs.step
        freed = [replace(compute, context_token_ms=SOME), replace(memory, attention_pair_ms=SOME)]
        freed[1] = replace(freed[1], prefill_ms=SOME, prompt_token_ms=SOME, decoded_token_ms=SOME)
        best = _simplest(best, _fit(spans, replace(best.costs, step=freed)))
    return best.costs


def refine(spans: Spans, costs: Costs) -> Costs:
    """In the same form, for spans that also have cached prompts."""
    *others, last = costs.step
    last = replace(last, prompt_context_token_ms=last.prompt_context_token_ms + SOME)
    return _fit(spans, _with_attention(replace(costs, step=[*others, last]))).costs


def _with_attention(costs: Costs) -> Costs:
    """An earlier fit may have dropped it, as it trades off against much else."""
    first, *others = costs.step
    return replace(costs, step=[replace(first, attention_pair_ms=first.attention_pair_ms + SOME), *others])


def _best_for_prompts(spans: Spans, plain: Fit, forms: Iterable[Costs]) -> Fit:
    """For forms that differ only in the spans with a prompt, which are few."""

    def misfit(fit: Fit) -> float:
        misses = np.log(spans.modelled_s(fit.costs) / spans.seconds)[spans.has_prompt]
        return float(np.minimum(np.abs(misses), 2 * OUTLIER).mean()) + UNEXPLAINED

    other = min((_fit(spans, form) for form in forms), key=misfit)
    return other if misfit(other) < CLEARLY_BETTER * misfit(plain) else plain


def _fit(spans: Spans, form: Costs) -> Fit:
    """Least squares on the logarithms of the spans' lengths. No cost is negative, and those at 0 stay so."""
    from scipy.optimize import least_squares

    weights, knots, units = spans.weights, len(form.padded_batches), _units(spans, form)
    terms = [ms for each in form.step for ms in astuple(each)]
    given = np.array(
        [*terms, form.request_ms + SOME, form.request_token_ms + SOME, *form.padded_batches.values()]
    )
    is_free = (given > 0) & (units > 0)

    def costs_of(shares: Floats) -> Costs:
        values = np.zeros(len(given))
        values[is_free] = shares * units[is_free]
        step = [Terms(*each) for each in values[: len(terms)].reshape(len(form.step), -1).tolist()]
        request_ms, request_token_ms, *padded = values[len(terms) :].tolist()
        batches = dict(zip(form.padded_batches, padded, strict=True))
        return replace(
            form, step=step, padded_batches=batches, request_ms=request_ms, request_token_ms=request_token_ms
        )

    def residuals(shares: Floats) -> Floats:
        misses = weights * np.log(spans.modelled_s(costs_of(shares)) / spans.seconds)
        return np.concatenate([misses, PADDING_PRIOR * (shares[len(shares) - knots :] - 1)])

    first = np.maximum(given[is_free] / units[is_free], SMALLEST_SHARE)
    found = least_squares(
        residuals, first, bounds=(0, np.inf), loss="soft_l1", f_scale=OUTLIER, ftol=2e-4, max_nfev=30
    )
    kept = np.maximum(found.x * (found.x > SMALLEST_SHARE / 10), 0)
    count = len(weights)
    misfit = math.sqrt(2 * found.cost / count) + UNEXPLAINED
    return Fit(costs_of(kept), misfit, count ** (len(first) / count / 2))


def _simplest(simple: Fit, rich: Fit) -> Fit:
    return (
        rich if rich.misfit < min(CLEARLY_BETTER, simple.penalty / rich.penalty) * simple.misfit else simple
    )


def _misfit(fit: Fit) -> float:
    return fit.misfit


def _first_guess(spans: Spans, small_step_tokens: int = 0) -> Costs:
    """The weighted linear solution, which outliers may have pulled aside."""
    from scipy.optimize import nnls

    work = spans.work.as_decoded_below(small_step_tokens)
    sums = [np.bincount(spans.span_of_step, each) for each in (np.ones(len(spans.span_of_step)), *work)]
    design = np.array([*sums, spans.lone_prompt_tokens > 0]).T
    design = design / (1000 * spans.seconds[:, None])
    scales = np.maximum(design.max(axis=0), SOME)
    *terms, request_ms = (nnls(design / scales, np.ones(len(design)))[0] / scales).tolist()
    return Costs([Terms(*(ms + SOME for ms in terms))], {}, request_ms, small_step_tokens=small_step_tokens)


def _rooflines(linear: Costs, largest_batch: int) -> Iterator[Costs]:
    """Compute takes the tokens, and memory the fixed part and the context. Where they meet differs."""
    terms = Terms(*(getattr(linear.step[0], each.name) + SOME for each in fields(Terms)))
    memory = Terms(
        terms.fixed_ms, prompt_context_token_ms=SOME, context_token_ms=max(terms.context_token_ms, SOME)
    )
    compute = replace(terms, fixed_ms=0.2 * terms.fixed_ms, context_token_ms=0, prompt_context_token_ms=0)
    for decoded_ms in (
        terms.prompt_token_ms,
        1.3 * terms.decoded_token_ms + 1.2 * terms.fixed_ms / largest_batch,
    ):
        yield replace(linear, step=[replace(compute, decoded_token_ms=decoded_ms), memory])


def _units(spans: Spans, form: Costs) -> Floats:
    """For each parameter, the value at which it would double what it weighs on most. 0 if that is nothing."""
    steps_ms, spans_ms = 1000 * form.step_s(spans.work), 1000 * spans.seconds
    of_terms = [np.max(amounts / steps_ms) for amounts in (1, *spans.work)]
    of_request = [
        np.max(amounts / spans_ms) for amounts in (spans.lone_prompt_tokens > 0, spans.lone_prompt_tokens)
    ]
    # Only another stream shows whether a long prompt held up the server, or only itself. Most of it does.
    of_request[1] *= (spans.has_prompt & (spans.lone_prompt_tokens == 0)).any()
    weights = np.array([*of_terms * len(form.step), *of_request])
    return np.append(np.divide(1, weights, where=weights > 0, out=0 * weights), list(form.padded_batches))
