"""Copies between host and device that make neither wait for the other."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor


def _staged(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Values on the host, in memory that the device can copy from in its own time."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def upload_into(buffer: Tensor, values: NDArray[np.integer]) -> None:
    """Fill the start of a buffer."""
    buffer[: len(values)].copy_(_staged(values, buffer.device, values.dtype), non_blocking=True)


def upload_together(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, ...]:
    """Several lists of indices in one copy."""
    joined = np.concatenate([np.asarray(values, np.int64) for values in lists])
    return upload(joined, device, np.int64).split([len(values) for values in lists])  # type: ignore[no-any-return]


def download(tensor: Tensor) -> Tensor:
    """A host copy, to be read only once the device has finished the step."""
    return tensor.to("cpu", non_blocking=True, copy=True)
