"""Kernels that find each beam's candidates and each search's next beams, with no sort and no full softmax.

The k best tokens lie in the k chunks with the largest maxima. So one pass over the logits finds those
maxima and the log-sum-exp, and all that follows looks at a few thousand numbers a row.
"""

import triton
import triton.language as tl

from inferlab.engine.backends.plain import RULE_FIELDS, SEARCH_FIELDS
from inferlab.engine.backends.trie import NO_EOS
from inferlab.engine.trie import NO_ITEM

FIELDS = tl.constexpr(SEARCH_FIELDS)
RULE = tl.constexpr(RULE_FIELDS)
NOT_AN_EOS, NOT_AN_ITEM = tl.constexpr(NO_EOS), tl.constexpr(NO_ITEM)
CHUNK_TOKENS = 32
CHUNK = tl.constexpr(CHUNK_TOKENS)
LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def summarize(
    logits: tl.tensor,
    maxima: tl.tensor,  # [rows, chunks]
    logsumexp: tl.tensor,  # [rows, blocks]
    VOCAB: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    chunk = block * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)
    ids = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.load(logits + row * VOCAB + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    tops = tl.max(values, 1)
    tl.store(maxima + row * CHUNKS + chunk, tops, chunk < CHUNKS)
    top = tl.maximum(tl.max(tops), -1e30)
    total = tl.sum(tl.sum(tl.exp(values - top), 1))
    tl.store(logsumexp + row * tl.num_programs(1) + block, top + tl.log(total))


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["counts"])
def find_candidates(
    logits: tl.tensor,
    maxima: tl.tensor,
    logsumexp: tl.tensor,
    counts: tl.tensor,
    best_chunks: tl.tensor,  # scratch, [rows, most]
    shortlist: tl.tensor,  # scratch, [rows, most * CHUNK]
    ids: tl.tensor,
    logprobs: tl.tensor,
    most: int,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row = tl.program_id(0).to(tl.int64)
    best_chunks, shortlist = best_chunks + row * most, shortlist + row * most * CHUNK
    ids, logprobs = ids + row * most, logprobs + row * most
    count = tl.load(counts + row).to(tl.int32)
    chunk_count = tl.minimum(count, CHUNKS)

    if count > 0:  # a row of padding wants none
        _select(maxima + row * CHUNKS, CHUNKS, chunk_count, best_chunks, BLOCK)
        for start in range(0, chunk_count, BLOCK // CHUNK):
            rank = start + tl.arange(0, BLOCK // CHUNK)[:, None]
            within = tl.arange(0, CHUNK)[None, :]
            token = tl.load(best_chunks + rank, rank < chunk_count, CHUNKS) * CHUNK + within
            values = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
            tl.store(shortlist + rank * CHUNK + within, values, rank < chunk_count)
        tl.debug_barrier()
        _select(shortlist, chunk_count * CHUNK, count, ids, BLOCK)

    blocks = tl.arange(0, BLOCKS_PADDED)
    totals = tl.load(logsumexp + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    row_logsumexp = tl.max(totals) + tl.log(tl.sum(tl.exp(totals - tl.max(totals))))
    for start in range(0, most, 512):
        column = start + tl.arange(0, 512)
        found = column < count
        place = tl.load(ids + column, found, 0)
        found_id = tl.load(best_chunks + place // CHUNK, found, 0) * CHUNK + place % CHUNK
        logprob = tl.load(shortlist + place, found, -float("inf")) - row_logsumexp
        tl.debug_barrier()
        tl.store(ids + column, tl.minimum(found_id, VOCAB - 1), column < most)
        tl.store(logprobs + column, logprob, column < most)


@triton.jit(
    do_not_specialize=["fan_out", "most"],
    do_not_specialize_on_alignment=["logits", "logsumexp", "nodes", "rules"],
)
def find_continuations(
    logits: tl.tensor,
    logsumexp: tl.tensor,
    first_child: tl.tensor,
    tokens: tl.tensor,
    items: tl.tensor,
    to_item: tl.tensor,
    nodes: tl.tensor,
    rules: tl.tensor,
    branches: tl.tensor,  # scratch, [2, rows, 1 + fan_out]: their logits, with the EOS token's first
    ids: tl.tensor,
    logprobs: tl.tensor,
    found: tl.tensor,
    fan_out: int,
    most: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program finds one row's branches that live on (kind 0), or that finish (kind 1)."""
    row, kind = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = kind * tl.num_programs(0) + row
    logits, rule, branches = logits + row * VOCAB, rules + row * RULE, branches + line * (1 + fan_out)
    ids, logprobs, found = ids + line * most, logprobs + line * most, found + line * most
    node = tl.load(nodes + row)
    first = tl.load(first_child + node)
    size = 1 + tl.minimum(tl.load(first_child + node + 1) - first, fan_out)  # a dead beam may be anywhere
    steps_left, eos_id = tl.load(rule).to(tl.int32), tl.load(rule + 1).to(tl.int32)
    has_eos = eos_id != NOT_AN_EOS
    count = tl.minimum(tl.load(rule + 2 + kind).to(tl.int32), size)

    for start in range(0, size, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside, is_child = column < size, column > 0
        branch = tl.where(is_child & inside, first + column - 1, node)
        is_item = tl.load(items + branch) != NOT_AN_ITEM
        to_go = tl.where(has_eos & is_item, 0, tl.load(to_item + branch).to(tl.int32)) + has_eos.to(tl.int32)
        allowed = tl.where(kind == 0, is_child & (to_go <= steps_left), is_item & (is_child != has_eos))
        token = tl.where(is_child, tl.load(tokens + branch), eos_id)
        tl.store(branches + column, tl.load(logits + token, inside & allowed, -float("inf")), inside)
    tl.debug_barrier()
    if count > 0:
        _select(branches, size, count, found, BLOCK)

    row_logsumexp = tl.load(logsumexp + row)
    for start in range(0, most, 512):
        rank = start + tl.arange(0, 512)
        place = tl.load(found + rank, rank < count, 0)
        chosen = tl.where(place > 0, first + place - 1, node)
        chosen_id = tl.where(place > 0, tl.load(tokens + chosen), tl.maximum(eos_id, 0))
        logprob = tl.load(branches + place, rank < count, -float("inf")) - row_logsumexp
        tl.debug_barrier()
        tl.store(ids + rank, chosen_id, rank < most)
        tl.store(logprobs + rank, logprob, rank < most)
        tl.store(found + rank, chosen, rank < most)


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["searches", "stop_ids"])
def select_beams(
    ids: tl.tensor,
    logprobs: tl.tensor,
    sums: tl.tensor,
    searches: tl.tensor,
    stop_ids: tl.tensor,
    totals: tl.tensor,  # scratch, [rows, most]
    places: tl.tensor,
    selected: tl.tensor,
    most: int,
    BLOCK: tl.constexpr,
) -> None:
    search = searches + FIELDS * tl.program_id(0)
    first, size = tl.load(search).to(tl.int32) * most, tl.load(search + 1).to(tl.int32) * most
    places, selected = places + tl.load(search + 2), selected + tl.load(search + 2)
    width, ends = tl.load(search + 3).to(tl.int32), stop_ids + tl.load(search + 4)
    if width == 0:
        return

    for start in range(0, size, BLOCK):
        at = first + start + tl.arange(0, BLOCK)
        inside = at < first + size
        total = tl.load(sums + at // most, inside, 0) + tl.load(logprobs + at, inside, 0)
        token = tl.load(ids + at, inside)
        for end in range(tl.load(search + 5).to(tl.int32)):
            total = tl.where(token == tl.load(ends + end).to(tl.int32), -float("inf"), total)
        tl.store(totals + at, tl.where(total == total, total, -float("inf")), inside)
    tl.debug_barrier()
    _select(totals + first, size, tl.minimum(width, size), places, BLOCK)

    for start in range(0, width, 512):
        beam = start + tl.arange(0, 512)
        found = beam < tl.minimum(width, size)
        place = first + tl.load(places + beam, found, 0)
        tl.store(selected + beam, tl.load(totals + place, found, -float("inf")), beam < width)
        tl.debug_barrier()
        tl.store(places + beam, place, beam < width)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["seats", "parents", "steps"])
def inherit_trails(
    trails: tl.tensor,
    seats: tl.tensor,
    parents: tl.tensor,
    steps: tl.tensor,
    held: tl.tensor,  # scratch, [programs, count, BLOCK_STEPS]
    count: int,
    capacity: int,
    BLOCK_SEATS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
) -> None:
    """A program takes some steps of all the trails, so that it can read every parent before it writes."""
    length, columns = tl.load(steps).to(tl.int32), tl.arange(0, BLOCK_STEPS)[None, :]
    held += tl.program_id(0) * count * BLOCK_STEPS + columns
    for first in range(tl.program_id(0) * BLOCK_STEPS, length, tl.num_programs(0) * BLOCK_STEPS):
        step = first + columns
        for start in range(0, count, BLOCK_SEATS):
            beam = start + tl.arange(0, BLOCK_SEATS)[:, None]
            inside, parent = (beam < count) & (step < length), tl.load(parents + beam, beam < count)
            tl.store(held + beam * BLOCK_STEPS, tl.load(trails + parent * capacity + step, inside), inside)
        tl.debug_barrier()
        for start in range(0, count, BLOCK_SEATS):
            beam = start + tl.arange(0, BLOCK_SEATS)[:, None]
            inside, seat = (beam < count) & (step < length), tl.load(seats + beam, beam < count)
            tl.store(trails + seat * capacity + step, tl.load(held + beam * BLOCK_STEPS, inside), inside)
        tl.debug_barrier()


@triton.jit
def _select(values: tl.tensor, size: int, count: int, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Write the indices of the `count` largest values in rising order. Of equal values, the first win."""
    # The least key to take is found bit by bit. The first block, most often the only one, stays in registers.
    first_keys = _keys(values, 0, size, BLOCK)
    bar, reached, bit = (
        tl.full([], LOWEST_KEY, tl.int32),
        size + tl.zeros([], tl.int32),
        tl.full([], 31, tl.int32),
    )
    while (bit >= 0) & (reached != count):
        higher = bar ^ (tl.full([], 1, tl.int32) << bit)
        reaching = tl.sum((first_keys >= higher).to(tl.int32))
        for start in range(BLOCK, size, BLOCK):
            reaching += tl.sum((_keys(values, start, size, BLOCK) >= higher).to(tl.int32))
        bar, reached = (
            tl.where(reaching >= count, higher, bar),
            tl.where(reaching >= count, reaching, reached),
        )
        bit -= 1

    ties_left = count
    for start in range(0, size, BLOCK):
        ties_left -= tl.sum((_keys(values, start, size, BLOCK) > bar).to(tl.int32))
    written = 0
    for start in range(0, size, BLOCK):
        keys = _keys(values, start, size, BLOCK)
        # One scan counts both: those above the bar in the low half, and those on it in the high.
        marks = tl.where(keys > bar, 1, tl.where(keys == bar, 1 << 16, 0))
        so_far = tl.cumsum(marks)
        taken = (keys > bar) | ((keys == bar) & (so_far >> 16 <= ties_left))
        rank = written + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties_left) - 1
        tl.store(out + rank, start + tl.arange(0, BLOCK), taken)
        in_block = tl.sum(marks)
        ties = tl.minimum(in_block >> 16, ties_left)
        written, ties_left = written + (in_block & 0xFFFF) + ties, ties_left - ties
    tl.debug_barrier()


@triton.jit
def _keys(values: tl.tensor, start: int, size: int, BLOCK: tl.constexpr) -> tl.tensor:
    """A block of floats as integers in the same order."""
    at = start + tl.arange(0, BLOCK)
    bits = tl.load(values + at, at < size, 0).to(tl.int32, bitcast=True)
    return tl.where(at < size, bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST_KEY)
