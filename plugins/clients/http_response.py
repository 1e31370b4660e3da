"""An HTTP response with the times at which its parts arrived, and how to parse it as JSON or as events."""

import codecs
import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

SERVERS_ERROR = "the server answered with an error"
UNFINISHED = "the stream ended before the answer did"


class BadAnswer(Exception):
    """The server's answer is an error, or is not whole. Only `said` may hold the server's own words."""

    def __init__(self, kind: str, said: str = "") -> None:
        super().__init__(kind)
        self.kind, self.said = kind, said


@dataclass(frozen=True)
class Response:
    sent_s: float  # when its request left
    content_type: str
    data: bytes
    sizes: list[int]  # how many bytes had come after each read
    times_s: list[float]  # when each read was

    def arrival_s(self, position: int) -> float:
        """When the byte at that position came."""
        return self.times_s[bisect_right(self.sizes, position)]

    @property
    def is_stream(self) -> bool:
        return self.content_type == "text/event-stream" or self.data.startswith((b"data:", b"event:"))

    @property
    def finished_s(self) -> float:
        return self.arrival_s(len(self.data) - 1)

    def events(self) -> Iterator[tuple[int, bytes, bytes]]:
        """Each whole server-sent event: the position of the blank line that ended it, its type and data."""
        position = len(codecs.BOM_UTF8) if self.data.startswith(codecs.BOM_UTF8) else 0
        kind = b""
        data: list[bytes] = []
        for line in self.data[position:].splitlines(keepends=True):
            if line[0] in b"\r\n":
                if data:
                    yield position, kind, b"\n".join(data)
                kind, data = b"", []
            else:
                name, _, value = line.rstrip(b"\r\n").partition(b":")
                if name == b"data":
                    data.append(value.removeprefix(b" "))
                elif name == b"event":
                    kind = value.strip()
            position += len(line)


def parse_object(data: bytes) -> dict[str, Any]:
    parsed = parse_json(data)
    if not isinstance(parsed, dict):
        raise BadAnswer("the answer is no JSON object", describe_error(data))
    return parsed


def parse_json(data: bytes) -> Any:
    """None if it is no JSON. If it is an error, that is raised."""
    parsed = None
    try:
        parsed = orjson.loads(data)
    except ValueError:
        with suppress(ValueError):  # Python's servers write -Infinity, and streams may hold broken UTF-8
            parsed = json.loads(data.decode(errors="replace"))
    if isinstance(parsed, dict) and (parsed.get("error") or parsed.get("object") == "error"):
        raise BadAnswer(SERVERS_ERROR, describe_error(data))
    return parsed


def describe_error(body: bytes) -> str:
    """An error's message if it has OpenAI's or Anthropic's form, or else all of it."""
    try:
        parsed = orjson.loads(body)
        is_event = "error" not in parsed and parsed["type"] == "error"  # of /v1/responses
        message = str((parsed if is_event else parsed["error"])["message"])
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(message.split())
