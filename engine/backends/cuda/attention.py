"""Attention in one kernel, whose programs share a step's keys equally.

A tile's keys are those of its pages, and then its tokens' trails. The tiles' keys are laid end to end and cut
into equal runs, one for each program. Of a tile that is cut, each program writes a part, and the last to
finish merges them. All is read from the batch on the device, so one recorded launch serves any mix of
prompts, samples and beams. Scores are in base 2.
"""

import triton
import triton.language as tl

from inferlab.engine.jobs import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # finite, so that two of them can be subtracted
FEW_ROWS = tl.constexpr(8)


@triton.jit(do_not_specialize=["part_rows", "group"])
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # scratch, [kv_heads, part_rows, head_dim]
    logsumexp: tl.tensor,  # scratch, [kv_heads, part_rows]
    arrivals: tl.tensor,  # [kv_heads, programs]: zeros, before and after
    tile_count: tl.tensor,
    tiles: tl.tensor,
    tile_ends: tl.tensor,
    pages: tl.tensor,
    visible: tl.tensor,
    trail_lengths: tl.tensor,
    seats: tl.tensor,
    trails: tl.tensor,
    trail_capacity: int,
    positions: tl.tensor,
    bias: tl.tensor,  # None, or [heads, 2 * REACH + 1]
    slots: int,
    part_rows: int,
    group: int,
    REACH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MERGE_STAGES: tl.constexpr,
) -> None:
    """A tile's queries, be they a prompt's or beams', meet each block of keys as one matrix product."""
    program, kv_head = tl.program_id(0), tl.program_id(1)
    keys = cache + kv_head.to(tl.int64) * slots * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * slots * DIM
    rows, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, DIM)[None, :]
    run, first_tile, end_tile = _own_run(tile_ends, tl.load(tile_count), BLOCK_KEYS // PAGE)

    for tile in tl.range(first_tile, end_tile, disable_licm=True):  # hoisted addresses would spill
        first, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        tile_start, tile_end = tl.load(tile_ends + tile - 1, tile > 0, 0), tl.load(tile_ends + tile)
        start = tl.maximum(program * run - tile_start, 0) * PAGE
        end = (tl.minimum((program + 1) * run, tile_end) - tile_start) * PAGE
        token, inside = rows // group, rows < count * group
        head_row = _head_row(first, rows, group, KV_HEADS)
        query = tl.load(queries + head_row[:, None] * DIM + dims, inside[:, None], 0)
        softmax = (
            tl.full([BLOCK_QUERIES], NOTHING, tl.float32),
            tl.zeros([BLOCK_QUERIES], tl.float32),
            tl.zeros([BLOCK_QUERIES, DIM], tl.float32),
        )

        paged = tl.load(visible + first + count - 1)
        table = (pages + tl.load(tiles + 3 * tile + 2),)
        seen = 0 * rows, tl.load(visible + first + token, inside, 0)
        span = start, tl.minimum(end, paged)
        biases, own_key = cache, seen[0]  # which are not read where there is no bias
        if REACH:
            biases = bias + (kv_head * group + rows % group) * (2 * REACH + 1) + REACH
            own_key = tl.load(positions + first + token, inside, 0)
        softmax = _attend_to(
            softmax, query, keys, values, _page_slots, table, span, seen, (biases, own_key), REACH, BLOCK_KEYS
        )

        steps, skipped = tl.load(trail_lengths + first), tl.cdiv(paged, PAGE) * PAGE
        if (steps > 0) & (end > skipped):
            own_trails = trails, trail_capacity, seats + first, steps
            seen = token * steps, (token + 1) * steps
            span = tl.maximum(start - skipped, 0), tl.minimum(end - skipped, count * steps)
            relative = biases, seen[1] - 1
            softmax = _attend_to(
                softmax,
                query,
                keys,
                values,
                _trail_slots,
                own_trails,
                span,
                seen,
                relative,
                REACH,
                BLOCK_KEYS,
            )

        top, total, weighted = softmax
        total = tl.maximum(total, 1.0)  # it is less only where no key was seen
        result = (weighted / total[:, None]).to(out.dtype.element_ty)
        first_program, last_program = tile_start // run, (tile_end - 1) // run
        if first_program == last_program:
            tl.store(out + head_row[:, None] * DIM + dims, result, inside[:, None])
        else:
            # Both terms only grow along the keys, so no two parts overlap.
            first_part = kv_head * part_rows + first_program * BLOCK_QUERIES + first * group
            part = first_part + (program - first_program) * BLOCK_QUERIES + rows
            tl.store(parts + part[:, None] * DIM + dims, result, inside[:, None])
            tl.store(logsumexp + part, top + tl.log2(total), inside)
            part_count = last_program - first_program + 1
            if _is_last(arrivals + kv_head * tl.num_programs(0) + first_program, part_count):
                source = parts + first_part * DIM, logsumexp + first_part, part_count
                tokens = first, count, group
                # A sample has few rows and may have many parts, so several of those are read at once.
                if count * group <= FEW_ROWS:
                    _merge(out, source, tokens, KV_HEADS, DIM, BLOCK_QUERIES, FEW_ROWS, MERGE_STAGES)
                else:
                    _merge(out, source, tokens, KV_HEADS, DIM, BLOCK_QUERIES, BLOCK_QUERIES, MERGE_STAGES)


@triton.jit
def _own_run(tile_ends: tl.tensor, tile_count: tl.tensor, BLOCK_PAGES: tl.constexpr) -> tl.tuple:
    """How many pages each program takes, in whole blocks, and the range of tiles that this one meets."""
    total = tl.load(tile_ends + tile_count - 1, tile_count > 0, 0)
    run = tl.cdiv(total, tl.num_programs(0) * BLOCK_PAGES) * BLOCK_PAGES
    start = tl.program_id(0) * run
    before, within = 0, 0
    for block in range(0, tile_count, 256):
        tile = block + tl.arange(0, 256)
        ends = tl.load(tile_ends + tile, tile < tile_count, 2**31 - 1)
        before += tl.sum((ends <= start).to(tl.int32))
        within += tl.sum((ends < start + run).to(tl.int32))
    return run, before, tl.minimum(within + 1, tile_count)


@triton.jit
def _head_row(first: tl.tensor, rows: tl.tensor, group: int, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Where a tile's rows lie among the queries. They are its tokens' heads in this program's group."""
    return ((first + rows // group) * KV_HEADS + tl.program_id(1)) * group + rows % group


@triton.jit
def _page_slots(table: tl.tuple, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(table[0] + key // PAGE, key < end, 0) * PAGE + key % PAGE


@triton.jit
def _trail_slots(table: tl.tuple, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    trails, capacity, seats, steps = table
    seat = tl.load(seats + key // steps, key < end, 0)
    return tl.load(trails + seat.to(tl.int64) * capacity + key % steps, key < end, 0)


@triton.jit
def _attend_to(
    softmax: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots_of: tl.constexpr,
    table: tl.tuple,
    span: tl.tuple,
    seen: tl.tuple,
    relative: tl.tuple,  # for each row: the middle of its biases, and the key of its own token
    REACH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Add the keys in `span` to a running softmax. Each row sees those between its two bounds in `seen`."""
    top, total, weighted = softmax
    start, end = span
    DIM: tl.constexpr = query.shape[1]
    block = tl.arange(0, BLOCK_KEYS)
    lowest, beyond = seen[0][:, None], tl.minimum(seen[1], end)[:, None]
    slot = slots_of(table, start + block, end)
    for first_key in range(start, end, BLOCK_KEYS):
        key = first_key + block
        at = slot.to(tl.int64)[:, None] * DIM + tl.arange(0, DIM)[None, :]
        # With the slots known an iteration early, the compiler can fetch keys and values ahead.
        slot = slots_of(table, key + BLOCK_KEYS, end)
        scores = tl.dot(query, tl.load(keys + at, key[:, None] < end, 0).T, input_precision="ieee")
        is_seen = (lowest <= key[None, :]) & (key[None, :] < beyond)
        scores *= LOG2_E / DIM**0.5
        if REACH:
            distance = tl.minimum(tl.maximum(key[None, :] - relative[1][:, None], -REACH), REACH)
            scores += LOG2_E * tl.load(relative[0][:, None] + distance)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights, 1)
        value = tl.load(values + at, key[:, None] < end, 0)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * kept[:, None], input_precision="ieee")
    return top, total, weighted


@triton.jit
def _is_last(arrived: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Count this program in. The last to arrive sees what the others have stored, and nobody waits."""
    tl.debug_barrier()  # one thread counts for all of the program's
    is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == expected - 1
    tl.store(arrived, 0, is_last)
    return is_last


@triton.jit
def _merge(
    out: tl.tensor,
    source: tl.tuple,
    tokens: tl.tuple,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Weigh a tile's parts by their log-sum-exp, always in one order. Blocks are [parts, rows, head_dim]."""
    parts, logsumexp, part_count = source
    first, count, group = tokens
    AT_ONCE: tl.constexpr = BLOCK_QUERIES // ROWS
    rows, dims = tl.arange(0, ROWS)[None, :, None], tl.arange(0, DIM)[None, None, :]
    inside = rows < count * group
    top = tl.full([1, ROWS, 1], NOTHING, tl.float32)
    total = tl.zeros([1, ROWS, 1], tl.float32)
    weighted = tl.zeros([1, ROWS, DIM], tl.float32)
    for start in tl.range(0, part_count, AT_ONCE, num_stages=STAGES):
        part = start + tl.arange(0, AT_ONCE)[:, None, None]
        at, present = part * BLOCK_QUERIES + rows, inside & (part < part_count)
        scores = tl.load(logsumexp + at, present, -float("inf"))
        results = tl.load(parts + at * DIM + dims, present, 0).to(tl.float32)
        new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
        weights, kept = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights, 0, keep_dims=True)
        weighted = weighted * kept + tl.sum(weights * results, 0, keep_dims=True)
    result = weighted / tl.maximum(total, 1.0)
    tl.store(out + _head_row(first, rows, group, KV_HEADS) * DIM + dims, result, inside)
