"""Lays a step's scheduled tokens out in the buffer of a `Batch`."""

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.backends.batch import HEADER, NEWEST_PICK, TILE_FIELDS, TOKEN_FIELDS, buffer_length
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.unit import Scheduled
from inferlab.engine.jobs import PAGE_TOKENS


def pack(scheduled: list[Scheduled], tokens: int, tile_tokens: int, spare_slot: int) -> NDArray[np.int32]:
    """The buffer that `Batch.view` reads, padded to `tokens` with tokens that write to a spare slot."""
    fields = np.zeros((TOKEN_FIELDS, tokens), np.int32)
    fields[2] = spare_slot
    tiles: list[int] = []
    pages: list[int] = []
    first = 0
    for entry in scheduled:
        end = first + entry.count
        _describe(entry, fields[:, first:end])
        for start in range(first, end, tile_tokens):
            tiles += (start, min(tile_tokens, end - start), len(pages))
        pages += entry.unit.pages
        first = end
    buffer = np.zeros(buffer_length(tokens, len(pages)), np.int32)
    buffer[0] = len(tiles) // TILE_FIELDS
    buffer[HEADER : HEADER + fields.size] = fields.ravel()
    buffer[HEADER + fields.size :][: len(tiles)] = tiles
    buffer[len(buffer) - len(pages) :] = pages
    return buffer


def _describe(entry: Scheduled, fields: NDArray[np.int32]) -> None:
    unit, position = entry.unit, entry.position
    token_ids, positions, slots, visible, trail_lengths, seats = fields
    if not entry.from_seats:
        positions[:] = np.arange(position, position + entry.count)
        token_ids[:], visible[:] = unit.tokens(position, position + entry.count), positions + 1
        slots[:] = np.array(unit.pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    elif isinstance(unit, BeamSearch):
        depth = position - unit.computed
        token_ids[:], positions[:], seats[:] = NEWEST_PICK, position, unit.seats[: entry.count]
        slots[:], visible[:], trail_lengths[:] = (
            unit.trail_slots(depth, entry.count),
            unit.computed,
            depth + 1,
        )
    else:
        page, offset = divmod(position, PAGE_TOKENS)
        token_ids[0], positions[0], seats[0] = NEWEST_PICK, position, unit.seats[0]
        slots[0], visible[0] = unit.pages[page] * PAGE_TOKENS + offset, position + 1
