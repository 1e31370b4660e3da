"""Stands in for CUDA's graphs and streams, on the CPU.

As on a GPU, a replay runs the recorded operators and kernels on the very same memory, and no Python. A
capture is spoilt by reading a value back, and by a collection.
"""

import gc
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inferlab.engine.core import startup

NOT_PERMITTED = "operation not permitted when stream is capturing"


class StandInGraph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.work, self.spoilt = [], False

    def capture_begin(self, pool, capture_error_mode):
        assert StandInGraph.capturing is None
        StandInGraph.capturing, self.spoilt = self, gc.isenabled()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        StandInGraph.capturing = None
        if self.spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        for work in self.work:
            work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.startswith(("item", "_local_scalar_dense")):
            self.spoilt = True
            raise RuntimeError(NOT_PERMITTED)
        call = partial(operator, *args, **kwargs or {})
        outputs = call()
        if "empty" in operator.__name__:  # no kernel runs in a capture, and what it writes may be indices
            outputs.zero_()

        def again():
            for kept, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.work.append(again)
        return outputs


def stand_in_for_graphs(monkeypatch, interpreter, graph=StandInGraph):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(startup, "can_record", lambda device: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    launch = interpreter.GridExecutor.__call__

    def launch_or_record(*arguments, **options):
        if StandInGraph.capturing is None:
            launch(*arguments, **options)
        else:
            StandInGraph.capturing.work.append(partial(launch, *arguments, **options))

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_or_record)
