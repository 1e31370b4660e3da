"""Works out how many prompt tokens a prefix cache could rightly have reused."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16

Blocks = NDArray[np.uint32]


def hash_blocks(ids: NDArray[np.int64]) -> Blocks:
    """A hash of the prompt up to the end of each whole block. A collision only makes the check laxer."""
    terms = ids.astype(np.uint64) + (np.arange(len(ids), dtype=np.uint64) << np.uint64(32))
    terms[:1] = 0  # a server that truncates may or may not put its start token here
    terms *= np.uint64(0x9E3779B97F4A7C15)
    terms ^= terms >> np.uint64(29)
    terms *= np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(terms.cumsum()[BLOCK_TOKENS - 1 :: BLOCK_TOKENS] >> np.uint64(32), dtype=np.uint32)


def reusable_blocks(prompts: Sequence[Blocks]) -> list[int]:
    """For each prompt, in the order sent: how many of its blocks a cache without bounds would have held."""
    blocks = np.concatenate([np.empty(0, np.uint32), *prompts])
    is_seen = np.ones(len(blocks), bool)
    is_seen[np.unique(blocks, return_index=True)[1]] = False
    ends = np.cumsum([len(prompt) for prompt in prompts])
    return [int(each.sum()) for each in np.split(is_seen, ends[:-1])][: len(prompts)]
