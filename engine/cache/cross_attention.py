"""Cross-attention's KV cache: a source's, stored once and read by all of a job's samples or beams."""

from array import array
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.transfer import upload, upload_into
from inferlab.engine.cache.attention import KvCache
from inferlab.engine.cache.groups import CacheGroup, Extent, Hit, Holder, LayerSpec, Memory, MetadataBuilder
from inferlab.engine.cache.packing import Packer
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.jobs import pages_for
from inferlab.engine.steps import Scheduled


@dataclass(frozen=True)
class CrossAttentionSpec(LayerSpec):
    def group(self, pool: PagePool, layers: int, page_bytes: int) -> CacheGroup:
        return CrossAttentionGroup(pool)

    def builder(self, memory: Memory, layers: int) -> MetadataBuilder:
        return SourceBuilder(memory)


CROSS_ATTENTION = CrossAttentionSpec()


class SourcePages(NamedTuple):
    pages: "array[int]"
    is_unread: bool = False  # then this step encodes the source into them

    def written(self, entry: Scheduled) -> Sequence[int]:
        return self.pages if self.is_unread else ()

    def can_restart_without(self, unwritten: AbstractSet[int]) -> bool:
        return unwritten.isdisjoint(self.pages)


class CrossAttentionGroup(CacheGroup):
    """Each token of a source depends on all the others, so its pages are reused whole or not at all."""

    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool)
        self._holdings: dict[Holder, SourcePages] = {}

    def most_pages(self, extent: Extent) -> int:
        return pages_for(extent.source_tokens)

    def find(self, unit: Holder, limit: int) -> Hit:
        pages = self.pool.find_whole(unit.prefix.root, pages_for(len(unit.job.source)))
        return Hit(limit, pages, limit, unread_source=0 if pages else len(unit.job.source))

    def pages_to_start(self, unit: Holder, hit: Hit) -> int:
        return pages_for(hit.unread_source)

    def start(self, unit: Holder, hit: Hit) -> None:
        pages = hit.pages or self.pool.take(pages_for(hit.unread_source))
        self.pool.publish_whole(unit.prefix.root, pages)  # the encoder runs before any of the step's decoding
        self._holdings[unit] = SourcePages(array("i", pages), is_unread=not hit.pages)

    def advance(self, unit: Holder, entry: Scheduled) -> SourcePages:
        if (holding := self._holdings[unit]).is_unread:
            self._holdings[unit] = SourcePages(holding.pages)
        return holding

    def free(self, unit: Holder) -> None:
        self.pool.release(self._holdings.pop(unit).pages)


class Sources(NamedTuple):
    """What cross-attention layers read in a step."""

    cache: KvCache  # its batch has the decoder's tokens, each of which sees the whole of its source
    unread: Batch | None  # the tokens of the sources that this step encodes, end to end
    encoded: Tensor | None = None  # their hidden states, once the encoder has run


class SourceBuilder:
    def __init__(self, memory: Memory) -> None:
        self._backend, self._planes = memory.backend, list(memory.pages)
        self._buffer = torch.empty(memory.buffer_length, dtype=torch.int32, device=self._backend.device)

    def __call__(
        self, entries: Sequence[Scheduled], allocations: Sequence[SourcePages], batch: Batch
    ) -> Sources:
        sources = [(entry.key.job.source, own) for entry, own in zip(entries, allocations, strict=True)]
        packer = Packer(len(batch.slots), self._backend.tile_tokens, spare_slot=0)
        for entry, (source, own) in zip(entries, sources, strict=True):
            packer.fields.visible[packer.add(entry.tokens, own.pages)] = len(source)
        upload_into(self._buffer, packer.buffer())
        cache = KvCache(self._planes, Batch.view(self._buffer, len(batch.slots), batch.trails))
        unread = [(source, own.pages) for source, own in sources if own.is_unread]
        return Sources(cache, self._encoder_batch(unread, batch) if unread else None)

    def _encoder_batch(self, sources: list[tuple[list[int], "array[int]"]], batch: Batch) -> Batch:
        tokens = sum(len(source) for source, _ in sources)
        packer = Packer(tokens, self._backend.tile_tokens, spare_slot=0)
        for source, pages in sources:
            packer.fields.visible[packer.add_text(source, 0, pages)] = len(source)
        return Batch.view(upload(packer.buffer(), self._backend.device), tokens, batch.trails)
