"""The kernel that draws samples' tokens in one pass over the logits, with no softmax."""

import triton
import triton.language as tl


@triton.jit
def race(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seed: tl.tensor,
    scores: tl.tensor,  # [rows, blocks]
    winners: tl.tensor,  # [rows, blocks]
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With Gumbel noise on each logit, a token is the largest as often as the softmax says."""
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    temperature = tl.load(temperatures + row).to(tl.float32)
    if temperature > 0:
        values -= temperature * tl.log(-tl.log(tl.rand(tl.load(seed), row * VOCAB + ids)))
    best, place = tl.max(values, 0, return_indices=True)
    at = row * tl.num_programs(1) + block
    tl.store(scores + at, best)
    tl.store(winners + at, tl.minimum(block * BLOCK + place, VOCAB - 1))  # among NaNs, any place may win
