"""Finds how a server batches prompts: the policy under which the model behaves most as the server did."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from inferlab.probe.errors import Comparison
from inferlab.probe.fit_costs import Fit
from inferlab.probe.observations import Load
from inferlab.probe.timeline import Floats
from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import Limits, Profile
from inferlab.simulation.replay import Served, replay

BUDGETS = (None, *(2**power for power in range(16, 6, -1)))
NEARBY = (0.5, 2, 0.75, 1.5, 0.625, 1.25, 0.875, 1.125)
FINE = (0.94, 0.97, 1.03, 1.06)
CLEARLY_BETTER = 0.97  # of the misfit; a choice that comes later in its list must do so much better
NOISE = 0.02
SAME_STEP = 0.3  # of a step: a token that comes this much after another's is taken for one of its step

T = TypeVar("T")


def fit_batching(profile: Profile, loads: list[Load], fit_costs: Callable[[Limits], Fit]) -> Profile:
    """`loads` have prompts beside running answers. Each policy gets the costs that suit it best."""
    seen = [_symptoms(load.served) for load in loads]

    def misfit(one: Profile) -> float:
        """A geometric mean, so that a symptom which no policy explains does not drown the others."""
        modelled = (_symptoms(replay(one, load.served)[0]) for load in loads)
        misses = [np.abs(a - b).mean(axis=0) for a, b in zip(modelled, seen, strict=True)]
        return float(np.exp(np.log(NOISE + np.concatenate(misses)).mean()))

    def with_budget(one: Profile, budgets: Iterable[int | None]) -> Profile:
        choices = [_with_limits(one, max_num_batched_tokens=budget) for budget in budgets]
        return _simplest(choices, misfit)

    def with_budget_near(one: Profile, factors: Iterable[float]) -> Profile:
        budget = one.limits.max_num_batched_tokens
        return with_budget(one, (round(budget * factor) for factor in (1, *factors))) if budget else one

    if not loads:
        return _with_limits(profile, max_num_batched_tokens=None)
    policies = []
    for is_chunked, is_first in product((True, False), (False, True)):
        policy = with_budget(
            _with_limits(profile, chunked_prefill=is_chunked, prefill_first=is_first), BUDGETS
        )
        fit = fit_costs(policy.limits)
        policy = replace(policy, costs=fit.costs)
        policy = _simplest([policy, _with_limits(policy, lookahead_steps=1)], misfit)
        policies.append((policy, misfit(policy) * fit.misfit))
    best = _simplest(policies, lambda pair: pair[1])[0]
    return with_budget_near(with_budget_near(best, NEARBY), FINE)


def fit_packing(profile: Profile, bursts: list[Load]) -> Costs:
    """Only bursts tell what each prompt costs from what a step costs for having any."""

    def with_share(terms: Terms, share: float) -> Terms:
        both_ms = terms.prefill_ms + terms.prompt_ms
        return replace(terms, prefill_ms=(1 - share) * both_ms, prompt_ms=share * both_ms)

    def misfit(costs: Costs) -> float:
        compared = (Comparison.of(replace(profile, costs=costs), load.served) for load in bursts)
        return sum(abs(math.log(each.mean_ratios()[-1])) for each in compared)

    steps = ([with_share(terms, share) for terms in profile.costs.step] for share in (0, 0.1, 0.3, 0.6, 1))
    return min((replace(profile.costs, step=step) for step in steps), key=misfit)


def _with_limits(profile: Profile, **limits: Any) -> Profile:
    return replace(profile, limits=replace(profile.limits, **limits))


def _simplest(choices: list[T], misfit: Callable[[T], float]) -> T:
    misfits = list(map(misfit, choices))
    return next(c for c, m in zip(choices, misfits, strict=True) if CLEARLY_BETTER * m <= min(misfits))


def _symptoms(served: list[Served]) -> Floats:
    """Logarithms of what each policy does differently to a prompt, and to the first of the other streams."""
    ticks_s, prompts = np.array(served[0].times_s), [each for each in served if each.output_tokens == 1]
    gaps_s, rows = np.diff(ticks_s), []
    if not (len(gaps_s) and prompts):
        return np.zeros((1, 1))
    margin_s = SAME_STEP * float(np.percentile(gaps_s, 25))
    firsts_s, lengths = np.array([(each.first_s, each.prompt_tokens) for each in prompts]).T
    for request in prompts:
        first, last = ticks_s.searchsorted([request.sent_s, request.first_s - margin_s]).tolist()
        wait_s, during_s = request.first_s - request.sent_s, gaps_s[max(0, first - 1) : last]
        felt_gap_s = during_s @ during_s / during_s.sum() if during_s.any() else wait_s
        has_shared_a_step = np.abs(ticks_s - request.first_s).min() <= margin_s
        ended_together = lengths[np.abs(firsts_s - request.first_s) <= 2 * margin_s].sum()
        rows.append((wait_s, felt_gap_s, 2 + last - first, 1 + has_shared_a_step, ended_together))
    return np.log(np.maximum(rows, 1e-6))
