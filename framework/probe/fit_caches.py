"""Finds from outside whether a server has a prefix cache, and how much it and the KV cache hold."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import median

import numpy as np

from inferlab.probe.errors import Comparison
from inferlab.probe.observations import Load, Observations, Reuse
from inferlab.probe.spans import lone_wait_s
from inferlab.simulation.prefix_cache import BLOCK_TOKENS
from inferlab.simulation.profile import Limits, Profile, Reserves
from inferlab.simulation.replay import Served, replay

TELLING = 1.12  # times as long as a hit, for a miss to be told from it


def with_cache(seen: Observations, profile: Profile) -> tuple[Limits, list[Load], int]:
    """The limits with those of the caches, the loads with their cached tokens, and the oldest hit's age."""
    loads, hits = [], dict[str, list[tuple[Reuse, bool]]](prefix=[], answer=[], recall=[], branch=[])
    for load in seen.loads:
        served = list(load.served)
        for reuse in load.reuses:
            request = served[reuse.place]
            is_hit = _is_hit(request, reuse, profile, is_counted=seen.counts_cached)
            kind = load.stage if load.stage in hits else "answer" if reuse.fewest else "prefix"
            hits[kind].append((reuse, is_hit))
            if not seen.counts_cached:
                served[reuse.place] = replace(request, cached_tokens=reuse.most if is_hit else reuse.fewest)
        loads.append(replace(load, served=served))

    # The start of a prompt was cached, and asking for only that has cost it its end.
    has_slots = [is_hit for _, is_hit in hits["branch"]] == [True, False]
    caches_answers = all(is_hit for _, is_hit in hits["answer"])
    oldest_hit, cache_tokens = _reach(
        [(each.age - each.age_in_answers * (not caches_answers), is_hit) for each, is_hit in hits["recall"]]
    )
    if has_slots and hits["recall"] and not oldest_hit:  # it keeps no more than its slots hold
        cache_tokens = 1
    kv_tokens = kv_cache_tokens(seen, profile.limits.max_num_seqs)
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
        reserves="answer" if seen.reserves_answers else None,
        caches_answers=caches_answers,
        caches_in_slots=has_slots,
    )
    full = seen.queued_contexts + seen.of("crowded")
    sizes = (1,) if _by_gauge(seen) else (1, 0.98, 1.02, 0.96, 1.04)
    return _with_admission(replace(profile, limits=limits), full, sizes), loads, oldest_hit


def _with_admission(profile: Profile, full: list[Load], sizes: Sequence[float]) -> Limits:
    """Goes by the loads that filled the KV cache. It also tries these multiples of its size."""

    def misfit(limits: Limits) -> float:
        compared = [Comparison.of(replace(profile, limits=limits), load.served) for load in full]
        return sum(each.scatter() + np.abs(np.log(each.mean_ratios())).sum() for each in compared)

    if not (full and (tokens := profile.limits.kv_cache_tokens)):
        return profile.limits
    longest = max(each.prompt_tokens + each.output_tokens for load in full for each in load.served)
    # Whether a whole prompt must fit may stay unknown, unless some had several chunks.
    is_shown = longest_prompt_in(full) > (profile.limits.max_num_batched_tokens or 0)
    policies: list[Reserves] = (
        ["answer"] if profile.limits.reserves else ["prompt" if is_shown else None, "chunk"]
    )
    choices = (
        replace(profile.limits, kv_cache_tokens=max(longest, round(size * tokens)), reserves=reserves)
        for reserves, size in product(policies, sizes)
    )
    return min(choices, key=misfit)


def longest_prompt_in(loads: list[Load]) -> int:
    return max(each.prompt_tokens for load in loads for each in load.served)


def _is_hit(request: Served, reuse: Reuse, profile: Profile, *, is_counted: bool) -> bool:
    """By the server's count or, if it gives none, by which of the two its time is nearer to."""
    if is_counted:
        return request.cached_tokens > (reuse.fewest + reuse.most) / 2
    # An answer's last token is never computed, and only whole blocks are kept. With padding, that counts.
    most = (reuse.most - 1) // BLOCK_TOKENS * BLOCK_TOKENS if reuse.fewest else reuse.most
    hit_s, miss_s = (
        lone_wait_s(replace(request, cached_tokens=cached), profile.costs, profile.limits)
        for cached in (most, reuse.fewest)
    )
    if reuse.fewest and miss_s < TELLING * hit_s:  # an answer is too short to tell, and most servers keep it
        return True
    return request.first_s - request.sent_s < (hit_s + miss_s) / 2


def _reach(hits: list[tuple[int, bool]]) -> tuple[int, int | None]:
    """The age up to which prompts were still cached, and the cache's size if older ones were not."""
    hits = sorted(hits)
    ages, found = [0, *(age for age, _ in hits)], [is_hit for _, is_hit in hits]
    last = max(range(len(ages)), key=lambda n: sum(found[:n]) - sum(found[n:]))
    return ages[last], (ages[last] + ages[last + 1]) // 2 if 0 < last < len(found) else None


def kv_cache_tokens(seen: Observations, max_num_seqs: int | None) -> int | None:
    return _by_gauge(seen) or _by_plateau(seen, max_num_seqs)


def _by_gauge(seen: Observations) -> int | None:
    """From the share that the server said was in use, while the tokens that it held were known."""
    sizes = []
    for load in seen.of("context"):
        timeline = seen.timeline(load)
        times_s, shares = np.array(load.kv_cache_use).reshape(-1, 2).T
        tokens = timeline.tokens_at(times_s, whole_answers=seen.reserves_answers)
        is_clear = (timeline.waiting_between(times_s, times_s) == 0) & (shares > 0)
        is_clear &= tokens >= tokens.max(where=is_clear, initial=1) / 2
        sizes += (tokens[is_clear] / shares[is_clear]).tolist()
    return round(median(sizes)) if sizes else None


def _by_plateau(seen: Observations, max_num_seqs: int | None) -> int | None:
    """The room lay between what was admitted and one request more."""
    for timeline in map(seen.timeline, seen.of("context")):
        if (plateau := timeline.plateau()) and plateau.sequences != max_num_seqs:
            (tokens,) = timeline.tokens_at(np.array([plateau.since_s]), whole_answers=seen.reserves_answers)
            return round(float(tokens) * (1 + 0.5 / plateau.sequences))
    return None
