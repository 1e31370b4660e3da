"""Reads the right answers of a row."""

from typing import Any

from inferlab.plugins.datasets.cells import shown
from inferlab.plugins.datasets.rows import Row, unpacked


def read_references(row: Row, name: str) -> list[str]:
    value = row.get(name)
    if row.separator and isinstance(inner := unpacked(value), list | dict):
        value = inner if isinstance(inner, list) or "text" in inner else value
    given = _texts_of(value)
    if not all(isinstance(each, str | int | float | None) for each in given):
        raise row.error(
            name,
            f"it must be a text, a number or a list of them, not {shown(value)}. Dots lead into objects.",
        )
    if references := [text for each in given if (text := _as_text(each)).strip() not in ("", "[]")]:
        return list(dict.fromkeys(references))
    fault = "it is empty" if row.has(name) else f"the row has only {', '.join(row.fields)}"
    raise row.error(name, f"dataset.reference_column names it, and {fault}. Each row needs a reference.")


def _texts_of(value: Any) -> list[Any]:
    """SQuAD has its answers as objects with a `text` or, on the Hub, as one object with a list of them."""
    if isinstance(value, dict) and "text" in value:
        return _texts_of(value["text"])
    given = value if isinstance(value, list) else [value]
    return [each.get("text", each) if isinstance(each, dict) else each for each in given]


def _as_text(value: str | float | None) -> str:
    if value is None or value != value:  # a table's gap may be NaN
        return ""
    # A column of whole numbers becomes one of floats where it has gaps.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
