"""The prompts that a simulated server holds, as a radix tree. Its work grows with requests, not tokens."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16

Blocks = NDArray[np.uint32]  # a hash of the tokens up to the end of each whole block
NO_BLOCKS: Blocks = np.empty(0, np.uint32)


@dataclass(eq=False, slots=True)
class Node:
    """Blocks that follow those of its parent."""

    blocks: Blocks
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first block
    holders: int = 0  # the running sequences that pass through it
    released_at: int = 0  # what the cache's `_added` was when its last holder left


class PrefixCache:
    """Blocks that no sequence holds stay until their room is needed, and the least recently used go first."""

    def __init__(self) -> None:
        self.held_tokens = 0
        self.longest_memory = 0  # the most tokens that were added between two uses of a block
        self._root = Node(NO_BLOCKS)
        self._idle: OrderedDict[Node, None] = OrderedDict()  # a child always comes before its parent
        self._idle_tokens = self._added = 0

    def hold_known(self, blocks: Blocks) -> tuple[Node, int]:
        """Holds the longest start of `blocks` that is cached. Gives its last node, and how many it has."""
        node, known = self._root, 0
        while known < len(blocks) and (child := node.children.get(int(blocks[known]))):
            shared = min(len(child.blocks), len(blocks) - known)
            if child.blocks[shared - 1] != blocks[known + shared - 1]:  # a hash covers all before it
                shared = int((child.blocks[:shared] != blocks[known : known + shared]).argmax())
            node, known = self._split(child, shared) if shared < len(child.blocks) else child, known + shared
            self._hold(node)
        return node, known

    def extend(self, node: Node, blocks: Blocks) -> Node:
        """Adds and holds blocks that are not cached, after a node that is held."""
        if not len(blocks):
            return node
        node.children[int(blocks[0])] = child = Node(blocks.copy(), node, holders=1)
        self.held_tokens += _tokens(child)
        self._added += _tokens(child)
        return child

    def release(self, node: Node) -> None:
        """Lets go of a node, and of all before it."""
        while node.parent is not None:
            node.holders -= 1
            if not node.holders:
                self._idle[node], node.released_at = None, self._added
                self._idle_tokens += _tokens(node)
                self.held_tokens -= _tokens(node)
            node = node.parent

    def shrink(self, most_idle_tokens: float) -> None:
        while self._idle and (excess := self._idle_tokens - most_idle_tokens) > 0:
            node = next(iter(self._idle))
            if excess <= _tokens(node) - BLOCK_TOKENS:
                dropped = int(-(-excess // BLOCK_TOKENS))
                node.blocks = node.blocks[:-dropped]
                self._idle_tokens -= dropped * BLOCK_TOKENS
            else:
                assert node.parent is not None
                del self._idle[node], node.parent.children[int(node.blocks[0])]
                self._idle_tokens -= _tokens(node)

    def _hold(self, node: Node) -> None:
        if not node.holders:
            self._idle.pop(node, None)
            self._idle_tokens -= _tokens(node)
            self.held_tokens += _tokens(node)
            self.longest_memory = max(self.longest_memory, self._added - node.released_at)
        node.holders += 1

    def _split(self, node: Node, length: int) -> Node:
        """Gives a new parent, which takes the node's first blocks. The caller is to hold it at once."""
        assert node.parent is not None
        upper = Node(node.blocks[:length], node.parent, holders=node.holders, released_at=node.released_at)
        node.parent.children[int(upper.blocks[0])] = upper
        node.blocks, node.parent = node.blocks[length:], upper
        upper.children[int(node.blocks[0])] = node
        return upper


def _tokens(node: Node) -> int:
    return len(node.blocks) * BLOCK_TOKENS
