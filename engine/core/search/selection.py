"""Picks the next beams of every search in a step, on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.plain import SEARCH_FIELDS, Candidates
from inferlab.engine.backends.transfer import download, upload, upload_together
from inferlab.engine.core.search.beam import BeamSearch, BeamStep
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.jobs import Logprob, Update
from inferlab.engine.models.decoder import Decoder


@dataclass
class Contest:
    """One search's part of a selection."""

    search: BeamSearch
    rows: slice  # of the hidden states
    picks: slice
    screened: NDArray[np.bool_] | None = None
    read_alternatives: list[Callable[[], list[Logprob]]] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return int(self.rows.stop - self.rows.start)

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
        self, hidden: Tensor, searches: list[BeamSearch], clock: StepClock, between: Callable[[], object]
    ) -> Callable[[], list[Update]]:
        """Seat the next beams. Call the result once the step is done. Searches may end in `between`."""

    def _lay_out(self, searches: list[BeamSearch]) -> tuple[list[Contest], list[int], list[int]]:
        """Also gives the seats of the rows, and those that the picks will take."""
        contests = []
        row_seats: list[int] = []
        pick_seats: list[int] = []
        for search in searches:
            row, pick = len(row_seats), len(pick_seats)
            row_seats += search.seats[: search.live] if search.step else [self._seats.root]
            pick_seats += search.seats[: search.job.width(search.step)]
            contests.append(Contest(search, slice(row, len(row_seats)), slice(pick, len(pick_seats))))
        return contests, row_seats, pick_seats

    def _report_alternatives(
        self, contests: list[Contest], hidden: Tensor, between: Callable[[], object]
    ) -> None:
        for contest in contests:
            if (count := contest.search.job.logprobs) is not None:
                for rows in hidden[contest.rows].split(self._backend.logit_rows):
                    logits, unused = self._head(rows), rows.new_zeros(len(rows), dtype=torch.int64)
                    with self._backend.torch_work(len(rows)):
                        contest.read_alternatives.append(report(logits, unused, [count] * len(rows)))
                    between()


class BeamSelector(Selector):
    """For searches over the whole vocabulary."""

    def launch(
        self, hidden: Tensor, searches: list[BeamSearch], clock: StepClock, between: Callable[[], object]
    ) -> Callable[[], list[Update]]:
        backend, seats = self._backend, self._seats
        contests, *seat_lists = self._lay_out(searches)
        rules = self._rules(contests)
        uploaded = upload_together([*seat_lists, *rules], backend.device)
        row_seats, pick_seats, counts, table, end_ids = uploaded
        most = max(rules[0])

        candidates = self._candidates(hidden, counts, most, between)
        ids, logprobs = download(candidates.ids), download(candidates.logprobs)
        if any(search.beams.screen for search in searches):
            with clock.paused():
                candidates = self._screen(contests, candidates, ids, logprobs, between)
        places, sums = backend.pick_beams(
            candidates, seats.sums[row_seats], table.view(-1, SEARCH_FIELDS), end_ids, len(pick_seats)
        )
        longest = max(search.step for search in searches)
        seats.inherit(pick_seats, row_seats[places // most], longest, candidates.ids.view(-1)[places], sums)

        self._report_alternatives(contests, hidden, between)
        results = [ids, logprobs, download(places), download(sums)]
        return lambda: [update for contest in contests for update in _deliver(contest, *results)]

    def _rules(self, contests: list[Contest]) -> list[list[int]]:
        """How many candidates each row has, the table of `pick_beams`, and its end ids."""
        counts: list[int] = []
        table: list[int] = []
        end_ids: list[int] = []
        for contest in contests:
            rows, width, ends = contest.row_count, contest.width, contest.search.job.end_ids
            counts += [min(2 * width, self._vocab_size)] * rows
            table += (contest.rows.start, rows, contest.picks.start, width, len(end_ids), len(ends))
            end_ids += ends
        return [counts, table, end_ids]

    def _candidates(
        self, hidden: Tensor, counts: Tensor, most: int, between: Callable[[], object]
    ) -> Candidates:
        size, parts = self._backend.logit_rows, []
        for rows, wanted in zip(hidden.split(size), counts.split(size), strict=True):
            parts.append(self._backend.candidates(self._head(rows), wanted, most))
            between()
        if len(parts) == 1:
            return parts[0]
        return Candidates(
            torch.cat([part.ids for part in parts]), torch.cat([part.logprobs for part in parts])
        )

    def _screen(
        self,
        contests: list[Contest],
        candidates: Candidates,
        ids: Tensor,
        logprobs: Tensor,
        between: Callable[[], object],
    ) -> Candidates:
        """Mark the candidates that end on a stop string, so that they are not chosen as live beams."""
        finished = np.zeros(ids.shape, bool)
        for contest in contests:
            if contest.search.beams.screen and not contest.search.ended:
                rows = contest.rows
                contest.screened = contest.search.screen(ids.numpy()[rows], logprobs.numpy()[rows])
                finished[rows] = False if contest.screened is None else contest.screened
                between()
        mask = upload(finished, self._backend.device, bool)
        return Candidates(candidates.ids, candidates.logprobs.masked_fill(mask, -torch.inf))


def _deliver(contest: Contest, ids: Tensor, logprobs: Tensor, places: Tensor, sums: Tensor) -> list[Update]:
    if contest.search.ended:
        return []
    step = BeamStep(
        ids.numpy()[contest.rows],
        logprobs.numpy()[contest.rows],
        contest.screened,
        (places.numpy()[contest.picks] - contest.rows.start * ids.shape[1]).astype(np.int32),
        sums.numpy()[contest.picks].copy(),
        contest.alternatives(),
    )
    return contest.search.accept(step)
