"""A row of an input file, whose fields are found however their names are spelt."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from inferlab import ConfigError


@dataclass(frozen=True)
class Row:
    path: str
    line: int
    fields: dict[str, Any]  # by `plain` name
    separator: str | None = None  # of a CSV file
    unit: str = "line"  # what `line` counts
    given: dict[str, Any] = field(default_factory=dict)  # the fields by the file's own names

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
        return None if isinstance(value, str) and not value.strip() else value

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


def _inside(value: Any, part: str) -> Any:
    if isinstance(value, str):  # JSON in a CSV cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
        return value[int(part)]
    return by_plain_name(value).get(part) if isinstance(value, dict) else None
