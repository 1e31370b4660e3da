"""Packs a layer's weights into the panels that the matrix kernels read, each two vectors of outputs wide."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.cpu.memory import Arena
from inferlab.engine.backends.int8 import Mixing

WEIGHT_OFFSET = 128  # as in dot_products.h


@dataclass(frozen=True)
class Panels:
    kernel: str
    weights: Tensor
    others: tuple[Tensor | int, ...]  # what else that kernel needs to know of the layer


def pack_floats(weight: Tensor, bias: Tensor, lanes: int, arena: Arena) -> Panels:
    panels = _padded(weight, lanes).unflatten(0, (-1, 2, lanes))
    if weight.dtype == torch.bfloat16:
        panels = panels.permute(0, 3, 2, 1)  # [panels, inputs, lanes, 2]
    else:
        panels = panels.permute(0, 3, 1, 2).float()  # [panels, inputs, 2, lanes]
    return Panels("linear", arena.copy_of(panels), (_padded(bias, lanes),))


def pack_int8(weight: Tensor, bias: Tensor, lanes: int, arena: Arena) -> Panels:
    mixing = Mixing.of(weight)
    weights = mixing.rounded_weights(_padded(weight, lanes))
    quads = weights.values.view(torch.int32).unflatten(0, (-1, 2 * lanes))
    panels = arena.copy_of(quads.transpose(1, 2)).view(torch.uint8)  # [panels, inputs / 4, 2 * lanes * 4]
    of_inputs = mixing.gains, mixing.across_blocks, len(mixing.across_blocks)
    of_outputs = weights.scales, _padded(bias, lanes)
    return Panels("int8_linear", panels.add_(WEIGHT_OFFSET), (*of_inputs, *of_outputs))


def gates_beside_values(rows: Tensor, lanes: int) -> Tensor:
    """So that each panel holds a vector of gates, and the vector that they gate."""
    return torch.unflatten(rows, 0, (2, -1, lanes)).transpose(0, 1).flatten(0, 2)


def _padded(rows: Tensor, lanes: int) -> Tensor:
    """With rows of zeros that fill the last panel."""
    return functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % (2 * lanes)))
