"""Holds a profile against requests that were measured, by giving them to the model when they were sent."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from inferlab.simulation.intake import Intake
from inferlab.simulation.prefix_cache import BLOCK_TOKENS
from inferlab.simulation.profile import Coverage, Profile
from inferlab.simulation.scheduler import Scheduler, Sequence


@dataclass(frozen=True)
class Served:
    """A request that succeeded."""

    sent_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    times_s: list[float]  # of its chunks. Where those were not kept, of its first and its last

    @property
    def first_s(self) -> float:
        return self.times_s[0]

    @property
    def last_s(self) -> float:
        return self.times_s[-1]


def replay(profile: Profile, load: list[Served]) -> tuple[list[Served], Coverage]:
    """The same requests with the times that the model gives them, and the most that they asked of it."""
    scheduler = Scheduler(profile)
    sequences = [
        Sequence(each.prompt_tokens, each.output_tokens, given_cached=each.cached_tokens) for each in load
    ]
    if profile.limits.kv_cache_tokens:  # a preempted request may find its own blocks in the prefix cache
        for number, sequence in enumerate(sequences):
            count = (sequence.prompt_tokens + sequence.output_tokens) // BLOCK_TOKENS
            sequence.blocks = np.full(count, number, np.uint32)
    # Of those that come in one instant, the server took first the one that it answered first.
    intake, sent = (
        Intake(profile),
        sorted(enumerate(load), key=lambda pair: (pair[1].sent_s, pair[1].first_s)),
    )
    arrivals_s = {place: intake.arrival_s(each.sent_s, each.prompt_tokens) for place, each in sent}
    order = sorted(arrivals_s, key=arrivals_s.__getitem__)
    _play(scheduler, ((arrivals_s[place], sequences[place]) for place in order))
    replayed = [replace(each, times_s=done.times_s) for each, done in zip(load, sequences, strict=True)]
    return replayed, scheduler.take_peaks()


def _play(scheduler: Scheduler, arrivals: Iterable[tuple[float, Sequence]]) -> None:
    for arrival_s, sequence in arrivals:
        while scheduler.due_s <= arrival_s:
            scheduler.advance()
        scheduler.add(sequence, arrival_s)
    while scheduler.due_s < math.inf:
        scheduler.advance()
