"""Reads an OpenAI-style answer, streamed or whole, into a record."""

import json
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import orjson

from inferlab import Record, Request
from inferlab.plugins.clients.choices import GrowingChoice
from inferlab.plugins.clients.events import parse_events
from inferlab.plugins.clients.usage import read_usage

BROKEN_OFF = ("error", "abort", "aborted", "network_error", "insufficient_system_resource")
REFUSED = ("content_filter", "content_filtered", "refusal", "sensitive", "guardrail_intervened")
SERVERS_ERROR = "the server answered with an error"


class BadAnswer(Exception):
    """The server's answer is an error, or is not whole. Only `said` may hold the server's own words."""

    def __init__(self, kind: str, said: str = "") -> None:
        super().__init__(kind)
        self.kind, self.said = kind, said


@dataclass(frozen=True)
class TimedBody:
    content_type: str
    data: bytes
    sizes: list[int]  # how much had come after each read
    times_s: list[float]

    def arrival_s(self, position: int) -> float:
        return self.times_s[bisect_right(self.sizes, position)]


def read_answer(body: TimedBody, sent_s: float, request: Request) -> Record:
    if not body.data:
        raise BadAnswer("the answer is empty")
    if body.content_type == "text/event-stream" or body.data.startswith(b"data:"):
        return _read_stream(body, sent_s, request.output_len)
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
            raise BadAnswer(SERVERS_ERROR, describe_error(data))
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
    parsed = parse_json(data)
    if not isinstance(parsed, dict):
        raise BadAnswer("the answer is no JSON object", describe_error(data))
    return parsed


def parse_json(data: bytes) -> Any:
    """None if it is no JSON. An error's object is raised."""
    parsed = None
    try:
        parsed = orjson.loads(data)
    except ValueError:
        with suppress(ValueError):  # Python's servers write -Infinity, and streams may hold broken UTF-8
            parsed = json.loads(data.decode(errors="replace"))
    if isinstance(parsed, dict) and (parsed.get("error") or parsed.get("object") == "error"):
        raise BadAnswer(SERVERS_ERROR, describe_error(data))
    return parsed


def _record(choices: list[GrowingChoice], usage: Any, sent_s: float, finished_s: float) -> Record:
    """Without its choices yet."""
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
    return read_usage(usage or {}, sent_s, finished_s)
