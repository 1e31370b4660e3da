"""Rotary position embeddings, as a table."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inferlab.engine.models.shape import Shape

# Dynamic scaling changes nothing inside the trained context, and no more than that is served with it.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def rotations(config: PreTrainedConfig, shape: Shape) -> Tensor:
    """The cosines and then the sines at each position: [context_len, head_dim], float32."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, shape.rotary_dim, 2).float() / shape.rotary_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.outer(torch.arange(shape.context_len).float(), frequencies)
    still = 0, (shape.head_dim - shape.rotary_dim) // 2
    cosines = functional.pad(angles.cos() * scale, still, value=1)
    return torch.cat([cosines, functional.pad(angles.sin() * scale, still)], dim=-1)


def paired_order(shape: Shape) -> list[int]:
    """The operators rotate a head's first half with its second. This order makes a partial RoPE such a one.

    Queries and keys both take it, which changes none of their products.
    """
    rotated, middle = shape.rotary_dim, (shape.rotary_dim + shape.head_dim) // 2
    return [
        *range(rotated // 2),
        *range(rotated, middle),
        *range(rotated // 2, rotated),
        *range(middle, shape.head_dim),
    ]
