"""The text work between two steps of a beam search: stop strings, and `detokenize_candidates`."""

import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.requests.detokenize import start_of_begun_stop
from inferlab.engine.requests.metrics import Totals
from inferlab.engine.requests.params import Params
from inferlab.engine.requests.tokenizer import Tokenizer

# Candidates are decoded in slices. The step loop does so many of a request's itself: one search of width 90.
SLICE_CANDIDATES, SLICES_IN_THE_STEP = 256, 64

Ids = NDArray[np.integer]


class TextStopChecker:
    """Implements `jobs.StopChecker`."""

    def __init__(
        self,
        params: Params,
        searches: int,
        tokenizer: Tokenizer,
        defer: Callable[[Iterator[None]], None],
        totals: Totals,
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizes = params.detokenize_candidates
        pieces, drops = tokenizer.pieces_for(params), tokenizer.drops_first_space(params)
        self._stops = StopFinder(pieces, params.stop, drops_first_space=drops) if params.stop else None
        self._own_slices = max(SLICES_IN_THE_STEP // searches, 1)
        self._defer = defer
        self._totals = totals

    def __call__(self, beams: Ids, candidates: Ids) -> NDArray[np.bool_] | None:
        started = time.perf_counter()
        if self._detokenizes:
            slices = self._decode(candidates.ravel())
            for _ in islice(slices, self._own_slices):
                pass
            if candidates.size > SLICE_CANDIDATES * self._own_slices:
                self._defer(slices)
        finishing = self._stops.finishing(beams, candidates) if self._stops else None
        self._totals.stop_checker_s += time.perf_counter() - started
        return finishing

    def _decode(self, ids: Ids) -> Iterator[None]:
        """Wasted on purpose, to be measured."""
        for start in range(0, len(ids), SLICE_CANDIDATES):
            for token_id in ids[start : start + SLICE_CANDIDATES].tolist():
                self._tokenizer.decode([token_id])
            yield


class StopFinder:
    """Tells which candidates would complete a stop string. It reads each token once, not for each beam."""

    def __init__(
        self, pieces: Mapping[int, bytes], stops: list[str], *, drops_first_space: bool = False
    ) -> None:
        self._pieces = pieces
        self._dropped = b" " if drops_first_space else b""
        self._stops = sorted(stop.encode() for stop in stops)
        self._any_stop = re.compile(b"|".join(map(re.escape, self._stops)))
        self._longest = max(map(len, self._stops))

    def finishing(self, beams: Ids, candidates: Ids) -> NDArray[np.bool_]:
        """A candidate holds a whole stop string, or starts with the rest of one that its beam has begun."""
        counts = np.bincount(candidates.ravel())
        piece_of = self._pieces.__getitem__ if beams.shape[1] else self._first_piece
        ids = sorted(np.flatnonzero(counts).tolist(), key=piece_of)
        pieces = list(map(piece_of, ids))
        rank_of = np.zeros(len(counts), np.int32)
        rank_of[ids] = np.arange(len(ids))
        holds_a_stop = np.array([self._any_stop.search(piece) is not None for piece in pieces], bool)

        finishes_after: dict[bytes, NDArray[np.bool_]] = {}  # by rank
        finishing = np.empty(candidates.shape, bool)
        for row, beam in enumerate(beams.tolist()):
            begun = self._begun(beam)
            if begun not in finishes_after:
                finishes_after[begun] = holds_a_stop.copy()
                for start in range(len(begun)):
                    for stop in self._stops[_starting_with(begun[start:], self._stops)]:
                        finishes_after[begun][_starting_with(stop[len(begun) - start :], pieces)] = True
            finishing[row] = finishes_after[begun][rank_of[candidates[row]]]
        return finishing

    def _begun(self, beam: list[int]) -> bytes:
        """The longest end of the beam's text that starts a stop string. A live beam holds no whole one."""
        ending = b""
        for place in reversed(range(len(beam))):
            if len(ending) >= self._longest:
                break
            ending = (self._pieces[beam[place]] if place else self._first_piece(beam[0])) + ending
        return ending[start_of_begun_stop(ending, self._stops) :]

    def _first_piece(self, token_id: int) -> bytes:
        return self._pieces[token_id].removeprefix(self._dropped)


def _starting_with(start: bytes, ordered: list[bytes]) -> slice:
    first = bisect_left(ordered, start)
    return slice(first, bisect_right(ordered, start, first, key=lambda text: text[: len(start)]))
