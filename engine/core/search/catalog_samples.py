"""Keeps greedy and sampled answers to their catalogs, on the device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from inferlab.engine.backends.transfer import upload
from inferlab.engine.backends.trie import NO_EOS, Branches
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.steps import IN_ITS_SEAT, Scheduled
from inferlab.engine.trie import Trie


@dataclass(frozen=True)
class _Group:
    rows: Tensor
    seats: Tensor
    branches: Branches


class Walk:
    """One step of some samples through their tries. Those with no catalog are left alone."""

    def __init__(self, samples: Sequence[Scheduled], seats: Seats) -> None:
        self._seats = seats
        rules_of: dict[Trie, list[tuple[int, ...]]] = defaultdict(list)
        fan_outs: dict[Trie, int] = defaultdict(int)
        for row, sample in enumerate(samples):
            if (catalog := (job := sample.key.job).catalog) is not None:
                step, trie = sample.step or 0, catalog.trie
                eos_id = NO_EOS if catalog.eos_id is None else catalog.eos_id
                rules_of[trie].append((row, sample.seats[0], sample.node, job.max_tokens - step - 1, eos_id))
                fan_outs[trie] = max(fan_outs[trie], trie.at(step).fan_out)
        self._groups = []
        for trie, rules in rules_of.items():
            rows, own_seats, nodes, steps_left, stop_ids = upload(rules, seats.nodes.device).T
            nodes = torch.where(nodes == IN_ITS_SEAT, seats.nodes[own_seats], nodes)
            branches = seats.tries[trie].branches(nodes, steps_left, stop_ids, fan_outs[trie])
            self._groups.append(_Group(rows, own_seats, branches))

    def restrict(self, logits: Tensor) -> None:
        for group in self._groups:
            logits[group.rows] = group.branches.restrict(logits[group.rows])

    def follow(self, tokens: Tensor) -> Tensor:
        """Move the seats on. Gives each row's new node, and whether its answer is complete: [2, rows]."""
        reached = tokens.new_zeros(2, len(tokens), dtype=torch.int32)
        for group in self._groups:
            nodes, finished = group.branches.follow(tokens[group.rows])
            self._seats.nodes[group.seats] = nodes
            reached[:, group.rows] = torch.stack([nodes, finished.int()])
        return reached
