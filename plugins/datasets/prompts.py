"""Real prompts, from a file."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inferlab import Chat, ConfigError, DatasetContext, Request
from inferlab.plugins.datasets.limits import check_counts
from inferlab.plugins.datasets.rows import Row, plain, read_rows

FIELDS = ("prompt", "text", "messages", "turns", "conversations")
CONVERSATION_FIELDS = FIELDS[2:]
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")  # ShareGPT's
HINT = "Name the one with the prompts in dataset.column."


@dataclass(frozen=True)
class PromptsDataset:
    """A file with a prompt a line, or CSV, JSON or JSON Lines with prompts or conversations."""

    path: str | None = None
    column: str | None = None
    num_prompts: int | None = None  # None: every row
    output_len: int = 128

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("dataset=prompts needs a file: set dataset.path")
        check_counts(self, num_prompts=1, output_len=1)

    def requests(self, context: DatasetContext) -> list[Request]:
        prompts = list(itertools.islice(self._prompts(context), self.num_prompts))
        if not prompts:
            raise ConfigError(f"{self.path} holds no prompt")
        if len(prompts) < (self.num_prompts or 0):
            context.note(f"{self.path} holds only {len(prompts)} of the {self.num_prompts} prompts asked for")
        return [Request(prompt, self.output_len) for prompt in prompts]

    def _prompts(self, context: DatasetContext) -> Iterator[str | Chat]:
        names = (self.column,) if self.column else FIELDS
        skipped = 0
        for row in read_rows(str(self.path), names, HINT, bare=None if self.column else "prompt"):
            name = next((name for name in names if row.get(name) is not None), None)
            if name is None:
                if blank := [name for name in names if plain(name) in row.fields]:
                    raise row.error(blank[0], "it is empty")
                raise row.error(" or ".join(names), f"the row has only {', '.join(row.fields)}. {HINT}")
            if (prompt := _prompt(row, name)) is not None:
                yield prompt
            elif (skipped := skipped + 1) == 1:
                context.note(f"conversations with no question were left out; the first is on line {row.line}")


def _prompt(row: Row, name: str) -> str | Chat | None:
    value = row.get(name)
    if isinstance(value, str) and plain(name) in CONVERSATION_FIELDS and value.lstrip().startswith("["):
        try:
            value = json.loads(value)  # a list in a CSV cell
        except ValueError as error:
            raise row.error(name, f"it is not a JSON list: {error}") from error
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return _up_to_last_answer([_message(row, name, message) for message in value])
    return _text(row, name, value[0] if isinstance(value, list) else value)


def _up_to_last_answer(messages: list[dict[str, str]]) -> Chat | None:
    """A conversation that ends on a question still awaits its last answer, and is sent whole."""
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Chat(messages) if any(message["role"] == "user" for message in messages) else None


def _message(row: Row, name: str, message: dict[str, Any]) -> dict[str, str]:
    fields = {plain(key): value for key, value in message.items()}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(role, str) or content is None:
        raise row.error(name, "each message needs `role` and `content`, or `from` and `value`")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(_text(row, name, part["text"]) for part in content)
    if plain(role) not in ROLES:
        raise row.error(name, f"a role must be one of {', '.join(ROLES)}, not {role!r}")
    return {"role": ROLES[plain(role)], "content": _text(row, name, content)}


def _text(row: Row, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise row.error(name, f"it must be text, not {json.dumps(value)[:60]}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise row.error(name, "it holds half of a surrogate pair, which is not valid Unicode") from error
    return value
