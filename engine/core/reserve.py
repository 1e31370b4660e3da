"""The memory that a GPU keeps free for its largest step. Where memory is short, that step is smaller."""

from dataclasses import dataclass, replace

import torch

from inferlab.engine.models.shape import Shape

LIBRARY_BYTES = 2**30  # the graphs themselves, and cuBLAS's workspaces
MOST_SHARE = 1 / 8  # of the free memory, for activations and logits
LEAST_PREFILL_TOKENS, LEAST_LOGIT_ROWS = 1024, 256
COPIES = 10  # of their inputs, that top-p and a recurrent layer hold at once
FILTERED_ROWS = 128  # that the sampler works on at once


@dataclass(frozen=True)
class StepSize:
    rows: int
    prefill_tokens: int
    logit_rows: int  # whose logits are held at once

    @property
    def tokens(self) -> int:
        return self.rows + self.prefill_tokens

    def working_bytes(self, shape: Shape, dtype: torch.dtype) -> int:
        """Graphs keep their memory to themselves. What runs without them takes turns in the rest."""
        activations = dtype.itemsize * self.tokens * (8 * shape.width + 3 * shape.feed_forward)
        logits = dtype.itemsize * min(self.logit_rows, self.rows) * shape.vocab_size
        recurrent = self.tokens * (shape.delta.channels + shape.delta.values) if shape.delta else 0
        layer = activations + COPIES * torch.float32.itemsize * recurrent
        picking = logits + COPIES * torch.float32.itemsize * FILTERED_ROWS * shape.vocab_size
        return activations + logits + max(layer, picking)

    def reserve_bytes(self, shape: Shape, dtype: torch.dtype) -> int:
        trails = torch.int32.itemsize * self.rows * shape.context_len
        return self.working_bytes(shape, dtype) + trails + LIBRARY_BYTES


def fitted_step(step: StepSize, shape: Shape, dtype: torch.dtype, free: int, keep_prefill: bool) -> StepSize:
    """Halve the step until it leaves most of the memory to the cache."""
    while step.working_bytes(shape, dtype) > MOST_SHARE * free:
        smaller = replace(
            step,
            prefill_tokens=step.prefill_tokens
            if keep_prefill
            else _half(step.prefill_tokens, LEAST_PREFILL_TOKENS),
            logit_rows=_half(step.logit_rows, LEAST_LOGIT_ROWS),
        )
        if smaller == step:
            break
        step = smaller
    return step


def _half(size: int, least: int) -> int:
    return size // 2 if size > least else size
