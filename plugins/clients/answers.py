"""Reads an OpenAI-style answer, streamed or whole, into a record."""

from collections import defaultdict
from typing import Any, NamedTuple

from inferlab import Record, Request
from inferlab.plugins.clients.choices import GrowingChoice
from inferlab.plugins.clients.http_response import (
    SERVERS_ERROR,
    UNFINISHED,
    BadAnswer,
    Response,
    describe_error,
    parse_object,
)
from inferlab.plugins.clients.tokens import read_prompt_ids

BROKEN_OFF = ("error", "abort", "aborted", "network_error", "insufficient_system_resource")
REFUSED = ("content_filter", "content_filtered", "refusal", "sensitive", "guardrail_intervened")
# Each provider has its own name for these counts, inside `prompt_tokens_details` or beside it.
READ_FROM_CACHE = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
WRITTEN_TO_CACHE = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


class Usage(NamedTuple):
    """The counts of a record. That of the prompt includes what was read from the cache or written to it."""

    prompt_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None


class _Read(NamedTuple):
    choices: list[GrowingChoice]
    usage: Any
    finished_s: float
    opening: dict[str, Any]  # the whole answer, or the first chunk that has a choice


def read_answer(response: Response, request: Request) -> Record:
    if not response.data:
        raise BadAnswer("the answer is empty")
    is_stream = response.is_stream
    growing, stated, finished_s, opening = _read_stream(response) if is_stream else _read_whole(response)
    check_endings(growing)
    usage = read_usage(stated or {})

    def streamed_tokens(choice: GrowingChoice) -> int | None:
        if len(growing) == 1 and usage.output_tokens:
            return usage.output_tokens - (0 if choice.thoughts else usage.reasoning_tokens or 0)
        return request.output_len if choice.finish_reason == "length" else None

    keeps = request.keeps_tokens
    choices = [
        each.finished(streamed_tokens(each), is_stream=is_stream, keeps_tokens=keeps) for each in growing
    ]
    prompt_ids = read_prompt_ids(opening) if keeps else ()
    return Record(response.sent_s, finished_s, choices, prompt_token_ids=prompt_ids, **usage._asdict())


def _read_stream(response: Response) -> _Read:
    growing: dict[int, GrowingChoice] = defaultdict(GrowingChoice)
    usage = finished_s = None
    opening: dict[str, Any] = {}
    for position, kind, data in response.events():
        if kind == b"error":
            raise BadAnswer(SERVERS_ERROR, describe_error(data))
        if data == b"[DONE]":
            finished_s = response.arrival_s(position)
            break
        if data and kind in (b"", b"message"):
            chunk = parse_object(data)
            usage, opening = chunk.get("usage") or usage, opening if growing else chunk
            for choice in chunk.get("choices") or ():
                growing[choice.get("index") or 0].add(choice, response.arrival_s(position))
    choices = [choice for _, choice in sorted(growing.items())]
    if finished_s is None and not (choices and all(choice.finish_reason for choice in choices)):
        raise BadAnswer(UNFINISHED)
    return _Read(choices, usage, finished_s or response.times_s[-1], opening)


def _read_whole(response: Response) -> _Read:
    answer, choices = parse_object(response.data), []
    for given in answer.get("choices") or ():
        choices.append(GrowingChoice())
        choices[-1].add(given, response.finished_s)
    return _Read(choices, answer.get("usage"), response.finished_s, answer)


def check_endings(choices: list[GrowingChoice]) -> None:
    if not choices:
        raise BadAnswer("the answer has no choices")
    for choice in choices:
        ending = str(choice.finish_reason).partition(":")[0]  # a cause may follow it
        if ending in BROKEN_OFF:
            raise BadAnswer(f"the server ended the answer with '{ending}'")
        if ending in REFUSED or choice.refusal:
            sign = ending if ending in REFUSED else "refusal"
            raise BadAnswer(f"the server refused to answer, with '{sign}'", choice.refusal)
        if choice.is_empty:
            raise BadAnswer("the answer has no token and no finish reason")


def read_usage(usage: dict[str, Any]) -> Usage:
    prompt, output, total = (_count([usage], f"{name}_tokens") for name in ("prompt", "completion", "total"))
    # OpenAI puts it among the details, and SGLang beside the other counts.
    reasoning = _count([usage.get("completion_tokens_details") or usage], "reasoning_tokens")
    places = [usage, usage.get("prompt_tokens_details") or {}]
    cached, written = _count(places, *READ_FROM_CACHE), _count(places, *WRITTEN_TO_CACHE)
    if prompt is not None and (in_cache := (cached or 0) + (written or 0)):
        # Anthropic counts them apart from the prompt, and some gateways pass that on.
        may_be_apart = "cache_read_input_tokens" in usage or "cache_creation_input_tokens" in usage
        if may_be_apart and (in_cache > prompt or total == prompt + in_cache + (output or 0)):
            prompt += in_cache
    # Gemini and xAI count the reasoning only in the total.
    if prompt and total and output is not None and (apart := total - prompt - output) > 0:
        output, reasoning = output + apart, reasoning or apart
    return Usage(prompt, cached, written, output, reasoning)


def _count(places: list[dict[str, Any]], *names: str) -> int | None:
    """The largest, as a gateway may give one count under two names and leave one of them at 0."""
    counts = (place.get(name) for place in places for name in names)
    return max((int(count) for count in counts if count is not None), default=None)
