"""Turns generated ids into text, a piece at a time, and finds stop strings in it."""

import codecs
import re
from collections.abc import Mapping

from inferlab.engine.params import Params

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The text of one choice. However its ids are split over calls, the pieces join to the same text."""

    def __init__(self, pieces: Mapping[int, bytes], params: Params) -> None:
        self._pieces = pieces
        self._params = params
        self._decoder = _Utf8Decoder(errors="replace")  # keeps an unfinished character's bytes
        self._held = ""  # what may yet turn out to start a stop string
        self._tokens = 0
        self.stopped_at: str | None = None

    def feed(self, ids: list[int], last: bool) -> tuple[str, int]:
        """The text that is now certain, and how many of `ids` came before a stop string was complete."""
        if not self._params.stop:
            return self._decoder.decode(b"".join(map(self._pieces.__getitem__, ids)), last), len(ids)

        text = self._held
        for count, token_id in enumerate(ids, 1):
            searched = len(text)
            text += self._decoder.decode(self._pieces[token_id])
            self._tokens += 1
            if self._tokens > self._params.min_tokens and (found := self._first_stop(text, searched)):
                end, start = found
                self.stopped_at = text[start:end]
                return text[: end if self._params.include_stop_str_in_output else start], count
        if last:
            return text + self._decoder.decode(b"", True), len(ids)
        certain = self._certain_len(text)
        self._held = text[certain:]
        return text[:certain], len(ids)

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The end and start of the first stop string to be completed past `searched`."""
        starts = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._params.stop)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)

    def _certain_len(self, text: str) -> int:
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._params.stop):
                return start
        return len(text)


class StopFinder:
    """Tells which of a beam's candidates would complete a stop string."""

    def __init__(self, pieces: Mapping[int, bytes], stops: list[str]) -> None:
        self._pieces = pieces
        self._pattern = re.compile(b"|".join(re.escape(stop.encode()) for stop in stops))
        self._longest = max(len(stop.encode()) for stop in stops)

    def finishing(self, beam: list[int], candidates: list[int]) -> list[bool]:
        ending = b""  # a live beam holds no stop string, so any that is found is new
        for token_id in reversed(beam):
            if len(ending) >= self._longest:
                break
            ending = self._pieces[token_id] + ending
        return [self._pattern.search(ending + self._pieces[token_id]) is not None for token_id in candidates]
