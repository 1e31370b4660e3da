"""The memory that a GPU keeps free for its largest step. Where memory is short, that step is smaller."""

from dataclasses import dataclass, replace

import torch

from inferlab.engine.models.config import ModelConfig

LIBRARY_BYTES = 2**30  # the graphs themselves, and cuBLAS's workspaces
MOST_SHARE = 1 / 8  # of the free memory, for activations and logits
LEAST_PREFILL_TOKENS, LEAST_LOGIT_ROWS = 1024, 256
COPIES = 10  # of its input, that top-p holds at once
FILTERED_ROWS = 128  # that the sampler works on at once


@dataclass(frozen=True)
class StepSize:
    rows: int
    prefill_tokens: int
    logit_rows: int  # whose logits are held at once

    @property
    def tokens(self) -> int:
        return self.rows + self.prefill_tokens

    def working_bytes(self, config: ModelConfig, dtype: torch.dtype) -> int:
        """Graphs keep their memory to themselves. What runs without them takes turns in the rest."""
        scratch = sum({layer.scratch_bytes(dtype.itemsize) for layer in config.layers})
        tokens = (
            max(self.tokens, config.context_len) if config.encoder else self.tokens
        )  # a source is read whole
        activations = tokens * (8 * config.hidden_size * dtype.itemsize + scratch)
        logits = dtype.itemsize * min(self.logit_rows, self.rows) * config.vocab_size
        sampling = logits + COPIES * torch.float32.itemsize * FILTERED_ROWS * config.vocab_size
        return (activations if config.can_be_recorded else 0) + logits + max(activations, sampling)

    def reserve_bytes(self, config: ModelConfig, dtype: torch.dtype) -> int:
        ancestors = torch.int32.itemsize * self.rows * config.context_len
        return self.working_bytes(config, dtype) + ancestors + LIBRARY_BYTES


def fitted_step(
    step: StepSize, config: ModelConfig, dtype: torch.dtype, free: int, keep_prefill: bool
) -> StepSize:
    """Halve the step until it leaves most of the memory to the cache."""
    while step.working_bytes(config, dtype) > MOST_SHARE * free:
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
