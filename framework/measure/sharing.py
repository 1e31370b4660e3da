"""Works out how many prompt tokens a prefix cache could rightly have reused."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16

Blocks = NDArray[np.uint32]


def hash_blocks(ids: Sequence[int]) -> Blocks:
    """A hash of the prompt up to the end of each whole block. A collision only makes the check laxer."""
    terms = np.asarray(ids).astype(np.uint64) + (np.arange(len(ids), dtype=np.uint64) << np.uint64(32))
    terms[:1] = 0  # a server that truncates may or may not put its start token here
    terms *= np.uint64(0x9E3779B97F4A7C15)
    terms ^= terms >> np.uint64(29)
    terms *= np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(terms.cumsum()[BLOCK_TOKENS - 1 :: BLOCK_TOKENS] >> np.uint64(32), dtype=np.uint32)


def shared_blocks(prompts: Sequence[Blocks], warmups: Sequence[Blocks]) -> int:
    """How many of the prompts' blocks a cache that began empty and forgot nothing would have held."""
    new_blocks = _distinct([*prompts, *warmups]) - _distinct(warmups)
    return sum(map(len, prompts)) - new_blocks


def _distinct(prompts: Sequence[Blocks]) -> int:
    return len(np.unique(np.concatenate(prompts))) if prompts else 0
