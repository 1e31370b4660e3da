"""Records the parts of a step as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.transfer import upload_into
from inferlab.engine.host.collector import no_collection

Key = TypeVar("Key", bound=Hashable)
Packed = NDArray[np.integer]


def bucket_of(tokens: int) -> int:
    """The batch size that `tokens` is padded to: a multiple of 16, and at most an eighth more when large."""
    step = max(16, 1 << max(tokens.bit_length() - 4, 0))
    return -(-tokens // step) * step


def buckets(most: int) -> list[int]:
    """Those of the sizes up to `most`, largest first."""
    return sorted({bucket_of(count) for count in range(1, most + 1)}, reverse=True)


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True)
class Graphs(Generic[Key]):
    """One piece of work in all its sizes. A replay costs the host one call, however many kernels it runs."""

    buffer: Tensor  # that they all read, as a graph replays on fixed addresses
    graphs: dict[Key, torch.cuda.CUDAGraph]
    outputs: dict[Key, Tensor]  # each is the start of the largest

    def replay(self, key: Key, packed: Packed) -> Tensor:
        """The result lasts until the next replay."""
        upload_into(self.buffer, packed)
        self.graphs[key].replay()
        return self.outputs[key]


class Recorder:
    """Its graphs run one at a time, so they share their working memory."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(
        self, work: Callable[[Key], Tensor], buffer: Tensor, padding: Mapping[Key, Packed]
    ) -> Graphs[Key]:
        """`work` reads `buffer`, and `padding` has for each key an input with which it changes nothing.

        The largest comes first, so that the others fit in the memory that it leaves in the pool.
        """
        recorded: Graphs[Key] = Graphs(buffer, {}, {})
        self._stream.wait_stream(torch.cuda.current_stream())
        # The collector might free an old graph, and that spoils a capture.
        with no_collection(), torch.cuda.stream(self._stream):
            for key, packed in padding.items():
                upload_into(buffer, packed)
                result = work(key)  # compiles the kernels, which a capture cannot
                output = recorded.outputs[key] = next(iter(recorded.outputs.values()), result)[: len(result)]
                graph = recorded.graphs[key] = torch.cuda.CUDAGraph()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output.copy_(work(key))
                except BaseException:
                    with suppress(RuntimeError):  # it would say only that an earlier call failed
                        graph.capture_end()
                    raise
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return recorded
