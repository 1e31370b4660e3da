"""Finds in a row what is asked, turn by turn, and all else in it that bears on the requests."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from inferlab import ConfigError
from inferlab.plugins.datasets.conversations import (
    SYSTEM_ROLES,
    Conversation,
    Exchange,
    by_role,
    exchanges_in,
)
from inferlab.plugins.datasets.messages import (
    Message,
    image_marks,
    place_own_images,
    read_messages,
    read_text,
    read_tools,
)
from inferlab.plugins.datasets.rows import Row, RowNotes, by_plain_name, unpacked
from inferlab.readers.tables import plain

CONVERSATION_FIELDS = ("messages", "turns", "conversations", "conversation")
FIELDS = ("prompt", "text", *CONVERSATION_FIELDS, "instruction", "query")
INSTRUCTION_PARTS = ("instruction", "input", "context")  # Alpaca's and Dolly's
SQUAD_PARTS = ("context", "question")
SYSTEM_FIELDS = ("system", "system_prompt")
ANSWER_FIELDS = ("output", "response", "completion", "answer")
PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
SAMPLING_NUMBERS = ("temperature", "top_p", "top_k", "min_p", *PENALTIES)
SAMPLING_FIELDS = (*SAMPLING_NUMBERS, "stop", "stop_sequences")
# These would change the load, so a note names those that are not sent.
UNSENT_FIELDS = (
    *(*SAMPLING_FIELDS, "n", "seed", "logprobs", "logit_bias", "min_tokens", "ignore_eos", "extra_body"),
    *("reasoning_effort", "thinking", "response_format", "tool_choice", "parallel_tool_calls", "timestamp"),
    *("audio", "audios", "video", "videos", "image_path", "image_url", "prefix", *INSTRUCTION_PARTS),
)
HINT = "Name the one with the prompts in dataset.column, or make them with dataset.template."
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{([^{}]*)\}")
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}  # a shell leaves \n as two characters


def read_conversation(
    row: Row, notes: RowNotes, *, column: str | None, template: str | None, system: str | None, may_wait: bool
) -> Conversation | None:
    """None if the row holds no question. With `may_wait`, it may be a later turn, and so have a delay."""
    if template:
        used, conversation = template_fields(template), _asked(row, filled(template, row))
    else:
        used, conversation = _from_fields(row, column)
    if not conversation.exchanges:
        notes.add(row, "left out, as the conversation has no question")
        return None
    if sampling := _sampling_names(row):
        notes.add(
            row,
            f"sent with the row's own {', '.join(sampling)}, unless it is a search or the request keys "
            "differ from their defaults. For greedy answers, set request.extra_body.temperature=0",
        )
    taken = set(map(plain, (*used, *sampling)))
    names = UNSENT_FIELDS if may_wait else (*UNSENT_FIELDS, "delay")
    sources = [row, *(exchange.own for exchange in conversation.exchanges if exchange.own)]
    given = (name for name in names if any(source.get(name) not in (None, []) for source in sources))
    if unsent := [name for name in given if plain(name) not in taken]:
        notes.add(
            row,
            f"not sent: {', '.join(unsent)}. See dataset.template, dataset.sessions, and the request and "
            "load keys",
        )

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if plain(name) not in taken and row.get(name) is not None), None)

    messages = [message for exchange in conversation.exchanges for message in exchange.said]
    place_own_images(row, messages)
    if any(map(image_marks, messages)):
        notes.add(row, "an image's place is marked, and there is none in a field `image` or `images`")
    first, *later = conversation.exchanges
    said = first.said
    if conversation.is_plain and first_of(("history",)):
        said = [*_if_readable(_history, "history", row, notes), *said]
    name = first_of(SYSTEM_FIELDS)
    if said[0]["role"] not in SYSTEM_ROLES:
        system = read_text(row, name, row.get(name)) if name else system
        said = [{"role": "system", "content": system}, *said] if system else said
    elif name:
        notes.add(row, f"not sent: {name}, as the conversation has a system message of its own")
    exchanges = [replace(first, said=said), *later]
    answer = row.get(name) if (name := first_of(ANSWER_FIELDS)) else None
    if isinstance(answer, str) and not exchanges[-1].answer:
        exchanges[-1] = replace(exchanges[-1], answer=[{"role": "assistant", "content": answer}])
    return replace(
        conversation,
        exchanges=exchanges,
        tools=[] if "tools" in taken else _if_readable(read_tools, "tools", row, notes),
    )


def opened(row: Row, column: str | None, kept: Collection[str]) -> Row:
    """The row with the fields that stand beside its prompt, where a batch file or a log nests the request.

    For the names in `kept`, the row's own values hold.
    """
    parts = plain(column or "").split(".")
    paths = ["body", *["params"] * (row.get("params.messages") is not None)]  # OpenAI's, and Anthropic's
    paths += (".".join(parts[:end]) for end in range(1, len(parts)))
    inner = {name: value for path in paths for name, value in _fields_at(row, path).items()}
    own = {plain(name).partition(".")[0] for name in kept if row.has(name)}
    inner = {name: value for name, value in inner.items() if name not in own and value not in (None, "")}
    return replace(row, fields=row.fields | inner, nested=frozenset(inner)) if inner else row


def read_sampling(row: Row) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for name in _sampling_names(row):
        if name not in SAMPLING_NUMBERS:
            sampling["stop"] = unpacked(row.get(name)) if row.separator else row.get(name)
        elif (number := row.number(name)) is None:
            raise row.must_be(name, "a number")
        else:
            sampling[name] = int(number) if name == "top_k" else number
    return sampling


def template_fields(template: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(template) if match[1] is not None]


def _from_fields(row: Row, column: str | None) -> tuple[list[str], Conversation]:
    """The names of the fields that were read, and the conversation in them."""
    names = [column] if column else list(FIELDS)
    instruction, output = row.get("instruction"), row.get("output")
    if not column and isinstance(instruction, str) and isinstance(output, str):
        # Alpaca's rows also have all of it as one text, answer included.
        wholes = [
            n
            for n in ("prompt", "text")
            if instruction in (text := str(row.get(n))) and output in text.partition(instruction)[2]
        ]
        names = [name for name in names if name not in wholes]
    name = next((name for name in names if row.get(name) is not None), None)
    if name is None and not column and all(row.get(part) is not None for part in (*SQUAD_PARTS, "answers")):
        return list(SQUAD_PARTS), _asked(row, _joined(row, SQUAD_PARTS))
    if name is None:
        if blank := [name for name in names if plain(name) in row.fields]:
            raise row.error(blank[0], "it is empty")
        raise row.lacks(" or ".join(names), HINT)
    if name == "instruction" and not column:
        parts = [part for part in INSTRUCTION_PARTS if row.get(part) is not None]
        return parts, _asked(row, _joined(row, parts))

    value = row.get(name)
    own_name = plain(name).rpartition(".")[2]
    if isinstance(value, str) and own_name in CONVERSATION_FIELDS and value.lstrip().startswith("["):
        value = row.literal(name, value)
    elif row.separator and _are_messages(inner := unpacked(value)):
        value = inner
    if not isinstance(value, list):
        return [name], _asked(row, read_text(row, name, value))
    turns = [by_plain_name(each) if isinstance(each, dict) else {} for each in value]
    are_questions = own_name == "turns" and all(turn.get("role") in ("user", "system") for turn in turns)
    if _are_messages(turns) and not are_questions:
        return [name], Conversation(exchanges_in(row, read_messages(row, name, value)))
    return [name], Conversation(by_role([_turn(row, name, turn) for turn in value]), is_plain=True)


def filled(template: str, row: Row) -> str:
    def value_of(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return ESCAPES[match[0]]
        if not row.has(name):
            raise row.error(name, f"dataset.template names it, and the row has only {', '.join(row.fields)}")
        value = row.get(name)
        if value is None and plain(name) not in row.fields:
            raise row.error(name, "dataset.template names it, and the row has nothing there")
        lines = value if isinstance(value, list) else [value]  # such as a question's choices
        return "\n".join(
            str(line) if isinstance(line, int | float) else read_text(row, name, line or "") for line in lines
        )

    if not (text := PLACEHOLDER.sub(value_of, template)).strip():
        raise row.error(" and ".join(template_fields(template)), "it is empty")
    return text


def _sampling_names(row: Row) -> list[str]:
    """Only those within a request. A table's own `temperature` may be about anything."""
    return [name for name in SAMPLING_FIELDS if plain(name) in row.nested and row.get(name) not in (None, [])]


def _fields_at(row: Row, path: str) -> dict[str, Any]:
    if isinstance(value := unpacked(row.get(path)), dict):
        return by_plain_name(value)
    # pandas' json_normalize makes a column of each.
    prefix = f"{path}."
    return {name.removeprefix(prefix): value for name, value in row.fields.items() if name.startswith(prefix)}


def _are_messages(value: Any) -> bool:
    is_list = isinstance(value, list) and value
    return bool(is_list) and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def _turn(row: Row, name: str, turn: Any) -> Exchange:
    """A text, as in MT-Bench, or an object with one, as Arena-Hard and aiperf write it."""
    own = replace(row, fields=by_plain_name(turn) if isinstance(turn, dict) else {"text": turn})
    if (text := own.get("content") or own.get("text") or own.get("prompt")) is None:
        raise row.error(name, "a turn needs `content` or `text`, and a message also `role`")
    said = [{"role": "user", "content": read_text(row, name, text)}]
    place_own_images(own, said)
    return Exchange(row, said, own=own)


def _if_readable(read: Callable[[Row], list[Message]], name: str, row: Row, notes: RowNotes) -> list[Message]:
    """A field of such a name may well be about something else."""
    try:
        return read(row)
    except ConfigError:
        notes.add(row, f"not sent: {name}, as it is in no form that OpenAI's API or a known file has")
        return []


def _history(row: Row) -> list[Message]:
    """LLaMA-Factory's pairs of an earlier question and its answer."""
    pairs = row.literal("history", row.get("history"))
    if isinstance(pairs, list) and all(isinstance(message, dict) for message in pairs):
        return [message for message, _ in read_messages(row, "history", pairs)]
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise row.error("history", "it must be a list of messages, or of pairs of a question and an answer")
    said = ((role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": read_text(row, "history", text)} for role, text in said]


def _joined(row: Row, names: Sequence[str]) -> str:
    return "\n\n".join(read_text(row, name, row.get(name)) for name in names)


def _asked(row: Row, text: str) -> Conversation:
    return Conversation([Exchange(row, [{"role": "user", "content": text}])], is_plain=True)
