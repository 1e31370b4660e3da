"""What every layer provides, and what it is given to load its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from inferlab.engine.backends.plain import Linear, PlainBackend
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.cache.device import Context
from inferlab.engine.cache.groups import LayerSpec
from inferlab.engine.models.weights import Weights

T = TypeVar("T")
Forward = Callable[[Tensor, Context], Tensor]  # from [tokens, hidden_size] to the same


@dataclass(frozen=True)
class Loader:
    """Gives a checkpoint's tensors by their names, in the form that the backend takes."""

    backend: PlainBackend
    weights: Weights
    context_len: int
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def floats(self, name: str, *size: int) -> Tensor:
        return self.weights(name, size).float()

    def linear(self, inputs: int, outputs: Mapping[str, int], *, has_bias: bool) -> Linear:
        return self.backend.linear(*self.joined(inputs, outputs, has_bias=has_bias))

    def joined(
        self, inputs: int, outputs: Mapping[str, int], *, has_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Projections of one input, each with its name and size, become one weight and one bias."""
        weight = torch.cat([self.weights(f"{name}.weight", (size, inputs)) for name, size in outputs.items()])
        if not has_bias:
            return weight, None
        return weight, torch.cat([self.weights(f"{name}.bias", (size,)) for name, size in outputs.items()])

    def once(self, make: Callable[["Loader"], T]) -> T:
        """For a table that several layers share."""
        if make not in self._made:
            self._made[make] = make(self)
        made: T = self._made[make]
        return made


@dataclass(frozen=True)
class Layer(ABC):
    """One branch of the residual stream. It holds no weights, so a model can be sized before it is loaded."""

    name: str  # that its weights' names begin with
    norm: str  # the name of the norm that goes with it

    @property
    def cache(self) -> LayerSpec | None:
        return None

    @property
    def uses_only_kernels(self) -> bool:
        """Whether it leaves all work to the backend, whose calls a CPU can then replay."""
        return True

    @property
    def row_sizes(self) -> set[int]:
        """Those that it adds to `Sizes.row_sizes`."""
        return set()

    def scratch_bytes(self, itemsize: int) -> int:
        """For each token, beyond a few hidden states."""
        return 0

    @abstractmethod
    def weight_count(self, sizes: Sizes) -> int:
        """Of the matrices that each of its tokens is multiplied by."""

    @abstractmethod
    def load(self, load: Loader, index: int) -> Forward:
        """`index` counts the layers before it that have the same cache."""
