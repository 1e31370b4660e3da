"""Measures what the hardware can do, and prints it with a model's sizes as JSON.

    python -m inferlab.engine.peaks MODEL DEVICE DTYPE QUANTIZATION CACHE_DTYPE

`limits.measure_limits` runs it.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inferlab.engine.backends.choice import choose_backend, choose_precision, open_device
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.cache.attention import SELF_ATTENTION
from inferlab.engine.cache.cross_attention import CROSS_ATTENTION
from inferlab.engine.cache.recurrent import RecurrentSpec
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.models.config import ModelConfig
from inferlab.engine.models.families import describe, read_config, saved_dtype
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions

# Rows, inputs and outputs of products that suit each kind of device.
PRODUCTS = {"cpu": [(96, 512, 4096), (1536, 1024, 2048)], "cuda": [(8192, 4096, 8192)]}
READ_BYTES = 2**30  # far more than any cache holds
TRY_S = 0.25
ROUNDS = 4  # spread over seconds, as a shared machine's speed comes and goes


def measure(model: str, options: EngineOptions) -> dict[str, float]:
    """Each peak is the best of PyTorch's libraries and our own kernels, at their best moment."""
    device = open_device(options.device)
    saved = read_config(ModelFiles(model).folder)
    config = describe(saved)
    dtype, storage = choose_precision(options, device, overflows_float16=config.overflows_float16)
    tuned, _ = choose_backend("auto", config, device, dtype)
    stored, _ = choose_backend("auto", config, device, dtype, storage)
    float_rate = _best_matrix_rate(PlainBackend(config, device, dtype), tuned)
    # Weights that were saved in 16 bits need never be read as more.
    float_bytes = min(dtype.itemsize, (saved_dtype(saved) or dtype).itemsize)
    return {
        "operations_per_s": _best_matrix_rate(stored) if storage.int8_weights else float_rate,
        "attention_operations_per_s": float_rate,
        "bytes_per_s": _read_rate(tuned),
        "weight_bytes": 1 if storage.int8_weights else float_bytes,
        "token_bytes": config.cache_layout.page_bytes(stored.cache_dtype.itemsize) // PAGE_TOKENS,
        **model_sizes(config),
    }


def model_sizes(config: ModelConfig) -> dict[str, float]:
    groups = config.cache_layout.groups
    sizes = {
        "layer_weights": sum(layer.weight_count(config) for layer in config.decoder.layers),
        "head_weights": config.vocab_size * config.hidden_size,
        "attention_width": groups[SELF_ATTENTION] * config.query_size,
        "state_floats": sum(
            n * spec.delta.state for spec, n in groups.items() if isinstance(spec, RecurrentSpec)
        ),
    }
    if encoder := config.encoder:
        keys_and_values = groups[CROSS_ATTENTION] * 2 * config.key_size * config.hidden_size
        sizes["encoder_weights"] = (
            sum(layer.weight_count(config) for layer in encoder.layers) + keys_and_values
        )
        sizes["encoder_attention_width"] = len(encoder.blocks) * config.query_size
    return dict(sizes)


def _best_matrix_rate(*backends: PlainBackend) -> float:
    products = PRODUCTS[backends[0].device.type] * ROUNDS
    return max(_matrix_rate(backend, *size) for size in products for backend in backends)


def _matrix_rate(backend: PlainBackend, rows: int, inputs: int, outputs: int) -> float:
    x, weight = (torch.randn(n, inputs, device=backend.device).to(backend.dtype) for n in (rows, outputs))
    return 2 * rows * inputs * outputs / _fastest_s(partial(backend.linear(weight, None), x), backend.device)


def _read_rate(backend: PlainBackend) -> float:
    weight = torch.ones(READ_BYTES // backend.dtype.itemsize, dtype=backend.dtype, device=backend.device)
    weight = weight.view(-1, 1024)
    as_sum_s = _fastest_s(weight.view(torch.float32).sum, backend.device)
    as_product_s = _fastest_s(partial(backend.linear(weight, None), weight[:1]), backend.device)
    return READ_BYTES / min(as_sum_s, as_product_s)


def _fastest_s(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < TRY_S:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    settings: dict[str, Any] = dict(
        zip(("device", "dtype", "quantization", "cache_dtype"), sys.argv[2:], strict=True)
    )
    try:
        with torch_threads(Cores().most):
            print(json.dumps(measure(sys.argv[1], EngineOptions(**settings))))
    except SetupError as error:
        sys.exit(str(error))
