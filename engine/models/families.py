"""The families that the built-in engine runs, and reading a model's config as one of them."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

from inferlab.engine.errors import SetupError, unsupported
from inferlab.engine.models import llama, mistral, qwen2, qwen3, qwen3_5
from inferlab.engine.models.rope import ROPE_TYPES
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import Weights

# By model_type. Each has `shape_of`, and `as_the_layers_take` if its checkpoints are laid out otherwise.
FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "ministral": mistral,  # also what transformers makes of a Mistral config with layer_types
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
}
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def read_config(folder: Path) -> PreTrainedConfig:
    """The text model's config, if the decoder computes exactly what it describes."""
    try:
        stored, _ = PreTrainedConfig.get_config_dict(folder)
        if any(map((stored.get("text_config") or stored).get, EXPERT_COUNTS)):
            raise unsupported(f"mixture-of-experts layers, which '{stored.get('model_type')}' has")
        if stored.get("model_type") not in FAMILIES:
            raise unsupported(f"the architecture '{stored.get('model_type')}' (it has {', '.join(FAMILIES)})")
        whole = AutoConfig.from_pretrained(folder)
        config: PreTrainedConfig = whole.get_text_config()
        if config.model_type not in FAMILIES:
            raise unsupported(f"the architecture '{config.model_type}', which transformers takes this for")
        config.tie_word_embeddings |= whole.tie_word_embeddings
        config.dtype = config.dtype or whole.dtype
    except SetupError:
        raise
    except Exception as error:  # transformers reports a bad config with errors of many types
        raise SetupError(f"{folder / 'config.json'} cannot be read: {error}") from error
    if "quantization_config" in stored:
        raise unsupported("quantized weights")
    if config.hidden_act != "silu":
        raise unsupported(f"the activation '{config.hidden_act}'")
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        raise unsupported(f"the RoPE scaling '{config.rope_parameters['rope_type']}'")
    return config


def shape_of(config: PreTrainedConfig, max_model_len: int | None = None) -> Shape:
    shape: Shape = FAMILIES[config.model_type].shape_of(config)
    return shortened(shape, max_model_len)


def weights_of(config: PreTrainedConfig, shape: Shape, stored: Weights) -> Weights:
    adapt = getattr(FAMILIES[config.model_type], "as_the_layers_take", None)
    return adapt(stored, shape) if adapt else stored


def shortened(shape: Shape, max_model_len: int | None) -> Shape:
    """A context of 0 is one that the model does not limit."""
    if 0 < shape.context_len < (max_model_len or 0):
        raise SetupError(
            f"max_model_len is {max_model_len}, but this model's context is {shape.context_len} tokens"
        )
    return replace(shape, context_len=max_model_len or shape.context_len)


def saved_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return config.dtype if isinstance(config.dtype, torch.dtype) else None
