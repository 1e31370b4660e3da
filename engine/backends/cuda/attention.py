"""Attention in two kernels: tiles of queries over their pages, then each token's merge with its trail.

The work is read from the batch on the device, so one recorded launch serves prompts, samples and beams.
Scores are in base 2.
"""

import triton
import triton.language as tl

from inferlab.engine.jobs import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # finite, so that two of them can be subtracted


@triton.jit
def _shares(
    tile_count: tl.tensor, max_shares: int, KV_HEADS: tl.constexpr, PROGRAMS: tl.constexpr
) -> tl.tensor:
    """Keys are split among programs only where the tiles alone would leave the GPU idle."""
    return tl.minimum(tl.maximum(PROGRAMS // tl.maximum(tl.load(tile_count) * KV_HEADS, 1), 1), max_shares)


@triton.jit(do_not_specialize=["max_shares", "group"])
def attend_pages(
    queries: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,  # [max_shares, tokens, heads, head_dim]
    log_totals: tl.tensor,  # [max_shares, tokens, heads]
    tile_count: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    visible: tl.tensor,
    tokens: int,
    slots: int,
    max_shares: int,
    group: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A tile's queries, be they a prompt's or beams', meet each block of keys as one matrix product."""
    heads = group * KV_HEADS
    shares = _shares(tile_count, max_shares, KV_HEADS, PROGRAMS)
    works = tl.load(tile_count) * KV_HEADS * shares
    rows, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, DIM)[None, :]
    for done in range(tl.program_id(0), works, tl.num_programs(0)):
        work = works - 1 - done  # a prompt's last tiles take longest, so they start first
        tile, kv_head, share = work // (KV_HEADS * shares), work // shares % KV_HEADS, work % shares
        first, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        own_pages = pages + tl.load(tiles + 3 * tile + 2)
        inside = rows // group < count
        token = first + rows // group
        head_row = token * heads + kv_head * group + rows % group
        query = tl.load(queries + head_row[:, None] * DIM + dims, inside[:, None], 0)
        length = tl.load(visible + first + count - 1)
        each = tl.cdiv(length, shares * BLOCK_KEYS) * BLOCK_KEYS
        end = tl.minimum(length, (share + 1) * each)
        seen = tl.load(visible + token, inside, 0)
        keys = cache + kv_head.to(tl.int64) * slots * DIM
        values = cache + (KV_HEADS + kv_head).to(tl.int64) * slots * DIM

        top = tl.full([BLOCK_QUERIES], NOTHING, tl.float32)
        total = tl.zeros([BLOCK_QUERIES], tl.float32)
        out = tl.zeros([BLOCK_QUERIES, DIM], tl.float32)
        for start in range(share * each, end, BLOCK_KEYS):
            key = start + tl.arange(0, BLOCK_KEYS)
            slot = tl.load(own_pages + key // PAGE, key < end, 0) * PAGE + key % PAGE
            at = slot.to(tl.int64)[:, None] * DIM + dims
            scores = tl.dot(query, tl.load(keys + at, key[:, None] < end, 0).T, input_precision="ieee")
            scores = tl.where(key[None, :] < seen[:, None], scores * (LOG2_E / DIM**0.5), -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(weights, 1)
            value = tl.load(values + at, key[:, None] < end, 0)
            out = tl.dot(weights.to(value.dtype), value, out * kept[:, None], input_precision="ieee")

        total = tl.maximum(total, 1.0)  # it is less only where no key was seen
        part = share * tokens * heads + head_row
        tl.store(parts + part[:, None] * DIM + dims, out / total[:, None], inside[:, None])
        tl.store(log_totals + part, top + tl.log2(total), inside)


@triton.jit(do_not_specialize=["max_shares", "group"])
def merge_trails(
    queries: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    tile_count: tl.tensor,
    visible: tl.tensor,
    trail_lengths: tl.tensor,
    seats: tl.tensor,
    trails: tl.tensor,
    trail_capacity: int,
    tokens: int,
    slots: int,
    max_shares: int,
    group: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Merge a token's shares and its trail by their log-sum-exp, into the first of `parts`.

    A program takes only a few heads of a group, so that they fit in its registers.
    """
    heads = group * KV_HEADS
    token, kv_head = tl.program_id(0), tl.program_id(1)
    shares = _shares(tile_count, max_shares, KV_HEADS, PROGRAMS)
    length = tl.load(trail_lengths + token)
    trail = trails + tl.load(seats + token).to(tl.int64) * trail_capacity
    if (length == 0) & ((shares == 1) | (tl.load(visible + token) == 0)):
        return
    # Blocks are [keys, heads, head_dim].
    head = tl.program_id(2) * BLOCK_GROUP + tl.arange(0, BLOCK_GROUP)[None, :, None]
    dims = tl.arange(0, DIM)[None, None, :]
    steps = tl.arange(0, BLOCK_KEYS)[:, None, None]
    inside = head < group
    head_row = token * heads + kv_head * group + head
    query = tl.load(queries + head_row * DIM + dims, inside, 0).to(tl.float32) * (LOG2_E / DIM**0.5)
    keys = cache + kv_head.to(tl.int64) * slots * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * slots * DIM

    top = tl.full([1, BLOCK_GROUP, 1], NOTHING, tl.float32)
    total = tl.zeros([1, BLOCK_GROUP, 1], tl.float32)
    out = tl.zeros([1, BLOCK_GROUP, DIM], tl.float32)
    for start in range(0, shares, BLOCK_KEYS):
        part = (start + steps) * tokens * heads + head_row
        present = inside & (start + steps < shares)
        scores = tl.load(log_totals + part, present, -float("inf"))
        top, total, out = _absorb(top, total, out, scores, tl.load(parts + part * DIM + dims, present, 0))
    for start in range(0, length, BLOCK_KEYS):
        on_trail = start + steps < length
        at = tl.load(trail + start + steps, on_trail, 0).to(tl.int64) * DIM + dims
        key, value = tl.load(keys + at, on_trail, 0), tl.load(values + at, on_trail, 0)
        scores = tl.where(on_trail, tl.sum(query * key.to(tl.float32), 2, keep_dims=True), -float("inf"))
        top, total, out = _absorb(top, total, out, scores, value)
    tl.store(parts + head_row * DIM + dims, out / tl.maximum(total, 1.0), inside)


@triton.jit
def _absorb(
    top: tl.tensor, total: tl.tensor, out: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys, along the first axis, to a running softmax."""
    new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
    weights, kept = tl.exp2(scores - new_top), tl.exp2(top - new_top)
    total = total * kept + tl.sum(weights, 0, keep_dims=True)
    return new_top, total, out * kept + tl.sum(weights * values.to(tl.float32), 0, keep_dims=True)
