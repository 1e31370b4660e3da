"""Attention to a sequence's own tokens, and to those of its source."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.cache.attention import SELF_ATTENTION
from inferlab.engine.cache.cross_attention import CROSS_ATTENTION
from inferlab.engine.cache.device import Context
from inferlab.engine.cache.groups import LayerSpec
from inferlab.engine.models.layers.base import Forward, Layer, Loader
from inferlab.engine.models.layers.positions import RelativeBias, Rope


class Projections(NamedTuple):
    """Their names within an attention layer."""

    query: str = "q_proj"
    key: str = "k_proj"
    value: str = "v_proj"
    out: str = "o_proj"

    def within(self, name: str) -> "Projections":
        return Projections(*(f"{name}.{part}" for part in self))


USUAL_PARTS = Projections()


@dataclass(frozen=True, kw_only=True)
class _Attention(Layer):
    parts: Projections = USUAL_PARTS
    qkv_bias: bool = False
    out_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class SelfAttention(_Attention):
    rope: Rope | None = None
    relative_bias: RelativeBias | None = None
    head_norms: bool = False  # on each head's queries and keys
    gated: bool = False  # a sigmoid of the layer's input scales what attention gives

    @property
    def cache(self) -> LayerSpec:
        return SELF_ATTENTION

    @property
    def uses_only_kernels(self) -> bool:
        return not self.gated

    def weight_count(self, sizes: Sizes) -> int:
        return sizes.hidden_size * ((2 + self.gated) * sizes.query_size + 2 * sizes.key_size)

    def load(self, load: Loader, index: int) -> Forward:
        ops, sizes, parts = load.backend, load.backend.sizes, self.parts.within(self.name)
        hidden, queries, keys = sizes.hidden_size, sizes.query_size, sizes.key_size
        rotations = load.once(self.rope.table) if self.rope else None
        bias = load.once(self.relative_bias.table) if self.relative_bias else None
        head_norms = gate = None
        if self.head_norms:
            names = (f"{self.name}.{name}_norm.weight" for name in "qk")
            head_norms = torch.stack([load.floats(name, sizes.head_dim) for name in names])
        outputs = {parts.query: queries, parts.key: keys, parts.value: keys}
        qkv = load.linear(hidden, outputs, has_bias=self.qkv_bias)
        out = load.linear(queries, {parts.out: hidden}, has_bias=self.out_bias)
        if self.gated:
            gate = load.linear(hidden, {f"{self.name}.gate_proj": queries}, has_bias=self.qkv_bias)

        def forward(x: Tensor, context: Context) -> Tensor:
            layers, batch = context.metadata[SELF_ATTENTION]
            rotated = ops.rotate_and_store(qkv(x), head_norms, rotations, layers[index], batch)
            attended = ops.attend(rotated, layers[index], batch, bias)
            return out(attended * gate(x).sigmoid_() if gate else attended)

        return forward


@dataclass(frozen=True, kw_only=True)
class CrossAttention(_Attention):
    @property
    def cache(self) -> LayerSpec:
        return CROSS_ATTENTION

    def weight_count(self, sizes: Sizes) -> int:
        """Its keys and values are made from the source's tokens, and count among the encoder's weights."""
        return sizes.hidden_size * 2 * sizes.query_size

    def load(self, load: Loader, index: int) -> Forward:
        ops, sizes, parts = load.backend, load.backend.sizes, self.parts.within(self.name)
        hidden, queries, keys = sizes.hidden_size, sizes.query_size, sizes.key_size
        query = load.linear(hidden, {parts.query: queries}, has_bias=self.qkv_bias)
        key_value = load.linear(hidden, {parts.key: keys, parts.value: keys}, has_bias=self.qkv_bias)
        out = load.linear(queries, {parts.out: hidden}, has_bias=self.out_bias)

        def forward(x: Tensor, context: Context) -> Tensor:
            sources = context.metadata[CROSS_ATTENTION]
            layers, batch = sources.cache
            if sources.unread:
                ops.rotate_and_store(key_value(sources.encoded), None, None, layers[index], sources.unread)
            return out(ops.attend(query(x).view(len(x), sizes.heads, -1), layers[index], batch))

        return forward
