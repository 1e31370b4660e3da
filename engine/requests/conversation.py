"""The fields of a request that a chat template renders."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from inferlab.engine.errors import RequestError
from inferlab.engine.requests.fields import Fields

MAX_ARGUMENTS_CHARACTERS = 2**21  # of all tool calls in a chat: they are JSON inside the JSON
# Each value counts as often as it is deep, since templates indent the JSON that they write.
MAX_NESTED_VALUES = 2**21


def _as_text(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", None):
            raise ValueError(f"parts of type {kind!r:.40} are not supported, only 'text'")
        if kind is None or not isinstance(part.get("text"), str):
            raise ValueError('each part must be {"type": "text", "text": a string}')
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    """Further keys, such as `name`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)]
    tool_calls: list[dict[str, Any]] = Field([], max_length=1024, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _imply(cls, given: object) -> object:
        """Calls and reasoning need no content. Templates know the reasoning by either of its names."""
        if not isinstance(given, dict):
            return given
        if reasoning := given.get("reasoning") or given.get("reasoning_content"):
            given = given | {"reasoning": reasoning, "reasoning_content": reasoning}
        if (reasoning or given.get("tool_calls")) and given.get("content") is None:
            return given | {"content": ""}
        return given

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether `tool_calls` is there at all, and take a call's arguments as an object."""
        fields = {name: value for name, value in self if name != "tool_calls"}
        return fields | {"tool_calls": list(map(_parsed, self.tool_calls))} if self.tool_calls else fields


def _arguments_text(call: dict[str, Any]) -> str | None:
    function = call.get("function")
    arguments = function.get("arguments") if isinstance(function, dict) else None
    return arguments if isinstance(arguments, str) else None


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
    if (text := _arguments_text(call)) is None:
        return call
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(text or "{}")}}
    except (ValueError, RecursionError):  # a model may have written anything, and that is history now
        return call


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tool.get("function"), dict):
        raise ValueError('a tool that is not {"type": "function", "function": {...}} is not supported')
    return tool


class Conversation(Fields):
    """What a chat template renders."""

    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    tools: list[Annotated[dict[str, Any], AfterValidator(_check_tool)]] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them

    @model_validator(mode="after")
    def _arguments_are_bounded(self) -> Self:
        calls = (call for message in self.messages for call in message.tool_calls)
        if sum(len(_arguments_text(call) or "") for call in calls) > MAX_ARGUMENTS_CHARACTERS:
            limit = f"{MAX_ARGUMENTS_CHARACTERS:,} characters"
            raise RequestError(f"messages: the tool calls' arguments may have {limit} in all", "messages")
        return self

    @model_validator(mode="after")
    def _nesting_is_bounded(self) -> Self:
        level: list[Any] = [self.tools, self.chat_template_kwargs, *map(Message.for_template, self.messages)]
        depth = cost = 0
        while level:
            depth += 1
            if (cost := cost + depth * len(level)) > MAX_NESTED_VALUES:
                raise RequestError(
                    "messages and tools hold too many values, or nest them too deeply", "messages"
                )
            lists = (
                one.values() if isinstance(one, dict) else one
                for one in level
                if isinstance(one, dict | list)
            )
            level = [value for values in lists for value in values]
        return self
