"""Qwen3.5's dense text models: Gated DeltaNet layers, and between them gated attention."""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from inferlab.engine.backends.sizes import GRAIN, DeltaSizes, Sizes
from inferlab.engine.errors import unsupported
from inferlab.engine.models.config import ModelConfig, sizes_of
from inferlab.engine.models.layers.base import Layer
from inferlab.engine.models.layers.delta_net import GatedDeltaNet
from inferlab.engine.models.llama import attention, like_llama
from inferlab.engine.models.weights import Weights

MODEL_TYPES = ("qwen3_5", "qwen3_5_text")


def describe(config: PreTrainedConfig) -> ModelConfig:
    delta = DeltaSizes(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    if "full_attention" not in config.layer_types:
        raise unsupported("a cache for models with no attention layer")
    if delta.key_dim % GRAIN or delta.value_dim % GRAIN:
        raise unsupported(f"recurrent heads whose sizes are no multiples of {GRAIN}")
    sizes, bias = sizes_of(config), config.attention_bias
    rotary_dim = int(sizes.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    gated = attention(config, rotary_dim, head_norms=True, qkv_bias=bias, out_bias=bias, gated=True)

    def mixer(block: int, norm: str) -> Layer:
        if config.layer_types[block] == "linear_attention":
            return GatedDeltaNet(f"model.layers.{block}.linear_attn", norm, delta)
        return gated(block, norm)

    return like_llama(config, mixer, convert=partial(_converted, sizes, rotary_dim))


def _converted(sizes: Sizes, rotary_dim: int, stored: Weights) -> Weights:
    """A checkpoint keeps each head's gate behind its query, and most norms' weights less one."""
    order = _paired_order(rotary_dim, sizes.head_dim)

    def load(name: str, size: tuple[int, ...]) -> Tensor:
        *_, block, part, _ = f"..{name}".split(".")
        if block == "self_attn" and part in ("q_proj", "gate_proj"):
            both = stored(name.replace("gate_proj", "q_proj"), (2 * size[0], *size[1:]))
            tensor = both.unflatten(0, (sizes.heads, 2, -1))[:, int(part == "gate_proj")].flatten(0, 1)
        else:
            tensor = stored(name, size)
        if part in ("q_proj", "k_proj", "q_norm", "k_norm"):
            tensor = tensor.unflatten(0, (-1, sizes.head_dim))[:, order].flatten(0, 1)
        is_less_one = part.endswith("norm") and block != "linear_attn"
        return torch.add(tensor.float(), 1) if is_less_one else tensor

    return load


def _paired_order(rotary_dim: int, head_dim: int) -> list[int]:
    """The operators rotate a head's first half with its second. This order makes a partial RoPE such a one.

    Queries and keys both take it, which changes none of their products.
    """
    half, middle = rotary_dim // 2, (rotary_dim + head_dim) // 2
    return [*range(half), *range(rotary_dim, middle), *range(half, rotary_dim), *range(middle, head_dim)]
