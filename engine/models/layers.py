"""The parts of a decoder layer. Each loads its own weights, by their names in a checkpoint."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.plain import Linear, PlainBackend
from inferlab.engine.backends.recurrence import DeltaWeights, Recurrence
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import Weights


@dataclass(frozen=True)
class Loader:
    """Gives the weights under one name."""

    shape: Shape
    backend: PlainBackend
    weights: Weights
    name: str

    def within(self, name: str) -> "Loader":
        return replace(self, name=f"{self.name}.{name}")

    def floats(self, name: str, *size: int) -> Tensor:
        return self.weights(f"{self.name}.{name}", size).float()

    def linear(self, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        return self.backend.linear(*self.joined(inputs, has_bias, **outputs))

    def joined(self, inputs: int, has_bias: bool, **outputs: int) -> tuple[Tensor, Tensor | None]:
        """Projections of one input become one weight and one bias."""
        parts = [(f"{self.name}.{name}", size) for name, size in outputs.items()]
        weight = torch.cat([self.weights(f"{name}.weight", (size, inputs)) for name, size in parts])
        bias = (
            torch.cat([self.weights(f"{name}.bias", (size,)) for name, size in parts]) if has_bias else None
        )
        return weight, bias


@dataclass(frozen=True)
class Context:
    """What tokens see of those before them."""

    batch: Batch
    caches: list[Tensor]  # one for each attention layer
    recurrence: Recurrence | None = None


class Attention:
    def __init__(self, load: Loader, index: int, rotations: Tensor) -> None:
        shape = load.shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self._ops, self._index, self._rotations = load.backend, index, rotations
        self._head_norms = self._gate = None
        if shape.head_norms:
            self._head_norms = torch.stack(
                [load.floats(f"{name}_norm.weight", shape.head_dim) for name in "qk"]
            )
        self._qkv = load.linear(shape.width, shape.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self._out = load.linear(queries, shape.out_bias, o_proj=shape.width)
        if shape.attention_gate:
            self._gate = load.linear(shape.width, shape.qkv_bias, gate_proj=queries)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        cache, batch = context.caches[self._index], context.batch
        queries = self._ops.rotate_and_store(self._qkv(x), self._head_norms, self._rotations, cache, batch)
        attended = self._ops.attend(queries, cache, batch)
        return self._out(attended * self._gate(x).sigmoid_() if self._gate else attended)


class GatedDeltaNet:
    def __init__(self, load: Loader, index: int) -> None:
        delta, width = load.shape.delta, load.shape.width
        assert delta is not None
        heads = delta.value_heads
        self._ops = load.backend
        self._in = load.linear(
            width, False, in_proj_qkv=delta.channels, in_proj_z=delta.values, in_proj_b=heads, in_proj_a=heads
        )
        self._weights = DeltaWeights(
            index,
            conv=load.floats("conv1d.weight", delta.channels, 1, delta.conv_width)[:, 0].T.contiguous(),
            decay=torch.stack([load.floats("A_log", heads).exp(), load.floats("dt_bias", heads)]),
            norm=load.floats("norm.weight", delta.value_dim),
        )
        self._out = load.linear(delta.values, False, out_proj=width)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        assert context.recurrence is not None
        return self._out(self._ops.delta_net(self._in(x), self._weights, context.recurrence))


class FeedForward:
    def __init__(self, load: Loader) -> None:
        shape, inner = load.shape, load.shape.feed_forward
        gate_up = load.joined(shape.width, shape.mlp_bias, gate_proj=inner, up_proj=inner)
        self._gated = load.backend.gated_linear(*gate_up)
        self._down = load.linear(inner, shape.mlp_bias, down_proj=shape.width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gated(x))
