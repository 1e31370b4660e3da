"""Synthetic prompts, which take almost no memory until they are read, and those of random ids among them."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from inferlab import DatasetContext

ChunkLen = float | Sequence[int]  # of every chunk, or else the place where each begins, from 0


class TokenSource(Protocol):
    """Makes the prompts of one load."""

    def prompt(
        self,
        keys: Sequence[int],
        chunk_len: ChunkLen,
        length: int,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
    ) -> Sequence[int]:
        """`length` tokens between `before` and `after`: a chunk for each key, and the last as long as needed.

        Two prompts begin alike for as long as their keys do.
        """

    def prefix(self, length: int) -> list[int]:
        """Tokens for all prompts to have in their `before`."""


class LazyIds(Sequence[int]):
    """Ids that are made anew each time that they are read."""

    __slots__ = ()

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int32]: ...

    def __iter__(self) -> Iterator[int]:
        yield from self.__array__().tolist()

    def __getitem__(self, index: Any) -> Any:
        return self.__array__()[index].tolist()


@dataclass(frozen=True, eq=False)
class RandomSource:
    """Gives the same ordinary tokens for a key, in any process, and others for any other key."""

    vocabulary: NDArray[np.int32]
    secret: np.uint64

    @classmethod
    def of(cls, context: DatasetContext) -> "RandomSource":
        return cls(np.array(context.tokenizer.ordinary_ids, dtype=np.int32), np.uint64(secret_of(context)))

    def prefix(self, length: int) -> list[int]:
        return list(self.prompt([key_of("prefix")], length, length))

    def prompt(
        self,
        keys: Sequence[int],
        chunk_len: ChunkLen,
        length: int,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
    ) -> "RandomIds":
        return RandomIds(self, keys, chunk_len, length, before, after)

    def tokens(self, keys: Sequence[int], chunk_len: ChunkLen, length: int) -> NDArray[np.int32]:
        starts = np.minimum(chunk_starts(len(keys), chunk_len), length).astype(np.uint64)
        origins = _mix(np.array(keys, dtype=np.uint64) ^ self.secret) - starts
        sizes = np.diff(starts, append=length).astype(np.int64)
        draws = _mix(np.repeat(origins, sizes) + np.arange(length, dtype=np.uint64))
        draws >>= np.uint64(32)
        draws *= np.uint64(len(self.vocabulary))
        draws >>= np.uint64(32)
        return self.vocabulary.take(draws.view(np.int64))


@dataclass(frozen=True, eq=False, slots=True)
class RandomIds(LazyIds):
    """The recipe of a prompt: fixed ids, then `length` random ones, then fixed ones again."""

    source: RandomSource
    keys: Sequence[int]
    chunk_len: ChunkLen
    length: int
    before: Sequence[int]
    after: Sequence[int]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int32]:
        middle = self.source.tokens(self.keys, self.chunk_len, self.length)
        return np.concatenate([np.array(self.before, np.int32), middle, np.array(self.after, np.int32)])

    def __len__(self) -> int:
        return len(self.before) + self.length + len(self.after)


def chunk_starts(count: int, chunk_len: ChunkLen) -> NDArray[np.int64]:
    starts = chunk_len if isinstance(chunk_len, Sequence) else np.round(np.arange(count) * chunk_len)
    return np.asarray(starts, np.int64)


def secret_of(context: DatasetContext) -> int:
    """The same for loads that are to have the same prompts."""
    return key_of(f"{context.seed} {context.salt}")


def key_of(name: str) -> int:
    """A 64-bit key for a name. Python's own `hash` differs from process to process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: one to one, and near inputs give unrelated outputs. In place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
