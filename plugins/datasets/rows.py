"""A row of a dataset's file, whose names, numbers and lists are read however they are spelt."""

import ast
import json
import math
import re
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from inferlab import ConfigError, DatasetContext
from inferlab.plugins.datasets.options import MAX_COUNT
from inferlab.readers.tables import plain

GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
LITERAL_TOKEN = re.compile(rf"{QUOTED}|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S", re.DOTALL)
IN_PYTHON = {"array(": "(", "nan": "None"}


@dataclass(frozen=True, slots=True)
class Row:
    path: str
    place: str  # such as "line 7"
    given: dict[str, Any]  # the fields by the file's own names
    fields: dict[str, Any]  # by `plain` name
    separator: str | None = None  # of a table
    nested: frozenset[str] = frozenset()  # those of `fields` that stood in an object, beside the prompt

    @classmethod
    def of(cls, path: str, place: str, given: dict[str, Any], separator: str | None = None) -> "Row":
        return cls(path, place, given, by_plain_name(given), separator)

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

    def number(self, name: str, *, whole: bool = False) -> float | None:
        """None if the field holds something else. A number that could mean two things is refused."""
        if isinstance(value := self.get(name), str):
            value = re.sub(r"[\s'\u2019]", "", value)
            european = self.separator == ";"
            if TWO_READINGS.fullmatch(value) and (european or "," in value):
                if not whole or (european and value.endswith("000")):
                    fault = f"'{value}' could hold thousands or decimals. Leave out thousands marks."
                    raise self.error(name, fault)
                value = re.sub("[.,]", "", value)
            elif GROUPED_BY_COMMAS.fullmatch(value):
                value = value.replace(",", "")
            elif GROUPED_BY_POINTS.fullmatch(value) and not TWO_READINGS.fullmatch(value):
                value = value.replace(".", "")
            value = value.replace(",", ".")
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            return None
        return number if math.isfinite(number) and not isinstance(value, bool) else None

    def count(self, name: str, least: int = 1) -> int:
        number = self.number(name, whole=True)
        if number is None or number % 1 or not least <= number <= MAX_COUNT:
            raise self.must_be(name, f"a whole number from {least} to {MAX_COUNT:,}")
        return int(number)

    def duration(self, name: str) -> float | None:
        """In the file's own unit. None if the row has none."""
        if self.get(name) is None:
            return None
        if (number := self.number(name)) is None or number < 0:
            raise self.must_be(name, "a number of 0 or more")
        return number

    def id(self, name: str | None) -> str | int | None:
        value = whole_if_possible(self.get(name)) if name else None
        if name and isinstance(value, list | dict | bool):
            raise self.must_be(name, "a text or a number")
        if value is None or (isinstance(value, int) and abs(value) < 2**63):
            return value
        return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())

    def literal(self, name: str, value: Any) -> Any:
        """A list or an object in that field, which a table holds as text."""
        try:
            return _read_literal(value) if isinstance(value, str) else value
        except ValueError as error:
            raise self.error(name, f"it is neither JSON nor as pandas prints a list: {error}") from error

    def error(self, name: str, reason: str) -> ConfigError:
        return ConfigError(f"{self.path}, {self.place}, field '{name}': {reason}")

    def must_be(self, name: str, wanted: str) -> ConfigError:
        return self.error(name, f"it must be {wanted}, not {shown(self.get(name))}")

    def lacks(self, name: str, advice: str) -> ConfigError:
        return self.error(name, f"the row has only {', '.join(self.fields)}. {advice}")


class RowNotes:
    """Gathers what a dataset must say of many rows into one note."""

    def __init__(self, noun: str = "row") -> None:
        self._noun = noun
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, row: Row, what: str) -> None:
        self._counts[what] += 1
        self._firsts.setdefault(what, row.place)

    def tell(self, context: DatasetContext) -> None:
        for what, count in self._counts.items():
            context.note(f"{count} {self._noun}{'s' * (count > 1)}, from {self._firsts[what]} on: {what}")


def by_plain_name(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(name): value for name, value in fields.items()}


def shown(value: Any) -> str:
    return "nothing" if value is None else json.dumps(value, ensure_ascii=False, default=str)[:60]


def whole_if_possible(value: Any) -> Any:
    """A table's column of whole numbers becomes one of floats where it has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def unpacked(value: Any) -> Any:
    """The list or object that a text holds, as a table's cell may. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return _read_literal(value)
    return value


def _inside(value: Any, part: str) -> Any:
    value = unpacked(value)
    if isinstance(value, list) and part.isdecimal():
        return value[int(part)] if int(part) < len(value) else None
    if isinstance(value, list):  # the field of each, as in SQuAD's `answers.text`
        return [inner for each in value if (inner := _inside(each, part)) is not None] or None
    return by_plain_name(value).get(part) if isinstance(value, dict) else None


def _read_literal(cell: str) -> Any:
    """Reads JSON, or what Python or NumPy print. Else it raises ValueError, with what JSON's parser said."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        try:
            # Python would warn of an unknown escape. JSON then refuses what no row can hold, such as a set.
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(_with_commas(cell))))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(str(error)) from None


def _with_commas(cell: str) -> str:
    """NumPy prints none, and Python would join two texts that have none between them."""
    tokens: list[str] = []
    for token in LITERAL_TOKEN.findall(cell):
        if token[0] == "," and len(token) > 1:
            continue
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append(IN_PYTHON.get(token, token))
    return "".join(tokens)
