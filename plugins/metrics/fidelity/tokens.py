"""Finds the tokens of an answer: the server's own ids, or else the likeliest ones behind its text."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from inferlab import Choice, Tokenizer

BROKEN = "\ufffd"  # stands for bytes that are no whole character
MOST_LEADING_TOKENS = 2  # that SentencePiece makes of its own space and of a line break


class Tokens(NamedTuple):
    ids: list[int]
    certain: int  # so many of the first are known to be the server's. The others only spell the same text
    is_miscounted: bool = False


class Vocabulary:
    """The reference's tokens, and their texts."""

    def __init__(self, name: str, *, is_optional: bool = False) -> None:
        self.tokenizer = Tokenizer(name, is_optional=is_optional)

    def __len__(self) -> int:
        return len(self.tokenizer.pieces)

    def piece(self, token: int) -> str:
        """A model may have more ids than its tokenizer."""
        return self.tokenizer.pieces[token] if token < len(self) else ""

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(self._before + list(tokens), skip_special_tokens=False)[len("a") :]

    def id_of(self, token: int | str) -> int | None:
        if isinstance(token, int):
            return token if 0 <= token < len(self) else None
        return None if BROKEN in token or not token else self._ids.get(token)

    def by_id(self, logprobs: Mapping[int | str, float]) -> dict[int, float]:
        """Without the tokens whose names tell no id, and those that are impossible."""
        named = ((self.id_of(token), logprob) for token, logprob in logprobs.items())
        return {
            token: lp for token, lp in named if token is not None and lp is not None and math.isfinite(lp)
        }

    def tokens_of(self, choice: Choice, count: int | None) -> Tokens:
        """`count` is how many the server says there were. It may include an EOS that has no text."""
        counts = {count, count and count - (choice.finish_reason == "stop")}
        ids = list(choice.token_ids)
        if ids and (count is None or len(ids) in counts) and None not in map(self.id_of, ids):
            return Tokens(ids, len(ids))
        if choice.reasoning or choice.hides_reasoning:  # the tags and spaces around it are lost
            return Tokens([], 0)
        text = choice.text.removesuffix(choice.calls)
        chunks = [text[start:end] for start, end in pairwise([0, *choice.chunk_ends])]
        for parts in ([each.token for each in choice.logprobs], chunks):
            if (tokens := self._of_parts(parts)).ids and len(tokens.ids) in counts and BROKEN not in text:
                return tokens
        ids = self._encoded(text.partition(BROKEN)[0])
        # Most servers count the EOS. To take the other count too would hide a token that was spelt as two.
        return Tokens(ids, 0, is_miscounted=len(ids) + (choice.finish_reason == "stop") != count)

    def may_spell(self, token: int, text: str) -> bool:
        """Whether a server that sent the text may have begun it with this token."""
        if token in self.tokenizer.special_ids:
            return True  # it leaves no text
        whole, part_of_a_character, _ = self.piece(token).partition(BROKEN)
        if part_of_a_character:
            return text.startswith(whole) and not text[len(whole) :][:1].isascii()
        return text.startswith(whole) or whole.startswith(text)  # a stop string may have cut it

    def _of_parts(self, parts: Sequence[int | str]) -> Tokens:
        """Each part is a token, or the text of several."""
        ids: list[int] = []
        certain = None
        for part in filter(lambda part: part != "", parts):
            if (token := self.id_of(part)) is not None:
                ids.append(token)
            elif isinstance(part, str) and (several := self._encoded(part)):
                certain = len(ids) if certain is None else certain
                ids += several
            else:
                return Tokens([], 0)
        return Tokens(ids, len(ids) if certain is None else certain)

    def _encoded(self, text: str) -> list[int]:
        """As it would follow other tokens, so without a space before it. Empty if no tokens spell it."""
        for opening in ("", "\n"):
            ids = self.tokenizer.encode(opening + text, add_special_tokens=False)
            for start in range(1 + MOST_LEADING_TOKENS):
                if self.text(ids[start:]) == text:
                    return ids[start:]
        return []

    @cached_property
    def _before(self) -> list[int]:
        """SentencePiece drops the space that a text begins with, so tokens are decoded after these."""
        return self.tokenizer.encode("a", add_special_tokens=False)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Of two tokens with one text, the later is the usual one, and the earlier a fallback to bytes."""
        return {piece: token for token, piece in enumerate(self.tokenizer.pieces)}


vocabulary_of = lru_cache(maxsize=4)(Vocabulary)
