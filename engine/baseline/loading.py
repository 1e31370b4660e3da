"""Loads any causal model with transformers, choosing device and type as the built-in core does."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from inferlab.engine.backends.choice import choose_dtype, name_of, open_device
from inferlab.engine.backends.threads import Cores
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import Setup
from inferlab.engine.machine import free_memory_bytes
from inferlab.engine.model.files import locate
from inferlab.engine.options import EngineOptions

UNSTATED_CONTEXT = 8192  # for recurrent models, which have no limit of their own
CACHE_SHARE = 0.3  # of free memory: `generate` copies its cache as it grows, and reads all prompts at once


def load(name: str, options: EngineOptions) -> tuple[Any, Setup, int]:
    """The model, what it runs with, and how many tokens its cache has room for."""
    device = open_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    on_gpu = device.type == "cuda"
    model = _model(name, options, device, dtype)
    model.generation_config = GenerationConfig()  # a checkpoint's sampling defaults are not the request's

    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    if longest and (options.max_model_len or 0) > longest:
        raise SetupError(
            f"max_model_len is {options.max_model_len}, but this model's context is {longest} tokens"
        )
    setup = Setup(
        context_len=options.max_model_len or longest or UNSTATED_CONTEXT,
        vocab_size=config.vocab_size,
        device=str(device),
        device_name=name_of(device),
        backend="transformers",
        dtype=str(dtype).removeprefix("torch."),
        weights=options.weights,
        threads=1 if on_gpu else Cores().most,
    )

    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    token_bytes = 2 * config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory_bytes()
    cache_bytes = options.cache_gb * 2**30 if options.cache_gb else CACHE_SHARE * free
    return model, setup, int(cache_bytes // token_bytes)


def _model(name: str, options: EngineOptions, device: torch.device, dtype: torch.dtype) -> Any:
    folder = locate(name, with_weights=options.weights == "pretrained")
    disable_progress_bar()
    try:
        if options.weights == "random":
            torch.manual_seed(0)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with device:
                return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        model, findings = loaded
        if findings["missing_keys"]:  # which transformers would fill with random numbers
            raise ValueError(f"the checkpoint lacks {min(findings['missing_keys'])}")
        return model.to(device)
    except Exception as error:  # transformers reports a bad checkpoint with errors of many types
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load '{name}' as a causal language model: {reason}") from error
