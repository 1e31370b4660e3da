"""Finds how a server batches prompts, by holding the model's schedule against the server's."""

import math
from dataclasses import replace
from itertools import pairwise, product
from statistics import median

import numpy as np

from inferlab.probe.errors import Comparison
from inferlab.probe.observations import Load, Observations
from inferlab.probe.pace import Pace
from inferlab.probe.timeline import Floats
from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import Limits, Profile
from inferlab.simulation.replay import Served, replay

# Sixteen from each power of two to the next. The roundest come first, as people set round numbers.
BUDGETS = sorted(
    (n << power for power in range(3, 13) for n in range(16, 32)), key=lambda n: (n // (n & -n), -n)
)
SAME_STEP = 0.5  # of a step that only decodes: tokens that are closer than this came from one step
LUCK = 1  # prompts that may end in another step than the model's, for no fault of a policy
SHARES = (0, 0.1, 0.3, 0.6, 0.8, 1)
ONE_SECOND_STEPS = Costs([Terms(fixed_ms=1000)])


def fit_batching(seen: Observations) -> Limits:
    pace = Pace(seen)
    limits = Limits(pace.max_num_seqs, max_num_prefills=1 if pace.takes_one_prompt else None)
    for load in seen.of("packed"):
        limits = _by_backlog(limits, load, pace.step_s(1))
    return limits


def _by_backlog(limits: Limits, packed: Load, step_s: float) -> Limits:
    """By the steps in which a backlog's prompts ended, beside one running answer. That needs no costs."""
    other, *prompts = packed.served
    ticks_s = np.array(other.times_s)
    longest = sorted(pairwise(prompts), key=lambda pair: pair[0].prompt_tokens)[-2:]
    is_overtaken = any(later.first_s < long.first_s - SAME_STEP * step_s for long, later in longest)
    limits = replace(limits, keeps_order=not is_overtaken)
    prompts.sort(key=lambda each: each.first_s)
    firsts_s = np.array([each.first_s for each in prompts])
    is_new_step = np.diff(firsts_s) > SAME_STEP * step_s
    groups = np.cumsum([0, *is_new_step])
    prompts = [prompts[n] for n in np.lexsort(np.array([[each.sent_s for each in prompts], groups]))]

    # The other answer's tokens count the steps, also those in which no prompt ended, unless it must wait.
    ticks = np.diff(ticks_s.searchsorted(firsts_s + SAME_STEP * step_s))
    is_watched = firsts_s[1:] <= ticks_s[-1] + step_s
    if (steps := np.count_nonzero(is_new_step & is_watched)) > 1:
        mixes = bool(2 * np.count_nonzero(ticks[is_watched]) > steps)
    else:
        mixes = not is_watched.all() or bool(np.abs(ticks_s - firsts_s[-1]).min() <= SAME_STEP * step_s)
    is_counted = mixes & is_watched
    seen = np.where(is_counted, ticks, is_new_step)

    # The first few steps may have taken all that had come by then, and so were not full.
    arrivals = [np.minimum(groups, early) for early in range(2 + min(2, max(0, groups[-1] // 3 - 1)))]

    def misses(policy: Limits) -> float:
        modelled = (_steps_between(prompts, policy, each) for each in arrivals)
        wrong = (np.where(is_counted, each, each > 0) - seen for each in modelled)
        # The number of all steps counts again, as it holds even where the network has changed their order.
        return min(float(np.abs(each).sum() + 2 * abs(each.sum())) for each in wrong)

    lengths = np.array([each.prompt_tokens for each in prompts])
    # A step that ended several prompts had room for all but the first of them.
    least = max(
        np.bincount(groups[1:], lengths[1:] * ~is_new_step).max(), mixes * lengths.sum() / (seen.sum() + 8)
    )
    budgets = [
        None,
        *(each for each in BUDGETS if 0.8 * least <= each <= min(8 * least + 512, lengths.sum())),
    ]
    policies = [
        replace(limits, prefill_first=not mixes, max_num_batched_tokens=budget, chunked_prefill=is_chunked)
        for budget, is_chunked in product(budgets, (True, False))
    ]
    found = list(map(misses, policies))
    return next(
        policy
        for policy, count in zip(policies, found, strict=True)
        if count <= min(found) + min(LUCK, *found)
    )


def _steps_between(prompts: list[Served], limits: Limits, arrivals: Floats) -> Floats:
    """From each prompt's last step to the next one's. `arrivals` has the first step that each can be in."""
    seats, budget = limits.max_num_seqs, limits.max_num_batched_tokens
    beside_one = replace(
        limits,
        keeps_order=False,
        max_num_seqs=seats and max(1, seats - 1),
        max_num_batched_tokens=budget and budget - (not limits.prefill_first),
    )
    sent_s = np.maximum(arrivals - 0.5, 0).tolist()
    load = [Served(sent_s[n], each.prompt_tokens, 0, 1, [n]) for n, each in enumerate(prompts)]
    modelled = replay(Profile(identity={"model": ""}, costs=ONE_SECOND_STEPS, limits=beside_one), load)[0]
    return np.diff([each.first_s for each in modelled]).round()


def fit_lookahead(profile: Profile, loads: list[Load]) -> Limits:
    """By the waits of the shorter prompts that came to a busy server. They are a step longer with it."""

    def bias_s(limits: Limits) -> float:
        compared = (Comparison.of(replace(profile, limits=limits), load.served) for load in loads)
        pairs = [pair for each in compared for pair in zip(each.measured, each.modelled, strict=True)]
        later = sorted(
            (pair for pair in pairs if pair[0].output_tokens == 1), key=lambda pair: pair[0].prompt_tokens
        )
        misses_s = [
            modelled.first_s - measured.first_s for measured, modelled in later[: len(later) * 2 // 3]
        ]
        return abs(median(misses_s or [0]))

    return min((replace(profile.limits, lookahead_steps=steps) for steps in (0, 1)), key=bias_s)


def fit_packing(profile: Profile, bursts: list[Load]) -> Costs:
    """Only bursts tell what each prompt costs from what a step costs for having any."""

    def with_share(terms: Terms, share: float) -> Terms:
        both_ms = terms.prefill_ms + terms.prompt_ms
        return replace(terms, prefill_ms=(1 - share) * both_ms, prompt_ms=share * both_ms)

    steps = ([with_share(terms, share) for terms in profile.costs.step] for share in SHARES)
    return _nearest(profile, [replace(profile.costs, step=step) for step in steps], bursts)


def fit_turnover(profile: Profile, bursts: list[Load]) -> Costs:
    """Where requests run one at a time, only a queue tells their own delay from their first step's cost."""
    costs = profile.costs
    both_ms = costs.request_ms + costs.step[0].prefill_ms

    def with_share(share: float) -> Costs:
        added_ms = share * both_ms - costs.step[0].prefill_ms
        step = [replace(terms, prefill_ms=max(0, terms.prefill_ms + added_ms)) for terms in costs.step]
        return replace(costs, step=step, request_ms=(1 - share) * both_ms)

    return _nearest(profile, list(map(with_share, SHARES)), bursts)


def _nearest(profile: Profile, choices: list[Costs], loads: list[Load]) -> Costs:
    def misfit(costs: Costs) -> float:
        compared = (Comparison.of(replace(profile, costs=costs), load.served) for load in loads)
        return sum(abs(math.log(each.mean_ratios()[-1])) for each in compared)

    return min(choices, key=misfit)
