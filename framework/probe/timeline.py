"""Reads a server's steps off the times of a load's tokens.

The tokens of one step arrive together. So the gaps in any one stream are the server's steps, and the streams
that are open at that time are its batch.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from inferlab.simulation.replay import Served

Floats = NDArray[np.float64]

WHOLE_STREAM = 0.9  # of its steps must have had a chunk, or it would take two steps for one
SHORTEST_PLATEAU = 6  # steps


@dataclass(frozen=True)
class Plateau:
    """What a server was running while it kept other requests waiting."""

    sequences: int
    since_s: float


class Timeline:
    """`begins_s` and `ends_s` are those of the steps in which a sequence decoded."""

    def __init__(self, served: list[Served], tokens_per_step: float) -> None:
        self.served, self._tokens_per_step = served, tokens_per_step
        self._sent_s, self._first_s, self._last_s = np.array(
            [(s.sent_s, s.first_s, s.last_s) for s in served]
        ).T
        gaps, until_s = [np.empty((2, 0))], -np.inf
        for stream in sorted(served, key=lambda each: each.first_s):
            is_whole = tokens_per_step > 1 or len(stream.times_s) >= WHOLE_STREAM * stream.output_tokens
            if is_whole and stream.last_s > until_s:
                own = np.array([stream.times_s[:-1], stream.times_s[1:]])
                gaps.append(own[:, own.mean(axis=0) > until_s])
                until_s = stream.last_s
        self.begins_s, self.ends_s = np.concatenate(gaps, axis=1)

    @cached_property
    def batches(self) -> Floats:
        return self._open_at(self._middles_s, np.ones(len(self.served)))

    @cached_property
    def contexts(self) -> Floats:
        return self.tokens_at(self._middles_s)

    @cached_property
    def only_decode(self) -> NDArray[np.bool_]:
        return np.equal(self.waiting_between(self.begins_s, self.ends_s), 0)

    def waiting_between(self, begin_s: Floats | float, end_s: Floats | float) -> NDArray[np.int64]:
        """How many requests waited for their first token at some time between these."""
        sent, answered = np.sort(self._sent_s), np.sort(self._first_s)
        return np.asarray(sent.searchsorted(end_s, "right") - answered.searchsorted(begin_s))

    def tokens_at(self, times_s: Floats, *, whole_answers: bool = False) -> Floats:
        """Of the requests that were decoding: their prompts, and their answers so far."""
        if whole_answers:
            return self._open_at(times_s, np.array([s.prompt_tokens + s.output_tokens for s in self.served]))
        prompts, chunks = np.array([(each.prompt_tokens, len(each.times_s)) for each in self.served]).T
        all_chunks = np.sort(np.concatenate([each.times_s for each in self.served])).searchsorted(
            times_s, "right"
        )
        of_open = all_chunks - _sum_until(self._last_s, chunks, times_s)
        return self._open_at(times_s, prompts) + self._tokens_per_step * of_open

    def steps_during(self, request: Served) -> slice:
        """Those that overlap its wait for the first token."""
        return slice(
            self.ends_s.searchsorted(request.sent_s, "right"), self.begins_s.searchsorted(request.first_s)
        )

    def plateau(self) -> Plateau | None:
        """For requests that were all sent at once. None if none had to wait for another's end."""
        freed_s = self._last_s.min()
        admitted_s = np.sort(self._first_s[self._first_s <= freed_s])
        steps = np.count_nonzero((self.begins_s >= admitted_s[-1]) & (self.ends_s <= freed_s))
        usual_wait_s = np.diff(admitted_s, prepend=self._sent_s.min()).max()
        usual_steps = max(np.diff(self.ends_s.searchsorted(admitted_s)), default=math.inf)
        # A step of long prompts may outlast many that only decode, so the steps count beside the time.
        is_overdue = freed_s - admitted_s[-1] > usual_wait_s / 2 or steps > 2 * (usual_steps + 1)
        has_stalled = steps >= SHORTEST_PLATEAU and is_overdue
        if len(admitted_s) == len(self.served) or not has_stalled:
            return None
        return Plateau(len(admitted_s), float(admitted_s[-1]))

    def share_in_step(self) -> float:
        """Of the chunks that came while another stream ran, those that came with one of its own."""
        times_s = np.concatenate([each.times_s[1:] for each in self.served])
        steps = np.minimum(self.ends_s.searchsorted(times_s), len(self.ends_s) - 1)
        if not len(self.ends_s) or not (is_other := times_s > self.begins_s[steps]).any():
            return 1.0
        phases = ((times_s - self.begins_s[steps]) / (self.ends_s - self.begins_s + 1e-9)[steps])[is_other]
        own = min(len(self.ends_s), len(phases) - 1)
        return float((np.count_nonzero(np.abs(phases - 0.5) > 0.4) - own) / (len(phases) - own))

    @property
    def _middles_s(self) -> Floats:
        return np.asarray((self.begins_s + self.ends_s) / 2)

    def _open_at(self, times_s: Floats, amounts: Floats) -> Floats:
        return _sum_until(self._first_s, amounts, times_s) - _sum_until(self._last_s, amounts, times_s)


def _sum_until(events_s: Floats, amounts: Floats, times_s: Floats) -> Floats:
    order = np.argsort(events_s)
    return np.concatenate([[0.0], amounts[order].cumsum()])[events_s[order].searchsorted(times_s, "right")]
