"""Lays a step's pieces out as the flat arrays that the model reads.

Attention has one form. A token sees the first `visible` tokens of its unit's pages, and a beam also sees
its trail: the slots of its own tokens. A tile is a run of tokens that read the same pages.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.search.beam import BeamSearch
from inferlab.engine.search.unit import Piece

TOKEN_FIELDS = 6
TILE_FIELDS = 3
# Room for the tile count. It keeps the arrays after it on the 16-byte boundaries that kernels prefer.
HEADER = 4


@dataclass(frozen=True)
class Batch:
    """Views of one int32 buffer, whose layout depends on the number of tokens alone."""

    tile_count: Tensor  # [1]
    token_ids: Tensor  # [tokens]; -1 where the token is its seat's newest pick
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


def pack(pieces: list[Piece], tokens: int, tile_tokens: int, spare_slot: int) -> NDArray[np.int32]:
    """The buffer that `Batch.view` reads, padded to `tokens` with tokens that write to a spare slot."""
    fields = np.zeros((TOKEN_FIELDS, tokens), np.int32)
    fields[2] = spare_slot
    tiles: list[int] = []
    pages: list[int] = []
    first = 0
    for piece in pieces:
        end = first + piece.count
        _describe(piece, fields[:, first:end])
        for start in range(first, end, tile_tokens):
            tiles += (start, min(tile_tokens, end - start), len(pages))
        pages += piece.unit.pages
        first = end
    buffer = np.zeros(buffer_length(tokens, len(pages)), np.int32)
    buffer[0] = len(tiles) // TILE_FIELDS
    buffer[HEADER : HEADER + fields.size] = fields.ravel()
    buffer[HEADER + fields.size :][: len(tiles)] = tiles
    buffer[len(buffer) - len(pages) :] = pages
    return buffer


def _describe(piece: Piece, fields: NDArray[np.int32]) -> None:
    unit, position = piece.unit, piece.position
    if not piece.from_seats:
        positions = np.arange(position, position + piece.count)
        slots = np.array(unit.pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        fields[:4] = unit.tokens(position, position + piece.count), positions, slots, positions + 1
    elif isinstance(unit, BeamSearch):
        depth = position - unit.computed
        fields.T[:] = -1, position, 0, unit.computed, depth + 1, 0
        fields[2], fields[5] = unit.trail_slots(depth), unit.seats
    else:
        page, offset = divmod(position, PAGE_TOKENS)
        fields[:, 0] = -1, position, unit.pages[page] * PAGE_TOKENS + offset, position + 1, 0, unit.seats[0]
