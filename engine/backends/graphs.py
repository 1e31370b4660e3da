"""Records the forward pass as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from inferlab.engine.host.collector import no_collection


def bucket_of(tokens: int) -> int:
    """The batch size that `tokens` is padded to: a multiple of 16, and at most an eighth more when large."""
    step = max(16, 1 << max(tokens.bit_length() - 4, 0))
    return -(-tokens // step) * step


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    """A replay costs the host one call, where the pass launches ten kernels a layer."""

    def __init__(
        self, load_padding: Callable[[int], None], forward: Callable[[int], Tensor], most: int
    ) -> None:
        """`forward` runs a batch of so many tokens, and `load_padding` makes that batch all padding."""
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The collector might free an old graph, and that spoils a capture.
        with no_collection(), torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it leaves in the pool.
            for tokens in sorted({bucket_of(count) for count in range(1, most + 1)}, reverse=True):
                load_padding(tokens)
                hidden = forward(tokens)  # compiles the kernels, which a capture cannot
                if not self._graphs:
                    self._hidden = hidden
                graph = self._graphs[tokens] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._hidden[:tokens] = forward(tokens)
                except BaseException:
                    with suppress(RuntimeError):  # it would say only that an earlier call failed
                        graph.capture_end()
                    raise
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def replay(self, tokens: int) -> Tensor:
        self._graphs[tokens].replay()
        return self._hidden[:tokens]
