"""What the selectors share, which pick the next beams of every search in a step, on the device."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.jobs import Logprob, Update
from inferlab.engine.models.decoder import Decoder


@dataclass
class Contest:
    """One search's part of a selection."""

    search: BeamSearch
    tokens: range  # of the step, whose hidden states are its rows
    rows: slice
    picks: slice
    screened: NDArray[np.bool_] | None = None
    read_alternatives: list[Callable[[], list[Logprob]]] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return len(self.tokens)

    @property
    def width(self) -> int:
        return int(self.picks.stop - self.picks.start)

    def alternatives(self) -> list[Logprob] | None:
        return [logprob for read in self.read_alternatives for logprob in read()] or None


class Selector(ABC):
    def __init__(self, decoder: Decoder, seats: Seats) -> None:
        self._backend = decoder.backend
        self._head = decoder.head
        self._vocab_size = decoder.shape.vocab_size
        self._seats = seats

    @abstractmethod
    def launch(
        self,
        hidden: Tensor,
        searches: list[BeamSearch],
        ends: list[int],
        clock: StepClock,
        between: Callable[[], object],
    ) -> Callable[[], list[Update]]:
        """Seat the next beams. Call the result once the step is done. Searches may end in `between`.

        ends: where each search's tokens end in `hidden`.
        """

    def _lay_out(
        self, searches: list[BeamSearch], ends: list[int]
    ) -> "tuple[list[Contest], array[int], array[int]]":
        """Also gives the seats of the rows, and those that the picks will take."""
        contests, row_seats, pick_seats = [], array("i"), array("i")
        for search, end in zip(searches, ends, strict=True):
            row, pick, step = len(row_seats), len(pick_seats), search.step
            row_seats.extend(search.seats[: search.live] if step else [self._seats.root])
            pick_seats.extend(search.seats[: search.job.width(step)])
            rows, picks = slice(row, len(row_seats)), slice(pick, len(pick_seats))
            contests.append(Contest(search, range(end - (rows.stop - row), end), rows, picks))
        return contests, row_seats, pick_seats

    def _report_alternatives(
        self, contests: list[Contest], hidden: Tensor, between: Callable[[], object]
    ) -> None:
        for contest in contests:
            if (count := contest.search.job.logprobs) is not None:
                for rows in hidden[contest.tokens.start : contest.tokens.stop].split(
                    self._backend.logit_rows
                ):
                    logits, unused = self._head(rows), rows.new_zeros(len(rows), dtype=torch.int64)
                    with self._backend.torch_work(len(rows)):
                        contest.read_alternatives.append(report(logits, unused, [count] * len(rows)))
                    between()
