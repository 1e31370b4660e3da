"""The client of OpenAI's /v1/responses."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlsplit

from inferlab import Chat, ConfigError, Handle, Record, Request
from inferlab.plugins.clients.answers import Usage, read_usage
from inferlab.plugins.clients.conversation import (
    NEUTRAL,
    OPEN_SERVERS,
    ConversationClient,
    chat_of,
    parts_of,
    server_of,
)
from inferlab.plugins.clients.http_response import SERVERS_ERROR, BadAnswer, Response
from inferlab.plugins.clients.single_answer import Kind, SingleAnswer

SAMPLING = {name: name for name in ("temperature", "top_p")}
OPEN_SAMPLING = SAMPLING | {name: name for name in ("top_k", "stop", *NEUTRAL)}
OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
LEAST_OUTPUT_AT_OPENAI = 16
SUMMARY_DELTA = "response.reasoning_summary_text.delta"
DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",  # the name in Open Responses, which gateways follow
    SUMMARY_DELTA: "reasoning",
    "response.function_call_arguments.delta": "call",
    "response.custom_tool_call_input.delta": "call",
    "response.refusal.delta": "refusal",
}
ENDINGS = ("response.completed", "response.incomplete", "response.failed")
CALLS = ("function_call", "custom_tool_call")
NO_PARAMETERS = {"type": "object", "properties": {}}
CHAT_NAMES = {  # of the usage's fields
    "input_tokens": "prompt_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens": "completion_tokens",
    "output_tokens_details": "completion_tokens_details",
}

Item = dict[str, Any]


@dataclass(frozen=True)
class ResponsesClient(ConversationClient):
    """Posts to OpenAI's /v1/responses. A prompt that is no conversation becomes a user's message."""

    name: ClassVar[str] = "responses"
    ignore_eos_servers: ClassVar[tuple[str, ...]] = ("vllm", "llamacpp")

    def check_request(self, handle: Handle, request: Request) -> None:
        super().check_request(handle, request)
        is_openai = (urlsplit(handle.url or "").hostname or "").endswith(OPENAI_HOSTS)
        if is_openai and request.output_len < LEAST_OUTPUT_AT_OPENAI:
            raise ConfigError(
                f"the request with id {request.id} asks for {request.output_len} tokens, and OpenAI's "
                f"/v1/responses takes no limit under {LEAST_OUTPUT_AT_OPENAI}. Raise dataset.output_len, or "
                "use client=chat."
            )
        messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
        if any(item.get("call_id", "") is None for message in messages for item in _items(message)):
            raise ConfigError(
                f"the row with id {request.id}: /v1/responses needs an id on each tool call, and the same on "
                "its result. Use client=chat."
            )

    def sampling_names(self, handle: Handle) -> Mapping[str, str]:
        return OPEN_SAMPLING if server_of(handle) in OPEN_SERVERS else SAMPLING

    def own_fields(self, handle: Handle, request: Request) -> dict[str, Any]:
        chat = chat_of(request)
        return {
            "max_output_tokens": request.output_len,
            "store": False,  # or the provider keeps every prompt and answer for a month
            "tools": list(map(_tool, chat.tools)) or None,
            "input": [item for message in chat.messages for item in _items(message)],
        }

    def read(self, response: Response, request: Request) -> Record:
        return _Answer(request).read(response)


def _items(message: Mapping[str, Any]) -> Iterator[Item]:
    parts, calls = parts_of(message), message.get("tool_calls") or ()
    is_text = all(part.get("type") == "text" for part in parts)
    content = "\n".join(part["text"] for part in parts) if is_text else list(map(_part, parts))
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content}
    elif content or not calls:
        yield {"type": "message", "role": message["role"], "content": content}
    for call in calls:
        name, given = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        yield {"type": "function_call", "call_id": call.get("id"), "name": name, "arguments": arguments}


def _part(part: dict[str, Any]) -> Item:
    if image := part.get("image_url"):
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail") or "auto"}
    return {"type": "input_text", "text": part["text"]} if part.get("type") == "text" else part


def _tool(tool: dict[str, Any]) -> Item:
    if (function := tool.get("function")) is None:
        return tool  # one of the provider's own
    # On this route a tool is strict unless it says otherwise, and on the chat route it is not.
    return {"type": "function", "parameters": NO_PARAMETERS, "strict": False, **function}


class _Answer(SingleAnswer):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._counts: dict[str, Any] = {}
        self._streamed: set[Kind] = set()

    def take_event(self, event: dict[str, Any]) -> None:
        if (kind := DELTAS.get(event["type"])) and event["delta"]:
            self.add(kind, event["delta"])
            self._streamed.add(kind)
            self.hides_reasoning |= event["type"] == SUMMARY_DELTA
        elif event["type"] == "response.output_item.added" and event["item"].get("type") in CALLS:
            self.begin_call(event["item"].get("name"))
        elif event["type"] in ENDINGS:
            self.take_whole({"status": event["type"].removeprefix("response.")} | event["response"])
            self.is_over = True

    def take_whole(self, answer: dict[str, Any]) -> None:
        """It also ends a stream, and then adds only what the server did not send in pieces."""
        if answer.get("error") or answer["status"] == "failed":
            raise BadAnswer(SERVERS_ERROR, str((answer.get("error") or {}).get("message") or ""))
        self._counts = answer.get("usage") or {}
        calls = [item for item in answer.get("output") or () if item.get("type") in CALLS]
        for item in answer.get("output") or ():
            if item.get("type") == "reasoning" and "reasoning" not in self._streamed:
                comes_late = bool(self._streamed)  # after the answer, so its time says nothing
                self.hides_reasoning |= comes_late or not item.get("content")
                if comes_late:
                    continue
            for kind, text in self._pieces(item):
                if kind not in self._streamed:
                    self.add(kind, text)
        if "call" not in self._streamed:
            self._take_calls(calls)
        if self.usage().reasoning_tokens == 0:  # OpenAI sends an item even where the model did not reason
            self.hides_reasoning = False
        self.choice.finish_reason = self._finish_reason(answer)

    def usage(self) -> Usage:
        return read_usage({CHAT_NAMES.get(name, name): count for name, count in self._counts.items()})

    def _take_calls(self, calls: list[Item]) -> None:
        """A stream may have named them, and sent none of their arguments."""
        named, self.calls = self.calls, 0
        for place, item in enumerate(calls):
            name = None if place < named else item["name"]
            self.begin_call(name, item.get("arguments") or item.get("input") or "")

    def _pieces(self, item: Item) -> Iterator[tuple[Kind, str | None]]:
        if item.get("type") == "reasoning":
            yield from (
                ("reasoning", part["text"]) for part in item.get("content") or item.get("summary") or ()
            )
        elif item.get("type") == "message":
            for part in item.get("content") or ():
                yield ("refusal", part["refusal"]) if part.get("refusal") else ("content", part.get("text"))

    def _finish_reason(self, answer: dict[str, Any]) -> str:
        cause = (answer.get("incomplete_details") or {}).get("reason")
        if cause == "content_filter":
            return "content_filter"
        # llama.cpp calls an answer completed even when it was cut off, so the count decides too.
        if cause == "max_output_tokens" or (self.usage().output_tokens or 0) >= self.request.output_len:
            return "length"
        if answer["status"] != "completed":
            raise BadAnswer("the server left the answer unfinished", str(cause or answer["status"]))
        return "tool_calls" if self.choice.calls else "stop"
