"""Prompts of synthetic ids, which take almost no memory until they are read."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlab import DatasetContext


@dataclass(frozen=True, eq=False)
class TokenSource:
    """Gives the same ordinary tokens for a key, in any process, and others for any other key."""

    vocabulary: NDArray[np.int32]
    secret: np.uint64

    @classmethod
    def of(cls, context: DatasetContext) -> "TokenSource":
        vocabulary = np.array(context.tokenizer.ordinary_ids, dtype=np.int32)
        return cls(vocabulary, np.uint64(key_of(f"{context.seed} {context.salt}")))

    def tokens(self, keys: Sequence[int], chunk_len: float, length: int) -> NDArray[np.int32]:
        """`length` tokens: a chunk for each key, and the last cut short."""
        starts = np.minimum(np.round(np.arange(len(keys)) * chunk_len), length).astype(np.uint64)
        origins = _mix(np.array(keys, dtype=np.uint64) ^ self.secret) - starts
        sizes = np.diff(starts, append=length).astype(np.int64)
        draws = _mix(np.repeat(origins, sizes) + np.arange(length, dtype=np.uint64)) >> np.uint64(32)
        return self.vocabulary[(draws * np.uint64(len(self.vocabulary)) >> np.uint64(32)).view(np.int64)]


@dataclass(frozen=True, eq=False, slots=True)
class SyntheticIds(Sequence[int]):
    """The recipe of a prompt: fixed ids, then `length` synthetic ones, then fixed ones again."""

    source: TokenSource
    keys: Sequence[int]
    chunk_len: float
    length: int
    before: Sequence[int] = ()
    after: Sequence[int] = ()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.int32]:
        middle = self.source.tokens(self.keys, self.chunk_len, self.length)
        return np.concatenate([np.array(self.before, np.int32), middle, np.array(self.after, np.int32)])

    def __len__(self) -> int:
        return len(self.before) + self.length + len(self.after)

    def __iter__(self) -> Iterator[int]:
        yield from self.__array__().tolist()

    def __getitem__(self, index: Any) -> Any:
        return self.__array__()[index].tolist()


def key_of(name: str) -> int:
    """A 64-bit key for a name. Python's own `hash` differs from process to process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: one to one, and near inputs give unrelated outputs."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
