"""A decoder or an encoder: an embedding, and then blocks of layers along one residual stream."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inferlab.engine.backends.plain import Norm
from inferlab.engine.cache.device import Context
from inferlab.engine.cache.groups import LayerSpec
from inferlab.engine.models.layers.base import Forward, Layer, Loader
from inferlab.engine.models.layers.positions import LearnedPositions, Sinusoids


class Norms(Enum):
    """The kind of a stack's norms, and where they stand."""

    RMS_BEFORE = auto()  # each layer reads the norm of the residual stream
    LAYER_BEFORE = auto()
    LAYER_AFTER = auto()  # the stream itself is normalized after each layer


@dataclass(frozen=True, kw_only=True)
class Stack:
    """It names weights, and holds none."""

    embedding: str
    blocks: Sequence[Sequence[Layer]]
    norms: Norms = Norms.RMS_BEFORE
    last_norm: str | None = None  # which a stack has if its norms stand before the layers
    embedding_scale: float = 1.0
    positions: LearnedPositions | Sinusoids | None = None
    embedding_norm: str | None = None

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in self.blocks for layer in block]


class LoadedStack:
    def __init__(self, stack: Stack, load: Loader, vocab_size: int) -> None:
        self._stack, self._ops = stack, load.backend
        hidden_size = load.backend.sizes.hidden_size
        loaded: Counter[LayerSpec | None] = Counter()

        def norm(name: str) -> Norm:
            bias = None if stack.norms is Norms.RMS_BEFORE else load.floats(f"{name}.bias", hidden_size)
            return Norm(load.floats(f"{name}.weight", hidden_size), bias)

        def with_norm(layer: Layer) -> tuple[Norm, Forward]:
            loaded[layer.cache] += 1
            return norm(layer.norm), layer.load(load, loaded[layer.cache] - 1)

        self.embedding = load.weights(stack.embedding, (vocab_size, hidden_size))
        self._positions = stack.positions.table(load) if stack.positions else None
        self._embedding_norm = norm(stack.embedding_norm) if stack.embedding_norm else None
        self._blocks = [list(map(with_norm, block)) for block in stack.blocks]
        self._last_norm = norm(stack.last_norm) if stack.last_norm else None

    def __call__(self, token_ids: Tensor, context: Context, in_place: Sequence[Tensor] = ()) -> Tensor:
        """The hidden states: [tokens, hidden_size]. With `in_place`, the backend may replay its calls."""
        embedded = self._embed(token_ids, context.batch.positions)
        if self._stack.norms is Norms.LAYER_AFTER:
            layers, inputs = partial(self._norms_after, context), [embedded]
        else:
            layers, inputs = partial(self._norms_before, context), [embedded, torch.zeros_like(embedded)]
        return self._ops.repeat(layers, inputs, in_place, context.cancel) if in_place else layers(*inputs)

    def _embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        embedded = self.embedding.index_select(0, token_ids)
        if (scale := self._stack.embedding_scale) != 1:
            embedded = embedded.float() * scale
        if self._positions is not None:
            embedded = embedded + self._positions.index_select(0, positions)
        if norm := self._embedding_norm:
            embedded = functional.layer_norm(
                embedded.float(), norm.weight.shape, *norm, self._ops.sizes.norm_eps
            )
        return embedded.to(self._ops.dtype)

    def _norms_before(self, context: Context, update: Tensor, residual: Tensor) -> Tensor:
        assert self._last_norm is not None
        ops = self._ops
        for block in self._blocks:
            ops.start_block(context.cancel)
            for norm, layer in block:
                update = layer(ops.add_norm(update, residual, norm), context)
        return ops.add_norm(update, residual, self._last_norm)

    def _norms_after(self, context: Context, hidden: Tensor) -> Tensor:
        ops = self._ops
        for block in self._blocks:
            ops.start_block(context.cancel)
            for norm, layer in block:
                hidden = ops.add_norm(layer(hidden, context), hidden, norm)
        return hidden
