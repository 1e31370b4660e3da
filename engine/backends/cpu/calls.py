"""Calls a C++ kernel by the signature in its source, and refuses a tensor that it would misread."""

import ctypes
import re
import struct
from functools import cache

import torch
from torch import Tensor

from inferlab.engine.backends.cpu.build import SOURCES
from inferlab.engine.backends.cpu.tape import Tape

Argument = Tensor | int | float | None
NUMBERS = {"long": ctypes.c_long, "double": ctypes.c_double}
# `void*` points to the type that the call names. So does `Stored*`, or to float16.
POINTEES = {
    "void": None,
    "Stored": None,
    "float": torch.float32,
    "uint8_t": torch.uint8,
    "int16_t": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
}


class Kernel:
    """Each one starts with the threads that it may use, and whether its `void*` are bfloat16 or float32."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self._name = name
        parameters = _signatures()[name]
        self._function = getattr(library, name)
        self._function.argtypes = [ctypes.c_void_p if star else NUMBERS[kind] for kind, star in parameters]
        self._pointers = [(place, kind) for place, (kind, star) in enumerate(parameters[2:]) if star]
        self._from_tape = ctypes.cast(getattr(library, f"{name}_from_tape", 0), ctypes.c_void_p).value
        self._words = struct.Struct("q" + "".join("d" if kind == "double" else "q" for kind, _ in parameters))

    def __call__(self, threads: int, dtype: torch.dtype, *arguments: Argument, tape: Tape | None) -> None:
        values = list(arguments)
        for place, kind in self._pointers:
            if (tensor := values[place]) is not None:
                pointee = POINTEES[kind] or dtype
                if (
                    type(tensor) is not Tensor
                    or (tensor.dtype is not pointee and (kind, tensor.dtype) != ("Stored", torch.float16))
                    or not tensor.is_contiguous()
                ):
                    raise TypeError(f"argument {place} of {self._name} must be contiguous {pointee}")
                values[place] = tensor.data_ptr()
        if self._function(threads, dtype is torch.bfloat16, *values):
            raise MemoryError(f"the kernel {self._name} could not allocate its scratch memory")
        if tape:
            assert self._from_tape, f"{self._name} is not REPLAYABLE"
            words = [value or 0 for value in values]
            tape.add(self._words.pack(self._from_tape, threads, dtype is torch.bfloat16, *words))


def kernels_of(library: ctypes.CDLL) -> dict[str, Kernel]:
    return {name: Kernel(library, name) for name in _signatures()}


@cache
def _signatures() -> dict[str, list[tuple[str, str]]]:
    """Each kernel's parameters: the type's name, and a star if it is a pointer."""
    source = "".join(path.read_text() for path in SOURCES.glob("*.cpp"))
    found = re.findall(r'extern "C" Status (\w+)\(([^)]*)\)', source)
    return {name: re.findall(r"(\w+)(\*?) \w+(?:,|$)", parameters) for name, parameters in found}
