"""Reads conversations and tools, in the shapes of public files, into those of OpenAI's API."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import orjson

from inferlab.plugins.datasets.images import read_image
from inferlab.plugins.datasets.rows import Row, by_plain_name, shown
from inferlab.readers.tables import plain

Message = dict[str, Any]

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")  # ShareGPT's
ROLES |= {"functioncall": "assistant", "observation": "tool"}  # LLaMA-Factory's
ROLES |= {"function": "tool"}  # OpenAI's older name
IMAGE_MARK = "<image>"
# Anthropic's blocks that are not content. Reasoning is not sent back, as with a live history.
NO_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def read_messages(row: Row, name: str, given: list[dict[str, Any]]) -> Iterator[tuple[Message, Row]]:
    """Each message, with all the fields that the file gives it."""
    open_calls: list[str] = []
    for place, fields in enumerate(_without_blocks(map(by_plain_name, given))):
        message = _message(row, name, fields, place)
        if calls := message.get("tool_calls"):
            open_calls = [call["id"] for call in calls]
        if message["role"] == "tool":  # servers want to know which call it answers
            call_id = open_calls.pop(0) if open_calls else None
            if call_id := fields.get("toolcallid") or call_id:
                message["tool_call_id"] = call_id
        yield _sendable(row, name, message), replace(row, fields=fields)


def read_tools(row: Row, *, keeps_nulls: bool = False) -> list[dict[str, Any]]:
    """`keeps_nulls` is for JSON that no table has padded, where a schema's `"default": null` is meant."""
    name = "tools" if row.get("tools") else "functions"
    tools = row.literal(name, row.get(name) or [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise row.error(name, f"it must be a list of objects, not {shown(tools)}")
    return [_sendable(row, name, _tool(tool if keeps_nulls else _filled(tool))) for tool in tools]


def place_own_images(row: Row, messages: list[Message]) -> None:
    """Put a row's `image` or `images` before the questions that mark them, and the rest before the first."""
    name = "images" if row.get("images") else "image"
    questions = [message for message in messages if message["role"] == "user"]
    if not (given := row.get(name)) or not questions:
        return
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = row.literal(name, given)
    images = [read_image(row, name, each) for each in (given if isinstance(given, list) else [given])]
    counts = list(map(image_marks, questions))
    if sum(counts) > len(images):
        raise row.error(
            name, f"it has {len(images)}, and the conversation marks {sum(counts)} places for one"
        )
    counts[0] += len(images) - sum(counts)
    for question, count in zip(questions, counts, strict=True):
        if count:
            own, images = images[:count], images[count:]
            question["content"] = [*own, *_unmarked(question["content"])]


def image_marks(message: Message) -> int:
    return str(message["content"]).count(IMAGE_MARK)


def read_text(row: Row, name: str, value: Any) -> str:
    if isinstance(value, list) and all(
        isinstance(part, dict) and (part.get("text") is not None or part.get("type") == "image")
        for part in value
    ):  # an image part with no image only marks the place of the row's own
        texts = (IMAGE_MARK if part.get("text") is None else part["text"] for part in value)
        return "\n".join(read_text(row, name, text) for text in texts)
    if not isinstance(value, str):
        raise row.error(name, f"it must be text, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise row.error(name, "it holds half of a surrogate pair, which is not valid Unicode") from error
    return value


def _sendable(row: Row, name: str, value: dict[str, Any]) -> dict[str, Any]:
    """A whole number beyond 64 bits, such as a schema's `maximum`, becomes a float, as in JavaScript."""
    try:
        orjson.dumps(value, default=lambda stored_image: None)
    except orjson.JSONEncodeError:
        try:
            return dict(orjson.loads(orjson.dumps(orjson.loads(json.dumps(value, default=str)))))
        except (ValueError, TypeError, RecursionError) as error:
            raise row.error(name, f"it cannot be sent as JSON: {error}") from error
    return value


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" in tool:  # Anthropic's
        named = {key: tool[key] for key in ("name", "description") if key in tool}
        tool = named | {"parameters": tool["input_schema"]}
    if tool.get("type", "function") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _without_blocks(messages: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Anthropic's calls are blocks of the assistant's content, and their results of the user's."""
    for message in messages:
        blocks = message.get("content")
        if not isinstance(blocks, list) or not any(_type(block) in NO_CONTENT for block in blocks):
            yield message
            continue
        results = [block for block in blocks if _type(block) == "tool_result"]
        for result in results:
            content = result.get("content") or ""
            yield message | {"role": "tool", "toolcallid": result.get("tool_use_id"), "content": content}
        calls = [block | {"arguments": block.get("input")} for block in blocks if _type(block) == "tool_use"]
        said = [block for block in blocks if _type(block) not in NO_CONTENT]
        if said or not results:
            calls = calls or message.get("toolcalls") or []
            yield message | {"content": said or (None if calls else ""), "toolcalls": calls}


def _type(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _content(row: Row, name: str, value: Any) -> str | list[dict[str, Any]]:
    """A text, or parts if one of them is an image."""
    if not isinstance(value, list) or not any(map(image_in, value)):
        return read_text(row, name, value)
    return [
        read_image(row, name, image)
        if (image := image_in(part))
        else {"type": "text", "text": read_text(row, name, [part])}
        for part in value
    ]


def image_in(part: Any) -> Any:
    if not isinstance(part, dict) or "image" not in str(part.get("type", "image")):
        return None
    if isinstance(source := part.get("source"), dict):  # Anthropic's
        return source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return part.get("image_url") or part.get("image") or part.get("url") or part.get("path")


def _unmarked(content: str | list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return [p | {"text": p["text"].replace(IMAGE_MARK, "").strip()} if "text" in p else p for p in parts]


def _message(row: Row, name: str, fields: dict[str, Any], place: int) -> Message:
    role, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    calls = fields.get("toolcalls") or fields.get("functioncall")
    if not isinstance(role, str) or (content is None and not calls):
        raise row.error(name, "each message needs `role` and `content`, or `from` and `value`")
    if plain(role) not in ROLES:
        raise row.error(name, f"a role must be one of {', '.join(ROLES)}, not {role!r}")
    if plain(role) == "functioncall":
        content, calls = None, content
    message: Message = {"role": ROLES[plain(role)], "content": None}
    if content is not None:
        message["content"] = _content(row, name, content)
    if isinstance(fields.get("name"), str):
        message["name"] = fields["name"]
    if calls:
        calls = row.literal(name, calls)
        calls = calls if isinstance(calls, list) else [calls]
        # Mistral's template wants nine letters or digits.
        message["tool_calls"] = [
            _call(row, name, call, f"call{place:03}{n:02}") for n, call in enumerate(calls)
        ]
    return message


def _call(row: Row, name: str, call: Any, default_id: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(name, f"a tool call needs a function's name, and is {shown(call)}")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(_filled(arguments), ensure_ascii=False, default=str)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or default_id, "type": "function", "function": function}


def _filled(value: Any) -> Any:
    """Without nulls: Parquet gives each object every key that any row has there."""
    if isinstance(value, dict):
        return {key: _filled(inner) for key, inner in value.items() if inner is not None}
    return list(map(_filled, value)) if isinstance(value, list) else value
