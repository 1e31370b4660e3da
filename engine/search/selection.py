"""Picks the next beams of every search in a step, on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.plain import SEARCH_FIELDS, Candidates, Linear, PlainBackend
from inferlab.engine.backends.transfer import download, upload, upload_together
from inferlab.engine.jobs import Logprob, Update
from inferlab.engine.search.beam import BeamSearch, BeamStep
from inferlab.engine.search.logprobs import report
from inferlab.engine.search.seats import Seats


@dataclass
class Contest:
    """One search's part of a selection."""

    search: BeamSearch
    rows: slice  # of the hidden states
    picks: slice
    screened: NDArray[np.bool_] | None = None
    read_alternatives: list[Callable[[], list[Logprob]]] = field(default_factory=list)


class BeamSelector:
    def __init__(self, backend: PlainBackend, head: Linear, seats: Seats) -> None:
        self._backend = backend
        self._head = head
        self._seats = seats

    def launch(
        self, hidden: Tensor, searches: list[BeamSearch], clock: StepClock, between: Callable[[], object]
    ) -> Callable[[], list[Update]]:
        """Seat the next beams. Call the result once the step is done. Searches may end in `between`."""
        backend, seats = self._backend, self._seats
        contests, indices = self._lay_out(searches)
        counts, row_seats, pick_seats, table, end_ids = upload_together(indices, backend.device)
        most = max(indices[0])

        candidates = self._candidates(hidden, counts, most, between)
        ids, logprobs = download(candidates.ids), download(candidates.logprobs)
        if any(search.beams.screen for search in searches):
            with clock.paused():
                candidates = self._screen(contests, candidates, ids, logprobs, between)
        places, sums = backend.pick_beams(
            candidates, seats.sums[row_seats], table.view(-1, SEARCH_FIELDS), end_ids, len(pick_seats)
        )
        seats.tokens[pick_seats] = candidates.ids.view(-1)[places]
        seats.sums[pick_seats] = sums
        seats.inherit_trails(pick_seats, row_seats[places // most], max(s.picks for s in searches) - 1)

        for contest in contests:
            if (count := contest.search.job.logprobs) is not None:
                for rows in hidden[contest.rows].split(backend.logit_rows):
                    logits, unused = self._head(rows), counts.new_zeros(len(rows))
                    with backend.torch_work(len(rows)):
                        contest.read_alternatives.append(report(logits, unused, [count] * len(rows)))
                    between()
        results = [ids, logprobs, download(places), download(sums)]
        return lambda: [update for contest in contests for update in _deliver(contest, *results)]

    def _lay_out(self, searches: list[BeamSearch]) -> tuple[list[Contest], list[list[int]]]:
        contests = []
        counts: list[int] = []
        row_seats: list[int] = []
        pick_seats: list[int] = []
        table: list[int] = []
        end_ids: list[int] = []
        for search in searches:
            parents = search.seats if search.picks > 1 else [self._seats.root]
            row, pick, width = len(row_seats), len(pick_seats), search.rows
            contests.append(Contest(search, slice(row, row + len(parents)), slice(pick, pick + width)))
            table += (row, len(parents), pick, width, len(end_ids), len(search.job.end_ids))
            counts += [min(2 * width, self._backend.shape.vocab_size)] * len(parents)
            row_seats += parents
            pick_seats += search.seats
            end_ids += search.job.end_ids
        return contests, [counts, row_seats, pick_seats, table, end_ids]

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
        alternatives=[logprob for read in contest.read_alternatives for logprob in read()] or None,
    )
    return contest.search.accept(step)
