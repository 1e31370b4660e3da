"""Gives each session a replica, for sticky routing.

It is decided before the load, so it costs no time there and is the same for any number of workers.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from inferlab.contracts.requests import Chat, Prompt, Session
from inferlab.measure.preparing import Blocks, hash_blocks

LONG_PREFIX_BLOCKS = 4  # beyond what a popular prefix covers
MOST_SHARES = 1.5  # of one replica's; a prefix with more requests than this is left to all replicas
SLACK = 0.2  # how far past its share a replica may be filled, unless one group alone takes it there


def homes_of(sessions: Sequence[Session], replicas: int) -> list[int]:
    """Groups and long sessions are placed first. The rest then keep the replicas level as they begin."""
    sizes = [sum(1 for _ in session.requests()) for session in sessions]
    share = sum(sizes) / replicas
    prompts = [_blocks(next(session.requests()).prompt) for session in sessions]
    groups = _groups(prompts, sizes, most=min(sum(sizes) / 2, MOST_SHARES * share))

    homes: dict[int, int] = {}
    planned = [0] * replicas
    weighed = [(sum(sizes[number] for number in group), group) for group in groups]
    for size, group in sorted(weighed, key=lambda each: -each[0]):
        if len(group) > 1 or size > SLACK * share:
            emptiest = planned.index(min(planned))
            homes |= dict.fromkeys(group, emptiest)
            planned[emptiest] += size

    begun = [0] * replicas
    for number, size in enumerate(sizes):
        if number not in homes:
            with_room = (each for each in range(replicas) if planned[each] <= (1 + SLACK) * share - size)
            homes[number] = min(with_room, key=begun.__getitem__)
            planned[homes[number]] += size
        begun[homes[number]] += size
    return [homes[number] for number in range(len(sessions))]


def _groups(prompts: list[Blocks], sizes: list[int], most: float) -> list[list[int]]:
    """The sessions that share a long prefix, unless more than `most` requests share it."""
    lengths = list(map(len, prompts))
    _, kinds = np.unique(np.concatenate(prompts), return_inverse=True)
    is_popular = np.bincount(kinds, np.repeat(sizes, lengths))[kinds] > most
    groups = defaultdict(list)
    for number, popular in enumerate(np.split(is_popular, np.cumsum(lengths)[:-1])):
        # A block's hash covers all before it.
        prefix = prompts[number][popular.sum() + LONG_PREFIX_BLOCKS - 1 :][:1]
        groups[prefix.tobytes() or number].append(number)
    return list(groups.values())


def _blocks(prompt: Prompt) -> Blocks:
    """Four bytes of a text stand for a token, so no tokenizer is needed."""
    if not isinstance(prompt, str | Chat):
        return hash_blocks(np.asarray(prompt, np.int64))
    text = (prompt.as_text() if isinstance(prompt, Chat) else prompt).encode(errors="replace")
    return hash_blocks(np.frombuffer(text, np.uint32, len(text) // 4).astype(np.int64))
