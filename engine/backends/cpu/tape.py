"""Records a forward pass's kernel calls, and makes them again from C++, as a CUDA graph does on a GPU.

A layer's weights push Python out of the processor's caches. So a call from there takes as long as reading a
small matrix, and all that while the other threads and the memory are idle.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Tape:
    output: Tensor  # set once the pass is recorded

    def __init__(self, inputs: Sequence[Tensor], context: Sequence[Tensor]) -> None:
        """`inputs` get new values for each replay, and `context` is what the kernels read where it lies."""
        self._inputs, self._context = inputs, context
        self._layers: list[array[int]] = [array("q")]

    def fits(self, context: Sequence[Tensor]) -> bool:
        return _places(context) == _places(self._context)

    def add(self, call: bytes) -> None:
        self._layers[-1].frombytes(call)

    def start_layer(self) -> None:
        if self._layers[-1]:
            self._layers.append(array("q"))

    def replay(self, library: ctypes.CDLL, inputs: Sequence[Tensor], between: Callable[[], object]) -> None:
        for recorded, new in zip(self._inputs, inputs, strict=True):
            recorded.copy_(new)
        for calls in self._layers:
            between()
            address, words = calls.buffer_info()
            if library.replay(ctypes.c_void_p(address), words):
                raise MemoryError("a kernel could not allocate its scratch memory")


def _places(tensors: Sequence[Tensor]) -> list[tuple[int, torch.Size]]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]
