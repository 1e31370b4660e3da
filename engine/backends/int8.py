"""Matrix products in 8-bit integers, written with PyTorch's own operators.

Weights and inputs alike are rounded with one scale for each row. A few inputs of a language model are
hundreds of times the others, and would leave those no precision. So both sides are first balanced, and then
mixed by the same orthogonal matrix, which spreads an outlier thin. Neither changes the product.

A row's scale also keeps short sums within 16 bits, where a processor without VNNI adds twice as fast. All
processors round by these rules, so that all give the same answers:

- Its multiplication takes a pair of weights with 128 added, and a pair of inputs. That is at most
  255 a + 170 b, as two weights add up to no more than 169. So |a + 2/3 b| stays within 127.
- It then adds up the four pairs that lie at the same place in four neighbouring quads. On each side those
  eight numbers have a norm of at most 181, and so their products add up to less than 2^15.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

MIXED = 64  # inputs in a block, which a Hadamard transform mixes
CHEAP_MIXED_BLOCKS, MOST_MIXED_BLOCKS = 12, 32  # which a Hartley transform then mixes with each other
# An input takes over this power of its weights' norm. A half would be best if all inputs were of one size.
BALANCE = 0.25
# These leave room for what rounding adds.
LARGEST, LARGEST_WEIGHT_PAIR, LARGEST_NORM = 127, 168, 179
LEAST_SCALE = 1e-30
# Of each row, so many of the largest are computed again in float32. That removes most of a head's error.
EXACT_LOGITS = 8
NUMBERS_AT_ONCE = 2**20  # so that a large weight is never whole in float32


@dataclass(frozen=True)
class Rounded:
    values: Tensor  # [rows, inputs padded to whole blocks], int8
    scales: Tensor  # [rows]


@dataclass(frozen=True)
class Mixing:
    """What a layer does to its inputs before it rounds them."""

    gains: Tensor  # [inputs padded to whole blocks]. The weights are divided by them
    across_blocks: Tensor  # an orthogonal matrix

    @classmethod
    def of(cls, weight: Tensor) -> "Mixing":
        squares = torch.stack([part.square().sum(dim=0) for part in _parts(weight)]).sum(dim=0)
        norms = (squares / squares.max().clamp(min=LEAST_SCALE)).clamp(min=LEAST_SCALE).sqrt()
        # Or inputs that are all positive, as after a ReLU, would add up to one outlier.
        signs = torch.randint(2, norms.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        # Each further block costs an input one multiplication, which must be little beside its outputs.
        most = min(max(len(weight) // MIXED, CHEAP_MIXED_BLOCKS), MOST_MIXED_BLOCKS)
        together = max(count for count in range(1, most + 1) if len(norms) // MIXED % count == 0)
        return cls(signs * norms**BALANCE, _hartley(together))

    def rounded_weights(self, weight: Tensor) -> Rounded:
        parts = [_rounded(self._mixed(part / self.gains), _weight_pairs) for part in _parts(weight)]
        return Rounded(torch.cat([one.values for one in parts]), torch.cat([one.scales for one in parts]))

    def rounded_inputs(self, x: Tensor) -> Rounded:
        return _rounded(self._mixed(_padded(x) * self.gains), _input_pairs)

    def _mixed(self, rows: Tensor) -> Tensor:
        blocks = rows.unflatten(1, (-1, len(self.across_blocks), MIXED))
        return self.across_blocks.matmul(blocks @ _hadamard()).flatten(1)


def int8_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    mixing = Mixing.of(weight)
    weights = mixing.rounded_weights(weight)
    biases = 0 if bias is None else bias.float()

    def multiply(x: Tensor) -> Tensor:
        inputs = mixing.rounded_inputs(x)
        sums = [inputs.values.float() @ part.T for part in _parts(weights.values)]
        return torch.cat(sums, dim=1) * inputs.scales[:, None] * weights.scales + biases

    return multiply


def _rounded(rows: Tensor, pair_scales: Callable[[Tensor, Tensor], Tensor]) -> Rounded:
    scales = torch.maximum(_largest(rows) / LARGEST, pair_scales(rows[:, 0::2], rows[:, 1::2]))
    scales = scales.clamp(min=LEAST_SCALE)
    squares = (rows / scales[:, None]).square_().unflatten(1, (-1, 4, 4)).sum(dim=2)
    norms = _largest(squares[..., 0::2] + squares[..., 1::2]).sqrt()
    scales *= (norms / LARGEST_NORM).clamp(min=1)
    return Rounded((rows / scales[:, None]).round_().to(torch.int8), scales)


def _weight_pairs(a: Tensor, b: Tensor) -> Tensor:
    return _largest(a + b) / LARGEST_WEIGHT_PAIR


def _input_pairs(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(_largest(a + 2 / 3 * b), _largest(b + 2 / 3 * a)) / LARGEST


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().flatten(1).amax(dim=1)


def _parts(matrix: Tensor) -> Iterator[Tensor]:
    return map(_padded, matrix.split(max(NUMBERS_AT_ONCE // matrix.shape[1], 1)))


def _padded(rows: Tensor) -> Tensor:
    return functional.pad(rows.float(), (0, -rows.shape[1] % MIXED))


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < MIXED:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(MIXED**0.5)


def _hartley(size: int) -> Tensor:
    """Unlike Hadamard's matrix, it exists in every size."""
    steps = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (2 * torch.pi / size)
    return (angles.cos() + angles.sin()).div(size**0.5).float()
