"""Finds in a row what to ask, and all else in it that bears on the request."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from inferlab import Chat
from inferlab.plugins.datasets.cells import read_count
from inferlab.plugins.datasets.messages import Message, from_json, read_messages, read_text, read_tools
from inferlab.plugins.datasets.notes import RowNotes
from inferlab.plugins.datasets.rows import Row, by_plain_name, plain

CONVERSATION_FIELDS = ("messages", "turns", "conversations", "conversation")
FIELDS = ("prompt", "text", *CONVERSATION_FIELDS, "instruction")
INSTRUCTION_PARTS = ("instruction", "input", "context")  # Alpaca's and Dolly's
SYSTEM_FIELDS = ("system", "system_prompt")
LENGTH_FIELDS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count"),
    *("max_completion_tokens", "max_tokens"),
)
ANSWER_FIELDS = ("output", "response", "completion", "answer")
# These would change the load, and are not sent.
UNSENT_FIELDS = (
    *("temperature", "top_p", "top_k", "n", "stop", "seed", "logprobs", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "response_format", "tool_choice"),
    *("parallel_tool_calls", "ignore_eos", "extra_body", "image", "images", "audio", "audios", "video"),
    *("videos", "timestamp", "delay", "session_id", "prefix", "input", "context"),
)
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{([^{}]*)\}")
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}  # a shell leaves \n as two characters
HINT = "Name the one with the prompts in dataset.column, or make them with dataset.template."


@dataclass(frozen=True)
class Question:
    """What a row asks."""

    messages: list[Message]  # up to where the last answer begins
    is_plain: bool = False  # whether it is a text, rather than a conversation
    tools: list[dict[str, Any]] = field(default_factory=list)
    lengths: Row | None = None  # the row or turn that may say how long the answer is
    answer: str | None = None  # as it was recorded

    @property
    def prompt(self) -> str | Chat:
        if self.is_plain and len(self.messages) == 1 and not self.tools:
            return str(self.messages[0]["content"])
        return Chat(self.messages, self.tools or ())

    def output_len(self) -> int | None:
        """Read only if it is needed, so that a file with a wrong one can still be used."""
        row = self.lengths
        names = [name for name in LENGTH_FIELDS if row and row.get(name) is not None]
        return read_count(row, names[0]) if row and names else None


def read_question(row: Row, column: str | None, template: str | None, notes: RowNotes) -> Question | None:
    """None for a conversation that holds no question."""
    if isinstance(body := row.get("body"), dict):  # a line of one of OpenAI's batch files
        row = replace(row, fields=row.fields | by_plain_name(body))
    if template:
        used, question = template_fields(template), _asked(_fill(template, row))
    else:
        used, question = _from_fields(row, column, notes)
    if not any(message["role"] == "user" for message in question.messages):
        notes.add(row, "left out, as the conversation has no question")
        return None
    taken = set(map(plain, used))
    if unsent := [
        name for name in UNSENT_FIELDS if plain(name) not in taken and row.get(name) not in (None, [])
    ]:
        notes.add(row, f"not sent: {', '.join(unsent)}. See dataset.template, and the request and load keys")

    def first(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if plain(name) not in taken and row.get(name) is not None), None)

    messages = question.messages
    if question.is_plain and first(("history",)):
        messages = [*_history(row), *messages]
    if name := first(SYSTEM_FIELDS):
        if messages[0]["role"] in ("system", "developer"):
            notes.add(row, f"not sent: {name}, as the conversation has a system message of its own")
        else:
            messages = [{"role": "system", "content": read_text(row, name, row.get(name))}, *messages]
    answer = row.get(first(ANSWER_FIELDS) or "")
    return replace(
        question,
        messages=messages,
        tools=[] if "tools" in taken else read_tools(row),
        lengths=replace(row, fields=row.fields | (question.lengths.fields if question.lengths else {})),
        answer=question.answer or (answer if isinstance(answer, str) else None),
    )


def template_fields(template: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(template) if match[1] is not None]


def _fill(template: str, row: Row) -> str:
    def value_of(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return ESCAPES[match[0]]
        if not row.has(name):
            raise row.error(name, f"dataset.template names it, and the row has only {', '.join(row.fields)}")
        value = row.get(name)
        if value is None and plain(name) not in row.fields:
            raise row.error(name, "dataset.template names it, and the row has nothing there")
        return str(value) if isinstance(value, int | float) else read_text(row, name, value or "")

    if not (text := PLACEHOLDER.sub(value_of, template)).strip():
        raise row.error(" and ".join(template_fields(template)), "it is empty")
    return text


def _from_fields(row: Row, column: str | None, notes: RowNotes) -> tuple[list[str], Question]:
    """The names of the fields that were read, and the question in them."""
    names = [column] if column else list(FIELDS)
    if not column and row.get("instruction") is not None:
        names.remove("text")  # Alpaca's holds the answer too
    name = next((name for name in names if row.get(name) is not None), None)
    if name is None:
        if blank := [name for name in names if plain(name) in row.fields]:
            raise row.error(blank[0], "it is empty")
        raise row.error(" or ".join(names), f"the row has only {', '.join(row.fields)}. {HINT}")
    if name == "instruction" and not column:
        parts = [part for part in INSTRUCTION_PARTS if row.get(part) is not None]
        return parts, _asked("\n\n".join(read_text(row, part, row.get(part)) for part in parts))

    value = row.get(name)
    if isinstance(value, str) and plain(name) in CONVERSATION_FIELDS and value.lstrip().startswith("["):
        value = from_json(row, name, value)
    if not isinstance(value, list):
        return [name], _asked(read_text(row, name, value))
    if all(isinstance(each, dict) and by_plain_name(each).keys() & {"role", "from"} for each in value):
        return [name], _up_to_last_answer(read_messages(row, name, value))
    if len(value) > 1:
        notes.add(row, "only the first turn was sent")
    return [name], _first_turn(row, name, value[0])


def _first_turn(row: Row, name: str, turn: Any) -> Question:
    """A text, as in MT-Bench, or an object with one, as Arena-Hard and aiperf write it."""
    if not isinstance(turn, dict):
        return _asked(read_text(row, name, turn))
    inner = replace(row, fields=by_plain_name(turn))
    if (text := inner.get("content") or inner.get("text") or inner.get("prompt")) is None:
        raise row.error(name, "a turn needs `content` or `text`, and a message also `role`")
    return replace(_asked(read_text(row, name, text)), lengths=inner)


def _up_to_last_answer(messages: list[Message]) -> Question:
    """One that ends on a question or a tool's result still awaits its answer, and is sent whole."""
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        answer = Chat([messages.pop()]).as_text()
    return Question(messages, answer=answer)


def _history(row: Row) -> list[Message]:
    """LLaMA-Factory's pairs of an earlier question and its answer."""
    pairs = from_json(row, "history", row.get("history"))
    if isinstance(pairs, list) and all(isinstance(message, dict) for message in pairs):
        return read_messages(row, "history", pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise row.error("history", "it must be a list of messages, or of pairs of a question and an answer")
    said = ((role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": read_text(row, "history", text)} for role, text in said]


def _asked(text: str) -> Question:
    return Question([{"role": "user", "content": text}], is_plain=True)
