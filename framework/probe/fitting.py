"""From observations to a profile: fit the steps, find the limits, calibrate on traffic, and check."""

import math
from dataclasses import astuple, replace
from statistics import fmean

import numpy as np

from inferlab.probe.errors import Comparison, why_unpredictable
from inferlab.probe.fit_batching import fit_batching, fit_packing
from inferlab.probe.fit_caches import with_cache
from inferlab.probe.fit_costs import fit_costs, refine
from inferlab.probe.observations import Load, Observations
from inferlab.probe.pace import Pace
from inferlab.probe.spans import Spans
from inferlab.probe.timeline import Floats, Timeline
from inferlab.simulation.profile import Coverage, Limits, Profile
from inferlab.simulation.replay import Served, replay

USUAL_BUDGET = 2048  # tokens of a step, until the fit knows better
LEAST_STEP_ERROR = 0.015
FEWEST_SPANS = 5  # of a load, to tell its own error
CHANCE = 0.3  # how far one request's time is from the model's, for no fault of the model
REQUEST_DOUBT, ADDED_DOUBT = 0.3, 0.25  # how far calibration may go with a request's cost, and with new loads
UNCHECKED = "the probe had no time to check its fit. Give it more with --seconds"


def fit_profile(seen: Observations) -> Profile:
    pace, stride = Pace(seen), seen.tokens_per_step

    def spans(loads: list[Load], limits: Limits) -> Spans:
        return Spans.of((Timeline(load.served, stride) for load in loads), limits)

    # The costs and the limits each need the other, and a rough fit is enough to find the limits.
    limits = Limits(pace.max_num_seqs, USUAL_BUDGET)
    plain = seen.of("alone", "users", "beside", "context", "traffic")
    profile = Profile(
        identity=seen.identity,
        tokenizer=seen.tokenizer,
        tokens_per_word=seen.tokens_per_word,
        costs=fit_costs(spans(plain, limits), may_pad=False),
        limits=limits,
        accept_length=stride if stride > 1 or seen.speculates else None,
    )
    rough = profile.costs
    profile = fit_batching(profile, seen.of("beside"), lambda limits: refine(spans(plain, limits), rough))
    limits, loads, oldest_hit = with_cache(seen, profile)
    seen = replace(seen, loads=loads)

    fitted = seen.of("alone", "users", "beside", "context", "cache", "traffic")
    profile = replace(profile, limits=limits, costs=fit_costs(spans(fitted, limits)))
    step_error = _step_error(spans(fitted + seen.of("check"), limits), profile)
    profile = replace(profile, costs=fit_packing(profile, seen.of("users", "beside")))
    profile = _calibrated(profile, [load.served for load in seen.of("traffic")], step_error)
    profile = replace(profile, step_error=step_error, covered=Coverage(prefix_cache_tokens=oldest_hit))
    profile = _covering(profile, [load.served for load in seen.loads])

    checks = [Comparison.of(profile, load.served) for load in seen.of("check")]
    others = [Comparison.of(profile, load.served) for load in seen.of("users", "context", "traffic")]
    profile = _judged(profile, checks, others)
    reason = seen.obstacle or profile.unpredictable or (None if checks else UNCHECKED)
    return replace(profile, unpredictable=reason)


def refit(profile: Profile, loads: list[list[Served]], checks: list[list[Served]]) -> Profile:
    """Calibrates on the first half of each new load. Their second halves and `checks` give the errors."""
    loads = [sorted(load, key=lambda each: each.sent_s) for load in loads]
    halves = [slice(len(load) // 2) for load in loads]
    profile = _covering(_calibrated(profile, loads, ADDED_DOUBT, halves), loads)
    compared = [Comparison.of(profile, load, slice(len(load) // 2, None)) for load in loads]
    return _judged(profile, compared + [Comparison.of(profile, load) for load in checks], [])


def _step_error(spans: Spans, profile: Profile) -> float:
    """How far all the prefills, or all the decodes, of one load are typically off."""
    modelled_s, groups = spans.modelled_s(profile.costs), 2 * spans.loads + spans.has_prompt
    counts, measured_s = np.bincount(groups), np.bincount(groups, spans.seconds)
    if not (is_clear := counts >= FEWEST_SPANS).any():
        return LEAST_STEP_ERROR
    misses = np.log(np.bincount(groups, modelled_s)[is_clear] / measured_s[is_clear])
    return max(LEAST_STEP_ERROR, math.sqrt(np.average(misses**2, weights=measured_s[is_clear])))


def _calibrated(
    profile: Profile, loads: list[list[Served]], doubt: float, judged: list[slice] | None = None
) -> Profile:
    """Scales the costs until whole loads have the right means, which the server's rare pauses move too.

    `doubt` is the share by which the costs are thought to be off.
    """
    from scipy.optimize import least_squares

    def scaled(factors: Floats) -> Profile:
        return replace(profile, costs=profile.costs.scaled(*factors.tolist()))

    def residuals(factors: Floats) -> Floats:
        misses = list(np.log(factors) / [doubt, doubt, REQUEST_DOUBT])
        for load, part in zip(loads, judged or [slice(None)] * len(loads), strict=True):
            noise = math.hypot(CHANCE / math.sqrt(len(load[part])), LEAST_STEP_ERROR)
            misses += list(np.log(Comparison.of(scaled(factors), load, part).mean_ratios()) / noise)
        return np.array(misses)

    # The steps are wide, as a small change of a cost moves a schedule by fits and starts.
    found = least_squares(residuals, np.ones(3), bounds=(0.1, 10), diff_step=0.03, xtol=1e-3, max_nfev=12)
    return scaled(found.x)


def _covering(profile: Profile, loads: list[list[Served]]) -> Profile:
    """A request that the server answered did fit its KV cache, whatever size the fit had given that."""
    longest = max(each.prompt_tokens + each.output_tokens for load in loads for each in load)
    if kv_tokens := profile.limits.kv_cache_tokens:
        profile = replace(profile, limits=replace(profile.limits, kv_cache_tokens=max(kv_tokens, longest)))
    peaks = [profile.covered, *(replay(profile, load)[1] for load in loads)]
    return replace(profile, covered=Coverage(*map(max, zip(*map(astuple, peaks), strict=True))))


def _judged(profile: Profile, checks: list[Comparison], others: list[Comparison]) -> Profile:
    """Each error is the mean over the loads, weighted by their requests."""
    found = [(check.errors(), len(check.measured)) for check in checks]
    errors = {
        name: fmean(*zip(*((each[name], count) for each, count in found if name in each), strict=True))
        for name in dict.fromkeys(name for each, _ in found for name in each)
    }
    return replace(
        profile, errors=errors, unpredictable=why_unpredictable(checks, others, profile.step_error)
    )
