"""Loads any causal model with transformers, choosing device and type as the built-in core does."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from inferlab.engine.backends.choice import choose_dtype, name_of, open_device
from inferlab.engine.backends.threads import Cores
from inferlab.engine.errors import SetupError
from inferlab.engine.host.machine import free_memory_bytes
from inferlab.engine.jobs import Setup
from inferlab.engine.models.families import shortened
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.models.shape import dense_shape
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

    shape = shortened(dense_shape(model.config.get_text_config()), options.max_model_len)
    setup = Setup(
        context_len=shape.context_len or UNSTATED_CONTEXT,
        vocab_size=shape.vocab_size,
        device=str(device),
        device_name=name_of(device),
        backend="transformers",
        dtype=str(dtype).removeprefix("torch."),
        weights=options.weights,
        cache_dtype=str(dtype).removeprefix("torch."),
        threads=1 if on_gpu else Cores().most,
    )
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory_bytes()
    cache_bytes = options.cache_gb * 2**30 if options.cache_gb else CACHE_SHARE * free
    return model, setup, int(cache_bytes // shape.token_bytes(dtype.itemsize))


def _model(files: ModelFiles, options: EngineOptions, device: torch.device, dtype: torch.dtype) -> Any:
    folder = files.with_weights() if options.weights == "pretrained" else files.folder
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
        raise SetupError(
            f"transformers cannot load '{files.model}' as a causal language model: {reason}"
        ) from error
