"""Decides how a closed loop's users are spread over a cycle, and how the cycle's length is learnt."""

from collections.abc import Callable
from statistics import fmean, median

from inferlab.load.arrivals import random_phases
from inferlab.load.plan import Outcome, Ramp
from inferlab.measure.planning import Workload
from inferlab.measure.window import FEWEST_FOR_EACH_USER

TO_SPARE_A_ROUND = 6  # sessions for each user
KNOWN_SHARE = 1 / 3  # of a session's length: its think time and first turn must be at least that


def plan_ramp(workload: Workload, seed: int, send_trial_round: Callable[[], Outcome]) -> Ramp | None:
    """None if all are to begin at once.

    The load's own first round shows the cycle best. A load that cannot spare one sends a round of warm-ups.
    """
    load, users, sessions = workload.load, workload.load.users or 0, len(workload.sessions)
    if load.window != "steady" or users < 2 or sessions < FEWEST_FOR_EACH_USER * users:
        return None
    phases = random_phases(users, seed)
    can_spare = sessions >= TO_SPARE_A_ROUND * users and not load.duration_s
    cycle_s = _cycle_s(workload, send_trial_round()) if load.warmups and not can_spare else None
    if cycle_s is None:
        return Ramp(phases) if workload.has_turns or sessions >= (FEWEST_FOR_EACH_USER + 1) * users else None
    is_too_short = load.duration_s is not None and load.duration_s < FEWEST_FOR_EACH_USER * cycle_s
    return None if is_too_short else Ramp(phases, cycle_s)


def _cycle_s(workload: Workload, trial: Outcome) -> float | None:
    """None if the trial, which has only first turns, shows too little of a session."""
    if not (latencies_s := [r.finished_s - r.sent_s for r in trial.records if r.error is None]):
        return None
    think_s = fmean(sum(request.delay_s or 0.0 for request in each.requests()) for each in workload.sessions)
    latency_s, turns = median(latencies_s), len(workload.requests) / len(workload.sessions)
    return think_s + latency_s if think_s + latency_s >= KNOWN_SHARE * (think_s + turns * latency_s) else None
