"""Qwen3.5's dense text models: Gated DeltaNet layers, and between them gated attention."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from inferlab.engine.backends.sizes import GRAIN, DeltaSizes
from inferlab.engine.errors import unsupported
from inferlab.engine.models.rope import paired_order
from inferlab.engine.models.shape import Shape, dense_shape
from inferlab.engine.models.weights import Weights


def shape_of(config: PreTrainedConfig) -> Shape:
    delta = DeltaSizes(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    recurrent = frozenset(n for n, kind in enumerate(config.layer_types) if kind == "linear_attention")
    if "full_attention" not in config.layer_types:
        raise unsupported("a cache for models with no attention layer")
    if delta.key_dim % GRAIN or delta.value_dim % GRAIN:
        raise unsupported(f"recurrent heads whose sizes are no multiples of {GRAIN}")
    return dense_shape(
        config,
        head_norms=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        attention_gate=True,
        rotary_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        recurrent_layers=recurrent,
        delta=delta if recurrent else None,
    )


def as_the_layers_take(stored: Weights, shape: Shape) -> Weights:
    """A checkpoint keeps each head's gate behind its query, and most norms' weights less one."""
    order = paired_order(shape)

    def load(name: str, size: tuple[int, ...]) -> Tensor:
        *_, block, part, _ = f"..{name}".split(".")
        if block == "self_attn" and part in ("q_proj", "gate_proj"):
            both = stored(name.replace("gate_proj", "q_proj"), (2 * size[0], *size[1:]))
            tensor = both.unflatten(0, (shape.heads, 2, -1))[:, int(part == "gate_proj")].flatten(0, 1)
        else:
            tensor = stored(name, size)
        if part in ("q_proj", "k_proj", "q_norm", "k_norm"):
            tensor = tensor.unflatten(0, (-1, shape.head_dim))[:, order].flatten(0, 1)
        is_less_one = part.endswith("norm") and block != "linear_attn"
        return torch.add(tensor.float(), 1) if is_less_one else tensor

    return load
