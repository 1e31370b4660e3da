"""What a client gives for one request."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from inferlab.contracts.reasoning import answer_spans
from inferlab.contracts.requests import Request


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as the server sent them, which should be JSON


class TokenLogprobs(NamedTuple):
    """What a server said of one token of an answer. A token is its id, or else its text."""

    token: int | str
    logprob: float
    top: Mapping[int | str, float]  # the likeliest tokens at its place


@dataclass(frozen=True)
class Choice:
    """One of a request's answers."""

    text: str = ""
    token_ids: Sequence[int] = ()  # if the engine gave them
    chunk_times_s: Sequence[float] = ()  # when each chunk with a token came; none if not streamed
    finish_reason: str | None = None
    _: KW_ONLY
    score: float | None = None  # a beam's, by which the engine ranked it
    item: int | None = None  # its place in the catalog; None if there is none, or this is no item of it
    calls: str = ""  # the end of `text` that is the names and arguments of tool calls
    tool_calls: Sequence[ToolCall] = ()  # the same calls, one by one
    logprobs: Sequence[TokenLogprobs] = ()  # only under `Request.keeps_tokens`
    reasoning: str = ""  # what the model thought before `text`, if the engine showed it
    hides_reasoning: bool = False  # true if the model thought, and `reasoning` is at most a summary of that
    chunk_ends: Sequence[int] = ()  # how long `text` was after each chunk
    # The framework works these out from the prompt, the text and `chunk_ends`.
    reasoning_chunks: int = 0  # how many of the chunks came before the answer proper
    starts_in_reasoning: bool | None = None  # because the prompt had opened it; None if that is not known

    @property
    def answer(self) -> str:
        """The text, without the reasoning that some servers leave in it."""
        spans = answer_spans(self.text, self.starts_in_reasoning)
        if spans == [(0, len(self.text))]:
            return self.text
        return "".join(self.text[start:end] for start, end in spans).lstrip()


@dataclass(frozen=True)
class Record:
    """What became of one request.

    A client gives times by the clock, which is `time.perf_counter()` unless the engine is simulated.
    Metrics see them counted from the start of the load.
    """

    sent_s: float
    finished_s: float
    choices: Sequence[Choice] = ()
    prompt_tokens: int | None = None  # these three as the engine counted them
    cached_tokens: int | None = None
    output_tokens: int | None = None  # of all choices
    error: str | None = None
    _: KW_ONLY
    # What summaries say of `error`. It holds none of the server's words, as those may quote the prompt.
    error_kind: str | None = None  # None: what `error` has before its first ": "
    retry_after_s: float | None = None  # if it failed and may be tried again: the wait asked for, or 0
    reasoning_tokens: int | None = None  # how many of `output_tokens`, shown or not
    cache_write_tokens: int | None = None  # how many of `prompt_tokens` were billed as written to the cache
    items: int | None = None  # vectors or scores, where nothing is generated
    prompt_token_ids: Sequence[int] = ()  # if the engine gave them, and only under `Request.keeps_tokens`
    # The framework fills in the rest.
    index: int = 0
    request: Request = field(default=Request("", 0), repr=False)  # as the dataset gave it
    scheduled_s: float = 0.0  # when it was due; with no timed arrivals, when a slot came free for it
    retries: int = 0
    output_len: int = 0  # as asked for, per choice
    expected_prompt_tokens: int | None = None
    ideal_cached_tokens: int | None = None  # what a cache without bounds would have held, if that is known
    replica: int | None = None  # which of `Handle.replicas` it was sent to, if the load chose one

    @property
    def hidden_tokens(self) -> int:
        return count_hidden(self.choices, self.reasoning_tokens)

    @property
    def shown_tokens(self) -> int | None:
        """The output tokens that were not hidden, if that is known."""
        if self.output_tokens is None or hides_uncounted(self.choices, self.reasoning_tokens):
            return None
        return self.output_tokens - self.hidden_tokens

    @property
    def answer_tokens(self) -> int:
        """About how many tokens one choice has after its reasoning."""
        thoughts = self.reasoning_tokens or sum(choice.reasoning_chunks for choice in self.choices)
        return max(0, (self.output_tokens or 0) - thoughts) // max(1, len(self.choices))

    @property
    def first_token_s(self) -> float | None:
        return min((choice.chunk_times_s[0] for choice in self.choices if choice.chunk_times_s), default=None)

    def row(self) -> dict[str, Any]:
        """The record as a line of requests.jsonl. An output is its text or, if it has none, its ids."""
        scores, items = [c.score for c in self.choices], [c.item for c in self.choices]
        ranking: dict[str, Sequence[float | None]] = {"scores": scores, "items": items}
        return {
            "index": self.index,
            "id": self.request.id,
            "session": self.request.session,
            "turn": self.request.turn,
            **({} if self.replica is None else {"replica": self.replica}),
            "scheduled_s": self.scheduled_s,
            "sent_s": self.sent_s,
            "first_token_s": self.first_token_s,
            "finished_s": self.finished_s,
            "expected_prompt_tokens": self.expected_prompt_tokens,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            **({} if self.cache_write_tokens is None else {"cache_write_tokens": self.cache_write_tokens}),
            "output_tokens": self.output_tokens,
            "reasoning_tokens": self.reasoning_tokens,
            "outputs": [choice.text or list(choice.token_ids) or "" for choice in self.choices],
            **{key: values for key, values in ranking.items() if any(each is not None for each in values)},
            "reasoning": [choice.reasoning for choice in self.choices if choice.reasoning],
            "retries": self.retries,
            "error": self.error,
        }


def count_hidden(choices: Sequence[Choice], reasoning_tokens: int | None) -> int:
    """The tokens of reasoning that was counted and not shown, or shown only as a summary."""
    shown = sum(len(c.reasoning) + c.reasoning_chunks for c in choices if not c.hides_reasoning)
    return reasoning_tokens if reasoning_tokens and shown < reasoning_tokens else 0


def hides_uncounted(choices: Sequence[Choice], reasoning_tokens: int | None) -> bool:
    """Whether an unknown number of the output tokens were hidden."""
    return reasoning_tokens is None and any(choice.hides_reasoning for choice in choices)
