"""What a dataset gives, and what it may know."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from inferlab.contracts.options import RequestOptions
from inferlab.contracts.tokenizer import Tokenizer

# An image's URL, or a function that makes it, which a client calls off the clock.
Image = str | Callable[[], str]


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation."""

    # As OpenAI's API takes them, so one may hold `tool_calls`, or parts. An image part's url is an `Image`.
    messages: list[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()

    @property
    def has_images(self) -> bool:
        parts = (part for m in self.messages if isinstance(m.get("content"), list) for part in m["content"])
        return any("image_url" in part for part in parts)

    def as_text(self) -> str:
        """For where no template is at hand: all that it holds, joined by blank lines."""
        parts = [self.tools, *(m.get(key) for m in self.messages for key in ("content", "tool_calls"))]
        return "\n\n".join(
            part if isinstance(part, str) else json.dumps(part, default=str) for part in parts if part
        )


# Ids may be any sequence, so a large dataset can yield one that makes its ids only when they are read.
Prompt = str | Chat | Sequence[int]


@dataclass(frozen=True)
class Request:
    """One prompt to send."""

    prompt: Prompt
    output_len: int
    arrival_s: float | None = None
    prefers_ignore_eos: bool = False  # the default of `request.ignore_eos`
    options: RequestOptions = field(default_factory=RequestOptions)  # set by the framework
    meant_tokens: int | None = None  # set by a client that turns ids into text: the length that was meant
    _: KW_ONLY
    id: str | int | None = None  # None: its session's place in the dataset
    reference: str | None = None  # the answer that was recorded, or that is right
    references: Sequence[str] = ()  # where several are right: all of them, `reference` included
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as its file has it
    images: Sequence[Image] = ()  # to go with a prompt that is no conversation
    output_len_is_default: bool = False  # true lets an answer that is scored run on to its end
    sampling: Mapping[str, Any] = field(default_factory=dict)  # its own `temperature`, `stop` and the like
    overlaps: int = 0  # how many of the turns that follow it in its session do not wait for its answer
    # For a later turn of a session:
    continues: bool = False  # `prompt` is only what follows the turn before, and the server's answer to it
    delay_s: float | None = None  # from the end of the last answer that it waits for
    awaits_subagents: bool = False  # it also waits for those that began before it to end
    # Set by the framework, each from 0:
    session: int = 0
    turn: int = 0
    # Set by the framework if a metric will examine the answer's tokens. A client then sends every sampling
    # setting, asks for the ids, and keeps any logprobs.
    keeps_tokens: bool = False
    parts: Sequence["Request"] = ()  # set by a client that sends several as one

    @property
    def has_images(self) -> bool:
        return bool(self.images) or (isinstance(self.prompt, Chat) and self.prompt.has_images)

    def sent_sampling(self) -> dict[str, Any]:
        """Its own sampling fields, without those that the user's options overrule. A search takes none."""
        if not self.sampling or self.options.beam_width > 1 or self.options.has_catalog:
            return {}
        usual, options = RequestOptions(), self.options
        changed = {
            name for name in ("temperature", "top_p") if getattr(options, name) != getattr(usual, name)
        }
        overruled = changed | options.extra_body.keys()
        return {name: value for name, value in self.sampling.items() if name not in overruled}


@dataclass(frozen=True)
class Session:
    """Turns, each of which waits for the answers to those before it, unless one says that it `overlaps`.

    That is enough for the order of any recorded calls. Sorted by their starts, each overlaps those that
    began before it had ended. The delay of a turn that waits for none counts from the session's start.

    A session among them is a subagent. It begins at its place, and runs beside the turns that follow,
    up to one that `awaits_subagents`.
    """

    turns: Sequence["Request | Session"]

    def requests(self) -> Iterator[Request]:
        for turn in self.turns:
            yield from turn.requests() if isinstance(turn, Session) else [turn]


@dataclass(frozen=True)
class DatasetContext:
    """What a dataset may know of the measurement."""

    seed: int
    tokenizer: Tokenizer
    context_len: int | None = None  # the room for a prompt and its output; None if no limit is known
    salt: int = 0  # mix it into synthetic tokens: it is new each time that a cache cannot be emptied
    note: Callable[[str], None] = lambda message: None  # tells the user of rows that were left out or cut
    announce: Callable[[str], None] = lambda message: None  # prints a line before the load, and stores none
    # By how many tokens a request, as it will be sent, is too long for the model; None if that is not known.
    excess: Callable[[Request], int | None] = lambda request: None
    # Whether the server is known to use the tokenizer's chat template. Others are often given their own.
    is_servers_template: bool = False
    # If true, a prompt may have all of `context_len`, and its output one token less, whatever the prompt has.
    encoder_decoder: bool = False
