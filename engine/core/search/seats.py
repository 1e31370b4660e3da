"""What the device remembers of each row between steps, so that the host need not know it."""

import torch
from torch import Tensor

from inferlab.engine.backends.trie import DeviceTries
from inferlab.engine.cache.device import DeviceCache

EXTRA_SEATS = 2


class Seats:
    def __init__(self, count: int, cache: DeviceCache, device: torch.device) -> None:
        self._cache = cache
        self.root = count  # stands for the prompt, as the one beam that a search starts with
        self.spare = count + 1  # takes what padding writes
        self.tokens = torch.zeros(count + EXTRA_SEATS, dtype=torch.int32, device=device)  # the last sampled
        self.sums = torch.zeros_like(self.tokens, dtype=torch.float32)  # of beams' log-probabilities
        self.nodes = torch.zeros_like(self.tokens)  # in the row's catalog
        self.tries = DeviceTries(device)

    def resolve(self, token_ids: Tensor, seats: Tensor) -> Tensor:
        """Put the seats' tokens where `token_ids` is LAST_SAMPLED."""
        return torch.where(token_ids < 0, self.tokens.index_select(0, seats), token_ids)

    def inherit(self, seats: Tensor, parents: Tensor, steps: Tensor, tokens: Tensor, sums: Tensor) -> None:
        """Seat new beams."""
        self._cache.fork(seats, parents, steps)
        self.tokens[seats], self.sums[seats] = tokens, sums
