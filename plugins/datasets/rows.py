"""A row of an input file, whose fields are found however their names are spelt."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from inferlab import ConfigError
from inferlab.plugins.datasets.literals import read_literal


@dataclass(frozen=True)
class Row:
    path: str
    line: int
    fields: dict[str, Any]  # by `plain` name
    separator: str | None = None  # of a CSV file
    unit: str = "line"  # what `line` counts
    given: dict[str, Any] = field(default_factory=dict)  # the fields by the file's own names
    nested: frozenset[str] = frozenset()  # those of `fields` that stood in an object, beside the prompt

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def get(self, name: str) -> Any:
        """A field's value; None if it is missing or blank. Dots lead into objects and lists."""
        key = plain(name)
        if key in self.fields or "." not in key:
            value = self.fields.get(key)
        else:
            value = self.fields
            for part in key.split("."):
                value = _inside(value, part)
        is_gap = isinstance(value, float) and value != value  # pandas fills one with NaN
        return None if is_gap or (isinstance(value, str) and not value.strip()) else value

    def has(self, name: str) -> bool:
        """Whether the field is there, if only blank."""
        return plain(name) in self.fields or plain(name).partition(".")[0] in self.fields

    def error(self, name: str, reason: str) -> ConfigError:
        return ConfigError(f"{self.path}, {self.place}, field '{name}': {reason}")


@lru_cache(maxsize=1024)  # every row asks for the same few
def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def by_plain_name(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(name): value for name, value in fields.items()}


def unpacked(value: Any) -> Any:
    """The list or object that a text holds, as a table's cell may. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return read_literal(value)
    return value


def _inside(value: Any, part: str) -> Any:
    value = unpacked(value)
    if isinstance(value, list) and part.isdecimal():
        return value[int(part)] if int(part) < len(value) else None
    if isinstance(value, list):  # the field of each, as in SQuAD's `answers.text`
        return [inner for each in value if (inner := _inside(each, part)) is not None] or None
    return by_plain_name(value).get(part) if isinstance(value, dict) else None
