"""Gives freed memory back to the system.

glibc cannot put an aligned tensor into the hole that one of the same size has left. Without this, a step that
takes its logits a block at a time would keep as much memory as one that takes them all at once.
"""

import ctypes
import time
from contextlib import suppress

import psutil

# More than an ordinary step works in, as what is given back must be faulted in again.
MOST_GROWTH_BYTES = 192 * 2**20
LOOK_EVERY_S = 0.02  # a look takes a fiftieth of a small model's step


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Heap:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._trimmed_bytes = self._process.memory_info().rss
        self._looked_s = time.monotonic()

    def trim_if_grown(self) -> None:
        if time.monotonic() - self._looked_s < LOOK_EVERY_S:
            return
        self._looked_s = time.monotonic()
        with suppress(OSError):  # connections may have taken every file descriptor
            if self._process.memory_info().rss > self._trimmed_bytes + MOST_GROWTH_BYTES:
                trim_heap()
                self._trimmed_bytes = self._process.memory_info().rss
