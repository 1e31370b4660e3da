"""Memory for what each step on a CPU reads from end to end: the weights and the cache."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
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
