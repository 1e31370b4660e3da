"""Turns generated ids into text, as they come, and finds stop strings in it."""

import codecs
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import AnyStr

from inferlab.engine.requests.params import Params

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The text of one choice. However its ids are split over calls, the deltas join to the same text."""

    def __init__(
        self, pieces: Mapping[int, bytes], params: Params, *, drops_first_space: bool = False
    ) -> None:
        self._pieces = pieces
        self._params = params
        self._drops_space = drops_first_space  # until a token has text
        self.dropped_spaces = 0
        self._decoder = _Utf8Decoder(errors="replace")  # keeps an unfinished character's bytes
        self._held = ""  # what may yet turn out to start a stop string
        self._tokens = 0
        self.stopped_at: str | None = None

    def feed(self, ids: Sequence[int], last: bool) -> tuple[str, int]:
        """The text that is now certain, and how many of `ids` came before a stop string was complete."""
        pieces = list(map(self._pieces.__getitem__, ids))
        if self._drops_space and any(pieces):
            first = next(place for place, piece in enumerate(pieces) if piece)
            self._drops_space, self.dropped_spaces = False, int(pieces[first].startswith(b" "))
            pieces[first] = pieces[first].removeprefix(b" ")
        if not self._params.stop:
            return self._decoder.decode(b"".join(pieces), last), len(ids)

        parts = [self._held, *map(self._decoder.decode, pieces)]
        text, ends = "".join(parts), list(accumulate(map(len, parts)))
        too_early = min(max(self._params.min_tokens - self._tokens, 0), len(ids))
        self._tokens += len(ids)
        if found := self._first_stop(text, searched=ends[too_early]):
            end, start = found
            self.stopped_at = text[start:end]
            return text[: end if self._params.include_stop_str_in_output else start], bisect_left(ends, end)
        if last:
            return text + self._decoder.decode(b"", True), len(ids)
        certain = start_of_begun_stop(text, self._params.stop)
        self._held = text[certain:]
        return text[:certain], len(ids)

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The end and start of the first stop string to be completed past `searched`."""
        starts = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._params.stop)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)


def start_of_begun_stop(text: AnyStr, sorted_stops: list[AnyStr]) -> int:
    """Where the longest end of `text` starts that is the start of a stop string; else the text's length."""
    for start in range(max(len(text) - max(map(len, sorted_stops)), 0), len(text)):
        ending = text[start:]
        place = bisect_left(sorted_stops, ending)
        if place < len(sorted_stops) and sorted_stops[place].startswith(ending):
            return start
    return len(text)
