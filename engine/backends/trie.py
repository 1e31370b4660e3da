"""A catalog's trie on the device, and the rule that says where a row may go in it."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from inferlab.engine.backends.transfer import upload
from inferlab.engine.trie import NO_ITEM, ROOT, Trie

NO_EOS = -1  # in place of an EOS token's id


@dataclass(frozen=True)
class Branches:
    """Each row's ways on: [rows, 1 + fan-out]. The first is the EOS token, which stays at the row's node."""

    tokens: Tensor
    nodes: Tensor
    lives: Tensor  # it leads to an item within the steps that are left
    finishes: Tensor  # it completes an answer

    def of(self, rows: list[int]) -> "Branches":
        return Branches(self.tokens[rows], self.nodes[rows], self.lives[rows], self.finishes[rows])

    def restrict(self, logits: Tensor) -> Tensor:
        """The logits, with -inf for each token that neither lives nor finishes."""
        tokens = self.tokens.long()
        allowed = torch.where(self.lives | self.finishes, logits.gather(1, tokens), -torch.inf)
        return torch.full_like(logits, -torch.inf).scatter_reduce_(1, tokens, allowed, "amax")

    def follow(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The node that each row's token leads to, and whether it finishes."""
        taken = (self.tokens == tokens[:, None]) & (self.lives | self.finishes)
        column = taken.int().argmax(dim=1, keepdim=True)
        return self.nodes.gather(1, column)[:, 0], self.finishes.gather(1, column)[:, 0]


@dataclass(frozen=True)
class DeviceTrie:
    """The arrays of a `Trie`."""

    first_child: Tensor
    tokens: Tensor
    items: Tensor
    to_item: Tensor

    def branches(self, nodes: Tensor, steps_left: Tensor, stop_ids: Tensor, fan_out: int) -> Branches:
        """All three are [rows]. `steps_left` does not count this step."""
        nodes, steps_left, stop_ids = nodes[:, None], steps_left[:, None], stop_ids[:, None]
        children = self.first_child[nodes] + torch.arange(fan_out, dtype=torch.int32, device=nodes.device)
        exists = children < self.first_child[nodes + 1]
        children = torch.where(exists, children, ROOT)
        has_eos, is_item = stop_ids != NO_EOS, self.items[children] != NO_ITEM
        tokens_to_go = torch.where(has_eos & is_item, 0, self.to_item[children]).int() + has_eos
        may_end = has_eos & (self.items[nodes] != NO_ITEM)
        return Branches(
            tokens=torch.cat([stop_ids.clamp(min=0).int(), self.tokens[children]], dim=1),
            nodes=torch.cat([nodes, children], dim=1),
            lives=torch.cat([torch.zeros_like(may_end), exists & (tokens_to_go <= steps_left)], dim=1),
            finishes=torch.cat([may_end, is_item & ~has_eos], dim=1),
        )


class DeviceTries:
    """Copies a trie to the device when it is first used, and keeps the copy while the trie lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: WeakKeyDictionary[Trie, DeviceTrie] = WeakKeyDictionary()

    def __getitem__(self, trie: Trie) -> DeviceTrie:
        if trie not in self._copies:
            arrays = trie.first_child, trie.tokens, trie.items, trie.to_item
            self._copies[trie] = DeviceTrie(*(upload(array, self._device, array.dtype) for array in arrays))
        return self._copies[trie]
