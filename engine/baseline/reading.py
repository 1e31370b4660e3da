"""Reads a text with transformers, for the architectures that the built-in core lacks."""

from collections.abc import Generator

import torch
from torch import Tensor

from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.baseline.loading import load
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions

CHUNK_TOKENS = 256  # whose logits are held at once


class TransformersReader:
    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._model, self.setup, _ = load(files, options)

    @torch.inference_mode()
    def read(self, tokens: list[int], first: int) -> Generator[Tensor]:
        """The logits that follow each of `tokens[first:]`, in blocks."""
        cache = None
        for start in range(0, len(tokens), CHUNK_TOKENS):
            chunk = torch.tensor([tokens[start : start + CHUNK_TOKENS]], device=self._model.device)
            wanted = min(start + chunk.shape[1] - first, chunk.shape[1])
            with torch_threads(Cores().most):
                output = self._model(
                    chunk, past_key_values=cache, use_cache=True, logits_to_keep=max(wanted, 1)
                )
            cache = output.past_key_values
            if wanted > 0:
                yield output.logits[0, -wanted:]
