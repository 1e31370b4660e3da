"""Reads a text with transformers, for the architectures that the built-in core lacks."""

from collections.abc import Generator

import torch
from torch import Tensor

from inferlab.engine.backends.threads import Cores, torch_threads
from inferlab.engine.baseline.loading import load
from inferlab.engine.jobs import Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions

BLOCK_TOKENS = 256  # whose logits are held at once


class TransformersReader:
    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._model, self.setup, _ = load(files, options)

    @torch.inference_mode()
    def read(self, job: Job, first: int) -> Generator[Tensor]:
        """The logits that follow each of `job.prompt[first:]`, in blocks."""
        for start in range(first, len(job.prompt), BLOCK_TOKENS):
            # Each block runs from the text's start, as architectures pass their caches on in different ways.
            seen = torch.tensor([job.prompt[: start + BLOCK_TOKENS]], device=self._model.device)
            wanted = seen.shape[1] - start
            with torch_threads(Cores().most):
                if job.source:
                    logits = self._model(
                        seen.new_tensor([job.source]), decoder_input_ids=seen, use_cache=False
                    ).logits
                else:
                    logits = self._model(seen, use_cache=False, logits_to_keep=wanted).logits
            yield logits[0, -wanted:]
