"""Where the kernels' tensors lie: weights and cache in huge pages, results in memory that is used again."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE, LINE_BYTES = 2 * 2**20, 64
ARENA_BYTES = 2**28  # mapped at once. Only the pages that are written take memory


def zeros_in_huge_pages(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With small pages, address translation and the prefetchers start anew every 4 kB."""
    return _untouched_huge_pages(math.prod(size) * dtype.itemsize).view(dtype).view(*size).zero_()


def _untouched_huge_pages(count: int) -> Tensor:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=torch.uint8)
    try:
        memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room for {count} bytes") from error
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    with suppress(OSError):  # the system may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, count)
    return whole[start : start + count]


class Arena:
    """Lays tensors end to end, so that those smaller than a huge page lie in one too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        count = tensor.numel() * tensor.itemsize
        if count > len(self._free):
            self._free = _untouched_huge_pages(max(count, ARENA_BYTES))
        taken, self._free = self._free[:count], self._free[count + -count % LINE_BYTES :]
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class Recycler:
    """Gives a result the memory of an earlier one, once that and all its views are gone.

    From the heap, large tensors come with page faults, and leave holes that make the process grow.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple[int, ...], list[NDArray[np.float32]]] = defaultdict(list)

    def empty(self, rows: int, *row_size: int) -> Tensor:
        free = self._free[row_size]
        if not free or len(block := free.pop()) < rows:
            block = torch.empty(rows, *row_size).numpy()  # torch aligns it to a cache line
        used = block[:rows]  # the tensor's storage holds this array
        weakref.finalize(used, free.append, block)
        return torch.from_numpy(used)
