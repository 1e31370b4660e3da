"""Finds a load's steady state: the requests that met neither its opening nor its end.

In a closed loop, users who all begin in one instant stay in step, which real ones never are. So each begins
at a random point of a request's cycle, and the steady state lasts until the first of them has nothing to ask.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from inferlab.contracts.records import Record
from inferlab.contracts.run import Run, Window
from inferlab.load.plan import Outcome
from inferlab.measure.planning import Workload

FEWEST_FOR_EACH_USER = 3  # sessions: one for the ramp, one to measure and one for the drain
SLOW_SETTLING = 0.4  # the share of such a load that is left out
SETTLING_SESSIONS = 2  # how many sessions' lengths timed arrivals get to fill the server


def steady_window(workload: Workload, load: Outcome, run: Run, *, settles_slowly: bool) -> Window | None:
    """None if the load is to be measured whole, or was too short to have a steady state."""
    records = run.records
    if workload.load.window != "steady" or not records:
        return None
    if workload.load.users == 1:  # a lone user finds the server the same each time
        return Window.whole(records) if len(records) >= FEWEST_FOR_EACH_USER else None
    spans_s = session_spans_s(records)
    last_begun_s = max(begun_s for begun_s, _ in spans_s.values())
    if workload.due_s is not None:
        start_s = SETTLING_SESSIONS * fmean(ended_s - begun_s for begun_s, ended_s in spans_s.values())
        return _between(records, start_s, last_begun_s, fewest=len(records) // 3)
    if not load.ramp_end_s:
        return None
    end_s = workload.load.duration_s or math.inf
    if len(spans_s) == len(workload.sessions):  # they ran out, so the next user to finish left
        end_s = min(end_s, *(ended_s for _, ended_s in spans_s.values() if ended_s >= last_begun_s))
    if workload.has_turns:
        unfinished = cut_short(workload, load, run)
        lengths_s = [ended_s - begun_s for n, (begun_s, ended_s) in spans_s.items() if n not in unfinished]
        if not _has_every_turn(fmean(lengths_s or [math.inf]), load.ramp_end_s, end_s):
            return None
    start_s = max(load.ramp_end_s, SLOW_SETTLING * end_s if settles_slowly else 0)
    return _between(records, start_s, end_s, fewest=math.ceil((workload.cap or 0) / 2))


def session_spans_s(records: Sequence[Record]) -> dict[int, tuple[float, float]]:
    """When each session began and ended, by its number."""
    spans_s: dict[int, tuple[float, float]] = {}
    for record in records:
        begun_s, ended_s = spans_s.get(record.request.session, (math.inf, 0.0))
        spans_s[record.request.session] = min(begun_s, record.sent_s), max(ended_s, record.finished_s)
    return spans_s


def cut_short(workload: Workload, load: Outcome, run: Run) -> set[int]:
    """The sessions that had turns left to send, unless they had outgrown the context."""
    outgrown = {workload.requests[index].session for index in load.declined}
    return {request.session for request in run.unsent} - outgrown


def _has_every_turn(session_s: float, ramp_end_s: float, end_s: float) -> bool:
    """Whether early and late turns are mixed: users were spread over a session, or went through several."""
    return 2 * ramp_end_s >= session_s or end_s - ramp_end_s >= FEWEST_FOR_EACH_USER * session_s


def _between(records: Sequence[Record], start_s: float, end_s: float, fewest: int) -> Window | None:
    """The requests that were sent after the start, and a mean latency or more before the end.

    They are chosen by when they were sent. Choosing those that ended in time would favour the short ones.
    """
    completed = [record for record in records if record.error is None]
    if not (later := [_latency_s(record) for record in completed if record.sent_s >= start_s]):
        return None
    last_sent_s = end_s - fmean(later)
    inside = [record for record in records if start_s <= record.sent_s <= last_sent_s]
    latencies_s = [_latency_s(record) for record in inside if record.error is None]
    busy_s = sum(max(0.0, min(r.finished_s, end_s) - max(r.sent_s, start_s)) for r in completed)
    if len(latencies_s) < max(2, fewest) or not busy_s:
        return None
    # By Little's law. Counting the answers between two moments would depend on which straddle them.
    mean_in_flight = busy_s / (end_s - start_s)
    return Window(inside, duration_s=sum(latencies_s) / mean_in_flight)


def _latency_s(record: Record) -> float:
    return record.finished_s - record.sent_s
