"""What the engine answers with."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from inferlab.engine.text.prompts import Prompt


@dataclass(frozen=True)
class Token:
    """A token and its raw log-probability, which the first token of a prompt lacks."""

    id: int
    piece: bytes | None  # what it adds to the text, which may be part of a character; None if not decoded
    logprob: float | None
    top: tuple["Token", ...] = ()  # the likeliest tokens at its place, best first
    text_offset: int = 0  # where it starts in the choice's whole text


@dataclass(frozen=True)
class Output:
    """One choice or, in a stream, a piece of one. Only its last piece has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None  # which of the request's `stop` or `stop_token_ids` ended it
    logprobs: list[Token] | None  # with `echo`, a completion's start with the prompt's
    score: float | None  # what a beam was ranked by
    cached_tokens: int
    _prompt: "Prompt" = field(repr=False, compare=False)

    @property
    def prompt(self) -> str:
        """The caller's own string, or a chat as rendered, uncut. Ids are decoded when this is first read."""
        return self._prompt.text

    @property
    def prompt_token_ids(self) -> list[int]:
        """What the model saw."""
        return self._prompt.ids


def joined(pieces: list[Output]) -> list[Output]:
    """Whole choices, in order, from all the pieces of a stream."""
    choices: dict[int, list[Output]] = {}
    for piece in pieces:
        choices.setdefault(piece.index, []).append(piece)
    return [_whole(choices[index]) for index in sorted(choices)]


def _whole(pieces: list[Output]) -> Output:
    last = pieces[-1]
    if len(pieces) == 1:
        return last
    logprobs = [token for piece in pieces for token in piece.logprobs or ()]
    return replace(
        last,
        text="".join(piece.text for piece in pieces),
        token_ids=list(chain.from_iterable(piece.token_ids for piece in pieces)),
        logprobs=None if last.logprobs is None else logprobs,
    )
