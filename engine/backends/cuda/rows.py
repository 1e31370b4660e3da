"""Kernels for what lies between the matrix products, each one pass over a token's row."""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # None in an RMS norm
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside)
    row = tl.load(residual + at, inside, 0).to(tl.float32) + tl.load(update + at, inside, 0).to(tl.float32)
    tl.store(residual + at, row, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * scale
    if bias is not None:
        row += tl.load(bias + columns, inside)
    tl.store(out + at, row, inside)


@triton.jit
def gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    x = tl.load(gate_up + token * 2 * SIZE + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + columns, inside).to(tl.float32)
    tl.store(out + token * SIZE + columns, x * tl.sigmoid(x) * up, inside)


@triton.jit(do_not_specialize=["heads"])
def rotate_and_store(
    qkv: tl.tensor,
    head_norms: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    slots: int,
    eps: float,
    heads: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A token's query, key and value heads are the rows of one block."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    half = tl.arange(0, DIM // 2)[None, :]
    inside = head < heads + 2 * KV_HEADS
    is_query, is_value = head < heads, head >= heads + KV_HEADS
    source = qkv + (token * (heads + 2 * KV_HEADS) + head) * DIM + half
    raw_low = tl.load(source, inside, 0).to(tl.float32)
    raw_high = tl.load(source + DIM // 2, inside, 0).to(tl.float32)
    cos, sin = 1.0, 0.0
    if rotations is not None:
        rotation = rotations + tl.load(positions + token) * DIM + half
        cos, sin = tl.load(rotation), tl.load(rotation + DIM // 2)
    slot = tl.load(token_slots + token)

    low, high = raw_low, raw_high
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        weights = head_norms + tl.where(is_query, 0, DIM) + half
        low, high = low * scale * tl.load(weights), high * scale * tl.load(weights + DIM // 2)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    query = queries + (token * heads + head) * DIM + half
    tl.store(query, new_low, is_query)
    tl.store(query + DIM // 2, new_high, is_query)
    stored = cache + ((head - heads).to(tl.int64) * slots + slot) * DIM + half
    tl.store(stored, new_low, inside & ~is_query)
    tl.store(stored + DIM // 2, new_high, inside & ~is_query)
