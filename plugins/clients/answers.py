"""Reads an OpenAI-style answer, streamed or whole, into a record."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson

from inferlab import Choice, Record
from inferlab.plugins.clients.arrivals import TimedBody
from inferlab.plugins.clients.events import parse_events


class BadAnswer(Exception):
    """The server's answer is an error, or is not whole."""


@dataclass
class _Parts:
    """One choice, as it grows."""

    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice: dict[str, Any]) -> bool:
        """Take in a chunk's choice, and say whether it carried a token."""
        message = choice.get("delta") or choice.get("message")
        if message:
            text = message.get("reasoning_content") or message.get("reasoning") or ""
            text += message.get("content") or ""
            for call in message.get("tool_calls") or ():
                function = call.get("function") or {}
                text += (function.get("name") or "") + (function.get("arguments") or "")
        else:
            text = choice.get("text") or ""
        self.texts.append(text)
        if token_ids := choice.get("token_ids"):
            self.token_ids += token_ids
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        return bool(text or token_ids or (message and message.get("tool_calls")))


def read_answer(status: int, content_type: str, body: TimedBody, sent_s: float) -> Record:
    if status != 200:
        raise BadAnswer(f"HTTP {status}: {_describe(body.data)}")
    if not body.data:
        raise BadAnswer("the answer is empty")
    if content_type == "text/event-stream" or body.data.startswith(b"data:"):
        return _read_stream(body, sent_s)
    return _read_whole(body.data, sent_s, body.arrival_s(len(body.data) - 1))


def _read_stream(body: TimedBody, sent_s: float) -> Record:
    parts: dict[int, _Parts] = defaultdict(_Parts)
    usage = None
    for position, kind, data in parse_events(body.data):
        if kind == b"error":
            raise BadAnswer(_describe(data))
        if data == b"[DONE]":
            return _record(parts, usage, sent_s, body.arrival_s(position))
        if data and kind in (b"", b"message"):
            chunk = _parse(data)
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                growing = parts[choice.get("index", 0)]
                if growing.add(choice):
                    growing.times_s.append(body.arrival_s(position))
    if not parts or any(growing.finish_reason is None for growing in parts.values()):
        raise BadAnswer("the stream ended before the answer did")
    return _record(parts, usage, sent_s, body.times_s[-1])


def _read_whole(body: bytes, sent_s: float, finished_s: float) -> Record:
    answer = _parse(body)
    parts: dict[int, _Parts] = defaultdict(_Parts)
    for index, choice in enumerate(answer.get("choices") or ()):
        parts[index].add(choice)
    return _record(parts, answer.get("usage"), sent_s, finished_s)


def _describe(body: bytes) -> str:
    """An error's message if it has OpenAI's form, or else its start."""
    try:
        message = str(orjson.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(message.split())


def _parse(data: bytes) -> dict[str, Any]:
    parsed = None
    try:
        parsed = orjson.loads(data)
    except ValueError:
        with suppress(ValueError):  # Python's servers write -Infinity, and streams may hold broken UTF-8
            parsed = json.loads(data.decode(errors="replace"))
    if not isinstance(parsed, dict):
        raise BadAnswer(f"the answer is no JSON object: {_describe(data)}")
    if parsed.get("error") or parsed.get("object") == "error":
        raise BadAnswer(_describe(data))
    return parsed


def _record(parts: dict[int, _Parts], usage: Any, sent_s: float, finished_s: float) -> Record:
    choices = [
        Choice("".join(part.texts), part.token_ids, part.times_s, part.finish_reason)
        for _, part in sorted(parts.items())
    ]
    if not choices:
        raise BadAnswer("the answer has no choices")
    for choice in choices:
        if choice.finish_reason in ("error", "abort"):
            raise BadAnswer(f"the server ended the answer with '{choice.finish_reason}'")
    usage = usage or {}
    return Record(
        sent_s,
        finished_s,
        choices,
        prompt_tokens=_count(usage, "prompt_tokens"),
        cached_tokens=_count(usage.get("prompt_tokens_details") or {}, "cached_tokens"),
        output_tokens=_count(usage, "completion_tokens"),
    )


def _count(usage: dict[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else int(usage[name])
