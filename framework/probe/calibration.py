"""Scales a profile's costs until whole loads come out right, as the server's rare pauses count there too."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from inferlab.probe.errors import Comparison
from inferlab.probe.timeline import Floats
from inferlab.simulation.profile import Profile
from inferlab.simulation.replay import Served, replay

CHANCE = 0.3  # how far one request's time is from the model's, for no fault of the model
LEAST_NOISE = 0.012  # of any whole load
REQUEST_DOUBT = 0.3  # by what share a request's own delay may be off

Evidence = Callable[[Profile], Sequence[float]]  # by how many of their standard errors its figures are missed


def calibrated(profile: Profile, evidence: list[Evidence], doubt: float) -> Profile:
    """`doubt` is the share by which the costs of prefill and of decoding are thought to be off."""
    from scipy.optimize import least_squares

    def scaled(factors: Floats) -> Profile:
        return replace(profile, costs=profile.costs.scaled(*factors.tolist()))

    def residuals(factors: Floats) -> Floats:
        misses = (miss for each in evidence for miss in each(scaled(factors)))
        return np.array([*np.log(factors) / [doubt, doubt, REQUEST_DOUBT], *misses])

    # The differences are wide, as a small change of a cost moves a schedule by fits and starts.
    steps = np.maximum([doubt, doubt, REQUEST_DOUBT], 0.06)
    found = least_squares(
        residuals,
        np.ones(3),
        "3-point",
        (0.1, 10),
        loss="soft_l1",
        f_scale=2,
        diff_step=steps,
        xtol=1e-3,
        max_nfev=10,
    )
    return scaled(found.x)


def mean_times(load: list[Served], judged: slice = slice(None)) -> Evidence:
    noise = math.hypot(CHANCE / math.sqrt(len(load[judged])), LEAST_NOISE)
    return lambda profile: (np.log(Comparison.of(profile, load, judged).mean_ratios()) / noise).tolist()


def backlog(load: list[Served], scatter: float) -> Evidence:
    """Of prompts that came together: the time until the last was done, which is all prefill.

    `scatter` is the share by which one prefill is off by chance. A few large steps keep most of it.
    """

    def seconds(served: list[Served]) -> float:
        last = max(served, key=lambda each: each.first_s)
        return last.first_s - last.sent_s

    steps_s = np.diff(sorted(each.first_s for each in load), prepend=min(each.sent_s for each in load))
    noise = math.hypot(scatter * np.linalg.norm(steps_s) / steps_s.sum(), LEAST_NOISE)
    return lambda profile: [math.log(seconds(replay(profile, load)[0]) / seconds(load)) / noise]
