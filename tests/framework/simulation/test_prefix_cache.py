"""The radix tree, against a cache that keeps each block by itself."""

import random
from collections import Counter

import numpy as np
import pytest

from inferlab.simulation.prefix_cache import BLOCK_TOKENS, PrefixCache


def blocks_of(text):
    """A block for each letter."""
    return np.array([int(text[:end], 36) for end in range(1, len(text) + 1)], np.uint32)


def hold(cache, text):
    node, known = cache.hold_known(blocks := blocks_of(text))
    return cache.extend(node, blocks[known:]), known


def test_the_least_recently_used_prompt_loses_its_end_first():
    cache = PrefixCache()
    for text in ("abcd", "abxy", "pq"):
        cache.release(hold(cache, text)[0])
    cache.shrink(5 * BLOCK_TOKENS)
    assert [cache.hold_known(blocks_of(text))[1] for text in ("abcd", "abxy", "pq")] == [2, 3, 2]


def test_its_memory_is_what_was_added_between_two_uses():
    cache = PrefixCache()
    for text in ("ab", "pqr", "xyzw", "ab"):
        cache.release(hold(cache, text)[0])
    assert cache.longest_memory == 7 * BLOCK_TOKENS


@pytest.mark.parametrize("seed", range(5))
def test_any_use_gives_the_hits_and_the_accounts_of_a_plain_cache(seed):
    chance, cache, held = random.Random(seed), PrefixCache(), []
    holders, idle = Counter(), []  # by a block's whole prefix; the least recently used comes first
    for _ in range(1000):
        if (draw := chance.random()) < 0.4:
            text = "".join(chance.choices("ab", k=chance.randint(0, 6)))
            prefixes = [text[:end] for end in range(1, len(text) + 1)]
            node, known = hold(cache, text)
            assert known == sum(each in idle or holders[each] > 0 for each in prefixes)
            held.append((node, prefixes))
            holders.update(prefixes)
            idle = [each for each in idle if each not in prefixes]
        elif draw < 0.85 and held:
            node, prefixes = held.pop(chance.randrange(len(held)))
            cache.release(node)
            holders.subtract(prefixes)
            idle += [each for each in reversed(prefixes) if not holders[each]]
        else:
            cache.shrink(room := chance.randint(0, 40 * BLOCK_TOKENS))
            idle = idle[max(0, len(idle) - room // BLOCK_TOKENS) :]
        assert cache.held_tokens == BLOCK_TOKENS * len(+holders)
