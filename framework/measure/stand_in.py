"""Stands in for a model's tokenizer before the model is known, and where its tokenizer cannot be had."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

from inferlab.contracts.requests import Chat, Prompt
from inferlab.contracts.tokenizer import Tokenizer

# With the space before it, each of these is one token in practically every model's vocabulary.
COMMON_WORDS = """
    the of and to in is that it for was on are as with his they at be this from have or by one had not but
    what all were when we there can an your which their said if do will each about how up out them then she
    many some so these would other into has more her two like him see time could no make than first been its
    who now people my made over did down only way find use may water long little very after called just where
    most know get through back much before go good new write our used me man too any day same right look think
    also around another came come work three word must because does part even place well such here take why
"""
WORDS = [f" {word}" for word in COMMON_WORDS.split()]
PIECE = re.compile(r" ?[A-Za-z]{1,10}|\d{1,3}|\s+|.")  # splits English about as finely as a model does
PLANNED_IN_WORDS = "lengths were planned with a word for each token"  # a stored result has it as a note
FIRST_ID = 2**30  # its ids lie between this and twice this, which is past any model's and fits 32 bits


class StandInTokenizer(Tokenizer):
    """Takes a word for a token. Its ids mean nothing to a server, but their text has about their length."""

    def __init__(self) -> None:
        super().__init__("a stand-in that counts words")
        self.was_used = False  # whether anything may have depended on its answers
        self._pieces: dict[int, str] = {}  # all that it has encoded, so that decoding gives the text back

    def encode(self, text: str, *, add_special_tokens: bool = True, pair: str | None = None) -> list[int]:
        self.was_used = True
        pieces = PIECE.findall(text + (pair or ""))
        ids = [FIRST_ID + zlib.crc32(ascii(piece).encode()) % FIRST_ID for piece in pieces]
        self._pieces.update(zip(ids, pieces, strict=True))
        return ids

    def encode_chat(self, messages: Sequence[dict[str, Any]], **template_options: Any) -> list[int]:
        return self.encode(Chat(list(messages)).as_text())

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        self.was_used = True
        return "".join(self._pieces.get(id_) or WORDS[id_ % len(WORDS)] for id_ in ids)

    @property
    def has_chat_template(self) -> bool:
        self.was_used = True
        return False

    @property
    def vocab_size(self) -> int:
        return len(self.ordinary_ids)

    @property
    def ordinary_ids(self) -> list[int]:
        return self.encode("".join(WORDS))

    @property
    def added_ids(self) -> tuple[list[int], list[int]]:
        return self.encode(""), self.encode("")

    @property
    def on_disk(self) -> bool:
        """Never, so that no metric is ever counted with it."""
        return False


def has_stand_in_ids(prompt: Prompt) -> bool:
    """A dataset's own ids are the model's, and are no stand-in's to turn into words."""
    return not isinstance(prompt, str | Chat) and max(prompt, default=0) >= FIRST_ID
