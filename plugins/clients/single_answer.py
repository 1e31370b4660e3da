"""Builds the record of a request that has one answer, from pieces of text, reasoning and tool calls."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal

from inferlab import Record, Request
from inferlab.plugins.clients.answers import Usage, check_endings
from inferlab.plugins.clients.choices import GrowingChoice
from inferlab.plugins.clients.http_response import (
    SERVERS_ERROR,
    UNFINISHED,
    BadAnswer,
    Response,
    describe_error,
    parse_object,
)

Kind = Literal["content", "reasoning", "call", "refusal"]  # a call's pieces are of its arguments


class SingleAnswer(ABC):
    """A subclass knows one protocol's events, and calls `add` for each piece that it finds in them."""

    def __init__(self, request: Request) -> None:
        self.request, self.choice = request, GrowingChoice()
        self.hides_reasoning = False
        self.is_over = False
        self.calls = 0  # that have begun
        self._now_s = 0.0

    def read(self, response: Response) -> Record:
        if not response.data:
            raise BadAnswer("the answer is empty")
        try:
            if response.is_stream:
                self._read_stream(response)
            else:
                self._now_s = response.finished_s
                self.take_whole(parse_object(response.data))
            usage = self.usage()
        except (LookupError, TypeError, ValueError, AttributeError):
            raise BadAnswer("the answer is not in the form of this route") from None
        if self.choice.finish_reason is None:
            raise BadAnswer(UNFINISHED)
        check_endings([self.choice])
        choice = self.choice.finished(None, is_stream=response.is_stream)
        choices = [replace(choice, hides_reasoning=self.hides_reasoning)]
        return Record(response.sent_s, self._now_s, choices, **usage._asdict())

    def add(self, kind: Kind, text: str | None) -> None:
        """A piece with no text is no token, so it gets no time."""
        if text:
            delta = self._of_call(arguments=text) if kind == "call" else {kind: text}
            self.choice.add({"delta": delta}, self._now_s)

    def begin_call(self, name: str | None, arguments: str = "") -> None:
        self.calls += 1
        if name or arguments:
            self.choice.add({"delta": self._of_call(name=name, arguments=arguments)}, self._now_s)

    def _of_call(self, **function: str | None) -> dict[str, Any]:
        return {"tool_calls": [{"index": self.calls, "function": function}]}

    @abstractmethod
    def take_event(self, event: dict[str, Any]) -> None: ...

    @abstractmethod
    def take_whole(self, answer: dict[str, Any]) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    def _read_stream(self, response: Response) -> None:
        for position, name, data in response.events():
            if data == b"[DONE]":
                break
            event = parse_object(data) if data and name != b"error" else {}
            kind = event.setdefault("type", name.decode(errors="replace"))
            if kind == "error":
                raise BadAnswer(SERVERS_ERROR, describe_error(data))
            self._now_s = response.arrival_s(position)
            self.take_event(event)
            if self.is_over:
                break
