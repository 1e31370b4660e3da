"""Self-attention's KV cache: pages that a unit's rows share, and a slot for each beam in each step."""

from array import array
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.cache.groups import CacheGroup, Extent, Hit, Holder, LayerSpec, Memory, MetadataBuilder
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.jobs import PAGE_TOKENS, pages_for
from inferlab.engine.steps import Ints, Scheduled

WITHIN_PAGE = np.arange(PAGE_TOKENS, dtype=np.int32)


class KvCache(NamedTuple):
    """What attention layers read in a step."""

    layers: Sequence[Tensor]  # each [2, kv_heads, slots, head_dim]
    batch: Batch


@dataclass(frozen=True)
class SelfAttentionSpec(LayerSpec):
    def group(self, pool: PagePool, layers: int, page_bytes: int) -> CacheGroup:
        return SelfAttentionGroup(pool)

    def builder(self, memory: Memory, layers: int) -> MetadataBuilder:
        planes = list(memory.pages)
        return lambda entries, allocations, batch: KvCache(planes, batch)


SELF_ATTENTION = SelfAttentionSpec()


class PageTable(NamedTuple):
    """Its arrays go into each step's buffer as blocks of memory. They are replaced, and never changed."""

    pages: "array[int]"
    trail_pages: "array[int]"  # for the tokens that beams do not share

    def trail_slots(self, first: int, count: int) -> Ints:
        """Where some of the beams' tokens go, which are counted over all their steps."""
        first_page, start = divmod(first, PAGE_TOKENS)
        pages = np.array(self.trail_pages[first_page : first_page + pages_for(start + count)], np.int32)
        return (pages[:, None] * PAGE_TOKENS + WITHIN_PAGE).ravel()[start : start + count]

    def written(self, entry: Scheduled) -> Sequence[int]:
        return self.pages[entry.position // PAGE_TOKENS :]

    def can_restart_without(self, unwritten: AbstractSet[int]) -> bool:
        return unwritten.isdisjoint(self.pages)


@dataclass(slots=True)
class _Holding:
    table: PageTable
    published: int  # leading pages that others can find
    shared_slots: int = 0
    trail_slots: int = 0


class SelfAttentionGroup(CacheGroup):
    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool)
        self._holdings: dict[Holder, _Holding] = {}

    def most_pages(self, extent: Extent) -> int:
        return pages_for(extent.shared_tokens) + pages_for(extent.beam_tokens)

    def find(self, unit: Holder, limit: int) -> Hit:
        pages = self.pool.find(map(unit.page_key, range(limit // PAGE_TOKENS)))
        return Hit(len(pages) * PAGE_TOKENS, pages, limit)

    def pages_to_start(self, unit: Holder, hit: Hit) -> int:
        return sum(map(pages_for, unit.tokens_to_hold())) - len(hit.pages)

    def start(self, unit: Holder, hit: Hit) -> None:
        self._holdings[unit] = _Holding(PageTable(array("i", hit.pages), array("i")), len(hit.pages))
        self.grow(unit)

    def missing(self, unit: Holder) -> int:
        holding, (shared, own) = self._holdings[unit], unit.tokens_to_hold()
        if shared <= holding.shared_slots and own <= holding.trail_slots:
            return 0
        return pages_for(shared) + pages_for(own) - sum(map(len, holding.table))

    def grow(self, unit: Holder) -> None:
        holding = self._holdings[unit]
        pages, trail_pages = (
            held + array("i", self.pool.take(pages_for(tokens) - len(held)))
            for held, tokens in zip(holding.table, unit.tokens_to_hold(), strict=True)
        )
        holding.table = PageTable(pages, trail_pages)
        holding.shared_slots, holding.trail_slots = len(pages) * PAGE_TOKENS, len(trail_pages) * PAGE_TOKENS

    def advance(self, unit: Holder, entry: Scheduled) -> PageTable:
        holding = self._holdings[unit]
        if unit.computed // PAGE_TOKENS > holding.published:
            self._publish(unit, holding)
        return holding.table

    def free(self, unit: Holder) -> None:
        holding = self._holdings.pop(unit)
        self._publish(unit, holding)
        self.pool.release(holding.table.pages + holding.table.trail_pages)

    def _publish(self, unit: Holder, holding: _Holding) -> None:
        """Pages are offered once scheduled: each layer stores all of a step's keys before any is read."""
        for index in range(holding.published, min(unit.computed, unit.length) // PAGE_TOKENS):
            self.pool.publish(holding.table.pages[index], unit.page_key(index))
            holding.published = index + 1
