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

HUGE_PAGE = 2 * 2**20


def zeros_in_huge_pages(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With small pages, address translation and the prefetchers start anew every 4 kB."""
    count = math.prod(size) * dtype.itemsize
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=dtype)
    try:
        memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room for {count} bytes") from error
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    with suppress(OSError):  # the system may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, count)
    return whole[start : start + count].view(dtype).view(*size).zero_()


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
