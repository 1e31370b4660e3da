"""Reads texts that a model did not write, and gives its whole distribution at each place."""

import gc
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from inferlab.engine.backends.threads import torch_threads
from inferlab.engine.baseline.reading import TransformersReader
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.startup import start
from inferlab.engine.jobs import Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions


class Reader:
    """A model in float32, for one thread. It holds the logits of only a block of tokens at a time."""

    def __init__(self, model: str, device: str, core: Literal["builtin", "transformers"]) -> None:
        files = ModelFiles(model)
        options = EngineOptions(device, "float32", cuda_graphs=False, prefix_caching=False, max_batch_rows=1)
        self._core: BuiltinCore | TransformersReader = (
            start(files, options) if core == "builtin" else TransformersReader(files, options)
        )
        self.context_len = self._core.setup.context_len

    def logprobs(self, tokens: Sequence[int], first: int) -> Generator[NDArray[np.float32]]:
        """For each of `tokens[first:]`, the log-probabilities of the whole vocabulary at its place."""
        with closing(self._core.read(Job(0, list(tokens[:-1]), max_tokens=0), first - 1)) as blocks:
            for logits in blocks:
                with torch_threads(1):  # more would spin on the cores that the kernels need next
                    block = logits.log_softmax(dim=-1).cpu().numpy()
                yield from block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._core
        gc.collect()
        torch.cuda.empty_cache()
