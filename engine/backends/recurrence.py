"""A step's work for the recurrent layers, and how their floats lie in the cache's pages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inferlab.engine.backends.sizes import GRAIN, DeltaSizes, TrailSizes


@dataclass(frozen=True)
class DeltaWeights:
    """A Gated DeltaNet layer's own, in float32."""

    sizes: DeltaSizes
    index: int  # among the recurrent layers
    conv: Tensor  # [conv_width, channels], the oldest input's first
    decay: Tensor  # [2, value_heads]: each head's rate, and the bias of its time step
    norm: Tensor  # [value_dim]


@dataclass(frozen=True)
class Paged:
    """A flat array of floats that lies in some of the cache's pages."""

    cells: Tensor  # the whole cache as float32: [planes, pages, floats]. A page has one cell in each plane
    pages: Tensor  # int32

    def read(self, offsets: Tensor, count: int) -> Tensor:
        """`count` floats from each offset on: [*offsets, count]."""
        return self.cells.view(-1, GRAIN)[self._grains(offsets, count)].flatten(-2)

    def write(self, offsets: Tensor, values: Tensor) -> None:
        self.cells.view(-1, GRAIN)[self._grains(offsets, values.shape[-1])] = values.unflatten(
            -1, (-1, GRAIN)
        )

    def _grains(self, offsets: Tensor, count: int) -> Tensor:
        planes, pages, floats = self.cells.shape
        places = offsets[..., None] + torch.arange(0, count, GRAIN, device=offsets.device)
        cell = places // floats
        return ((cell % planes * pages + self.pages[cell // planes]) * floats + places % floats) // GRAIN


@dataclass(frozen=True)
class Runs:
    """Runs of consecutive tokens, all of one length. Each takes one state to the next."""

    firsts: Tensor  # [runs], int32: each one's first token in the batch
    length: int
    sources: Paged | None  # their states, `stride` floats apart. None at a prompt's start
    targets: Paged
    stride: int


@dataclass(frozen=True)
class Search:
    """One step of a search's beams."""

    first: int  # token in the batch
    depth: int  # the steps that its beams have made before
    ancestors: Tensor  # [beams, reach], int32: each beam's row now, a step ago, two steps ago, ...
    prompt: Paged  # the state that all beams share
    trails: Paged
    sizes: TrailSizes


@dataclass(frozen=True)
class Recurrence:
    runs: list[Runs]  # in order: one may start from a state that an earlier one has left
    searches: list[Search]
