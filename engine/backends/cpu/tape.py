"""Records a forward pass's kernel calls, and makes them again from C++, as a CUDA graph does on a GPU.

A layer's weights push Python out of the processor's caches. So a call from there takes as long as reading a
small matrix, and all that while the other threads and the memory are idle.
"""

import ctypes
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from inferlab.engine.steps import CancelFlag


class Tape:
    output: Tensor  # set once the pass is recorded

    def __init__(self, inputs: Sequence[Tensor], in_place: Sequence[Tensor]) -> None:
        """`inputs` get new values for each replay, and `in_place` is what the kernels read where it lies."""
        self._inputs, self._in_place = inputs, in_place
        self._layers: list[array[int]] = [array("q")]

    def fits(self, in_place: Sequence[Tensor]) -> bool:
        return _places(in_place) == _places(self._in_place)

    def add(self, call: bytes) -> None:
        self._layers[-1].frombytes(call)

    def start_block(self) -> None:
        if self._layers[-1]:
            self._layers.append(array("q"))

    def replay(self, library: ctypes.CDLL, inputs: Sequence[Tensor], cancel: CancelFlag) -> None:
        for recorded, new in zip(self._inputs, inputs, strict=True):
            recorded.copy_(new)
        for calls in self._layers:
            cancel.check()
            address, words = calls.buffer_info()
            if library.replay(ctypes.c_void_p(address), words):
                raise MemoryError("a kernel could not allocate its scratch memory")


def _places(tensors: Sequence[Tensor]) -> list[tuple[int, torch.Size]]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]
