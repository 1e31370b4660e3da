"""What follows from the times of recorded calls: which waits for which, and whose prompt each extends."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from inferlab import DatasetContext, Request, Session
from inferlab.plugins.datasets.model_calls import Call
from inferlab.plugins.datasets.spans import SpanKey
from inferlab.plugins.datasets.synthetic import key_of
from inferlab.plugins.datasets.traces import scaled

Timed = tuple[Call, Request]
NANOSECOND = 1e-9


class Chunks(NamedTuple):
    """A synthetic prompt. Its last chunk is as long as it needs to be."""

    keys: tuple[int, ...]
    starts: tuple[int, ...]


class _Step(NamedTuple):
    call: Call
    overlaps: int  # how many of the following calls began before it had ended
    ended: list[Call]  # since the call before it began, and in that order


def as_sessions(
    requests: list[Timed], max_delay_s: float | None, time_scale: float, context: DatasetContext
) -> list[Session]:
    """A session for each conversation. A call's pause counts from the last end that it waits for."""
    by_span = {call.span.key: request for call, request in requests}
    calls = sorted((call for call, _ in requests), key=Call.order)
    longest_s = math.inf if max_delay_s is None else max_delay_s
    sessions, cut, starts_s = [], 0, _starts_s(calls, longest_s)
    for conversation in _conversations(calls):
        turns, since_ns = [], conversation[0].start_ns
        for call, overlaps, ended in _steps(conversation):
            since_ns = ended[-1].end_ns if ended else since_ns
            pause_s = (call.start_ns - since_ns) * NANOSECOND
            cut += pause_s > longest_s
            delay_s = min(pause_s, longest_s) * time_scale
            turns.append(replace(by_span[call.span.key], delay_s=delay_s, overlaps=overlaps))
        turns[0] = replace(turns[0], arrival_s=starts_s[conversation[0].span.key] * time_scale)
        sessions.append(Session(turns))
    if cut:
        context.note(f"{cut} of the pauses were cut to dataset.max_delay_s={longest_s:g}")
    context.announce(
        f"The trace's model calls ({len(calls):,}) and conversations ({len(sessions):,}) span "
        f"{max(starts_s.values()) * time_scale:,.6g} s, as scaled and without its long quiet spells."
    )
    return sessions


def extending_chunks(calls: Sequence[Call], length_scale: float) -> Iterator[tuple[Call, Chunks]]:
    """A prompt extends the one that ended last before it, if that is shorter. Conversations come one by one.

    It looks first among its own agent's, as a subagent's calls lie between those of its parent.
    """
    chunks: dict[SpanKey, Chunks] = {}
    extended: set[SpanKey] = set()
    for conversation in _conversations(calls):
        latest: dict[object, Call] = {}
        for call, _, ended in _steps(conversation):
            latest.update((circle, each) for each in ended for circle in _circles(each))
            earlier = (latest[circle] for circle in _circles(call) if circle in latest)
            before = next((each for each in earlier if (each.input_len or 0) < (call.input_len or 0)), None)
            own_key = key_of(" ".join(call.span.key))
            keys, starts = chunks[before.span.key] if before else ((own_key,), (0,))
            if before and before.span.key in extended:  # calls that fan out share their history, and no more
                keys, starts = (*keys, own_key), (*starts, scaled(before.input_len or 0, length_scale))
            elif before:
                extended.add(before.span.key)
            chunks[call.span.key] = Chunks(keys, starts)
            yield call, chunks[call.span.key]


def _circles(call: Call) -> list[object]:
    """The groups of calls that it belongs to, from the nearest to the whole conversation."""
    return [(call.model, call.agent_name, call.agent_span), (call.model, call.agent_name), ()]


def _conversations(calls: Sequence[Call]) -> list[list[Call]]:
    conversations: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        conversations[call.conversation].append(call)
    return list(conversations.values())


def _steps(calls: list[Call]) -> Iterator[_Step]:
    """Of one conversation's calls, in the order of their starts."""
    starts_ns = [call.start_ns for call in calls]
    ended: dict[int, list[Call]] = defaultdict(list)  # by the place of the first call that waits for them
    for place, call in enumerate(calls):
        first_after = bisect_left(starts_ns, call.end_ns, lo=place + 1)
        ended[first_after].append(call)
        yield _Step(call, first_after - place - 1, sorted(ended.pop(place, ()), key=lambda each: each.end_ns))


def _starts_s(calls: list[Call], longest_s: float) -> dict[SpanKey, float]:
    """From the first, with the quiet spells cut short. A folder may hold recordings of different days."""
    starts_s, cut_s, busy_until_ns = {}, 0.0, calls[0].start_ns
    for call in calls:
        cut_s += max(0.0, (call.start_ns - busy_until_ns) * NANOSECOND - longest_s)
        starts_s[call.span.key] = (call.start_ns - calls[0].start_ns) * NANOSECOND - cut_s
        busy_until_ns = max(busy_until_ns, call.end_ns)
    return starts_s
