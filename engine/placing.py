"""Finds where a model fits in float32, without loading it. `limits.py` runs this as a process of its own."""

import json
import sys
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig

from inferlab.engine.backends.choice import choose_device
from inferlab.engine.baseline.loading import model_class
from inferlab.engine.errors import SetupError
from inferlab.engine.host.machine import free_memory_bytes
from inferlab.engine.models.families import describe, read_config
from inferlab.engine.models.files import ModelFiles

GIB = 2**30
ROOM = 1.25  # for the KV cache, and for the copies that loading makes


def place(model: str, device_name: str) -> dict[str, Any]:
    """With `auto`, a model that is too large for the GPU goes to the CPU."""
    files = ModelFiles(model)
    core: Literal["builtin", "transformers"] = "builtin"
    try:
        describe(read_config(files.folder))
    except SetupError:
        core = "transformers"
    parameters, saved_dtype, encoder_decoder = _size_of(files.folder, model)
    device = choose_device(device_name)
    for each in [device, torch.device("cpu")] if device_name == "auto" else [device]:
        # The CPU kernels keep bfloat16 weights as they are, and widen them as they compute.
        stays_narrow = (core, each.type, saved_dtype) == ("builtin", "cpu", torch.bfloat16)
        needed = ROOM * parameters * (2 if stays_narrow else 4)
        free = free_memory_bytes() if each.type == "cpu" else torch.cuda.mem_get_info(each)[0]
        if needed <= free:
            folder = str(files.with_weights())
            return {"folder": folder, "device": str(each), "core": core, "encoder_decoder": encoder_decoder}
    raise SetupError(
        f"'{model}' needs {needed / GIB:,.1f} GiB in float32, and {each} has {free / GIB:,.1f} GiB free."
    )


def _size_of(folder: Path, model: str) -> tuple[int, torch.dtype | None, bool]:
    """Its parameters, the type that they were saved in, and whether it has an encoder."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved_dtype = config.dtype
        with torch.device("meta"):
            empty = model_class(config).from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers reports a bad config with errors of many types
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load '{model}' as a language model: {reason}") from error
    if getattr(config, "quantization_config", None):
        raise SetupError(f"'{model}' has quantized weights, so it cannot run in float32.")
    return empty.num_parameters(), saved_dtype, config.is_encoder_decoder


if __name__ == "__main__":
    try:
        print(json.dumps(place(*sys.argv[1:])))
    except SetupError as error:
        sys.exit(" ".join(str(error).split()))
