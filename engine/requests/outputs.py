"""What the engine answers with."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from inferlab.engine.requests.prompts import TokenizedPrompt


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
    """One choice or, in a stream, a delta of one. Only its last delta has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None  # which of the request's `stop` or `stop_token_ids` ended it
    logprobs: list[Token] | None  # with `echo`, a completion's start with the prompt's
    score: float | None  # what a beam was ranked by
    cached_tokens: int
    _prompt: "TokenizedPrompt" = field(repr=False, compare=False)
    item: int | None = None  # its index in the request's catalog; in a stream, in the last delta

    @property
    def prompt(self) -> str:
        """The caller's own string, or a chat as rendered, uncut. Ids are decoded when this is first read."""
        return self._prompt.text

    @property
    def prompt_token_ids(self) -> list[int]:
        """What the model saw."""
        return self._prompt.ids
