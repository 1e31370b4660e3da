"""Lays a step's tokens and their pages out in the buffer of a `Batch`."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferlab.engine.backends.batch import HEADER, LAST_SAMPLED, TILE_FIELDS, TOKEN_FIELDS, buffer_length
from inferlab.engine.cache.attention import PageTable
from inferlab.engine.jobs import PAGE_TOKENS
from inferlab.engine.steps import Ints, Scheduled


class TokenFields(NamedTuple):
    """Those of a `Batch`, in its order."""

    token_ids: Ints
    positions: Ints
    slots: Ints
    visible: Ints
    trail_lengths: Ints
    seats: Ints


class Packer:
    """Fills one buffer, a unit after another. Tokens that are left over are padding."""

    def __init__(self, tokens: int, tile_tokens: int, spare_slot: int) -> None:
        self._fields = np.zeros((TOKEN_FIELDS, tokens), np.int32)
        self.fields = TokenFields(*self._fields)
        self.fields.slots[:] = spare_slot
        self._tile_tokens = tile_tokens
        self._tiles: list[int] = []  # the first token, the count of tokens and the start in `_pages` of each
        self._pages = array("i")
        self._used = 0

    def add(self, count: int, pages: "array[int]") -> slice:
        """The next tokens, which read `pages`. The caller fills in their fields."""
        rows = slice(self._used, self._used + count)
        for start in range(rows.start, rows.stop, self._tile_tokens):
            self._tiles += (start, min(self._tile_tokens, rows.stop - start), len(self._pages))
        self._pages += pages
        self._used = rows.stop
        return rows

    def add_text(self, ids: list[int], position: int, pages: "array[int]") -> slice:
        """Consecutive tokens that are stored in `pages`, and that each see those up to itself."""
        rows, fields = self.add(len(ids), pages), self.fields
        positions = np.arange(position, position + len(ids))
        fields.token_ids[rows], fields.positions[rows], fields.visible[rows] = ids, positions, positions + 1
        fields.slots[rows] = np.array(pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        return rows

    def add_step(self, entries: Sequence[Scheduled], tables: Sequence[PageTable]) -> None:
        # Samples are described together, as a call to NumPy for each would take most of a step.
        samples: list[int] = []
        for entry, table in zip(entries, tables, strict=True):
            if entry.prompt_ids is not None:
                self.add_text(entry.prompt_ids, entry.position, table.pages)
            elif entry.key.job.is_search:
                self._add_beams(entry, table)
            else:
                token, position, pages = self._used, entry.position, table.pages
                samples += (token, position, pages[position // PAGE_TOKENS], entry.seats[0])
                self._tiles += (token, 1, len(self._pages))
                self._pages += pages
                self._used = token + 1
        if samples:
            self._describe_samples(*np.array(samples, np.int32).reshape(-1, 4).T)

    def buffer(self) -> Ints:
        """What `Batch.view` reads."""
        tokens, tiles = self._fields.shape[1], np.array(self._tiles, np.int32).reshape(-1, TILE_FIELDS)
        buffer = np.zeros(buffer_length(tokens, len(self._pages)), np.int32)
        tiles_at = HEADER + self._fields.size
        buffer[0], buffer[HEADER:tiles_at] = len(tiles), self._fields.ravel()
        buffer[tiles_at:][: tiles.size] = tiles.ravel()
        buffer[tiles_at + tokens * TILE_FIELDS :][: len(tiles)] = self._pages_read(tiles).cumsum()
        buffer[len(buffer) - len(self._pages) :] = self._pages
        return buffer

    def _add_beams(self, entry: Scheduled, table: PageTable) -> None:
        job, rows, fields = entry.key.job, self.add(entry.tokens, table.pages), self.fields
        depth = entry.position - len(job.prompt)
        fields.token_ids[rows], fields.positions[rows] = LAST_SAMPLED, entry.position
        fields.seats[rows] = entry.seats[: entry.tokens]
        fields.slots[rows] = table.trail_slots(job.beam_tokens(depth), entry.tokens)
        fields.visible[rows], fields.trail_lengths[rows] = len(job.prompt), depth + 1

    def _describe_samples(self, token: Ints, position: Ints, page: Ints, seat: Ints) -> None:
        fields = self.fields
        fields.token_ids[token], fields.positions[token], fields.seats[token] = LAST_SAMPLED, position, seat
        fields.slots[token], fields.visible[token] = page * PAGE_TOKENS + position % PAGE_TOKENS, position + 1

    def _pages_read(self, tiles: Ints) -> Ints:
        """By each tile: those that its last token sees, and as many as its trails would fill."""
        first, count, _ = tiles.T
        shared, own = (
            self.fields.visible.take(first + count - 1),
            count * self.fields.trail_lengths.take(first),
        )
        pages: Ints = (shared + (PAGE_TOKENS - 1)) // PAGE_TOKENS + (own + (PAGE_TOKENS - 1)) // PAGE_TOKENS
        return pages
