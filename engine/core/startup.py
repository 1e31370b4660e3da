"""Loads a model onto its device, and sizes the cache and the batch for the memory there."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from inferlab.engine.backends.choice import (
    choose_backend,
    choose_precision,
    name_of,
    open_device,
    safer_backend,
)
from inferlab.engine.backends.graphs import can_record
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.cache.coordinator import least_pages
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.reserve import StepSize, fitted_step
from inferlab.engine.core.runner import Runner
from inferlab.engine.core.self_test import Faults, self_test
from inferlab.engine.errors import SetupError, is_out_of_memory
from inferlab.engine.host.heap import trim_heap
from inferlab.engine.host.machine import free_memory_bytes
from inferlab.engine.jobs import Setup, pages_for
from inferlab.engine.models.config import ModelConfig
from inferlab.engine.models.families import describe, read_config, saved_dtype
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.models.model import Model
from inferlab.engine.models.weights import checkpoint_weights, random_weights
from inferlab.engine.options import EngineOptions

GIB = 2**30
CPU_CACHE_BYTES = 3 * GIB // 2
# Enough to run matrix products at full rate; more only holds up the requests that are decoding.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 768, 4096


@torch.inference_mode()
def start(files: ModelFiles, options: EngineOptions) -> BuiltinCore:
    device = open_device(options.device)
    faults = Faults(device)
    with torch_threads(Cores().most), faults.as_the_cause():
        return _start(files, options, device, faults)


def _start(files: ModelFiles, options: EngineOptions, device: torch.device, faults: Faults) -> BuiltinCore:
    stored = read_config(files.folder)
    config = describe(stored).with_context(options.max_model_len)
    dtype, storage = choose_precision(options, device, overflows_float16=config.overflows_float16)
    if options.weights == "random":
        weights = random_weights(device, saved_dtype(stored) or dtype, config.tied)
    else:
        weights = config.convert(checkpoint_weights(files.with_weights(), device, config.tied))

    with _if_out_of_memory(
        f"the weights do not fit in the free memory of {device}. Use a 16-bit dtype, a smaller model or "
        "another device, or stop what else uses this one."
    ):
        backend, notes = choose_backend(options.kernels, config, device, dtype, storage)
        wants_graphs = options.cuda_graphs and can_record(device) and config.can_be_recorded
        backend, graphs = _first_that_works(config, backend, wants_graphs, faults)
        model = Model(config, backend, weights)
    del weights  # which may hold a whole checkpoint
    trim_heap()  # of the copies that packing made, before the cache takes its memory
    step, pages = _share_memory(config, backend, options)
    backend.logit_rows = step.logit_rows
    with _if_out_of_memory(
        f"{device} ran out of memory at start-up. Lower cache_gb, max_prefill_tokens or max_batch_rows."
    ):
        runner = Runner(model, pages, step.rows, step.tokens)
        graphs = graphs and faults.passes("the CUDA graphs", runner.record_graphs)
    runs_on = backend.name + ("+graphs" if graphs else "")
    if faults.found:
        instead = (
            f"The backend {runs_on} runs, slower"
            if backend.queues_ahead
            else "Plain PyTorch runs, far slower"
        )
        notes = (f"WARNING: {faults.found[-1]}. {instead}.",)

    core = BuiltinCore(runner, step.prefill_tokens, prefix_caching=options.prefix_caching)
    core.setup = Setup(
        context_len=config.context_len,
        vocab_size=config.vocab_size,
        device=str(device),
        device_name=name_of(device),
        backend=runs_on,
        dtype=str(dtype).removeprefix("torch."),
        weights=options.weights,
        quantization=options.quantization,
        cache_dtype=str(backend.cache_dtype).removeprefix("torch."),
        notes=notes,
        threads=Cores().most if device.type == "cpu" else 1,
        encoder_decoder=config.encoder is not None,
    )
    return core


def _first_that_works(
    config: ModelConfig, backend: PlainBackend, wants_graphs: bool, faults: Faults
) -> tuple[PlainBackend, bool]:
    """The fastest backend that passes the self-test, and whether it does so with graphs."""
    while backend.queues_ahead:
        test = partial(self_test, config, backend)
        if wants_graphs and faults.passes("the CUDA graphs", partial(test, graphs=True)):
            return backend, True
        if faults.passes("the GPU kernels", partial(test, graphs=False)):
            break
        backend = safer_backend(backend)
    return backend, False


@contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise SetupError(advice) from error
        raise


def _share_memory(config: ModelConfig, backend: PlainBackend, options: EngineOptions) -> tuple[StepSize, int]:
    """The largest step, and the cache's pages."""
    on_gpu = backend.device.type == "cuda"
    prefill_tokens = options.max_prefill_tokens or (GPU_PREFILL_TOKENS if on_gpu else CPU_PREFILL_TOKENS)
    step = StepSize(options.max_batch_rows, prefill_tokens, backend.logit_rows)
    if on_gpu:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(backend.device)[0]
        step = fitted_step(step, config, backend.dtype, free, keep_prefill=bool(options.max_prefill_tokens))
        default = int(0.9 * (free - step.reserve_bytes(config, backend.dtype)))
    else:
        free = free_memory_bytes()
        context_bytes = (
            (2 if config.encoder else 1) * pages_for(config.context_len) * _page_bytes(config, backend)
        )
        default = min(max(CPU_CACHE_BYTES, context_bytes), free // 2)
    return step, _cache_pages(config, backend, options, default, free)


def _page_bytes(config: ModelConfig, backend: PlainBackend) -> int:
    return config.cache_layout.page_bytes(backend.cache_dtype.itemsize)


def _cache_pages(
    config: ModelConfig, backend: PlainBackend, options: EngineOptions, default: int, free: int
) -> int:
    page_bytes, context_pages = _page_bytes(config, backend), pages_for(config.context_len)
    if options.cache_gb is None:
        # A small model needs no more than a few dozen whole contexts.
        pages = min(default // page_bytes, 64 * max(context_pages, 1024))
    elif options.cache_gb * GIB > free:
        raise SetupError(
            f"cache_gb is {options.cache_gb}, but {backend.device} has {free / GIB:.1f} GiB free "
            "beside the weights. Lower cache_gb."
        )
    else:
        pages = int(options.cache_gb * GIB) // page_bytes
    least = least_pages(config.cache_layout, backend.cache_dtype.itemsize)
    if pages < least:
        raise SetupError(
            f"no room for a cache, of which a short request needs {least * page_bytes / GIB:.2g} GiB. Set "
            f"cache_gb to {1.05 * least * page_bytes / GIB:.2g} or more, or lower max_batch_rows; "
            f"{backend.device} has {free / GIB:.1f} GiB free."
        )
    return int(pages)
