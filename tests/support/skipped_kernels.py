"""Runs the CUDA backend's steps without its kernels, to watch all else that they do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inferlab.engine.core import startup
from support.core import engine_on
from support.needing_triton import import_with_triton

cuda = import_with_triton("inferlab.engine.backends.cuda.backend")

KERNELS = {
    cuda.rows: ["add_norm", "gate", "rotate_and_store"],
    cuda.attention: ["attend"],
    cuda.drawing: ["race"],
    cuda.selection: ["summarize", "find_candidates", "find_continuations", "select_beams", "inherit_trails"],
}


def skip_kernels(monkeypatch):
    """Launches are recorded, as the devices of their tensors, and not run."""
    launches = []

    class Recorded:
        def __getitem__(self, grid):
            return lambda *values, **_: launches.append({v.device.type for v in values if torch.is_tensor(v)})

    for module, names in KERNELS.items():
        for name in names:
            monkeypatch.setattr(module, name, Recorded())
    return launches


def engine_on_meta(model, monkeypatch, **options):
    """Its tensors have sizes and no values, so that a model may be of any size."""
    monkeypatch.setattr(
        startup, "checkpoint_weights", lambda *_: lambda _, size: torch.empty(size, device="meta")
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Generator", lambda device: torch._C.Generator())
        return engine_on(cuda.CudaBackend, model, monkeypatch, torch.device("meta"), **options)


class QueuedDownloads(TorchDispatchMode):
    """Lets a copy to the host through if nothing waits for it. Any other read of a meta tensor raises."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            args
            and torch.is_tensor(args[0])
            and args[0].is_meta
            and operator.__name__.startswith(("to.", "_to_"))
        ):
            settings = [*args[1:], *kwargs.values()]
            if any(value == torch.device("cpu") for value in settings) and any(v is True for v in settings):
                return torch.empty(args[0].shape, dtype=args[0].dtype)
        return operator(*args, **kwargs)
