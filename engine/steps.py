"""What the scheduler hands to the device for one step. Nothing in it changes once it is made."""

from array import array
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.jobs import Job

IN_ITS_SEAT = -1  # in place of a catalog's node that only the device knows yet

Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class UnitKey:
    """Names one sample, or one whole beam search, to the device. Its results come back under it."""

    job: Job
    choice: int = 0


class Scheduled(NamedTuple):  # made for each token, in a third of the time that a frozen dataclass takes
    """One unit's share of a step."""

    key: UnitKey
    position: int  # of its first token
    tokens: int  # how many: in a row, or beams side by side
    seats: "array[int]"  # where the device keeps each row's last sampled token
    step: int | None  # which token of the answer it samples, from 0. None in the middle of a prompt
    prompt_ids: list[int] | None = None  # None: its tokens are those in its seats
    history: Ints | None = None  # [rows, prompt and answer], if the job needs it
    node: int = IN_ITS_SEAT  # that a sample has reached in its catalog
    scores_prompt: bool = False


class Allocation(Protocol):
    """The pages that one cache group has given to an entry of a step."""

    def written(self, entry: Scheduled) -> Iterable[int]:
        """Those that the step fills, and that later requests could reuse."""

    def can_restart_without(self, unwritten: AbstractSet[int]) -> bool:
        """Whether the entry can run again after half a forward pass, though nobody fills those pages."""


class StepInput(NamedTuple):
    entries: Sequence[Scheduled] = ()
    allocations: Sequence[Sequence[Any]] = ()  # for each cache group, the `Allocation` of each entry

    def without(self, job_ids: AbstractSet[int]) -> "StepInput":
        kept = [index for index, entry in enumerate(self.entries) if entry.key.job.id not in job_ids]
        allocations = [[group[index] for index in kept] for group in self.allocations]
        return StepInput([self.entries[index] for index in kept], allocations)

    def written_by(self, job_ids: AbstractSet[int]) -> set[int]:
        pairs = (pair for group in self.allocations for pair in zip(self.entries, group, strict=True))
        return {page for entry, own in pairs if entry.key.job.id in job_ids for page in own.written(entry)}

    def gains_by_restarting_without(self, job_ids: AbstractSet[int]) -> bool:
        rest = self.without(job_ids)
        if 2 * rest._work() >= self._work():
            return False
        unwritten = self.written_by(job_ids)
        return all(own.can_restart_without(unwritten) for group in rest.allocations for own in group)

    def _work(self) -> int:
        """In tokens. A source is read, if at all, with the first tokens of its prompt."""
        return sum(one.tokens + (0 if one.position else len(one.key.job.source)) for one in self.entries)


class StepAbandoned(Exception):
    """Leaves a forward pass, so that it can start over without the aborted jobs."""

    def __init__(self, job_ids: frozenset[int]) -> None:
        self.job_ids = job_ids


class CancelFlag(NamedTuple):
    """A step on a CPU can take many seconds, so it reads between its layers which jobs were aborted."""

    step: StepInput = StepInput()
    aborted: AbstractSet[int] = frozenset()  # other threads add to it

    def check(self) -> None:
        if self.aborted and self.step.gains_by_restarting_without(job_ids := frozenset(self.aborted)):
            raise StepAbandoned(job_ids)
