"""The most sessions a second that the batching scheduler can serve. It shares no code with inferlab."""

import heapq
import itertools
import math
from dataclasses import dataclass

from support.batching import Scheduler, Sequence


@dataclass(frozen=True)
class Turn:
    prompt: list  # of ids, with all the history
    answer: list
    think_s: float = 0.0  # before it


def backlog_capacity(settings, turns):
    """Of a trace: the rate at which its requests are served, in their order, if some are always waiting."""
    return len(turns) / finish_times_s(settings, ([turn] for turn in turns), 2 * settings.max_running)[-1]


def users_capacity(settings, sessions):
    """Of conversations: the highest steady rate among closed loops of ever more users.

    A backlog would understate it, as a turn that waits long loses its history from the prefix cache.
    `sessions` yields them without end.
    """
    best, users, no_better = 0.0, max(4, settings.max_running // 2), 0
    while no_better < 2:
        counted = max(2 * users, 200)
        times_s = finish_times_s(settings, sessions, users, enough=users + counted)
        rate = counted / (times_s[users + counted - 1] - times_s[users - 1])
        no_better = 0 if rate > 1.03 * best else no_better + 1
        best, users = max(best, rate), round(users * math.sqrt(2))
    return best


def finish_times_s(settings, sessions, users, enough=math.inf):
    """Of the sessions of a closed loop, in which each user begins another as soon as one has ended."""
    scheduler, due, rest_of, times_s = Scheduler(settings), [], {}, []
    now_s, order = 0.0, itertools.count()

    def go_on(turns):
        if turns := turns or next(sessions, None):
            heapq.heappush(due, (now_s + turns[0].think_s, next(order), turns))

    for _ in range(users):
        go_on([])
    while len(times_s) < enough and (due or not scheduler.is_idle):
        now_s = max(now_s, due[0][0]) if scheduler.is_idle else now_s
        while due and due[0][0] <= now_s:
            turn, *rest = heapq.heappop(due)[-1]
            cached = turn.answer if settings.caches_answers else ()
            scheduler.add(sequence := Sequence.of(turn.prompt, len(turn.answer), answer=cached))
            rest_of[sequence] = rest
        step = scheduler.step()
        now_s += step.cost_s
        for sequence in step.emitted:
            if sequence.generated == sequence.output_len:
                if not (rest := rest_of.pop(sequence)):
                    times_s.append(now_s)
                go_on(rest)
    return times_s
