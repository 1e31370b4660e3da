"""Turns `auto` into the device, number type and backend that suit this machine."""

import platform
import re

import torch

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.sizes import Sizes
from inferlab.engine.backends.storage import EXACT, Storage
from inferlab.engine.errors import SetupError
from inferlab.engine.options import EngineOptions


def open_device(name: str) -> torch.device:
    """Choose the device, and make it this thread's."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # PyTorch prefers cuDNN's attention on some cards, and that plans anew for each length of the keys.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise SetupError(f"device must be auto, cpu, cuda or cuda:N, not '{name}'")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        build = "" if torch.version.cuda else ", and was built without CUDA"
        raise SetupError(
            f"device is '{name}', but torch {torch.__version__} sees {count} CUDA GPUs{build}. "
            "Set device=cpu to run without one."
        )
    return torch.device("cuda", index)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def choose_dtype(name: str, device: torch.device, *, overflows_float16: bool = False) -> torch.dtype:
    if name == "float16" and overflows_float16:
        raise SetupError("this model's activations overflow float16. Set dtype to auto, bfloat16 or float32.")
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        older = torch.float32 if overflows_float16 else torch.float16
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else older
    # Without instructions of its own, bfloat16 is emulated and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_precision(
    options: EngineOptions, device: torch.device, *, overflows_float16: bool = False
) -> tuple[torch.dtype, Storage]:
    """The type to compute in, and what to keep in fewer bits."""
    storage = Storage(options.quantization == "int8", options.cache_dtype == "float16")
    dtype = choose_dtype(options.dtype, device, overflows_float16=overflows_float16)
    if storage == EXACT or (dtype == torch.float16 and not storage.int8_weights):
        return dtype, EXACT
    asked = "quantization=int8" if storage.int8_weights else "cache_dtype=float16"
    if device.type != "cpu":
        raise SetupError(
            f"{asked} is for a CPU, and the device is {device}. Leave it out, or set device=cpu."
        )
    if options.dtype not in ("auto", "float32"):
        raise SetupError(f"{asked} computes in float32, and dtype is {options.dtype}. Set dtype=auto.")
    return torch.float32, storage


def choose_backend(
    kernels: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, storage: Storage = EXACT
) -> tuple[PlainBackend, tuple[str, ...]]:
    """The fastest backend that works here, and what to tell the user if that is the plain one."""
    if kernels == "plain":
        return PlainBackend(sizes, device, dtype, storage), ()
    try:
        if device.type == "cuda":
            from inferlab.engine.backends.cuda.backend import CudaBackend

            return CudaBackend(sizes, device, dtype), ()
        from inferlab.engine.backends.cpu.backend import CpuBackend

        return CpuBackend(sizes, device, dtype, storage), ()
    except (ImportError, NotImplementedError) as reason:
        note = f"The engine runs on plain PyTorch operators, which is slower: {reason}"
        return PlainBackend(sizes, device, dtype, storage), (note,)


def safer_backend(failed: PlainBackend) -> PlainBackend:
    """What to try next when a backend's kernels have failed on this GPU."""
    if failed.name != "triton":
        return PlainBackend(failed.sizes, failed.device, failed.dtype)
    from inferlab.engine.backends.cuda.backend import UnpipelinedBackend

    return UnpipelinedBackend(failed.sizes, failed.device, failed.dtype)
