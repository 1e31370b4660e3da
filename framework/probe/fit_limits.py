"""Finds the scheduler's policy and limits from outside."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from statistics import median

import numpy as np

from inferlab.probe.observations import Load, Observations, Reuse
from inferlab.probe.spans import lone_wait_s
from inferlab.probe.timeline import Floats, Timeline
from inferlab.simulation.profile import Limits, Profile
from inferlab.simulation.replay import Served, replay

BUDGETS = [2**power for power in range(16, 6, -1)]
NEARBY = (0.75, 1.5, 0.625, 1.25, 0.875, 1.125)
FINE = (0.94, 0.97, 1.03, 1.06)
CLEARLY_BETTER = 0.96  # of the misfit; a choice that comes later in its list must do so much better
NOISE = 0.01
SAME_STEP = 0.3  # of a step: a token that comes this much after another's is taken for one of its step


def fit_batching(profile: Profile, loads: list[Load]) -> Limits:
    """The policy under which the model treats prompts beside running answers most as the server did."""
    seen = [_symptoms(load.served) for load in loads]

    def misfit(limits: Limits) -> float:
        replayed = (replay(replace(profile, limits=limits), load.served)[0] for load in loads)
        return NOISE + sum(
            np.abs(_symptoms(one) - other).mean() for one, other in zip(replayed, seen, strict=True)
        )

    def with_budgets(limits: Limits, factors: Iterable[float]) -> list[Limits]:
        budget = limits.max_num_batched_tokens
        return [replace(limits, max_num_batched_tokens=round(budget * f)) for f in factors] if budget else []

    if not loads:
        return profile.limits
    plain = replace(profile.limits, lookahead_steps=0)
    policies = [
        replace(plain, max_num_batched_tokens=budget, prefill_first=is_first, chunked_prefill=is_chunked)
        for is_chunked, is_first, budget in product((True, False), (False, True), (None, *BUDGETS))
    ]
    best = _simplest(policies, misfit)
    best = _simplest([best, *with_budgets(best, NEARBY)], misfit)
    best = _simplest([best, *with_budgets(best, FINE)], misfit)
    return _simplest([best, replace(best, lookahead_steps=1)], misfit)


def _simplest(choices: list[Limits], misfit: Callable[[Limits], float]) -> Limits:
    misfits = list(map(misfit, choices))
    return next(c for c, m in zip(choices, misfits, strict=True) if CLEARLY_BETTER * m <= min(misfits))


def _symptoms(served: list[Served]) -> Floats:
    """For each prompt, as logarithms: its wait, the number and length of another stream's gaps during it,
    and the tokens of all the prompts that ended in its step."""
    ticks_s, prompts = np.array(served[0].times_s), [each for each in served if each.output_tokens == 1]
    gaps_s, rows = np.diff(ticks_s), []
    margin_s = SAME_STEP * float(np.median(gaps_s)) if len(gaps_s) else 0.0
    firsts_s, lengths = np.array([(each.first_s, each.prompt_tokens) for each in prompts]).reshape(-1, 2).T
    for request in prompts:
        first, last = ticks_s.searchsorted([request.sent_s, request.first_s - margin_s]).tolist()
        wait_s, during_s = request.first_s - request.sent_s, gaps_s[max(0, first - 1) : last]
        felt_s = during_s @ during_s / during_s.sum() if during_s.any() else wait_s
        ended_together = lengths[np.abs(firsts_s - request.first_s) <= 2 * margin_s].sum()
        rows.append((wait_s, felt_s, 2 + last - first, ended_together))
    return np.log(np.maximum(rows or [(1,)], 1e-6))


def with_cache(seen: Observations, profile: Profile) -> tuple[Limits, list[Load], int]:
    """The limits with those of the caches, the loads with their cached tokens, and the oldest hit's age."""
    loads, hits = [], dict[str, list[tuple[Reuse, bool]]](prefix=[], answer=[], recall=[])
    for load in seen.loads:
        served = list(load.served)
        for reuse in load.reuses:
            request = served[reuse.place]
            is_hit = _is_hit(request, reuse, profile, is_counted=seen.counts_cached)
            hits["recall" if load.stage == "recall" else "answer" if reuse.fewest else "prefix"].append(
                (reuse, is_hit)
            )
            if not seen.counts_cached:
                served[reuse.place] = replace(request, cached_tokens=reuse.most if is_hit else reuse.fewest)
        loads.append(replace(load, served=served))

    oldest_hit, cache_tokens = _reach(hits["recall"])
    kv_tokens = _by_gauge(seen) or _by_plateau(seen, profile.limits)
    running = max(replay(profile, load.served)[1].kv_cache_tokens for load in seen.of("alone", "context"))
    if cache_tokens and not kv_tokens and cache_tokens >= running:  # they are usually one and the same
        kv_tokens = cache_tokens
    is_apart = (
        kv_tokens is None or oldest_hit > 1.3 * kv_tokens or (cache_tokens or kv_tokens) < 0.6 * kv_tokens
    )
    limits = replace(
        profile.limits,
        kv_cache_tokens=kv_tokens,
        prefix_caching=any(is_hit for _, is_hit in hits["prefix"]),
        prefix_cache_tokens=(cache_tokens or (kv_tokens and oldest_hit)) if is_apart else None,
        caches_answers=all(is_hit for _, is_hit in hits["answer"]),
    )
    return limits, loads, oldest_hit


def _is_hit(request: Served, reuse: Reuse, profile: Profile, *, is_counted: bool) -> bool:
    """By the server's count or, if it gives none, by which of the two its time is nearer to."""
    if is_counted:
        return request.cached_tokens > (reuse.fewest + reuse.most) / 2
    hit_s, miss_s = (
        lone_wait_s(replace(request, cached_tokens=cached), profile.costs, profile.limits)
        for cached in (reuse.most, reuse.fewest)
    )
    return request.first_s - request.sent_s < (hit_s + miss_s) / 2


def _reach(hits: list[tuple[Reuse, bool]]) -> tuple[int, int | None]:
    """The age up to which prompts were still cached, and the cache's size if older ones were not."""
    ages, found = [0, *(reuse.age for reuse, _ in hits)], [is_hit for _, is_hit in hits]
    last = max(range(len(ages)), key=lambda n: sum(found[:n]) - sum(found[n:]))
    return ages[last], (ages[last] + ages[last + 1]) // 2 if 0 < last < len(found) else None


def _by_gauge(seen: Observations) -> int | None:
    """From the share that the server said was in use, while the tokens that it held were known."""
    sizes = []
    for load in seen.of("context"):
        timeline = Timeline(load.served, seen.tokens_per_step)
        times_s, shares = np.array(load.kv_cache_use).reshape(-1, 2).T
        tokens = timeline.tokens_at(times_s)
        is_clear = (timeline.waiting_between(times_s, times_s) == 0) & (shares > 0)
        is_clear &= tokens >= tokens.max(where=is_clear, initial=1) / 2
        sizes += (tokens[is_clear] / shares[is_clear]).tolist()
    return round(median(sizes)) if sizes else None


def _by_plateau(seen: Observations, limits: Limits) -> int | None:
    """The room lay between what was admitted and one request more."""
    for load in seen.of("context"):
        plateau = Timeline(load.served, seen.tokens_per_step).plateau()
        if plateau and plateau.sequences != limits.max_num_seqs:
            return round(plateau.tokens * (1 + 0.5 / plateau.sequences))
    return None
