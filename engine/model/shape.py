"""The sizes of a Llama-family decoder, read from its Hugging Face config."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inferlab.engine.errors import SetupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Dynamic scaling changes nothing inside the trained context, which is all that is served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_len: int
    norm_eps: float
    tied_head: bool = False
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @property
    def group(self) -> int:
        """Query heads for each key-value head."""
        return self.heads // self.kv_heads


def read_config(folder: Path) -> PreTrainedConfig:
    """The model's config, if the decoder computes exactly what it describes."""
    try:
        stored, _ = PreTrainedConfig.get_config_dict(folder)
        if stored.get("model_type") not in FAMILIES:
            raise _unsupported(
                f"the architecture '{stored.get('model_type')}' (it has {', '.join(FAMILIES)})"
            )
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder)
    except SetupError:
        raise
    except Exception as error:  # transformers reports a bad config with errors of many types
        raise SetupError(f"{folder / 'config.json'} cannot be read: {error}") from error
    if "quantization_config" in stored:
        raise _unsupported("quantized weights")
    if config.hidden_act != "silu":
        raise _unsupported(f"the activation '{config.hidden_act}'")
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        raise _unsupported(f"the RoPE scaling '{config.rope_parameters['rope_type']}'")
    return config


def shape_of(config: PreTrainedConfig, max_model_len: int | None) -> Shape:
    # Inside its window, sliding attention is full attention; so the window bounds the context.
    longest = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31)
    if max_model_len is not None and max_model_len > longest:
        raise SetupError(f"max_model_len is {max_model_len}, but this model's context is {longest} tokens")
    attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    return Shape(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        feed_forward=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        context_len=max_model_len or longest,
        norm_eps=float(config.rms_norm_eps),
        tied_head=config.tie_word_embeddings,
        head_norms=config.model_type == "qwen3",
        qkv_bias=attention_bias or config.model_type == "qwen2",
        out_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
    )


def saved_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return config.dtype if isinstance(config.dtype, torch.dtype) else None


def rotations(config: PreTrainedConfig, shape: Shape) -> Tensor:
    """RoPE's cosines and then sines at each position: [context_len, head_dim], float32."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, shape.head_dim, 2).float() / shape.head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.outer(torch.arange(shape.context_len).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


def _unsupported(what: str) -> SetupError:
    return SetupError(f"the built-in engine lacks {what}. Use engine=transformers for this model.")
