"""What a feed-forward layer applies between its two matrix products."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

from torch import Tensor
from torch.nn import functional


class Activation(IntEnum):
    """A gated one multiplies the function of a row's first half by its second. C++ has the same numbers."""

    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SILU = 4
    GATED_RELU = 9
    GATED_GELU = 10
    GATED_GELU_TANH = 11
    GATED_SILU = 12

    @property
    def is_gated(self) -> bool:
        return bool(self & _GATED)

    @property
    def inputs(self) -> int:
        """For each output."""
        return 2 if self.is_gated else 1

    def gated(self) -> "Activation":
        return Activation(self | _GATED)

    def __call__(self, rows: Tensor) -> Tensor:
        function = _FUNCTIONS[Activation(self & ~_GATED)]
        if not self.is_gated:
            return function(rows)
        gate, up = rows.chunk(2, dim=-1)
        return function(gate) * up


_GATED = 8
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda rows: rows,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.SILU: functional.silu,
}
