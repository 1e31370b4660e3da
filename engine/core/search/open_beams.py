"""Picks the next beams of the searches over the whole vocabulary, on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, Recorder, bucket_of, buckets
from inferlab.engine.backends.plain import SEARCH_FIELDS, Candidates
from inferlab.engine.backends.transfer import download, upload
from inferlab.engine.core.search.beam import BeamSearch, BeamStep
from inferlab.engine.core.search.selection import Contest, Selector
from inferlab.engine.jobs import Update

# The candidates of a row are padded to one of these. With more, launches are a small part of the work.
RECORDED_CANDIDATES = 16, 32, 64, 128, 256, 512
RECORDED_END_IDS = 4096  # of all searches together


class Layout(NamedTuple):
    """The sizes of a selection."""

    rows: int
    picks: int
    searches: int
    most: int  # candidates of a row

    @classmethod
    def padded(cls, size: int, most: int) -> "Layout":
        """Each row may be a search of its own, and one more search makes the picks that are left over."""
        return cls(size, size, size + 1, most)

    @property
    def parts(self) -> list[int]:
        """The lengths of what its input holds before the end ids."""
        return [1, self.rows, self.rows, self.rows, self.picks, self.searches * SEARCH_FIELDS]


class BeamSelector(Selector):
    graphs: Graphs[Layout] | None = None

    def launch(
        self,
        hidden: Tensor,
        searches: list[BeamSearch],
        ends: list[int],
        clock: StepClock,
        between: Callable[[], object],
    ) -> Callable[[], list[Update]]:
        contests, row_seats, pick_seats = self._lay_out(searches, ends)
        most = self._wanted(max(contest.width for contest in contests))
        layout = Layout(len(row_seats), len(pick_seats), len(searches), most)
        if self.graphs and (padded := self._recorded(self.graphs, layout, searches)):
            layout = padded
            results = self.graphs.replay(layout, self._pack(layout, contests, row_seats, pick_seats))
        else:
            packed = upload(self._pack(layout, contests, row_seats, pick_seats), hidden.device, np.int64)
            screen = partial(self._screen, contests, clock, between)
            results = self._select(hidden, packed, layout, between, screen)
        self._report_alternatives(contests, hidden, between)
        return partial(_deliver, contests, layout, download(results))

    def record(self, recorder: Recorder, hidden: Tensor, most_rows: int) -> Graphs[Layout]:
        """The graphs for steps whose hidden states are in `hidden`."""
        layouts = [
            Layout.padded(size, self._padded_candidates(most))
            for size in buckets(min(most_rows, self._backend.logit_rows))
            for most in reversed(RECORDED_CANDIDATES)
            if most < 4 * size  # no search is wider than all together
        ]
        buffer = hidden.new_empty(sum(layouts[0].parts) + RECORDED_END_IDS, dtype=torch.int64)
        padding = {layout: self._pack(layout, [], [], []) for layout in layouts}
        return recorder.record(partial(self._select, hidden, buffer), buffer, padding)

    def _recorded(self, graphs: Graphs[Layout], layout: Layout, searches: list[BeamSearch]) -> Layout | None:
        """The layout of the graph that can do this selection, if there is one."""
        padded = Layout.padded(
            bucket_of(max(layout.rows, layout.picks)), self._padded_candidates(layout.most)
        )
        fits = padded in graphs.graphs and sum(len(search.end_ids) for search in searches) <= RECORDED_END_IDS
        return padded if fits and not any(search.is_screened for search in searches) else None

    def _wanted(self, width: int) -> int:
        """The candidates of each row."""
        return min(2 * width, self._vocab_size)

    def _padded_candidates(self, most: int) -> int:
        return min(next((size for size in RECORDED_CANDIDATES if size >= most), most), self._vocab_size)

    def _pack(
        self, layout: Layout, contests: list[Contest], row_seats: Sequence[int], pick_seats: Sequence[int]
    ) -> NDArray[np.int64]:
        """The input of `_select`."""
        tokens, counts = np.zeros((2, layout.rows), np.int64)
        seats = np.full(layout.rows + layout.picks, self._seats.spare)
        seats[: len(row_seats)], seats[layout.rows :][: len(pick_seats)] = row_seats, pick_seats
        table, end_ids, longest = np.zeros((layout.searches, SEARCH_FIELDS), np.int64), [], 0
        table[-1, 2:4] = len(pick_seats), layout.picks - len(pick_seats)
        ends_at = 0
        for index, contest in enumerate(contests):
            search, rows, width = contest.search, contest.rows, contest.width
            tokens[rows], counts[rows] = (
                np.arange(contest.tokens.start, contest.tokens.stop),
                self._wanted(width),
            )
            table[index] = (
                rows.start,
                contest.row_count,
                contest.picks.start,
                width,
                ends_at,
                len(search.end_ids),
            )
            end_ids.append(search.end_ids)
            ends_at, longest = ends_at + len(search.end_ids), max(longest, search.step)
        return np.concatenate([[longest], tokens, counts, seats, table.ravel(), *end_ids], dtype=np.int64)

    def _select(
        self,
        hidden: Tensor,
        packed: Tensor,
        layout: Layout,
        between: Callable[[], object] = lambda: None,
        screen: Callable[[Candidates], Candidates] = lambda candidates: candidates,
    ) -> Tensor:
        """All of the device's work. Its results are joined, so that one copy takes them to the host."""
        parts = packed.split([*layout.parts, len(packed) - sum(layout.parts)])
        longest, tokens, counts, row_seats, pick_seats, table, end_ids = parts
        found = self._candidates(hidden.index_select(0, tokens), counts, layout.most, between)
        places, sums = self._backend.pick_beams(
            screen(found), self._seats.sums[row_seats], table.view(-1, SEARCH_FIELDS), end_ids, layout.picks
        )
        ids, logprobs = found.ids.view(-1), found.logprobs.view(-1)
        self._seats.inherit(pick_seats, row_seats[places // layout.most], longest, ids[places], sums)
        return torch.cat([ids, logprobs.view(torch.int32), places.int(), sums.view(torch.int32)])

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
        self, contests: list[Contest], clock: StepClock, between: Callable[[], object], found: Candidates
    ) -> Candidates:
        """Mark the candidates that end on a stop string, so that they are not chosen as live beams."""
        if not any(contest.search.is_screened for contest in contests):
            return found
        ids, logprobs = download(found.ids).numpy(), download(found.logprobs).numpy()
        finished = np.zeros(ids.shape, bool)
        with clock.paused():
            for contest in contests:
                if contest.search.is_screened and not contest.search.ended:
                    rows = contest.rows
                    contest.screened = contest.search.screen(ids[rows], logprobs[rows])
                    finished[rows] = False if contest.screened is None else contest.screened
                    between()
        mask = upload(finished, self._backend.device, bool)
        return Candidates(found.ids, found.logprobs.masked_fill(mask, -torch.inf))


def _deliver(contests: list[Contest], layout: Layout, results: Tensor) -> list[Update]:
    joined, size = results.numpy(), 2 * layout.rows * layout.most
    (ids, logprobs), (places, sums) = joined[:size].reshape(2, -1, layout.most), joined[size:].reshape(2, -1)
    logprobs, sums = logprobs.view(np.float32), sums.view(np.float32)
    updates = []
    for contest in contests:
        if not contest.search.ended:
            rows, picks = contest.rows, contest.picks
            own_places, own_sums = places[picks] - rows.start * layout.most, sums[picks].copy()
            step = BeamStep(
                ids[rows], logprobs[rows], contest.screened, own_places, own_sums, contest.alternatives()
            )
            updates += contest.search.accept(step)
    return updates
