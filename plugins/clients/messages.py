"""The client of Anthropic's /v1/messages."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, ClassVar

import orjson

from inferlab import Chat, ConfigError, Handle, Record, Request, Session
from inferlab.plugins.clients.answers import Usage
from inferlab.plugins.clients.cache_marks import Block, CacheMarks, Section
from inferlab.plugins.clients.conversation import (
    OPEN_SERVERS,
    ConversationClient,
    chat_of,
    parts_of,
    server_of,
)
from inferlab.plugins.clients.headers import ANTHROPIC_VERSION, merged
from inferlab.plugins.clients.http_response import Response
from inferlab.plugins.clients.single_answer import SingleAnswer

SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"}
SYSTEM_ROLES = ("system", "developer")
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "schema_enforcement_failed": "error",
}
# The prompt is the sum of these three: at Anthropic, and in vLLM, SGLang and llama.cpp too.
PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


@dataclass(frozen=True)
class MessagesClient(ConversationClient):
    """Posts to Anthropic's /v1/messages. A prompt that is no conversation becomes a user's message."""

    name: ClassVar[str] = "messages"
    ignore_eos_servers: ClassVar[tuple[str, ...]] = ("vllm",)

    cache_control: bool = True
    """Whether to mark for the server's cache each prefix that another request of the load will send too."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "headers", merged({ANTHROPIC_VERSION: "2023-06-01"}, self.headers))

    def for_load(
        self, handle: Handle, sessions: Sequence[Session], as_sent: Callable[[Request], Request]
    ) -> ConversationClient:
        super().for_load(handle, sessions, as_sent)
        # Open servers cache with no marks, and put a line break between the blocks of a text that was cut.
        caches_unasked = server_of(handle) in OPEN_SERVERS
        has_own_mark = next(sessions[0].requests()).options.extra_body.get("cache_control")
        if not self.cache_control or caches_unasked or has_own_mark:
            return self
        marks = CacheMarks.of(sessions, lambda request: _sections(chat_of(as_sent(request))))
        return _MarkingClient(marks=marks, headers=self.headers, prompt_as=self.prompt_as)

    def check_request(self, handle: Handle, request: Request) -> None:
        super().check_request(handle, request)
        if isinstance(request.prompt, Chat):
            try:
                _sections(request.prompt)
            except ConfigError as error:
                raise ConfigError(f"the row with id {request.id}: {error}. Use client=chat.") from None

    def sampling_names(self, handle: Handle) -> Mapping[str, str]:
        return SAMPLING

    def own_fields(self, handle: Handle, request: Request) -> dict[str, Any]:
        tools, system, *messages = self._marked(_sections(chat_of(request)), request)
        fields = {
            "max_tokens": request.output_len,
            "tools": tools.blocks or None,
            "system": _content(system.blocks) or None,
            "messages": [{"role": role, "content": _content(blocks)} for role, blocks in messages],
        }
        if request.options.ignore_eos and self.takes_ignore_eos(handle):  # vLLM has only this field for it
            fields |= {"ignore_eos": None, "min_tokens": request.output_len}
        return fields

    def read(self, response: Response, request: Request) -> Record:
        return _Answer(request).read(response)

    def _marked(self, sections: list[Section], request: Request) -> list[Section]:
        return sections


@dataclass(frozen=True, kw_only=True)
class _MarkingClient(MessagesClient):
    """The client of one load, whose shared prefixes it knows."""

    marks: CacheMarks

    def _marked(self, sections: list[Section], request: Request) -> list[Section]:
        return self.marks.placed(sections, request)


def _sections(chat: Chat) -> list[Section]:
    """The tools, the system prompt and each message, which is the order in which the server reads them."""
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat.messages))
    if system and len(system) == len(chat.messages):  # the route demands a message
        return _sections(replace(chat, messages=[*system[:-1], system[-1] | {"role": "user"}]))
    sections = [
        Section("tools", list(map(_tool, chat.tools))),
        Section("system", [block for message in system for block in _blocks(message)]),
    ]
    for are_results, messages in groupby(chat.messages[len(system) :], lambda each: each["role"] == "tool"):
        if are_results:  # those of one round of calls must share a message
            sections.append(Section("user", list(map(_result, messages))))
        else:
            sections += (Section(m["role"].replace("developer", "system"), _blocks(m)) for m in messages)
    return sections


def _content(blocks: list[Block]) -> str | list[Block]:
    is_plain = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if is_plain else blocks or ""


def _blocks(message: Mapping[str, Any]) -> list[Block]:
    parts, calls = parts_of(message), message.get("tool_calls") or ()
    if calls:  # models often put a line break before a call, and Anthropic refuses that as a block
        parts = [part for part in parts if not part.get("text", "").isspace()]
    return [*map(_block, parts), *map(_call, calls)]


def _block(part: dict[str, Any]) -> Block:
    if "image_url" not in part:
        return part
    url = part["image_url"]["url"]
    if isinstance(url, str) and (head := DATA_URL.match(url)):
        source = {"type": "base64", "media_type": head[1], "data": url[head.end() :]}
    else:
        source = {"type": "url", "url": url}
    return {"type": "image", "source": source}


def _tool(tool: dict[str, Any]) -> Block:
    if (function := tool.get("function")) is None:
        return tool  # one of the provider's own
    if not isinstance(parameters := function.get("parameters") or {}, dict):
        raise ConfigError("/v1/messages takes only a JSON schema as the parameters of a tool")
    kept = {key: function[key] for key in ("name", "description", "strict") if function.get(key) is not None}
    return kept | {"input_schema": {"type": "object"} | parameters}


def _call(call: dict[str, Any]) -> Block:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    try:
        given = orjson.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise ConfigError("/v1/messages takes only a JSON object as the arguments of a tool call")
    return {"type": "tool_use", "id": _call_id(call.get("id")), "name": name, "input": given}


def _result(message: Mapping[str, Any]) -> Block:
    call_id = _call_id(message.get("tool_call_id"))
    return {"type": "tool_result", "tool_use_id": call_id, "content": _content(_blocks(message))}


def _call_id(given: object) -> str:
    if not given:
        raise ConfigError("/v1/messages needs an id on each tool call, and the same on its result")
    return re.sub(r"[^A-Za-z0-9_-]", "_", str(given))  # Anthropic refuses other characters


class _Answer(SingleAnswer):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._counts: dict[str, Any] = {}

    def take_event(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "message_start":  # its count of output tokens is only a first one
                self._take_counts((event["message"].get("usage") or {}) | {"output_tokens": None})
            case "content_block_start":
                self._take_block(event["content_block"], is_whole=False)
            case "content_block_delta":
                delta = event["delta"]
                self.add("content", delta.get("text"))
                self.add("reasoning", delta.get("thinking"))
                self.add("call", delta.get("partial_json"))
                if delta.get("signature") and not self.choice.thoughts:
                    self.hides_reasoning = True
            case "message_delta":
                self._take_ending(event["delta"], event.get("usage"))
            case "message_stop":
                self.is_over = True

    def take_whole(self, answer: dict[str, Any]) -> None:
        for block in answer["content"]:
            self._take_block(block, is_whole=True)
        self._take_ending(answer, answer.get("usage"))

    def usage(self) -> Usage:
        counts = self._counts
        fresh, cached, written = (counts.get(name) for name in PROMPT_COUNTS)
        prompt = None if fresh is None else fresh + (cached or 0) + (written or 0)
        return Usage(prompt, cached, written, counts.get("output_tokens"), self._thinking_tokens)

    @property
    def _thinking_tokens(self) -> int | None:
        tokens: int | None = self._counts.get("output_tokens_details", {}).get("thinking_tokens")
        return tokens

    def _take_block(self, block: Block, *, is_whole: bool) -> None:
        self.add("content", block.get("text"))
        self.add("reasoning", block.get("thinking"))
        if block["type"].endswith("tool_use"):
            given = block.get("input")  # in a stream it is empty, and follows in pieces
            arguments = json.dumps(given, ensure_ascii=False) if given or is_whole else ""
            self.begin_call(block["name"], arguments)
        is_omitted = bool(block.get("signature")) and not block.get("thinking") and is_whole
        self.hides_reasoning |= is_omitted or block["type"] == "redacted_thinking"

    def _take_ending(self, ending: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self._take_counts(usage or {})
        if reason := ending.get("stop_reason"):
            self.choice.finish_reason = FINISH_REASONS.get(reason, reason)
        if reason == "refusal":
            self.choice.refusal = (ending.get("stop_details") or {}).get("explanation") or ""
        # Only Anthropic counts thinking apart, and what it shows of it is a summary.
        self.hides_reasoning |= bool(self._thinking_tokens)

    def _take_counts(self, usage: dict[str, Any]) -> None:
        """Later counts replace earlier ones. Some gateways end with zeros for the prompt, which are none."""
        if not any(map(usage.get, PROMPT_COUNTS)):
            usage = usage | dict.fromkeys(PROMPT_COUNTS)
        self._counts |= {name: count for name, count in usage.items() if count is not None}
