"""Chooses the next beams of the searches over the whole vocabulary, on the device."""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, Recorder, bucket_of, buckets
from inferlab.engine.backends.plain import SEARCH_FIELDS, Candidates, SearchRow
from inferlab.engine.backends.transfer import download, upload
from inferlab.engine.core.search.beam import BeamStep
from inferlab.engine.core.search.rules import apply_rules, is_forced
from inferlab.engine.core.search.selection import Pending, PendingLogprobs, Placed, Selector, TopKGroup
from inferlab.engine.steps import UnitKey

# The candidates of a row are padded to one of these. With more, launches are a small part of the work.
RECORDED_CANDIDATES = 16, 32, 64, 128, 256, 512
RECORDED_STOP_IDS = 4096  # of all searches together

Mask = NDArray[np.bool_]


class Layout(NamedTuple):
    """The sizes of a selection."""

    rows: int
    beams: int  # that are selected
    searches: int
    most: int  # candidates of a row

    @classmethod
    def padded(cls, size: int, most: int) -> "Layout":
        """Each row may be a search of its own, and one more search selects the beams that are left over."""
        return cls(size, size, size + 1, most)


class Inputs(NamedTuple):
    """The parts of the one buffer that a selection reads."""

    longest: Tensor  # [1]: the most steps that any search has made
    tokens: Tensor  # [rows], of the step
    counts: Tensor  # [rows], of candidates
    row_seats: Tensor
    beam_seats: Tensor
    searches: Tensor
    stop_ids: Tensor

    @staticmethod
    def lengths(layout: Layout) -> list[int]:
        """Of all but the stop ids."""
        return [1, layout.rows, layout.rows, layout.rows, layout.beams, layout.searches * SEARCH_FIELDS]

    @classmethod
    def view(cls, packed: Tensor, layout: Layout) -> "Inputs":
        lengths = cls.lengths(layout)
        return cls(*packed.split([*lengths, len(packed) - sum(lengths)]))


class BeamSelector(Selector):
    graphs: Graphs[Layout] | None = None

    def launch(
        self,
        hidden: Tensor,
        searches: Sequence[Placed],
        clock: StepClock,
        aborted: AbstractSet[int],
    ) -> Pending:
        groups, row_seats, beam_seats = self._lay_out(searches)
        most = self._wanted(max(group.width for group in groups))
        layout, stopped = Layout(len(row_seats), len(beam_seats), len(groups), most), None
        if self.graphs and (padded := self._recorded(self.graphs, layout, groups)):
            layout = padded
            results = self.graphs.replay(layout, self._pack(layout, groups, row_seats, beam_seats))
        else:
            packed = upload(self._pack(layout, groups, row_seats, beam_seats), hidden.device, np.int64)
            inputs = Inputs.view(packed, layout)
            found = self._candidates(hidden, inputs, most, [group for group in groups if group.job.rules])
            stopped = _check_stops(groups, found, clock, aborted)
            results = self._select(found, inputs, layout, stopped)
        top_logprobs = [self._top_logprobs(group, hidden) for group in groups]
        return partial(_read, groups, layout, download(results), stopped, top_logprobs)

    def record(self, recorder: Recorder, hidden: Tensor, most_rows: int) -> Graphs[Layout]:
        """The graphs for steps whose hidden states are in `hidden`."""
        layouts = [
            Layout.padded(size, self._padded_candidates(most))
            for size in buckets(min(most_rows, self._backend.logit_rows))
            for most in reversed(RECORDED_CANDIDATES)
            if most < 4 * size  # no search is wider than all together
        ]
        buffer = hidden.new_empty(sum(Inputs.lengths(layouts[0])) + RECORDED_STOP_IDS, dtype=torch.int64)

        def select(layout: Layout) -> Tensor:
            inputs = Inputs.view(buffer, layout)
            return self._select(self._candidates(hidden, inputs, layout.most), inputs, layout)

        return recorder.record(select, buffer, {layout: self._pack(layout, [], [], []) for layout in layouts})

    def _recorded(self, graphs: Graphs[Layout], layout: Layout, groups: list[TopKGroup]) -> Layout | None:
        """The layout of the graph that can do this selection, if there is one."""
        size = bucket_of(max(layout.rows, layout.beams))
        padded = Layout.padded(size, self._padded_candidates(layout.most))
        fits = (
            padded in graphs.graphs and sum(len(group.job.stop_ids) for group in groups) <= RECORDED_STOP_IDS
        )
        return (
            padded
            if fits and not any(group.job.stop_checker or group.job.rules for group in groups)
            else None
        )

    def _wanted(self, width: int) -> int:
        """The candidates of each row."""
        return min(2 * width, self._vocab_size)

    def _padded_candidates(self, most: int) -> int:
        return min(next((size for size in RECORDED_CANDIDATES if size >= most), most), self._vocab_size)

    def _pack(
        self, layout: Layout, groups: list[TopKGroup], row_seats: Sequence[int], beam_seats: Sequence[int]
    ) -> NDArray[np.int64]:
        """What `Inputs.view` reads."""
        tokens, counts = np.zeros((2, layout.rows), np.int64)
        seats = np.full(layout.rows + layout.beams, self._seats.spare)
        seats[: len(row_seats)], seats[layout.rows :][: len(beam_seats)] = row_seats, beam_seats
        table = np.zeros((layout.searches, SEARCH_FIELDS), np.int64)
        table[-1] = SearchRow(0, 0, first_beam=len(beam_seats), width=layout.beams - len(beam_seats))
        stop_ids, first_stop_id, longest = [], 0, 0
        for index, group in enumerate(groups):
            rows, width, own = group.rows, group.width, group.job.sorted_stop_ids
            tokens[rows], counts[rows] = np.arange(group.tokens.start, group.tokens.stop), self._wanted(width)
            table[index] = SearchRow(
                rows.start, len(group.tokens), group.beams.start, width, first_stop_id, len(own)
            )
            stop_ids.append(own)
            first_stop_id, longest = first_stop_id + len(own), max(longest, group.step)
        return np.concatenate([[longest], tokens, counts, seats, table.ravel(), *stop_ids], dtype=np.int64)

    def _candidates(
        self, hidden: Tensor, inputs: Inputs, most: int, ruled: Sequence[TopKGroup] = ()
    ) -> Candidates:
        hidden, parts = hidden.index_select(0, inputs.tokens), []
        for block in self._backend.logit_blocks(len(hidden)):
            logits = self._head(hidden[block])
            in_block = [one for one in ruled if one.rows.start < block.stop and one.rows.stop > block.start]
            shift = self._apply_rules(logits, block, in_block) if in_block else None
            parts.append(self._backend.candidates(logits, inputs.counts[block], most))
            if shift is not None:
                parts[-1].logprobs.add_(shift[:, None])
            del logits  # so that the next block's take their memory
        if len(parts) == 1:
            return parts[0]
        return Candidates(
            torch.cat([part.ids for part in parts]), torch.cat([part.logprobs for part in parts])
        )

    def _apply_rules(self, logits: Tensor, block: slice, groups: list[TopKGroup]) -> Tensor:
        """Candidates are normalized over what the rules leave. This gives what undoes that, for each row."""
        before, renormalized = self._backend.logsumexp(logits), []
        for group in groups:
            job, rows, history = group.job, group.rows_within(block), group.entry.history
            own = slice(rows.start - block.start, rows.stop - block.start)
            if history is not None:
                history = history[rows.start - group.rows.start : rows.stop - group.rows.start]
            apply_rules(job, group.step, history, logits[own], origin=before[own, None])
            if is_forced(job, group.step) or (job.rules and job.rules.renormalize):
                renormalized.append(own)
        shift = self._backend.logsumexp(logits) - before
        for own in renormalized:
            shift[own].zero_()
        return shift

    def _select(
        self, found: Candidates, inputs: Inputs, layout: Layout, stopped: Mask | None = None
    ) -> Tensor:
        """Seat the best candidates. The results are joined, so that one copy takes them to the host."""
        going_on = found
        if stopped is not None:
            mask = upload(stopped, self._backend.device, bool)
            going_on = Candidates(found.ids, found.logprobs.masked_fill(mask, -torch.inf))
        row_sums, table = self._seats.sums[inputs.row_seats], inputs.searches.view(-1, SEARCH_FIELDS)
        places, sums = self._backend.select_beams(going_on, row_sums, table, inputs.stop_ids, layout.beams)
        ids, logprobs = found.ids.view(-1), found.logprobs.view(-1)
        parents = inputs.row_seats[places // layout.most]
        self._seats.inherit(inputs.beam_seats, parents, inputs.longest, ids[places], sums)
        return torch.cat([ids, logprobs.view(torch.int32), places.int(), sums.view(torch.int32)])


def _check_stops(
    groups: list[TopKGroup], found: Candidates, clock: StepClock, aborted: AbstractSet[int]
) -> Mask | None:
    """The candidates that end on a stop string, and so are not to be chosen as live beams."""
    if not any(group.job.stop_checker for group in groups):
        return None
    ids, logprobs = download(found.ids).numpy(), download(found.logprobs).numpy()
    stopped = np.zeros(ids.shape, bool)
    with clock.paused():
        for group in groups:
            job, rows, history = group.job, group.rows, group.entry.history
            if job.stop_checker and history is not None and job.id not in aborted:
                count = int(np.isfinite(logprobs[rows]).sum(axis=1).max())
                if (answer := job.stop_checker(history[:, len(job.prompt) :], ids[rows, :count])) is not None:
                    stopped[rows, :count] = answer
    return stopped


def _read(
    groups: list[TopKGroup],
    layout: Layout,
    results: Tensor,
    stopped: Mask | None,
    top_logprobs: list[PendingLogprobs],
) -> Iterator[tuple[UnitKey, BeamStep]]:
    joined, size = results.numpy(), 2 * layout.rows * layout.most
    (ids, logprobs), (places, sums) = joined[:size].reshape(2, -1, layout.most), joined[size:].reshape(2, -1)
    logprobs, sums = logprobs.view(np.float32), sums.view(np.float32)
    for group, read_top in zip(groups, top_logprobs, strict=True):
        rows, beams = group.rows, group.beams
        own_places, own_sums = places[beams] - rows.start * layout.most, sums[beams].copy()
        own_stopped = None if stopped is None else stopped[rows]
        yield (
            group.entry.key,
            BeamStep(ids[rows], logprobs[rows], own_stopped, own_places, own_sums, read_top()),
        )
