"""The forward pass of every family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.models.layers import Attention, Context, FeedForward, GatedDeltaNet, Loader
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import EMBEDDING, HEAD, Weights


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | GatedDeltaNet
    feed_forward_norm: Tensor
    feed_forward: FeedForward


class Decoder:
    def __init__(self, shape: Shape, backend: PlainBackend, weights: Weights, rotations: Tensor) -> None:
        self.shape = shape
        self.backend = backend
        load, rotations = Loader(shape, backend, weights, "model"), rotations.to(backend.device)
        self._embedding = weights(EMBEDDING, (shape.vocab_size, shape.width))
        self._layers = [_load_layer(load.within(f"layers.{n}"), n, rotations) for n in range(shape.layers)]
        self._norm = load.floats("norm.weight", shape.width)
        head = self._embedding if shape.tied_head else weights(HEAD, self._embedding.shape)
        self.head = backend.linear(head, None)

    def forward(self, token_ids: Tensor, context: Context, between_layers: Callable[[], object]) -> Tensor:
        """The hidden states that `head` turns into logits: [tokens, width]."""
        update = self._embedding.index_select(0, token_ids).to(self.backend.dtype)  # [tokens, width]
        layers, inputs = partial(self._run_layers, context), (update, torch.zeros_like(update))
        # A recurrent layer's calls change from step to step, and attention's gate is torch's own operator.
        if context.recurrence or self.shape.attention_gate:
            return layers(*inputs, between_layers)
        in_place = context.batch.slots, context.batch.trails, context.caches[0]
        return self.backend.repeat(layers, inputs, in_place, between_layers)

    def _run_layers(
        self, context: Context, update: Tensor, residual: Tensor, between_layers: Callable[[], object]
    ) -> Tensor:
        ops = self.backend
        for layer in self._layers:
            between_layers()
            update = layer.mixer(ops.add_norm(update, residual, layer.mixer_norm), context)
            update = layer.feed_forward(ops.add_norm(update, residual, layer.feed_forward_norm))
        return ops.add_norm(update, residual, self._norm)


def _load_layer(load: Loader, number: int, rotations: Tensor) -> Layer:
    shape = load.shape
    recurrent_before = sum(other < number for other in shape.recurrent_layers)
    return Layer(
        mixer_norm=load.floats("input_layernorm.weight", shape.width),
        mixer=(
            GatedDeltaNet(load.within("linear_attn"), recurrent_before)
            if number in shape.recurrent_layers
            else Attention(load.within("self_attn"), number - recurrent_before, rotations)
        ),
        feed_forward_norm=load.floats("post_attention_layernorm.weight", shape.width),
        feed_forward=FeedForward(load.within("mlp")),
    )
