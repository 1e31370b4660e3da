"""How a step moves recurrent states on, and what their layers read to do so."""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.recurrence import Paged, Recurrence, Runs, Search
from inferlab.engine.backends.sizes import DeltaSizes, TrailSizes
from inferlab.engine.backends.transfer import upload
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.steps import Scheduled

DECODES_AT_ONCE = 32  # PyTorch's operators hold a few copies of each one's state


@dataclass(frozen=True)
class StateSizes:
    delta: DeltaSizes
    layers: int
    page_bytes: int

    @property
    def page_floats(self) -> int:
        """A state is float32, whatever the type of the pages that hold it."""
        return self.page_bytes // torch.float32.itemsize

    @property
    def state_pages(self) -> int:
        return -(-self.layers * self.delta.state // self.page_floats)

    def trail_pages(self, rows: int, steps: int) -> int:
        """For beams that make so many steps after their prompt's."""
        return -(-self.layers * TrailSizes(self.delta, rows, steps).total // self.page_floats)


@dataclass(frozen=True, slots=True)
class Transition:
    """Consecutive tokens take the state in some pages to one in others, or in the same."""

    count: int
    source: list[int]  # none at a prompt's start
    target: list[int]


class Transitions(NamedTuple):
    """Those of one entry of a step. Beams have one, from the prompt's state to their trails."""

    parts: Sequence[Transition]

    def written(self, entry: Scheduled) -> list[int]:
        return [page for part in self.parts for page in part.target]

    def can_restart_without(self, unwritten: AbstractSet[int]) -> bool:
        return False  # some layers have already moved its state on


class RecurrenceBuilder:
    def __init__(self, sizes: StateSizes, cache: Tensor) -> None:
        """cache: [layers, 2, kv_heads, slots, head_dim]"""
        self._sizes, self._device, slots = sizes, cache.device, cache.shape[3]
        self._cells = cache.view(cache.shape[:3].numel(), slots // PAGE_TOKENS, -1).view(torch.float32)
        # A beam's trail names its ancestors' slots, and this gives the row that each had in its step.
        self._row_of_slot = torch.zeros(slots, dtype=torch.int32, device=cache.device)

    def __call__(
        self, entries: Sequence[Scheduled], allocations: Sequence[Transitions], batch: Batch
    ) -> Recurrence:
        decodes: list[tuple[int, Transition]] = []
        prefills, searches, first = [], [], 0
        for entry, transitions in zip(entries, allocations, strict=True):
            for transition in transitions.parts:
                if entry.prompt_ids is not None:
                    prefills.append(self._runs([(first, transition)]))
                elif entry.key.job.is_search:
                    searches.append(self._search(entry, transition, first, batch))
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

    def _search(self, entry: Scheduled, transition: Transition, first: int, batch: Batch) -> Search:
        job, delta = entry.key.job, self._sizes.delta
        rows, depth = slice(first, first + entry.tokens), entry.position - len(job.prompt)
        self._row_of_slot[batch.slots[rows]] = torch.arange(
            entry.tokens, dtype=torch.int32, device=self._device
        )
        oldest = max(depth - max(delta.fold_steps, delta.conv_width - 1), 0)
        ancestors = self._row_of_slot[batch.trails[batch.seats[rows], oldest : depth + 1].flip(1)]
        sizes = TrailSizes(delta, job.rows, job.max_tokens - 1)
        return Search(
            first, depth, ancestors, self._paged(transition.source), self._paged(transition.target), sizes
        )

    def _paged(self, pages: list[int]) -> Paged:
        return Paged(self._cells, upload(pages, self._device))
