"""Rotary position embeddings, as a table."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inferlab.engine.models.shape import Shape

# Dynamic scaling changes nothing inside the trained context, which is all that is served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def rotations(config: PreTrainedConfig, shape: Shape) -> Tensor:
    """The cosines and then the sines at each position: [context_len, head_dim], float32."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.outer(torch.arange(shape.context_len).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale
