"""Packs a layer's weights into the panels that the matrix kernels read, each two vectors of outputs wide."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.cpu.memory import zeros_in_huge_pages
from inferlab.engine.backends.int8 import rounded


@dataclass(frozen=True)
class Panels:
    kernel: str
    weights: Tensor
    columns: tuple[Tensor, ...]  # what else that kernel needs to know of each output


def pack_floats(weight: Tensor, bias: Tensor, lanes: int) -> Panels:
    panels = _padded(weight, lanes).unflatten(0, (-1, 2, lanes))
    if weight.dtype == torch.bfloat16:
        panels = panels.permute(0, 3, 2, 1)  # [panels, inputs, lanes, 2]
    else:
        panels = panels.permute(0, 3, 1, 2).float()  # [panels, inputs, 2, lanes]
    return Panels("linear", _laid_out(panels), (_padded(bias, lanes),))


def pack_int8(weight: Tensor, bias: Tensor, lanes: int) -> Panels:
    weights = rounded(_padded(weight, lanes))
    quads = weights.values.view(torch.int32).unflatten(0, (-1, 2 * lanes))
    panels = _laid_out(quads.transpose(1, 2)).view(torch.int8)  # [panels, inputs / 4, 2 * lanes * 4]
    sums = torch.from_numpy(weights.values.numpy().sum(axis=1, dtype=np.int32))  # torch would widen a copy
    return Panels("int8_linear", panels, (sums, weights.scales, _padded(bias, lanes)))


def gates_beside_values(rows: Tensor, lanes: int) -> Tensor:
    """So that each panel holds a vector of gates, and the vector that they gate."""
    return torch.unflatten(rows, 0, (2, -1, lanes)).transpose(0, 1).flatten(0, 2)


def _laid_out(panels: Tensor) -> Tensor:
    return zeros_in_huge_pages(panels.shape, panels.dtype).copy_(panels)


def _padded(rows: Tensor, lanes: int) -> Tensor:
    """With rows of zeros that fill the last panel."""
    return functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % (2 * lanes)))
