"""What a kind of cache must provide. Each layer declares its own, and equal ones form a cache group."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.cache.prefix import Prefix
from inferlab.engine.jobs import Job
from inferlab.engine.steps import Allocation, Scheduled


class Holder(Protocol):
    """What a group may read of a unit: one sample, or one whole beam search."""

    job: Job
    prefix: Prefix
    rows: int
    computed: int  # shared tokens that are in the cache, or are scheduled

    @property
    def length(self) -> int:
        """The shared tokens whose ids the host knows."""

    def tokens_to_hold(self) -> tuple[int, int]:
        """After its next step: those that its rows share, and all its beams' own."""

    def page_key(self, page: int) -> bytes: ...


class Extent(NamedTuple):
    """The most that a unit will hold."""

    shared_tokens: int
    source_tokens: int = 0
    beams: int = 0  # none for a sample
    beam_steps: int = 0
    beam_tokens: int = 0


class Hit(NamedTuple):
    """What a group has cached for a waiting unit."""

    tokens: int  # of the prompt, which need not be computed
    pages: list[int]
    limit: int  # the most tokens that it was asked for
    unread_source: int = 0  # tokens that the encoder must read, all at once, in the unit's first step


class CacheGroup(ABC):
    """Hands out one kind of cache from the pool that all groups share. It holds no tensors."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    @abstractmethod
    def most_pages(self, extent: Extent) -> int: ...

    @abstractmethod
    def find(self, unit: Holder, limit: int) -> Hit:
        """The longest prefix of up to `limit` tokens, in whole pages, from which the unit could go on."""

    @abstractmethod
    def pages_to_start(self, unit: Holder, hit: Hit) -> int:
        """Besides those of the hit."""

    @abstractmethod
    def start(self, unit: Holder, hit: Hit) -> None:
        """The hit's pages have been shared already, and are now the group's to release."""

    def missing(self, unit: Holder) -> int:
        """The pages that a running unit lacks for its next step."""
        return 0

    def grow(self, unit: Holder) -> None:  # noqa: B027 - most groups take all their pages at the start
        """Take the missing pages."""

    @abstractmethod
    def advance(self, unit: Holder, entry: Scheduled) -> Allocation:
        """The unit's share of a step has been scheduled. Beams fork here, on what they share."""

    def end_schedule(self) -> None:  # noqa: B027 - few groups hold anything for one step alone
        """The step is complete."""

    @abstractmethod
    def free(self, unit: Holder) -> None: ...


@dataclass(frozen=True)
class Memory:
    """All pages on the device, and the limits of a step."""

    backend: PlainBackend
    pages: Tensor  # [layers, 2, kv_heads, slots, head_dim]. Its last page takes what padding writes
    buffer_length: int  # enough for any step's `Batch`


class MetadataBuilder(Protocol):
    """A group's half on the device."""

    def __call__(self, entries: Sequence[Scheduled], allocations: Sequence[Any], batch: Batch) -> Any:
        """What the group's layers read in one step."""


class LayerSpec(ABC):
    """The cache that a layer keeps. A subclass is a frozen dataclass, so that equal ones compare equal."""

    # Whether a layer's KV cache takes one plane of each page. Other kinds fill whole pages as they like.
    takes_a_plane: ClassVar[bool] = True
    # Whether its layers make the same calls in all steps of one size, so that those can be replayed.
    is_static: ClassVar[bool] = True

    @abstractmethod
    def group(self, pool: PagePool, layers: int, page_bytes: int) -> CacheGroup: ...

    @abstractmethod
    def builder(self, memory: Memory, layers: int) -> MetadataBuilder: ...
