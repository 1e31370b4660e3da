"""Gives each session a replica, for sticky routing.

It is decided before the load, so it costs no time there and is the same for any number of workers.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from inferlab.contracts.requests import Chat, Prompt, Session
from inferlab.measure.preparing import Blocks, hash_blocks

LONG_PREFIX_BLOCKS = 4  # beyond what a popular prefix covers
MOST_SHARES = 1.5  # of one replica's; a prefix with more requests than this is left to all replicas
SLACK = 0.2  # how far past its share a replica may be filled, unless one group alone takes it there

Group = tuple[int, list[int]]  # how many requests it has, and the numbers of its sessions


def homes_of(sessions: Sequence[Session], replicas: int) -> list[int]:
    """Groups and long sessions are placed first. The rest then keep the replicas level as they begin."""
    sizes = [sum(1 for _ in session.requests()) for session in sessions]
    share = sum(sizes) / replicas
    prompts = [_blocks(next(session.requests()).prompt) for session in sessions]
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
    lengths = [len(prompts[number]) for number in numbers]
    _, kinds = np.unique(np.concatenate([prompts[number] for number in numbers]), return_inverse=True)
    is_popular = (np.bincount(kinds, np.repeat([sizes[number] for number in numbers], lengths)) > most)[kinds]
    groups = defaultdict(list)
    for number, popular in zip(numbers, np.split(is_popular, np.cumsum(lengths)[:-1]), strict=True):
        # A block's hash covers all before it.
        prefix = prompts[number][popular.sum() + LONG_PREFIX_BLOCKS - 1 :][:1]
        groups[prefix.tobytes() or number].append(number)
    return [(sum(sizes[number] for number in group), group) for group in groups.values()]


def _largest_first(groups: list[Group]) -> deque[Group]:
    return deque(sorted(groups, key=lambda group: -group[0]))


def _blocks(prompt: Prompt) -> Blocks:
    """Four bytes of a text stand for a token, so no tokenizer is needed."""
    if not isinstance(prompt, str | Chat):
        return hash_blocks(np.asarray(prompt, np.int64))
    text = (prompt.as_text() if isinstance(prompt, Chat) else prompt).encode(errors="replace")
    return hash_blocks(np.frombuffer(text, np.uint32, len(text) // 4).astype(np.int64))
