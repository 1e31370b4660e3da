"""Matrix products in 8-bit integers, written with PyTorch's own operators.

Weights and inputs alike are rounded with one scale for each row. A few inputs of a language model are
hundreds of times the others, and would leave those no precision. So both sides are first mixed by the same
orthogonal matrix, which spreads an outlier over its block and leaves the product as it was.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

MIXED = 64  # inputs in a block
LARGEST = 127
ROWS_AT_ONCE = 4096  # so that a large weight is never whole in float32


@dataclass(frozen=True)
class Rounded:
    values: Tensor  # [rows, inputs padded to whole blocks], int8
    scales: Tensor  # [rows]


def int8_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    weights = rounded(weight)
    biases = 0 if bias is None else bias.float()

    def multiply(x: Tensor) -> Tensor:
        inputs = rounded(x)
        sums = [inputs.values.float() @ part.float().T for part in weights.values.split(ROWS_AT_ONCE)]
        return torch.cat(sums, dim=1) * inputs.scales[:, None] * weights.scales + biases

    return multiply


def rounded(matrix: Tensor) -> Rounded:
    values, scales = [], []
    for part in matrix.split(ROWS_AT_ONCE):
        blocks = functional.pad(part.float(), (0, -part.shape[1] % MIXED)).unflatten(1, (-1, MIXED))
        mixed = (blocks @ _hadamard()).flatten(1)
        scales.append(mixed.abs().amax(dim=1).clamp(min=1e-30) / LARGEST)
        values.append((mixed / scales[-1][:, None]).round().to(torch.int8))
    return Rounded(torch.cat(values), torch.cat(scales))


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < MIXED:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(MIXED**0.5)
