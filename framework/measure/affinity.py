"""Gives each session a replica, for sticky routing.

It is decided before the load, so it costs no time there and is the same for any number of workers.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np

from inferlab.contracts.requests import Chat, Prompt, Request, Session
from inferlab.measure.preparing import Blocks, hash_blocks

LONG_PREFIX_BLOCKS = 4  # beyond what a popular prefix covers
MOST_SHARES = 1.5  # of one replica's; a prefix with more requests than this is left to all replicas
SLACK = 0.2  # how far past its share a replica may be filled, unless one group alone takes it there
FIRST_DEPTH = 64  # blocks

Group = tuple[int, list[int]]  # how many requests it has, and the numbers of its sessions


def homes_of(
    sessions: Sequence[Session], replicas: int, hashed: Callable[[Request], Blocks] | None = None
) -> list[int]:
    """Groups and long sessions are placed first. The rest then keep the replicas level as they begin.

    `hashed` is a quicker way to the `blocks_of` a request's prompt.
    """
    sizes = [sum(1 for _ in session.requests()) for session in sessions]
    share = sum(sizes) / replicas
    firsts = (next(session.requests()) for session in sessions)
    prompts = [hashed(first) if hashed else blocks_of(first.prompt) for first in firsts]
    everyone = list(range(len(sessions)))
    waiting = _largest_first(_groups(everyone, prompts, sizes, most=min(sum(sizes) / 2, MOST_SHARES * share)))

    homes: dict[int, int] = {}
    planned = [0] * replicas
    while waiting:
        size, group = waiting.popleft()
        emptiest = planned.index(min(planned))
        if len(group) > 1 and planned[emptiest] + size > MOST_SHARES * share:
            # No replica has room for all of them, so only longer prefixes keep some together.
            waiting = _largest_first([*waiting, *_groups(group, prompts, sizes, most=size - 1)])
        elif len(group) > 1 or size > SLACK * share:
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


def _groups(numbers: list[int], prompts: list[Blocks], sizes: list[int], most: float) -> list[Group]:
    """Those of these sessions that share a long prefix, unless more than `most` requests share it."""
    weights, depth = [sizes[number] for number in numbers], FIRST_DEPTH
    # A block's hash covers all before it. So past a depth at which none is popular, none is looked at.
    while max(popular := _popular([prompts[number][:depth] for number in numbers], weights, most)) == depth:
        depth *= 4
    groups = defaultdict(list)
    for number, blocks in zip(numbers, popular, strict=True):
        prefix = prompts[number][blocks + LONG_PREFIX_BLOCKS - 1 :][:1]
        groups[prefix.tobytes() or number].append(number)
    return [(sum(sizes[number] for number in group), group) for group in groups.values()]


def _popular(prompts: list[Blocks], sizes: list[int], most: float) -> list[int]:
    """For each prompt, how many of its blocks more than `most` requests have."""
    lengths = list(map(len, prompts))
    _, kinds = np.unique(np.concatenate(prompts), return_inverse=True)
    is_popular = (np.bincount(kinds, np.repeat(sizes, lengths)) > most)[kinds]
    return [int(each.sum()) for each in np.split(is_popular, np.cumsum(lengths)[:-1])]


def _largest_first(groups: list[Group]) -> deque[Group]:
    return deque(sorted(groups, key=lambda group: -group[0]))


def blocks_of(prompt: Prompt) -> Blocks:
    """Four bytes of a text stand for a token, so no tokenizer is needed."""
    if not isinstance(prompt, str | Chat):
        return hash_blocks(np.asarray(prompt, np.int64))
    text = (prompt.as_text() if isinstance(prompt, Chat) else prompt).encode(errors="replace")
    return hash_blocks(np.frombuffer(text, np.uint32, len(text) // 4).astype(np.int64))
