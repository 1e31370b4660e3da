"""Makes a conversation that any server takes from the messages, instructions and tools in a span."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import orjson

from inferlab import Chat, ConfigError, Tokenizer
from inferlab.plugins.datasets.conversations import SYSTEM_ROLES
from inferlab.plugins.datasets.messages import Message, image_in, read_messages, read_text, read_tools
from inferlab.plugins.datasets.spans import INPUT_MESSAGES, OUTPUT_MESSAGES, Fields, Span

INSTRUCTIONS, TOOLS = "gen_ai.system_instructions", "gen_ai.tool.definitions"
ANSWERS = (OUTPUT_MESSAGES, "gen_ai.output.text", "gen_ai.completion", "gen_ai.output")
ROLES = {"model": "assistant", "ai": "assistant"}  # Gemini's and LangChain's
NUMBERED = re.compile(r"\.(\d+)\.(.+)")
STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
NO_PARAMETERS = {"type": "object", "properties": {}}


def recorded_prompt(span: Span) -> Chat | None:
    """None if no content was captured. ConfigError if it was, and cannot be sent as it was then."""
    given = _given(span, (INPUT_MESSAGES, "gen_ai.prompt"), "user")
    if not any(message.get("content") or message.get("parts") for message in given):
        return None
    if span.lost_attributes and INPUT_MESSAGES not in span.attributes:
        raise span.row.error("gen_ai.prompt", "the span has lost some of its attributes")
    messages = _read(span, given)
    if instructions := _parsed(span, INSTRUCTIONS):
        system = _read(span, [{"role": "system", "parts": instructions}])
        messages = [*(each for each in system if each not in messages), *messages]
    return Chat(_alternating(messages), _tools(span))


def recorded_answer(span: Span) -> str:
    """The text and the tool calls of its first choice. It is empty if there are none that can be read."""
    try:
        return Chat(_read(span, _given(span, ANSWERS, "assistant")[:1])).as_text()
    except ConfigError:
        return ""


def with_tools_as_text(chat: Chat) -> Chat:
    """The system message lists the tools, the assistant spells out its calls, and the user gives results."""
    messages = [{"role": "system", "content": Chat([], chat.tools).as_text()}]
    for message in chat.messages:
        plain = {name: value for name, value in message.items() if name != "tool_calls"}
        calls = [{"role": "assistant", "content": _spelt(call)} for call in message.get("tool_calls", ())]
        messages += [plain, *calls]
    return Chat(_alternating(messages))


def has_place_for_tools(tokenizer: Tokenizer) -> bool:
    """Whether its chat template shows a model both the tools and its own calls."""

    def ids(defined: str, called: str) -> list[int]:
        call = {"id": "call00000", "type": "function", "function": {"name": called, "arguments": "{}"}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "a", "tool_call_id": call["id"]},
        ]
        function = {"name": defined, "description": "a", "parameters": NO_PARAMETERS}
        return tokenizer.encode_chat(messages, tools=[{"type": "function", "function": function}])

    try:
        return ids("b", "a") != ids("a", "a") != ids("a", "b")
    except ConfigError:
        return False


def _spelt(call: Fields) -> str:
    return "{name}({arguments})".format_map(call["function"])


def _given(span: Span, names: tuple[str, ...], usual_role: str) -> list[Fields]:
    """The messages in the first of these attributes that a span has, whole or numbered."""
    for name in names:
        given = _parsed(span, name)
        if isinstance(given, dict):
            given = given.get("messages", [given])
        if isinstance(given, list) and all(isinstance(each, dict) for each in given):
            return given
        if given is not None and name == INPUT_MESSAGES:  # as when a collector has redacted it
            raise span.row.error(name, "it must be a list of messages")
        if given is not None:
            return [{"role": usual_role, "content": span.attributes[name]}]
        if numbered := _numbered(span.attributes, name):
            return [_from_numbered(each, usual_role) for each in numbered]
    return []


def _parsed(span: Span, name: str) -> Any:
    """An attribute is structured, or else JSON in a string, which a limit on its length may have cut."""
    given = span.attributes.get(name)
    if not isinstance(given, str) or not (STARTS_AS_JSON.match(given) or given == "[]"):
        return given
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise span.row.error(name, f"it is not JSON: {error}") from error


def _numbered(attributes: Fields, name: str) -> list[Fields]:
    """The list that OpenLLMetry flattens to `name.0.role`, `name.0.content` and so on."""
    items: dict[int, Fields] = defaultdict(dict)
    for key, value in attributes.items():
        if key.startswith(name) and (match := NUMBERED.fullmatch(key, len(name))):
            items[int(match[1])][match[2]] = value
    return [items[number] for number in sorted(items)]


def _from_numbered(fields: Fields, usual_role: str) -> Fields:
    content = fields.get("content", fields.get("user"))
    if isinstance(parts := _json_in(content), list) and parts and all(map(_is_part, parts)):
        content = parts
    return {"role": usual_role} | fields | {"content": content, "tool_calls": _numbered(fields, "tool_calls")}


def _read(span: Span, given: list[Fields]) -> list[Message]:
    messages = []
    for fields in given:
        role, content = str(fields.get("role")).lower(), fields.get("parts") or fields.get("content")
        if isinstance(content, list | dict):
            parts = content if isinstance(content, list) else [content]
            is_data = role == "tool" and not all(map(_is_part, parts))
            blocks = (_block(span, part if isinstance(part, dict) else {"text": part}) for part in parts)
            content = _as_text(span, content) if is_data else list(blocks)
        role = ROLES.get(role, role)
        # Only an answer or a tool's result may be empty. Any other message was not captured whole.
        content = content or ("" if role in ("assistant", "tool") else None)
        messages.append(fields | {"role": role, "content": content})
    return [message for message, _ in read_messages(span.row, INPUT_MESSAGES, messages)]


def _block(span: Span, part: Fields) -> Fields:
    """One of the conventions' parts, as the block of a provider's API that `read_messages` knows."""
    kind = part.get("type")
    if kind == "text":
        return {"type": "text", "text": part.get("content") or part.get("text") or ""}
    if kind == "reasoning":
        return {"type": "thinking"}
    if kind == "tool_call":
        return part | {"type": "tool_use", "input": _as_text(span, part.get("arguments") or {})}
    if kind == "tool_call_response":
        result = _as_text(span, part.get("response", part.get("result")))
        return {"type": "tool_result", "tool_use_id": part.get("id"), "content": result}
    if kind == "tool_result":
        return part | {"content": _as_text(span, part.get("content"))}
    if kind == "blob" and part.get("modality") == "image":
        url = f"data:{part.get('mime_type') or 'image/png'};base64,{part.get('content')}"
        part = {"type": "image_url", "image_url": url}
    # A link has often expired, and nothing in a trace should make a server fetch one, or us read a file.
    image = image_in(part)
    if image and not str(image.get("url") if isinstance(image, dict) else image).startswith("data:"):
        raise span.row.error(INPUT_MESSAGES, "it only links to an image")
    return part


def _as_text(span: Span, value: Any) -> str:
    if isinstance(value, list) and all(_is_part(part) and "text" in part for part in value):
        return read_text(span.row, INPUT_MESSAGES, value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else read_text(span.row, INPUT_MESSAGES, text)


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """In the order that strict servers and templates demand.

    One system message comes first, no role but a tool speaks twice in a row, and a result follows its call.
    """
    ordered: list[Message] = []
    open_calls: list[str] = []
    for message in messages:
        role, before = message["role"], ordered[-1]["role"] if ordered else None
        if role in SYSTEM_ROLES:
            role = "system" if before in (None, "system") else "user"
        elif role == "tool" and message.get("tool_call_id") not in open_calls:
            role, message = "user", {"content": message["content"]}
        message = message | {"role": role}
        if calls := message.get("tool_calls"):
            message |= {"content": message["content"] or None, "tool_calls": list(map(_with_json, calls))}
        elif not message["content"] and role != "tool":
            continue
        if role == before != "tool":
            message = _joined(ordered.pop(), message)
        if role != "tool":
            open_calls = [call["id"] for call in message.get("tool_calls", ())]
        ordered.append(message)
    return ordered


def _joined(first: Message, second: Message) -> Message:
    contents = [message["content"] for message in (first, second) if message["content"]]
    content: Any
    if all(isinstance(each, str) for each in contents):
        content = "\n\n".join(contents) or None
    else:
        lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
        content = [part for parts in lists for part in parts]
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return first | {"content": content} | ({"tool_calls": calls} if calls else {})


def _with_json(call: Fields) -> Fields:
    """Servers parse a call's arguments for the template, and refuse those that a model got wrong."""
    if isinstance(_json_in(arguments := call["function"]["arguments"]), dict):
        return call
    return call | {"function": call["function"] | {"arguments": json.dumps({"input": arguments})}}


def _tools(span: Span) -> list[Fields]:
    """Only functions. A provider's own tools, such as its web search, mean nothing to another server."""
    given = _parsed(span, TOOLS) or _numbered(span.attributes, "llm.request.functions")
    if isinstance(given, list):
        given = [_json_in(each) or each for each in given]
    tools, is_text = [], isinstance(span.attributes.get(TOOLS), str)
    for tool in read_tools(replace(span.row, fields={"tools": given}), keeps_nulls=is_text):
        if isinstance(function := tool.get("function"), dict):
            parameters = function.get("parameters") or function.get("input_schema")
            parameters = _json_in(parameters) if isinstance(parameters, str) else parameters
            named = {key: function[key] for key in ("name", "description") if function.get(key) is not None}
            function = named | {"parameters": parameters or NO_PARAMETERS}
            tools.append({"type": "function", "function": function})
    return tools


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _json_in(text: Any) -> Any:
    """None for what is not JSON that can be sent on, such as half of a surrogate pair."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
