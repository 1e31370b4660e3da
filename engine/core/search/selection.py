"""What the selectors share, which choose the next beams of every search in a step, on the device."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.jobs import Job, Logprob
from inferlab.engine.models.model import Model
from inferlab.engine.steps import Scheduled, UnitKey

Placed = tuple[Scheduled, int]  # an entry, and where its tokens end among the step's hidden states
# Results that the device may still be working on. Call it once the step is done.
Pending = Callable[[], Iterable[tuple[UnitKey, Any]]]
PendingLogprobs = Callable[[], list[Logprob] | None]


class TopKGroup(NamedTuple):
    """One search's part of a selection: its rows' candidates compete for its beams."""

    entry: Scheduled
    job: Job
    step: int
    tokens: range  # of the step, whose hidden states are its rows
    rows: slice
    beams: slice  # among those that are selected

    @property
    def width(self) -> int:
        return int(self.beams.stop - self.beams.start)

    def rows_within(self, block: slice) -> slice:
        return slice(max(self.rows.start, block.start), min(self.rows.stop, block.stop))


class Selector(ABC):
    def __init__(self, model: Model, seats: Seats) -> None:
        self._backend = model.backend
        self._head = model.head
        self._vocab_size = model.config.vocab_size
        self._seats = seats

    @abstractmethod
    def launch(
        self,
        hidden: Tensor,
        searches: Sequence[Placed],
        clock: StepClock,
        aborted: AbstractSet[int],
    ) -> Pending:
        """Seat the next beams."""

    def _lay_out(self, searches: Sequence[Placed]) -> "tuple[list[TopKGroup], array[int], array[int]]":
        """Also gives the seats of the rows, and those that the selected beams will take."""
        groups, row_seats, beam_seats = [], array("i"), array("i")
        for entry, end in searches:
            row, beam, job, step = len(row_seats), len(beam_seats), entry.key.job, entry.step or 0
            row_seats.extend(entry.seats[: entry.tokens] if step else [self._seats.root])
            beam_seats.extend(entry.seats[: job.width(step)])
            rows, beams = slice(row, len(row_seats)), slice(beam, len(beam_seats))
            groups.append(TopKGroup(entry, job, step, range(end - (rows.stop - row), end), rows, beams))
        return groups, row_seats, beam_seats

    def _top_logprobs(self, group: TopKGroup, hidden: Tensor) -> PendingLogprobs:
        """Those of each row, if the job reports any."""
        if (count := group.job.logprobs) is None:
            return lambda: None
        own, reads = hidden[group.tokens.start : group.tokens.stop], []
        for block in self._backend.logit_blocks(len(own)):
            logits = self._head(own[block])
            with self._backend.torch_work(len(logits)):
                unused = logits.new_zeros(len(logits), dtype=torch.int64)
                reads.append(report(logits, unused, [count] * len(logits)))
        return lambda: [logprob for read in reads for logprob in read()]
