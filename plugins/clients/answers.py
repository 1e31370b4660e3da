"""Reads an OpenAI-style answer, streamed or whole, into a record."""

import json
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import orjson

from inferlab import Record
from inferlab.plugins.clients.choices import GrowingChoice
from inferlab.plugins.clients.events import parse_events


class BadAnswer(Exception):
    """The server's answer is an error, or is not whole."""


@dataclass(frozen=True)
class TimedBody:
    content_type: str
    data: bytes
    sizes: list[int]  # how much had come after each read
    times_s: list[float]

    def arrival_s(self, position: int) -> float:
        return self.times_s[bisect_right(self.sizes, position)]


def read_answer(body: TimedBody, sent_s: float, output_len: int) -> Record:
    if not body.data:
        raise BadAnswer("the answer is empty")
    if body.content_type == "text/event-stream" or body.data.startswith(b"data:"):
        return _read_stream(body, sent_s, output_len)
    return _read_whole(body, sent_s)


def describe_error(body: bytes) -> str:
    """An error's message if it has OpenAI's form, or else all of it."""
    try:
        message = str(orjson.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(message.split())


def _read_stream(body: TimedBody, sent_s: float, output_len: int) -> Record:
    growing: dict[int, GrowingChoice] = defaultdict(GrowingChoice)
    usage = finished_s = None
    for position, kind, data in parse_events(body.data):
        if kind == b"error":
            raise BadAnswer(describe_error(data))
        if data == b"[DONE]":
            finished_s = body.arrival_s(position)
            break
        if data and kind in (b"", b"message"):
            chunk = parse_object(data)
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                growing[choice.get("index") or 0].add(choice, body.arrival_s(position))
    choices = [choice for _, choice in sorted(growing.items())]
    if finished_s is None and not (choices and all(choice.finish_reason for choice in choices)):
        raise BadAnswer("the stream ended before the answer did")
    record = _record(choices, usage, sent_s, finished_s or body.times_s[-1])

    def tokens(choice: GrowingChoice) -> int | None:
        if len(choices) == 1 and record.output_tokens:
            return record.output_tokens - (0 if choice.thoughts else record.reasoning_tokens or 0)
        return output_len if choice.finish_reason == "length" else None

    return replace(record, choices=[choice.streamed(tokens(choice)) for choice in choices])


def _read_whole(body: TimedBody, sent_s: float) -> Record:
    answer = parse_object(body.data)
    finished_s = body.arrival_s(len(body.data) - 1)
    choices = []
    for given in answer.get("choices") or ():
        choices.append(GrowingChoice())
        choices[-1].add(given, finished_s)
    record = _record(choices, answer.get("usage"), sent_s, finished_s)
    return replace(record, choices=[choice.whole() for choice in choices])


def parse_object(data: bytes) -> dict[str, Any]:
    parsed = None
    try:
        parsed = orjson.loads(data)
    except ValueError:
        with suppress(ValueError):  # Python's servers write -Infinity, and streams may hold broken UTF-8
            parsed = json.loads(data.decode(errors="replace"))
    if not isinstance(parsed, dict):
        raise BadAnswer(f"the answer is no JSON object: {describe_error(data)}")
    if parsed.get("error") or parsed.get("object") == "error":
        raise BadAnswer(describe_error(data))
    return parsed


def _record(choices: list[GrowingChoice], usage: Any, sent_s: float, finished_s: float) -> Record:
    """Without its choices yet."""
    if not choices:
        raise BadAnswer("the answer has no choices")
    for choice in choices:
        if choice.finish_reason in ("error", "abort"):
            raise BadAnswer(f"the server ended the answer with '{choice.finish_reason}'")
        if choice.is_empty:
            raise BadAnswer("the answer has no token and no finish reason")
    usage = usage or {}
    prompt, output, total = (_count(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    # OpenAI's place for it, then SGLang's.
    reasoning = _count(usage.get("completion_tokens_details") or usage, "reasoning_tokens")
    if prompt and total and output is not None and (apart := total - prompt - output) > 0:
        output, reasoning = output + apart, reasoning or apart  # Gemini and xAI have it in the total alone
    return Record(
        sent_s,
        finished_s,
        prompt_tokens=prompt,
        cached_tokens=_count(usage.get("prompt_tokens_details") or {}, "cached_tokens"),
        output_tokens=output,
        reasoning_tokens=reasoning,
    )


def _count(usage: dict[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else int(usage[name])
