"""Opens a row whose request stands in an object of its own, as in a batch file or a gateway's log."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from inferlab.plugins.datasets.rows import Row, by_plain_name, plain, unpacked


def opened(row: Row, column: str | None, kept: Collection[str]) -> Row:
    """With the fields that stand beside the prompt as its own. The row's own hold for the names in `kept`."""
    parts = plain(column or "").split(".")
    paths = ["body", *["params"] * (row.get("params.messages") is not None)]  # OpenAI's, and Anthropic's
    paths += (".".join(parts[:end]) for end in range(1, len(parts)))
    inner = {name: value for path in paths for name, value in _fields_at(row, path).items()}
    own = {plain(name).partition(".")[0] for name in kept if row.has(name)}
    inner = {name: value for name, value in inner.items() if name not in own and value not in (None, "")}
    return replace(row, fields=row.fields | inner) if inner else row


def _fields_at(row: Row, path: str) -> dict[str, Any]:
    if isinstance(value := unpacked(row.get(path)), dict):
        return by_plain_name(value)
    # pandas' json_normalize makes a column of each.
    prefix = f"{path}."
    return {name.removeprefix(prefix): value for name, value in row.fields.items() if name.startswith(prefix)}
