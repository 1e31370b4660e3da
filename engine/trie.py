"""A catalog as the core sees it: its items' tokens in a trie, which is a few flat arrays.

Nodes are numbered depth by depth, so a node's children lie side by side. The root is node 0.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ROOT = 0
NO_ITEM = -1
UNREACHABLE = np.iinfo(np.int16).max

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Depth:
    """What the host must know of the nodes at one depth, to plan a step without asking the device."""

    nodes: int = 0
    parents: int = 0  # nodes that have children
    items: int = 0  # nodes at which an item ends
    fan_out: int = 0  # the most children of one node


@dataclass(frozen=True, eq=False)
class Trie:
    first_child: Ints  # [nodes + 1]; a node's children end where the next one's start
    tokens: Ints  # [nodes], the one that leads to each
    items: Ints  # [nodes], the index of the item that ends there, or NO_ITEM
    to_item: NDArray[np.int16]  # [nodes], tokens down to the nearest item below; UNREACHABLE for a leaf
    depths: tuple[Depth, ...]

    def at(self, depth: int) -> Depth:
        return self.depths[depth] if depth < len(self.depths) else Depth()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.first_child, self.tokens, self.items, self.to_item))


@dataclass(frozen=True)
class Catalog:
    """The answers that a job may give. Steps count from 0, so step s takes a beam from depth s to s + 1."""

    trie: Trie
    eos_id: int | None = None  # follows each item

    @property
    def shortest(self) -> int:
        """The fewest tokens of an answer."""
        return int(self.trie.to_item[ROOT]) + (self.eos_id is not None)

    @property
    def longest(self) -> int:
        return len(self.trie.depths) - 1 + (self.eos_id is not None)

    def most_live(self, step: int) -> int:
        """How many beams can exist after a step."""
        depth = self.trie.at(step + 1)
        return depth.parents if self.eos_id is None else depth.nodes

    def most_finishing(self, step: int) -> int:
        return self.trie.at(step + (self.eos_id is None)).items


def build_trie(ids: Ints, lengths: Ints) -> Trie:
    """`ids` holds the items end to end, none of them empty. Of equal items, the first counts."""
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    tokens, items = [np.zeros(1, np.int32)], [np.full(1, NO_ITEM, np.int32)]  # these three by depth
    child_counts: list[Ints] = []
    unfinished = np.arange(len(lengths), dtype=np.int32)
    nodes = np.zeros(len(lengths), np.int64)  # that those items have reached, counted within the depth
    while len(unfinished):
        depth = len(child_counts)
        edges, nodes = np.unique(nodes << 32 | ids[starts[unfinished] + depth], return_inverse=True)
        child_counts.append(np.bincount(edges >> 32, minlength=len(tokens[-1])).astype(np.int32))
        tokens.append(edges.astype(np.int32))  # their low half
        ends = lengths[unfinished] == depth + 1
        items.append(_first_items(len(edges), nodes[ends], unfinished[ends]))
        unfinished, nodes = unfinished[~ends], nodes[~ends]
    child_counts.append(np.zeros(len(tokens[-1]), np.int32))

    depths = tuple(map(_summary, child_counts, items))
    first_child = np.cumsum(np.concatenate([[1], *child_counts], dtype=np.int32), dtype=np.int32)
    to_item = np.concatenate(_distances(child_counts, items))
    return Trie(first_child, np.concatenate(tokens), np.concatenate(items), to_item, depths)


def _first_items(node_count: int, nodes: NDArray[np.intp], indices: Ints) -> Ints:
    found = np.full(node_count, NO_ITEM, np.int32)
    np.minimum.at(found.view(np.uint32), nodes, indices.view(np.uint32))  # unsigned, NO_ITEM is the largest
    return found


def _summary(child_counts: Ints, items: Ints) -> Depth:
    parents, ends = int(np.count_nonzero(child_counts)), int(np.count_nonzero(items != NO_ITEM))
    return Depth(len(items), parents, ends, int(child_counts.max()))


def _distances(child_counts: list[Ints], items: list[Ints]) -> list[NDArray[np.int16]]:
    """`Trie.to_item` for each depth, worked out from the leaves up."""
    distances = [np.full(len(counts), UNREACHABLE, np.int16) for counts in child_counts]
    for depth in reversed(range(len(child_counts) - 1)):
        counts = child_counts[depth]
        from_child = np.where(items[depth + 1] == NO_ITEM, distances[depth + 1], 0)
        firsts = (np.cumsum(counts) - counts)[counts > 0]
        distances[depth][counts > 0] = np.minimum.reduceat(from_child, firsts) + 1
    return distances
