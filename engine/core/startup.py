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
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.reserve import StepSize, fitted_step
from inferlab.engine.core.runner import Runner, state_sizes
from inferlab.engine.core.trial import Faults, try_out
from inferlab.engine.errors import SetupError, is_out_of_memory
from inferlab.engine.host.machine import free_memory_bytes
from inferlab.engine.jobs import PAGE_TOKENS, Setup, pages_for
from inferlab.engine.models.decoder import Decoder
from inferlab.engine.models.families import read_config, saved_dtype, shape_of, weights_of
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.models.rope import rotations
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import checkpoint_weights, random_weights, tied_as_saved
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
    dtype, storage = choose_precision(options, device)
    config = read_config(files.folder)
    shape = shape_of(config, options.max_model_len)
    if options.weights == "random":
        weights = random_weights(device, saved_dtype(config) or dtype)
    else:
        shape, stored = tied_as_saved(shape, checkpoint_weights(files.with_weights(), device))
        weights = weights_of(config, shape, stored)

    with _if_out_of_memory(
        f"the weights do not fit in the free memory of {device}. Use a 16-bit dtype, a smaller model or "
        "another device, or stop what else uses this one."
    ):
        backend, notes = choose_backend(options.kernels, shape, device, dtype, storage)
        rope = rotations(config, shape)
        # A graph is chosen by the count of tokens alone, and a recurrent layer's launches depend on more.
        wants_graphs = options.cuda_graphs and can_record(device) and not shape.delta
        backend, graphs = _first_that_works(shape, backend, rope, wants_graphs, faults)
        decoder = Decoder(shape, backend, weights, rope)
    step, pages = _share_memory(shape, backend, options)
    backend.logit_rows = step.logit_rows
    with _if_out_of_memory(
        f"{device} ran out of memory at start-up. Lower cache_gb, max_prefill_tokens or max_batch_rows."
    ):
        runner = Runner(decoder, pages, step.rows, step.tokens)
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
        context_len=shape.context_len,
        vocab_size=shape.vocab_size,
        device=str(device),
        device_name=name_of(device),
        backend=runs_on,
        dtype=str(dtype).removeprefix("torch."),
        weights=options.weights,
        quantization=options.quantization,
        cache_dtype=str(backend.cache_dtype).removeprefix("torch."),
        notes=notes,
        threads=Cores().most if device.type == "cpu" else 1,
    )
    return core


def _first_that_works(
    shape: Shape, backend: PlainBackend, rope: torch.Tensor, wants_graphs: bool, faults: Faults
) -> tuple[PlainBackend, bool]:
    """The fastest backend that passes the trial, and whether it does so with graphs."""
    while backend.queues_ahead:
        trial = partial(try_out, shape, backend, rope)
        if wants_graphs and faults.passes("the CUDA graphs", partial(trial, graphs=True)):
            return backend, True
        if faults.passes("the GPU kernels", partial(trial, graphs=False)):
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


def _share_memory(shape: Shape, backend: PlainBackend, options: EngineOptions) -> tuple[StepSize, int]:
    """The largest step, and the cache's pages."""
    on_gpu = backend.device.type == "cuda"
    prefill_tokens = options.max_prefill_tokens or (GPU_PREFILL_TOKENS if on_gpu else CPU_PREFILL_TOKENS)
    step = StepSize(options.max_batch_rows, prefill_tokens, backend.logit_rows)
    if on_gpu:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(backend.device)[0]
        step = fitted_step(step, shape, backend.dtype, free, keep_prefill=bool(options.max_prefill_tokens))
        default = int(0.9 * (free - step.reserve_bytes(shape, backend.dtype)))
    else:
        free = free_memory_bytes()
        context_bytes = pages_for(shape.context_len) * _page_bytes(shape, backend)
        default = min(max(CPU_CACHE_BYTES, context_bytes), free // 2)
    return step, _cache_pages(shape, backend, options, default, free)


def _page_bytes(shape: Shape, backend: PlainBackend) -> int:
    return PAGE_TOKENS * shape.token_bytes(backend.cache_dtype.itemsize)


def _cache_pages(shape: Shape, backend: PlainBackend, options: EngineOptions, default: int, free: int) -> int:
    page_bytes, context_pages = _page_bytes(shape, backend), pages_for(shape.context_len)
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
    if (states := state_sizes(shape, backend.cache_dtype)) and pages < (least := 2 * states.state_pages + 2):
        raise SetupError(
            f"a recurrent state of this model takes {states.state_pages * page_bytes / GIB:.2g} GiB, and a "
            f"request needs room for two. Set cache_gb to {1.05 * least * page_bytes / GIB:.2g} or more; "
            f"{backend.device} has {free / GIB:.1f} GiB free."
        )
    if pages < 2:
        raise SetupError(
            f"no room for a cache, whose pages take {page_bytes / GIB:.2g} GiB each; {backend.device} has "
            f"{free / GIB:.1f} GiB free. Set cache_gb to a size that fits, or lower max_batch_rows."
        )
    return int(pages)
