"""What a dataset gives, and what it may know."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferlab.contracts.options import RequestOptions
from inferlab.contracts.tokenizer import Tokenizer


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation: messages with a `role` and a `content`."""

    messages: list[dict[str, Any]]  # as OpenAI's API takes them, so one may hold `tool_calls`
    tools: Sequence[dict[str, Any]] = ()

    def as_text(self) -> str:
        """For where no template is at hand: all that it holds, joined by blank lines."""
        parts = [self.tools, *(m.get(key) for m in self.messages for key in ("content", "tool_calls"))]
        return "\n\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)


# Ids may be any sequence, so a large dataset can yield one that makes its ids only when they are read.
Prompt = str | Chat | Sequence[int]


@dataclass(frozen=True)
class DatasetContext:
    """What a dataset may know of the measurement."""

    seed: int
    tokenizer: Tokenizer
    context_len: int | None = None  # the room for a prompt and its output; None if no limit is known
    salt: int = 0  # mix it into made-up tokens: it is new each time that a cache cannot be emptied
    note: Callable[[str], None] = lambda message: None  # tells the user of rows that were left out or cut
    announce: Callable[[str], None] = lambda message: None  # prints a line before the load, and stores none
    # By how many tokens a request, as it will be sent, is too long for the model; None if that is not known.
    excess: Callable[["Request"], int | None] = lambda request: None


@dataclass(frozen=True)
class Request:
    """One prompt to send. A dataset sets the first four fields at most."""

    prompt: Prompt
    output_len: int
    arrival_s: float | None = None
    prefers_ignore_eos: bool = False  # the default of `request.ignore_eos`
    options: RequestOptions = field(default_factory=RequestOptions)
    meant_tokens: int | None = None  # set by a client that turns ids into text: the length that was meant
