"""From observations to a profile: fit the steps, find the limits, calibrate on traffic, and check."""

import math
from dataclasses import astuple, replace

import numpy as np

from inferlab.probe.calibration import Evidence, backlog, calibrated, mean_times
from inferlab.probe.errors import Comparison, mean_errors, worst_misfit
from inferlab.probe.fit_batching import fit_batching, fit_lookahead, fit_packing, fit_turnover
from inferlab.probe.fit_caches import with_cache
from inferlab.probe.fit_costs import fit_costs, refine
from inferlab.probe.observations import Observations, Stage
from inferlab.probe.spans import Spans
from inferlab.simulation.profile import Coverage, Limits, Profile
from inferlab.simulation.replay import Served, replay

UNCACHED: tuple[Stage, ...] = (
    "alone",
    "users",
    "beside",
    "context",
    "traffic",
    "repeated",
)  # that spans come from
LEAST_STEP_ERROR = 0.015
FEWEST_SPANS = 5  # of a load, to tell its own error
ADDED_DOUBT = 0.25  # by what share the costs may be off when new loads disagree with them
USUAL_CAUSES = "A rate limit, a gateway before several replicas, or other work on its machine would do that"
ENDS_EARLY = "It does not obey ignore_eos, so its answers may have ended too soon to show its limits"
UNCHECKED = "the probe had no time to check its fit. Give it more with --seconds"


def fit_profile(seen: Observations) -> Profile:
    limits, stride = fit_batching(seen), seen.tokens_per_step
    profile = Profile(
        identity=seen.identity,
        tokenizer=seen.tokenizer,
        tokens_per_word=seen.tokens_per_word,
        chat_template=seen.chat_template,
        costs=fit_costs(_spans(seen, limits, *UNCACHED)),
        limits=limits,
        accept_length=stride if stride > 1 or seen.speculates else None,
        ignores_eos=seen.ignores_eos,
        refused_tokens=seen.refused_tokens,
    )
    profile = replace(profile, limits=fit_lookahead(profile, seen.of("beside")))
    limits, loads, oldest_hit = with_cache(seen, profile)
    seen = replace(seen, loads=loads)

    profile = replace(
        profile, limits=limits, costs=refine(_spans(seen, limits, *UNCACHED, "cache"), profile.costs)
    )
    spans = _spans(seen, limits, *UNCACHED, "cache", "check")
    step_error, scatter = _step_error(spans, profile), _prefill_scatter(spans, profile)
    share_out = fit_packing if seen.of("beside") else fit_turnover
    profile = replace(profile, costs=share_out(profile, seen.of("users", "packed")), step_error=step_error)
    profile = calibrated(profile, _evidence(seen, scatter), step_error)
    profile = replace(
        profile, covered=Coverage(requests_a_minute=_requests_a_minute(seen), prefix_cache_tokens=oldest_hit)
    )
    profile = _covering(profile, [load.served for load in seen.loads])

    def compared(*stages: Stage) -> list[Comparison]:
        return [Comparison.of(profile, seen.with_even_steps(load)) for load in seen.of(*stages)]

    checks, others = compared("check"), compared("users", "context", "traffic")
    if misfit := worst_misfit(checks, others, step_error):
        # A queue multiplies a small drift of the server's speed. That is no misfit, as predictions state it.
        nearest = [Comparison.within_error(profile, each.measured) for each in checks]
        misfit = misfit if worst_misfit(nearest, others, step_error) else None
    errors = mean_errors([Comparison.of(profile, load.served) for load in seen.of("check")])
    return replace(profile, errors=errors, unpredictable=_why_unpredictable(seen, misfit))


def refit(profile: Profile, loads: list[list[Served]], checks: list[list[Served]]) -> Profile:
    """Calibrates on the first half of each new load. Their second halves and `checks` give the errors."""
    loads = [sorted(load, key=lambda each: each.sent_s) for load in loads]
    evidence = [mean_times(load, slice(len(load) // 2)) for load in loads]
    profile = _covering(calibrated(profile, evidence, ADDED_DOUBT), loads)
    compared = [Comparison.of(profile, load, slice(len(load) // 2, None)) for load in loads]
    compared += [Comparison.of(profile, load) for load in checks]
    misfit = worst_misfit(compared, [], profile.step_error)
    return replace(
        profile, errors=mean_errors(compared), unpredictable=misfit and f"{misfit}. {USUAL_CAUSES}"
    )


def _why_unpredictable(seen: Observations, misfit: str | None) -> str | None:
    if seen.obstacle:
        return seen.obstacle
    if seen.groups_tokens:
        hidden = f"it sends the tokens of {seen.tokens_per_step:.0f} steps at a time, which hides its steps"
        return ". ".join(filter(None, [f"{hidden}. Set its stream interval to 1", misfit and f"So {misfit}"]))
    if misfit:
        return f"{misfit}. {USUAL_CAUSES if seen.ignores_eos else ENDS_EARLY}"
    return None if seen.of("check") else UNCHECKED


def _spans(seen: Observations, limits: Limits, *stages: Stage) -> Spans:
    return Spans.of(map(seen.timeline, seen.of(*stages)), limits)


def _evidence(seen: Observations, scatter: float) -> list[Evidence]:
    backlogs = (load for load in seen.of("packed", "context") if not seen.timeline(load).plateau())
    return [backlog(load.served, scatter) for load in backlogs] + [
        mean_times(seen.with_even_steps(load)) for load in seen.of("traffic")
    ]


def _step_error(spans: Spans, profile: Profile) -> float:
    """How far all the prefills, or all the decodes, of one load are typically off."""
    modelled_s, groups = spans.modelled_s(profile.costs), 2 * spans.loads + spans.has_prompt
    counts, measured_s = np.bincount(groups), np.bincount(groups, spans.seconds)
    if not (is_clear := counts >= FEWEST_SPANS).any():
        return LEAST_STEP_ERROR
    misses = np.log(np.bincount(groups, modelled_s)[is_clear] / measured_s[is_clear])
    return max(LEAST_STEP_ERROR, math.sqrt(np.average(misses**2, weights=measured_s[is_clear])))


def _prefill_scatter(spans: Spans, profile: Profile) -> float:
    """How far a single prefill is typically off. The long ones count most, as they do in a backlog."""
    misses = np.log(spans.modelled_s(profile.costs) / spans.seconds)
    return math.sqrt(np.average(misses**2, weights=spans.seconds * spans.has_prompt))


def _requests_a_minute(seen: Observations) -> int:
    """Over all its loads, as a quota would count them."""
    seconds = sum(max(each.last_s for each in load.served) for load in seen.loads)
    return int(sum(len(load.served) for load in seen.loads) * min(1, 60 / seconds))


def _covering(profile: Profile, loads: list[list[Served]]) -> Profile:
    """A request that the server answered did fit its KV cache, whatever size the fit had given that."""
    longest = max(each.prompt_tokens + each.output_tokens for load in loads for each in load)
    if kv_tokens := profile.limits.kv_cache_tokens:
        profile = replace(profile, limits=replace(profile.limits, kv_cache_tokens=max(kv_tokens, longest)))
    peaks = [profile.covered, *(replay(profile, load)[1] for load in loads)]
    return replace(profile, covered=Coverage(*map(max, zip(*map(astuple, peaks), strict=True))))
