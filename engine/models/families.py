"""The families that the built-in engine runs, and reading a model's config as one of them."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

from inferlab.engine.errors import SetupError
from inferlab.engine.models import llama, mistral, qwen2, qwen3
from inferlab.engine.models.rope import ROPE_TYPES
from inferlab.engine.models.shape import Shape

FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}  # by model_type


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


def shape_of(config: PreTrainedConfig, max_model_len: int | None = None) -> Shape:
    shape: Shape = FAMILIES[config.model_type].shape_of(config)
    return shortened(shape, max_model_len)


def shortened(shape: Shape, max_model_len: int | None) -> Shape:
    """A context of 0 is one that the model does not limit."""
    if 0 < shape.context_len < (max_model_len or 0):
        raise SetupError(
            f"max_model_len is {max_model_len}, but this model's context is {shape.context_len} tokens"
        )
    return replace(shape, context_len=max_model_len or shape.context_len)


def saved_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return config.dtype if isinstance(config.dtype, torch.dtype) else None


def _unsupported(what: str) -> SetupError:
    return SetupError(f"the built-in engine lacks {what}. Use engine=transformers for this model.")
