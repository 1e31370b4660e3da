"""Counts the probe's tokens as the server does, so that it never uses more than it said."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from inferlab.contracts.records import Record
from inferlab.probe.prompts import Ask
from inferlab.simulation.prefix_cache import BLOCK_TOKENS

WARY_RATIO, WARY_TEMPLATE = 2.0, 256  # how the server may count a prompt, until it has counted some
MOST, LEAST = 1.1, 0.8  # by these factors, its count of one prompt may differ from that of others


class Cached(NamedTuple):
    tokens: int = 0
    of_answers: int = 0


class Ledger:
    def __init__(self) -> None:
        self.sent_tokens = 0  # of prompts and answers
        self.cached = Cached()  # all that a cache without bounds would hold
        self.history: dict[Ask, Cached] = {}  # each new prompt, with what that was when it had ended
        self._counts: dict[int, int] = {}  # the server's, by a prompt's planned length

    @property
    def tokens_per_planned(self) -> float | None:
        """Without its template. None until it has counted prompts of very different lengths."""
        shortest, longest = min(self._counts, default=0), max(self._counts, default=0)
        if longest <= 4 * shortest:
            return None
        return (self._counts[longest] - self._counts[shortest]) / (longest - shortest)

    @property
    def most_per_planned(self) -> float:
        return WARY_RATIO if (usual := self.tokens_per_planned) is None else MOST * max(1.0, usual)

    def planned_tokens(self, session: list[Ask]) -> float:
        """With a template around each prompt."""
        shortest = min(self._counts, default=None)
        template = WARY_TEMPLATE if shortest is None else max(0, self._counts[shortest] - shortest)
        total = history = 0.0
        for ask in session:
            history = history * ask.continues + ask.prompt_tokens + ask.output_tokens + template
            total += history
        return total

    def enter(self, asks: Sequence[Ask], records: Sequence[Record]) -> bool:
        """False if the server silently kept only a part of some prompt."""
        is_whole = not any(self._is_cut(asks[record.index], record) for record in records)
        for record in records:
            ask = asks[record.index]
            counted = record.prompt_tokens or math.ceil(ask.prompt_tokens * self.most_per_planned)
            output_tokens = record.output_tokens or ask.output_tokens
            self.sent_tokens += counted + output_tokens
            if record.error is None and is_whole and not ask.continues:
                self._counts[ask.prompt_tokens] = record.prompt_tokens or ask.prompt_tokens
                new = max(0, self._counts[ask.prompt_tokens] - ask.shared_tokens)
                prompt, whole = (n // BLOCK_TOKENS * BLOCK_TOKENS for n in (new, new + output_tokens))
                self.cached = Cached(self.cached.tokens + whole, self.cached.of_answers + whole - prompt)
                self.history |= {} if ask.repeats else {ask: self.cached}
        return is_whole

    def since(self, ask: Ask) -> Cached:
        then = self.history.get(ask, Cached())
        return Cached(self.cached.tokens - then.tokens, self.cached.of_answers - then.of_answers)

    def _is_cut(self, ask: Ask, record: Record) -> bool:
        if not (usual := self.tokens_per_planned) or ask.prompt_tokens <= max(self._counts):
            return False
        return (record.prompt_tokens or math.inf) < LEAST * usual * ask.prompt_tokens
