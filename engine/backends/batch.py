"""A step's tokens, as the flat arrays that the operators read.

Attention has one form. A token sees the first `visible` tokens of its unit's pages, and a beam also sees
its trail: the slots of its own tokens. A tile is a run of tokens that read the same pages.
"""

from dataclasses import dataclass

from torch import Tensor

LAST_SAMPLED = -1  # in place of a token's id, which only the device knows yet
TOKEN_FIELDS = 6
TILE_FIELDS = 3
# Room for the tile count. It keeps the arrays after it on the 16-byte boundaries that kernels prefer.
HEADER = 4


@dataclass(frozen=True)
class Batch:
    """Views of one int32 buffer, whose layout depends on the number of tokens alone."""

    tile_count: Tensor  # [1]
    token_ids: Tensor  # [tokens]; or LAST_SAMPLED, for the token in its seat
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], their places in the KV cache
    visible: Tensor  # [tokens]; 0 for padding
    trail_lengths: Tensor  # [tokens]
    seats: Tensor  # [tokens]
    tiles: Tensor  # [tokens, 3]: first token, token count, start in `pages`
    tile_ends: Tensor  # [tokens]: the keys that a tile and those before it read, in pages
    pages: Tensor  # the units' page lists, end to end
    trails: Tensor  # [seats, steps], each beam's slots; not part of the buffer
    prompt_tiles: bool  # whether its tiles are of the backend's size for prompts

    @classmethod
    def view(cls, buffer: Tensor, tokens: int, trails: Tensor, prompt_tiles: bool = False) -> "Batch":
        sizes = [HEADER, *[tokens] * TOKEN_FIELDS, tokens * TILE_FIELDS, tokens]
        header, ids, positions, slots, visible, lengths, seats, tiles, ends, pages = buffer.split(
            [*sizes, len(buffer) - sum(sizes)]
        )
        by_token, tiles = (ids, positions, slots, visible, lengths, seats), tiles.view(tokens, TILE_FIELDS)
        return cls(header[:1], *by_token, tiles, ends, pages, trails, prompt_tiles)


def buffer_length(tokens: int, pages: int) -> int:
    return HEADER + tokens * (TOKEN_FIELDS + TILE_FIELDS + 1) + pages
