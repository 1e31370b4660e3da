"""Loads a language model with transformers, choosing device and type as the built-in core does."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils.logging import disable_progress_bar

from inferlab.engine.backends.choice import choose_dtype, name_of, open_device
from inferlab.engine.backends.threads import Cores
from inferlab.engine.errors import SetupError
from inferlab.engine.host.machine import free_memory_bytes
from inferlab.engine.jobs import Setup
from inferlab.engine.models.config import checked_context, scaled_context, sizes_of
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions

UNSTATED_CONTEXT = 8192  # for recurrent models, which have no limit of their own
CACHE_SHARE = 0.3  # of free memory: `generate` copies its cache as it grows, and reads all prompts at once


def load(files: ModelFiles, options: EngineOptions) -> tuple[Any, Setup, int]:
    """The model, what it runs with, and how many tokens its cache has room for."""
    for name, exact in (("quantization", "none"), ("cache_dtype", "auto")):
        if (value := getattr(options, name)) != exact:
            raise SetupError(
                f"{name}={value} needs the built-in engine. Leave it out, or set engine=builtin."
            )
    device = open_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    on_gpu = device.type == "cuda"
    model = _model(files, options, device, dtype)
    model.generation_config = GenerationConfig()  # a checkpoint's sampling defaults are not the request's

    config = model.config.get_text_config()
    trained = getattr(config, "n_positions", None)  # T5's, whose positions are relative and have no limit
    setup = Setup(
        context_len=checked_context(options.max_model_len, scaled_context(config))
        or trained
        or UNSTATED_CONTEXT,
        vocab_size=config.vocab_size,
        device=str(device),
        device_name=name_of(device),
        backend="transformers",
        dtype=str(dtype).removeprefix("torch."),
        weights=options.weights,
        cache_dtype=str(dtype).removeprefix("torch."),
        threads=1 if on_gpu else Cores().most,
        encoder_decoder=model.config.is_encoder_decoder,
    )
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory_bytes()
    cache_bytes = options.cache_gb * 2**30 if options.cache_gb else CACHE_SHARE * free
    token_bytes = 2 * config.num_hidden_layers * sizes_of(config).key_size * dtype.itemsize
    return model, setup, int(cache_bytes // token_bytes)


def model_class(config: PreTrainedConfig) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _model(files: ModelFiles, options: EngineOptions, device: torch.device, dtype: torch.dtype) -> Any:
    folder = files.with_weights() if options.weights == "pretrained" else files.folder
    disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if options.weights == "random":
            torch.manual_seed(0)
            with device:
                return model_class(config).from_config(config, dtype=dtype, trust_remote_code=False).eval()
        model, findings = model_class(config).from_pretrained(
            folder, dtype=dtype, weights_only=True, trust_remote_code=False, output_loading_info=True
        )
        if findings["missing_keys"]:  # which transformers would fill with random numbers
            raise ValueError(f"the checkpoint lacks {min(findings['missing_keys'])}")
        return model.to(device)
    except Exception as error:  # transformers reports a bad checkpoint with errors of many types
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load '{files.model}' as a language model: {reason}") from error
