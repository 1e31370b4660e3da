"""The plain records that pass between datasets, engines, clients and metrics."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from inferlab.options import RequestOptions
from inferlab.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


@dataclass(frozen=True)
class Choice:
    """One of a request's answers."""

    text: str = ""
    token_ids: Sequence[int] = ()  # if the engine gave them
    chunk_times_s: Sequence[float] = ()  # when each chunk with a token came; none if not streamed
    finish_reason: str | None = None
    reasoning: str = ""  # what the model thought before `text`, if the engine showed it
    reasoning_chunks: int = 0  # how many of the chunks came before the answer proper


@dataclass(frozen=True)
class Record:
    """What became of one request.

    A client gives times by `time.perf_counter()`. Metrics see them counted from the start of the load.
    """

    sent_s: float
    finished_s: float
    choices: Sequence[Choice] = ()
    prompt_tokens: int | None = None  # these three as the engine counted them
    cached_tokens: int | None = None
    output_tokens: int | None = None  # of all choices
    error: str | None = None
    # The load generator fills in the rest.
    index: int = 0
    scheduled_s: float = 0.0  # when it was due; with no timed arrivals, when a slot came free for it
    output_len: int = 0  # as asked for, per choice
    expected_prompt_tokens: int | None = None
    retries: int = 0
    # And a client these two.
    reasoning_tokens: int | None = None  # how many of `output_tokens`, shown or not
    retry_after_s: float | None = None  # if it failed and may be tried again: the wait asked for, or 0

    @property
    def hidden_tokens(self) -> int:
        """Reasoning that was counted and not shown, or shown only as a summary."""
        shown = sum(len(choice.reasoning) + choice.reasoning_chunks for choice in self.choices)
        return self.reasoning_tokens if self.reasoning_tokens and shown < self.reasoning_tokens else 0

    @property
    def first_token_s(self) -> float | None:
        return min((choice.chunk_times_s[0] for choice in self.choices if choice.chunk_times_s), default=None)

    def row(self) -> dict[str, Any]:
        """The record as a line of requests.jsonl. An output is its text or, if it has none, its ids."""
        return {
            "index": self.index,
            "scheduled_s": self.scheduled_s,
            "sent_s": self.sent_s,
            "first_token_s": self.first_token_s,
            "finished_s": self.finished_s,
            "expected_prompt_tokens": self.expected_prompt_tokens,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "reasoning_tokens": self.reasoning_tokens,
            "outputs": [choice.text or list(choice.token_ids) or "" for choice in self.choices],
            "reasoning": [choice.reasoning for choice in self.choices if choice.reasoning],
            "retries": self.retries,
            "error": self.error,
        }


@dataclass(frozen=True)
class Launch:
    """What an engine is told when it starts."""

    model: str
    log_path: Path  # where to append its output
    in_process: bool = False  # whether the client needs `Handle.engine` rather than `Handle.url`
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # the client's, for a gateway
    model_is_set: bool = True  # false if `model` is only the default, so that a server's own may replace it


@dataclass(frozen=True)
class Handle:
    """A running engine."""

    model: str  # the name that requests carry
    context_len: int | None = None
    extensions: frozenset[str] = frozenset()  # those of inferlab's own request fields that it obeys
    # Empties the prefix cache, and says whether it could.
    reset_cache: Callable[[], bool] | None = field(default=None, repr=False)
    url: str | None = None  # without /v1
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # for its other routes, with the key
    engine: Any = None  # the in-process object
    pid: int | None = None  # if it runs on this machine
    facts: Mapping[str, str] = field(default_factory=dict)  # such as server, device, dtype and threads
    notes: Sequence[str] = ()
    api_url: str | None = field(default=None, repr=False)  # where OpenAI's routes are, if not at `url`/v1
    # What keeps earlier prompts from helping where `reset_cache` cannot: a `cache_salt`, or having no cache.
    cache: Literal["salt", "none"] | None = None

    def address(self, route: str) -> str:
        """The URL of one of OpenAI's routes, such as /chat/completions."""
        base = urlsplit(self.api_url or f"{self.url}/v1")
        return base._replace(path=base.path + route).geturl()


@dataclass(frozen=True)
class Run:
    """A finished load, as a metric sees it."""

    records: Sequence[Record]
    options: RequestOptions
    handle: Handle
    note: Callable[[str], None]  # tells the user why a figure is missing
    watched: Any = None  # what this metric's own `watch` yielded

    @property
    def completed(self) -> list[Record]:
        """The records of the requests that succeeded."""
        return [record for record in self.records if record.error is None]

    @property
    def duration_s(self) -> float:
        """From the first send to the last answer."""
        return max(r.finished_s for r in self.records) - min(r.sent_s for r in self.records)
