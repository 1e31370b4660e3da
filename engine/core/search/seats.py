"""What the device remembers of each row between steps, so that the host need not know it."""

import torch
from torch import Tensor

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.trie import DeviceTries


class Seats:
    def __init__(self, count: int, context_len: int, backend: PlainBackend) -> None:
        self._backend, device = backend, backend.device
        self.root = count  # stands for the prompt, as the one beam that a search starts with
        self.spare = count + 1  # takes what padding writes
        self.tokens = torch.zeros(count + 2, dtype=torch.int32, device=device)  # the newest picks
        self.sums = torch.zeros(count + 2, dtype=torch.float32, device=device)  # of beams' log-probabilities
        self.trails = torch.empty(count + 2, context_len, dtype=torch.int32, device=device)
        self.nodes = torch.zeros(count + 2, dtype=torch.int32, device=device)  # in the row's catalog
        self.tries = DeviceTries(device)

    def resolve(self, token_ids: Tensor, seats: Tensor) -> Tensor:
        """Put the seats' newest picks where `token_ids` is -1."""
        return torch.where(token_ids < 0, self.tokens.index_select(0, seats), token_ids)

    def extend_trails(self, seats: Tensor, trail_lengths: Tensor, slots: Tensor) -> None:
        """End each beam's trail with the slot that this step fills. Other tokens write to the spare's."""
        ends = torch.where(trail_lengths > 0, seats.long() * self.trails.shape[1] + trail_lengths, 0) - 1
        self.trails.view(-1)[ends] = slots

    def inherit(self, seats: Tensor, parents: Tensor, steps: Tensor, tokens: Tensor, sums: Tensor) -> None:
        """Seat new beams. Reordering them moves the indices on their trails, never keys and values."""
        self._backend.inherit_trails(self.trails, seats, parents, steps)
        self.tokens[seats], self.sums[seats] = tokens, sums
