"""Finds the family of a checkpoint: the file of this folder that lists its type in `MODEL_TYPES`."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

from inferlab.engine import models
from inferlab.engine.errors import SetupError, unsupported
from inferlab.engine.models.config import ModelConfig

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@cache
def families() -> dict[str, Callable[[PreTrainedConfig], ModelConfig]]:
    """Each family's `describe`, by model_type."""
    found = pkgutil.iter_modules(models.__path__, f"{models.__name__}.")
    modules = [import_module(module.name) for module in found]
    return {name: module.describe for module in modules for name in getattr(module, "MODEL_TYPES", ())}


def read_config(folder: Path) -> PreTrainedConfig:
    """The text model's config, if it is of one of the families."""
    known = families()
    try:
        stored, _ = PreTrainedConfig.get_config_dict(folder)
        if any(map((stored.get("text_config") or stored).get, EXPERT_COUNTS)):
            raise unsupported(f"mixture-of-experts layers, which '{stored.get('model_type')}' has")
        if stored.get("model_type") not in known:
            raise unsupported(f"the architecture '{stored.get('model_type')}' (it has {', '.join(known)})")
        whole = AutoConfig.from_pretrained(folder)
        config: PreTrainedConfig = whole.get_text_config()
        if config.model_type not in known:
            raise unsupported(f"the architecture '{config.model_type}', which transformers takes this for")
        config.tie_word_embeddings |= whole.tie_word_embeddings
        config.dtype = config.dtype or whole.dtype
    except SetupError:
        raise
    except Exception as error:  # transformers reports a bad config with errors of many types
        raise SetupError(f"{folder / 'config.json'} cannot be read: {error}") from error
    if "quantization_config" in stored:
        raise unsupported("quantized weights")
    return config


def describe(config: PreTrainedConfig) -> ModelConfig:
    """Raises SetupError unless the layers compute exactly what the config says."""
    return families()[config.model_type](config)


def saved_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return config.dtype if isinstance(config.dtype, torch.dtype) else None
