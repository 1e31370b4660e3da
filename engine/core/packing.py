"""Lays a step's scheduled tokens out in the buffer of a `Batch`."""

from array import array

import numpy as np

from inferlab.engine.backends.batch import HEADER, NEWEST_PICK, TILE_FIELDS, TOKEN_FIELDS, buffer_length
from inferlab.engine.core.search.beam import BeamSearch, Ints
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.core.search.unit import Scheduled
from inferlab.engine.jobs import PAGE_TOKENS


def pack(scheduled: list[Scheduled], tokens: int, tile_tokens: int, spare_slot: int) -> Ints:
    """The buffer that `Batch.view` reads, padded to `tokens` with tokens that write to a spare slot."""
    fields = np.zeros((TOKEN_FIELDS, tokens), np.int32)
    fields[2] = spare_slot
    samples: list[int] = []  # are described together, as a call to NumPy for each would take most of a step
    tiles: list[int] = []
    pages = array("i")
    first = 0
    for entry in scheduled:
        unit, end = entry.unit, first + entry.count
        if entry.from_seats and isinstance(unit, Sample):
            samples += (first, entry.position, unit.pages[entry.position // PAGE_TOKENS], unit.seats[0])
            tiles += (first, 1, len(pages))
        else:
            (_describe_beams if entry.from_seats else _describe_prompt)(entry, fields[:, first:end])
            for start in range(first, end, tile_tokens):
                tiles += (start, min(tile_tokens, end - start), len(pages))
        pages += unit.pages
        first = end
    if samples:
        _describe_samples(np.array(samples, np.int32).reshape(-1, 4), fields)
    return _joined(fields, np.array(tiles, np.int32).reshape(-1, TILE_FIELDS), pages)


def _describe_prompt(entry: Scheduled, fields: Ints) -> None:
    token_ids, positions, slots, visible, _, _ = fields
    start, end = entry.position, entry.position + entry.count
    positions[:] = np.arange(start, end)
    token_ids[:], visible[:] = entry.unit.tokens(start, end), positions + 1
    slots[:] = np.array(entry.unit.pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def _describe_beams(entry: Scheduled, fields: Ints) -> None:
    token_ids, positions, slots, visible, trail_lengths, seats = fields
    search, depth = entry.unit, entry.position - entry.unit.computed
    assert isinstance(search, BeamSearch)
    token_ids[:], positions[:], seats[:] = NEWEST_PICK, entry.position, search.seats[: entry.count]
    slots[:] = search.trail_slots(depth, entry.count)
    visible[:], trail_lengths[:] = search.computed, depth + 1


def _describe_samples(samples: Ints, fields: Ints) -> None:
    token_ids, positions, slots, visible, _, seats = fields
    token, position, page, seat = samples.T
    token_ids[token], positions[token], seats[token] = NEWEST_PICK, position, seat
    slots[token], visible[token] = page * PAGE_TOKENS + position % PAGE_TOKENS, position + 1


def _joined(fields: Ints, tiles: Ints, pages: "array[int]") -> Ints:
    tokens = fields.shape[1]
    buffer = np.zeros(buffer_length(tokens, len(pages)), np.int32)
    tiles_at = HEADER + fields.size
    buffer[0], buffer[HEADER:tiles_at] = len(tiles), fields.ravel()
    buffer[tiles_at:][: tiles.size] = tiles.ravel()
    buffer[tiles_at + tokens * TILE_FIELDS :][: len(tiles)] = _pages_read(fields, tiles).cumsum()
    buffer[len(buffer) - len(pages) :] = pages
    return buffer


def _pages_read(fields: Ints, tiles: Ints) -> Ints:
    """By each tile: those that its last token sees, and as many as its trails would fill."""
    first, count, visible, trail_lengths = tiles[:, 0], tiles[:, 1], fields[3], fields[4]
    shared, own = visible.take(first + count - 1), count * trail_lengths.take(first)
    pages: Ints = (shared + (PAGE_TOKENS - 1)) // PAGE_TOKENS + (own + (PAGE_TOKENS - 1)) // PAGE_TOKENS
    return pages
