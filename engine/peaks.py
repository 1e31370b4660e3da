"""Measures what the hardware can do, and prints it with a model's sizes as JSON.

    python -m inferlab.engine.peaks MODEL DEVICE DTYPE

`limits.measure_limits` runs it.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from inferlab.engine.backends.choice import choose_backend, choose_dtype, open_device
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.errors import SetupError
from inferlab.engine.models.families import read_config, saved_dtype, shape_of
from inferlab.engine.models.files import ModelFiles

# Rows, inputs and outputs of products that suit each kind of device.
PRODUCTS = {"cpu": [(96, 512, 4096), (1536, 1024, 2048)], "cuda": [(8192, 4096, 8192)]}
READ_BYTES = 2**30  # far more than any cache holds
TRY_S = 0.25
ROUNDS = 4  # spread over seconds, as a shared machine's speed comes and goes


def measure(model: str, device_name: str, dtype_name: str) -> dict[str, float]:
    """Each peak is the best of PyTorch's libraries and our own kernels, at their best moment."""
    device = open_device(device_name)
    dtype = choose_dtype(dtype_name, device)
    config = read_config(ModelFiles(model).folder)
    shape = shape_of(config)
    tuned, _ = choose_backend("auto", shape, device, dtype)
    backends = [PlainBackend(shape, device, dtype), tuned]
    products = PRODUCTS[device.type] * ROUNDS
    return {
        "operations_per_s": max(_matrix_rate(backend, *size) for size in products for backend in backends),
        "bytes_per_s": _read_rate(tuned),
        "layer_weights": shape.layer_weights,
        "head_weights": shape.vocab_size * shape.width,
        "attention_width": shape.attention_layers * shape.heads * shape.head_dim,
        # Weights that were saved in 16 bits need never be read as more.
        "weight_bytes": min(dtype.itemsize, (saved_dtype(config) or dtype).itemsize),
        "token_bytes": shape.token_bytes(dtype.itemsize),
        "state_floats": shape.state_floats,
    }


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
    try:
        with torch_threads(Cores().most):
            print(json.dumps(measure(*sys.argv[1:])))
    except SetupError as error:
        sys.exit(str(error))
