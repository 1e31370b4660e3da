"""Lays a step's scheduled tokens out as the flat arrays that the model reads.

Attention has one form. A token sees the first `visible` tokens of its unit's pages, and a beam also sees
its trail: the slots of its own tokens. A tile is a run of tokens that read the same pages.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.search.beam import BeamSearch
from inferlab.engine.search.unit import Scheduled

NEWEST_PICK = -1  # in place of a token's id, which only the device knows yet
TOKEN_FIELDS = 6
TILE_FIELDS = 3
# Room for the tile count. It keeps the arrays after it on the 16-byte boundaries that kernels prefer.
HEADER = 4


@dataclass(frozen=True)
class Batch:
    """Views of one int32 buffer, whose layout depends on the number of tokens alone."""

    tile_count: Tensor  # [1]
    token_ids: Tensor  # [tokens]; or NEWEST_PICK, that of its seat
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where keys and values go
    visible: Tensor  # [tokens]; 0 for padding
    trail_lengths: Tensor  # [tokens]
    seats: Tensor  # [tokens]
    tiles: Tensor  # [tokens, 3]: first token, token count, start in `pages`
    pages: Tensor  # the units' page lists, end to end
    trails: Tensor  # [seats, steps], each beam's slots; not part of the buffer

    @classmethod
    def view(cls, buffer: Tensor, tokens: int, trails: Tensor) -> "Batch":
        sizes = [HEADER, *[tokens] * TOKEN_FIELDS, tokens * TILE_FIELDS]
        header, ids, positions, slots, visible, lengths, seats, tiles, pages = buffer.split(
            [*sizes, len(buffer) - sum(sizes)]
        )
        tiles = tiles.view(tokens, TILE_FIELDS)
        return cls(header[:1], ids, positions, slots, visible, lengths, seats, tiles, pages, trails)


def buffer_length(tokens: int, pages: int) -> int:
    return HEADER + tokens * (TOKEN_FIELDS + TILE_FIELDS) + pages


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
