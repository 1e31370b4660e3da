"""Says from a server's gauges whether it was slow, and why.

A server is slow if it held requests back: they waited, or were preempted. By Little's law, the share of the
requests that are waiting is also the share of its time that a request waits.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

import numpy as np

from inferlab import Record, Run
from inferlab.plugins.metrics.scraping import Reading

FEWEST_READINGS = 4  # that show a queue. Fewer may have met a passing one
# A queue counts if it is this long on average, and takes this share of a request's time, or a long time.
LEAST_WAITING, WAITING_SHARE, SHORTEST_WAIT_S, LONG_WAIT_S = 0.75, 0.2, 0.05, 1.0
LEAST_RUNNING, WAITING_STEPS = 0.5, 2
FULL = 0.9
# Preemptions for each request: so many explain a queue, and so many are slow with or without one.
FEWEST_PREEMPTIONS, SOME_PREEMPTED, MANY_PREEMPTED = 5, 0.1, 0.3
OVERLOAD = 1.5  # how many times the others' requests a replica holds, and how many times slower each goes
SPARED = 0.1  # the others' queue beside its own, at most
FEWEST_REQUESTS = 10  # to judge a replica's pace, which a few long prompts would also lower


@dataclass(frozen=True)
class History:
    """One server's readings as columns, in the order of `Reading`. What it did not show is NaN."""

    replica: int | None
    times_s: np.ndarray  # from the start of the load
    running: np.ndarray
    waiting: np.ndarray
    kv_cache_use: np.ndarray
    preemptions: np.ndarray  # these two since the first reading
    output_tokens: np.ndarray

    @classmethod
    def of(cls, readings: Sequence[Reading], start_s: float, replica: int | None) -> "History":
        times_s, running, waiting, use, *counters = np.array(list(map(astuple, readings)), float).T
        return cls(replica, times_s - start_s, running, waiting, use, *map(_since_first, counters))


@dataclass(frozen=True)
class State:
    """A server's means over the part of the load that is judged."""

    replica: int | None
    running: float
    waiting: float
    has_queue: bool
    kv_cache_use: float  # its upper quartile while requests waited, or NaN
    preemptions: float
    requests: float  # that the load sent to it, and that were in flight in that part
    tokens_per_s: float  # for each request that it held, or NaN

    @property
    def held(self) -> float:
        return self.running + self.waiting

    @property
    def is_preempting(self) -> bool:
        share = SOME_PREEMPTED if self.has_queue else MANY_PREEMPTED
        return self.preemptions >= max(FEWEST_PREEMPTIONS, share * self.requests)

    @property
    def is_cache_full(self) -> bool:
        """Also where a few long requests leave no room for another like them."""
        return self.kv_cache_use >= min(FULL, max(2, self.running) / (max(2, self.running) + 1))


def why_slow(histories: list[History], run: Run) -> str | None:
    """One sentence on the root cause, or None if no server held requests back."""
    states = [state for history in histories if (state := _state(history, run))]
    slow = [state for state in states if state.has_queue or state.is_preempting]
    if overload := _overload(states, slow):
        return overload
    if not slow:
        return None
    if not run.handle.replicas:
        return _cause(slow[0])
    where = "every replica" if len(slow) == len(run.handle.replicas) else _named(slow)
    return f"on {where}, {_cause(_typical(slow))}"


def _typical(states: list[State]) -> State:
    figures = ("running", "waiting", "kv_cache_use", "preemptions", "requests", "tokens_per_s")
    means = {name: fmean(getattr(state, name) for state in states) for name in figures}
    return State(None, has_queue=any(state.has_queue for state in states), **means)


def _cause(state: State) -> str:
    """Preemption comes of a full cache, and either makes a queue, so the first that holds is named."""
    means = f"on average {_count(state.waiting)} waited while {_count(state.running)} ran"
    if state.is_preempting:
        return (
            f"requests were preempted and computed again, {state.preemptions:,.0f} times "
            f"for {state.requests:,.0f} requests, and {means}"
        )
    waited = f"{means}, so waiting took {state.waiting / state.held:.0%} of their time"
    if state.is_cache_full:
        return f"the KV cache was full ({state.kv_cache_use:.0%} in use) and held requests back: {waited}"
    return f"requests stood in the server's queue: {waited}"


def _overload(states: list[State], slow: list[State]) -> str | None:
    """A few replicas held far more requests than the rest, which were well, and were slower for it."""
    busy = slow or sorted(states, key=lambda state: state.held)[-1:]
    others = [state for state in states if state not in busy]
    if not others or len(others) < len(busy):
        return None
    typical, usual = _typical(busy), _typical(others)
    if min(state.held for state in busy) < OVERLOAD * max(usual.held, 1):
        return None
    if slow and usual.waiting > SPARED * typical.waiting:  # the others have no room to take its load
        return None
    were, they = ("was", "it") if len(busy) == 1 else ("were", "each")
    rest = _named(others) if len(others) == 1 else "each of the others"
    opening = (
        f"{_named(busy)} {were} overloaded: on average {they} held {_count(typical.held)} requests, "
        f"against {_count(usual.held)} on {rest}"
    )
    if slow:
        why = " for room in the KV cache" if typical.is_cache_full else ""
        return f"{opening}, and {_count(typical.waiting)} of them waited{why}"
    paces = [state.tokens_per_s for state in others if state.tokens_per_s > 0]
    if not (paces and typical.tokens_per_s > 0 and typical.requests >= FEWEST_REQUESTS):
        return None
    slowdown = float(np.median(paces)) / typical.tokens_per_s
    return (
        f"{opening}, and they took {slowdown:.1f} times as long for each token"
        if slowdown >= OVERLOAD
        else None
    )


def _state(history: History, run: Run) -> State | None:
    """None if there are too few readings to tell."""
    start_s, end_s = _judged_span_s(run)
    inside = (start_s <= history.times_s) & (history.times_s <= end_s)
    inside &= ~np.isnan(history.running + history.waiting)
    if inside.sum() < FEWEST_READINGS:
        return None
    running, waiting = float(history.running[inside].mean()), float(history.waiting[inside].mean())
    queued, held = inside & (history.waiting > 0), running + waiting
    records = [r for r in run.records if r.finished_s > start_s and r.sent_s < end_s]
    own = [record for record in records if record.replica in (None, history.replica)]
    share = waiting / held if held else 0.0
    # With none running, the gauges are only late, as some servers set them at the end of a step.
    is_long = waiting >= LEAST_WAITING and running >= LEAST_RUNNING and int(queued.sum()) >= FEWEST_READINGS
    times_s, preemptions, tokens = (
        float(column[inside][-1] - column[inside][0])
        for column in (history.times_s, history.preemptions, history.output_tokens)
    )
    return State(
        history.replica,
        running,
        waiting,
        has_queue=is_long and _waits_long(share, own),
        kv_cache_use=float(np.quantile(history.kv_cache_use[queued], 0.75)) if queued.any() else np.nan,
        preemptions=preemptions,
        # A router does not say where it sent a request.
        requests=sum(1 / len(run.handle.servers) if record.replica is None else 1 for record in own),
        tokens_per_s=tokens / (held * times_s) if held * times_s else np.nan,
    )


def _waits_long(share: float, records: list[Record]) -> bool:
    """On any server, a request waits for the step that is under way, and that is no queue."""
    wait_s = share * fmean([record.finished_s - record.sent_s for record in records] or [0.0])
    streams = [choice.chunk_times_s for record in records for choice in record.choices[:1]]
    step_s = fmean([(each[-1] - each[0]) / (len(each) - 1) for each in streams if len(each) > 1] or [0.0])
    return wait_s >= max(WAITING_STEPS * step_s, SHORTEST_WAIT_S if share >= WAITING_SHARE else LONG_WAIT_S)


def _judged_span_s(run: Run) -> tuple[float, float]:
    """The measured part of the load, without its opening.

    Users who begin together wait for each other's prompts on any server. That opening lasts until the last
    first token before the first whole answer.
    """
    first_answer_s = min(record.finished_s for record in run.completed)
    firsts_s = (record.first_token_s for record in run.completed)
    opened_s = max((each for each in firsts_s if each and each <= first_answer_s), default=first_answer_s)
    measured = run.window.records
    return max(opened_s, min(r.sent_s for r in measured)), max(r.finished_s for r in measured)


def _since_first(counter: np.ndarray) -> np.ndarray:
    """SGLang lists a counter only once it has counted, and a server that is restarted begins again at 0."""
    if np.isnan(counter).all():
        return counter
    counts = np.nan_to_num(counter)
    return np.cumsum(np.maximum(np.diff(counts, prepend=counts[0]), 0))


def _named(states: list[State]) -> str:
    *first, last = (str(state.replica) for state in states)
    return f"replicas {', '.join(first)} and {last}" if first else f"replica {last}"


def _count(mean: float) -> str:
    return f"{mean:,.0f}" if mean >= 10 else f"{mean:.1f}"
