"""Opens a row whose request stands in an object of its own, as in a batch file or a gateway's log."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from inferlab.plugins.datasets.cells import read_number, shown
from inferlab.plugins.datasets.rows import Row, by_plain_name, plain, unpacked

SAMPLING_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
SAMPLING_FIELDS = (*SAMPLING_NUMBERS, "stop", "stop_sequences")


def opened(row: Row, column: str | None, kept: Collection[str]) -> Row:
    """With the fields that stand beside the prompt as its own. The row's own hold for the names in `kept`."""
    parts = plain(column or "").split(".")
    paths = ["body", *["params"] * (row.get("params.messages") is not None)]  # OpenAI's, and Anthropic's
    paths += (".".join(parts[:end]) for end in range(1, len(parts)))
    inner = {name: value for path in paths for name, value in _fields_at(row, path).items()}
    own = {plain(name).partition(".")[0] for name in kept if row.has(name)}
    inner = {name: value for name, value in inner.items() if name not in own and value not in (None, "")}
    return replace(row, fields=row.fields | inner, nested=frozenset(inner)) if inner else row


def sampling_names(row: Row) -> list[str]:
    """Only those within a request. A table's own `temperature` may be about anything."""
    return [name for name in SAMPLING_FIELDS if plain(name) in row.nested and row.get(name) not in (None, [])]


def read_sampling(row: Row) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for name in sampling_names(row):
        if name not in SAMPLING_NUMBERS:
            sampling["stop"] = unpacked(row.get(name)) if row.separator else row.get(name)
        elif (number := read_number(row, name)) is None:
            raise row.error(name, f"it must be a number, not {shown(row.get(name))}")
        else:
            sampling[name] = int(number) if name == "top_k" else number
    return sampling


def _fields_at(row: Row, path: str) -> dict[str, Any]:
    if isinstance(value := unpacked(row.get(path)), dict):
        return by_plain_name(value)
    # pandas' json_normalize makes a column of each.
    prefix = f"{path}."
    return {name.removeprefix(prefix): value for name, value in row.fields.items() if name.startswith(prefix)}
