"""Restates the messages and tools of Anthropic's API as OpenAI's. Other shapes pass as they are."""

from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]  # by `plain` name

# Reasoning is not sent back, as with a live history.
NO_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def restated_messages(messages: list[Fields]) -> list[Fields]:
    return [part for message in messages for part in _parts_of(message)]


def restated_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in tool:
        return tool
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return named | {"parameters": tool["input_schema"]}


def _parts_of(message: Fields) -> Iterator[Fields]:
    """Calls are blocks of the assistant's content, and their results of the user's."""
    blocks = message.get("content")
    if not isinstance(blocks, list) or not any(_type(block) in NO_CONTENT for block in blocks):
        yield message
        return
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
