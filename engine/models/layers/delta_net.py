"""Gated DeltaNet, which keeps one recurrent state for a sequence in place of a KV cache."""

from dataclasses import dataclass

import torch

from inferlab.engine.backends.recurrence import DeltaWeights
from inferlab.engine.backends.sizes import DeltaSizes, Sizes
from inferlab.engine.cache.groups import LayerSpec
from inferlab.engine.cache.recurrent import RecurrentSpec
from inferlab.engine.models.layers.base import Forward, Layer, Loader

COPIES = 10  # of their inputs, that PyTorch's operators hold at once


@dataclass(frozen=True)
class GatedDeltaNet(Layer):
    delta: DeltaSizes

    @property
    def cache(self) -> LayerSpec:
        return RecurrentSpec(self.delta)

    @property
    def row_sizes(self) -> set[int]:
        return {self.delta.value_dim // 2}

    def scratch_bytes(self, itemsize: int) -> int:
        return COPIES * torch.float32.itemsize * (self.delta.channels + self.delta.values)

    def weight_count(self, sizes: Sizes) -> int:
        return sizes.hidden_size * (self.delta.channels + 2 * (self.delta.values + self.delta.value_heads))

    def load(self, load: Loader, index: int) -> Forward:
        ops, name, delta, spec = load.backend, self.name, self.delta, self.cache
        hidden, heads = ops.sizes.hidden_size, delta.value_heads
        parts = {"qkv": delta.channels, "z": delta.values, "b": heads, "a": heads}
        inputs = {f"{name}.in_proj_{part}": size for part, size in parts.items()}
        project = load.linear(hidden, inputs, has_bias=False)
        conv = load.floats(f"{name}.conv1d.weight", delta.channels, 1, delta.conv_width)
        decay = torch.stack(
            [load.floats(f"{name}.A_log", heads).exp(), load.floats(f"{name}.dt_bias", heads)]
        )
        norm = load.floats(f"{name}.norm.weight", delta.value_dim)
        weights = DeltaWeights(delta, index, conv[:, 0].T.contiguous(), decay, norm)
        out = load.linear(delta.values, {f"{name}.out_proj": hidden}, has_bias=False)
        return lambda x, context: out(ops.delta_net(project(x), weights, context.metadata[spec]))
