"""Describes a step's transitions to the recurrent layers."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.recurrence import Paged, Recurrence, Runs, Search
from inferlab.engine.backends.sizes import TrailSizes
from inferlab.engine.backends.transfer import upload
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.unit import Scheduled
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.state.recurrent import StateSizes, Transition

DECODES_AT_ONCE = 32  # PyTorch's operators hold a few copies of each one's state


class RecurrencePlanner:
    def __init__(self, sizes: StateSizes, cache: Tensor) -> None:
        """cache: [layers, 2, kv_heads, slots, head_dim]"""
        self._sizes, self._device, slots = sizes, cache.device, cache.shape[3]
        self._cells = cache.view(cache.shape[:3].numel(), slots // PAGE_TOKENS, -1).view(torch.float32)
        # A beam's trail names its ancestors' slots, and this gives the row that each had in its step.
        self._row_of_slot = torch.zeros(slots, dtype=torch.int32, device=cache.device)

    def plan(self, scheduled: Sequence[Scheduled], batch: Batch) -> Recurrence:
        decodes: list[tuple[int, Transition]] = []
        prefills, searches, first = [], [], 0
        for entry in scheduled:
            for transition in entry.transitions:
                if not entry.from_seats:
                    prefills.append(self._runs([(first, transition)]))
                elif isinstance(entry.unit, BeamSearch):
                    searches.append(self._search(entry, first, batch))
                else:
                    decodes.append((first, transition))
                first += transition.count
        starts = range(0, len(decodes), DECODES_AT_ONCE)
        return Recurrence(
            [self._runs(decodes[at : at + DECODES_AT_ONCE]) for at in starts] + prefills, searches
        )

    def _runs(self, runs: list[tuple[int, Transition]]) -> Runs:
        firsts, transitions = zip(*runs, strict=True)
        sources = list(chain.from_iterable(transition.source for transition in transitions))
        return Runs(
            firsts=upload(firsts, self._device),
            length=transitions[0].count,
            sources=self._paged(sources) if sources else None,
            targets=self._paged(list(chain.from_iterable(transition.target for transition in transitions))),
            stride=self._sizes.state_pages * self._sizes.page_floats,
        )

    def _search(self, entry: Scheduled, first: int, batch: Batch) -> Search:
        unit, delta, (transition,) = entry.unit, self._sizes.delta, entry.transitions
        rows, depth = slice(first, first + entry.count), entry.position - unit.computed
        self._row_of_slot[batch.slots[rows]] = torch.arange(
            entry.count, dtype=torch.int32, device=self._device
        )
        oldest = max(depth - max(delta.fold_steps, delta.conv_width - 1), 0)
        ancestors = self._row_of_slot[batch.trails[batch.seats[rows], oldest : depth + 1].flip(1)]
        sizes = TrailSizes(delta, unit.rows, unit.job.max_tokens - 1)
        return Search(
            first, depth, ancestors, self._paged(transition.source), self._paged(transition.target), sizes
        )

    def _paged(self, pages: list[int]) -> Paged:
        return Paged(self._cells, upload(pages, self._device))
