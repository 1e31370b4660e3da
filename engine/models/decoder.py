"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.plain import Linear, PlainBackend
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, shape: Shape, backend: PlainBackend, weights: Weights, rotations: Tensor) -> None:
        self.shape = shape
        self.backend = backend
        self._rotations = rotations.to(backend.device)
        self._embedding = weights("model.embed_tokens.weight", (shape.vocab_size, shape.width))
        self._layers = [
            _load_layer(shape, backend, weights, f"model.layers.{n}") for n in range(shape.layers)
        ]
        self._norm = weights("model.norm.weight", (shape.width,)).float()
        head = self._embedding if shape.tied_head else weights("lm_head.weight", self._embedding.shape)
        self.head = backend.linear(head, None)

    def forward(
        self, token_ids: Tensor, batch: Batch, caches: list[Tensor], between_layers: Callable[[], object]
    ) -> Tensor:
        """The hidden states that `head` turns into logits: [tokens, width]."""
        ops = self.backend
        update = self._embedding.index_select(0, token_ids).to(ops.dtype)  # [tokens, width]
        residual = torch.zeros_like(update)
        for layer, cache in zip(self._layers, caches, strict=True):
            between_layers()
            qkv = layer.qkv(ops.add_norm(update, residual, layer.attention_norm))
            queries = ops.rotate_and_store(qkv, layer.head_norms, self._rotations, cache, batch)
            update = layer.out(ops.attend(queries, cache, batch))
            gate_up = layer.gate_up(ops.add_norm(update, residual, layer.mlp_norm))
            update = layer.down(ops.gate(gate_up))
        return ops.add_norm(update, residual, self._norm)


def _load_layer(shape: Shape, backend: PlainBackend, weights: Weights, layer: str) -> Layer:
    queries, keys, inner = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim, shape.feed_forward

    def norm(name: str, size: int) -> Tensor:
        return weights(f"{layer}.{name}.weight", (size,)).float()

    def linear(block: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """Projections of one input become one matrix product."""
        parts = [(f"{layer}.{block}.{name}_proj", size) for name, size in outputs.items()]
        weight = torch.cat([weights(f"{name}.weight", (size, inputs)) for name, size in parts])
        bias = torch.cat([weights(f"{name}.bias", (size,)) for name, size in parts]) if has_bias else None
        return backend.linear(weight, bias)

    head_norms = None
    if shape.head_norms:
        head_norms = torch.stack([norm(f"self_attn.{name}_norm", shape.head_dim) for name in "qk"])
    return Layer(
        attention_norm=norm("input_layernorm", shape.width),
        qkv=linear("self_attn", shape.width, shape.qkv_bias, q=queries, k=keys, v=keys),
        head_norms=head_norms,
        out=linear("self_attn", queries, shape.out_bias, o=shape.width),
        mlp_norm=norm("post_attention_layernorm", shape.width),
        gate_up=linear("mlp", shape.width, shape.mlp_bias, gate=inner, up=inner),
        down=linear("mlp", inner, shape.mlp_bias, down=shape.width),
    )
