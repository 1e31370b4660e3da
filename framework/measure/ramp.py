"""Decides how a closed loop's users are spread over a cycle, and how the cycle's length is learnt."""

from collections.abc import Callable
from statistics import fmean, median

from inferlab.load.arrivals import random_phases
from inferlab.load.plan import Outcome, Ramp
from inferlab.measure.planning import Workload
from inferlab.measure.window import FEWEST_FOR_EACH_USER

TO_SPARE_A_ROUND = 6  # sessions for each user


def plan_ramp(workload: Workload, seed: int, send_trial_round: Callable[[], Outcome]) -> Ramp | None:
    """None if all are to begin at once.

    The load's own first round shows the cycle best. A load that cannot spare one sends a round of warm-ups.
    """
    load, users, sessions = workload.load, workload.load.users or 0, len(workload.sessions)
    if load.window != "steady" or users < 2 or sessions < FEWEST_FOR_EACH_USER * users:
        return None
    phases = random_phases(users, seed)
    if sessions >= TO_SPARE_A_ROUND * users and not load.duration_s:
        return Ramp(phases)
    answered = [r for r in send_trial_round().records if r.error is None] if load.warmups else []
    if not answered:
        return Ramp(phases) if sessions >= (FEWEST_FOR_EACH_USER + 1) * users else None
    think_s = fmean(sum(request.delay_s or 0.0 for request in each.requests()) for each in workload.sessions)
    cycle_s = think_s + median(record.finished_s - record.sent_s for record in answered)
    return (
        None
        if load.duration_s and load.duration_s < FEWEST_FOR_EACH_USER * cycle_s
        else Ramp(phases, cycle_s)
    )
