"""Reads the right answers of a row."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from inferlab.plugins.datasets.cells import shown
from inferlab.plugins.datasets.rows import Row

QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def read_references(row: Row, name: str) -> list[str]:
    value = row.get(name)
    if row.separator and isinstance(value, str):
        value = _list_in(value.strip()) or value
    given = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | float | None) for each in given):
        raise row.error(
            name,
            f"it must be a text, a number or a list of them, not {shown(value)}. Dots lead into objects.",
        )
    if references := [text for each in given if (text := _as_text(each)).strip() not in ("", "[]")]:
        return references
    fault = "it is empty" if row.has(name) else f"the row has only {', '.join(row.fields)}"
    raise row.error(name, f"dataset.reference_column names it, and {fault}. Each row needs a reference.")


def _list_in(cell: str) -> list[Any] | None:
    """A table holds a list as JSON or, from pandas, as Python prints it, or NumPy with no commas."""
    with suppress(ValueError, RecursionError):
        return parsed if isinstance(parsed := json.loads(cell), list) else None
    if cell.startswith("[") and re.fullmatch(r"\[[\s,]*\]", QUOTED.sub("", cell)):
        with suppress(ValueError, SyntaxError):
            return list(map(ast.literal_eval, QUOTED.findall(cell)))
    return None


def _as_text(value: str | float | None) -> str:
    if value is None or value != value:  # a table's gap may be NaN
        return ""
    # A column of whole numbers becomes one of floats where it has gaps.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
