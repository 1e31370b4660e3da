"""Asks all cache groups the same things, so that the scheduler knows none of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.cache.attention import SELF_ATTENTION
from inferlab.engine.cache.groups import Extent, Hit, Holder, LayerSpec
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.steps import Allocation, Scheduled, StepInput


@dataclass(frozen=True)
class CacheLayout:
    """A model's cache groups, and the size of the pages that they share."""

    groups: Mapping[LayerSpec, int]  # the layers of each. Self-attention, which every model has, is the first
    sizes: Sizes

    @classmethod
    def of(cls, specs: Iterable[LayerSpec], sizes: Sizes) -> "CacheLayout":
        return cls({SELF_ATTENTION: 0} | Counter(specs), sizes)

    @property
    def planes(self) -> int:
        return max(layers for spec, layers in self.groups.items() if spec.takes_a_plane)

    def page_bytes(self, itemsize: int) -> int:
        return self.planes * 2 * PAGE_TOKENS * self.sizes.key_size * itemsize


class Reuse(NamedTuple):
    """What a waiting unit would start from: a hit in each group, all of one length."""

    tokens: int
    hits: list[Hit]

    @property
    def pages(self) -> list[int]:
        return [page for hit in self.hits for page in hit.pages]

    @property
    def unread_source(self) -> int:
        return sum(hit.unread_source for hit in self.hits)


class CacheCoordinator:
    def __init__(self, layout: CacheLayout, itemsize: int, pool: PagePool) -> None:
        self.pool = pool
        page_bytes = layout.page_bytes(itemsize)
        self._groups = [spec.group(pool, layers, page_bytes) for spec, layers in layout.groups.items()]
        self._start_step()

    def most_pages(self, extent: Extent) -> int:
        return sum(group.most_pages(extent) for group in self._groups)

    def find(self, unit: Holder, limit: int) -> Reuse:
        """Each group may shorten the prefix, and those before it are then asked again."""
        hits: dict[int, Hit] = {}
        while len(hits) < len(self._groups):
            index = next(index for index in range(len(self._groups)) if index not in hits)
            hit = self._groups[index].find(unit, limit)
            hits = (hits if hit.tokens == limit else {}) | {index: hit}
            limit = hit.tokens
        return Reuse(limit, [hits[index] for index in sorted(hits)])

    def fits(self, unit: Holder, reuse: Reuse, spare_pages: int) -> bool:
        pairs = zip(self._groups, reuse.hits, strict=True)
        needed = sum(group.pages_to_start(unit, hit) for group, hit in pairs)
        return needed + spare_pages <= self.pool.available(reuse.pages)

    def start(self, unit: Holder, reuse: Reuse) -> None:
        self.pool.share(reuse.pages)  # first, or one group could evict another's hit
        for group, hit in zip(self._groups, reuse.hits, strict=True):
            group.start(unit, hit)

    def missing(self, unit: Holder) -> int:
        return sum(group.missing(unit) for group in self._groups)

    def short_of_pages(self, units: Sequence[Holder]) -> set[Holder]:
        return {unit for group in self._groups for unit in filter(group.missing, units)}

    def grow(self, unit: Holder) -> None:
        for group in self._groups:
            group.grow(unit)

    def add_to_step(self, unit: Holder, entry: Scheduled) -> None:
        self._entries.append(entry)
        for group, allocations in self._allocations:
            allocations.append(group.advance(unit, entry))

    def end_schedule(self) -> StepInput:
        for group in self._groups:
            group.end_schedule()
        step = StepInput(tuple(self._entries), tuple(tuple(own) for _, own in self._allocations))
        self._start_step()
        return step

    def free(self, unit: Holder) -> None:
        for group in reversed(self._groups):  # so that a prefix's own pages are the last to be evicted
            group.free(unit)

    def _start_step(self) -> None:
        self._entries: list[Scheduled] = []
        self._allocations = [(group, list[Allocation]()) for group in self._groups]


def least_pages(layout: CacheLayout, itemsize: int) -> int:
    """What a short request needs."""
    caches = CacheCoordinator(layout, itemsize, PagePool(0, keep_released=False))
    return caches.most_pages(Extent(shared_tokens=2 * PAGE_TOKENS, source_tokens=PAGE_TOKENS))
