"""Reads a catalog's file: a JSON list, a JSON object's values, JSON Lines, lines of text, or one column."""

import gzip
import os
import re
import zlib
from pathlib import Path
from typing import Any

import orjson

from inferlab.engine.errors import SetupError
from inferlab.engine.host.collector import no_collection
from inferlab.engine.requests.catalog_columns import items_in_lines, items_in_table

Item = str | list[int] | list[str]  # text, ids, or the names of tokens

TABLE_SUFFIXES, UNREAD_SUFFIXES = (".csv", ".tsv"), (".parquet", ".xlsx")
STARTS_AS_JSON = re.compile(r'\s*(\[\s*["\[]|\{\s*")')
SURROGATE = re.compile("[\ud800-\udfff]")
LIST_KINDS: tuple[set[type], ...] = ({int}, {str}, set())


def read_catalog(path: str | os.PathLike[str]) -> list[Item]:
    """The file's items, in order. Raises SetupError if it cannot be read, or holds something else."""
    name = os.fspath(path).lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    try:
        if suffix in UNREAD_SUFFIXES:
            raise ValueError("it is not text. Save its items as CSV, or as lines of text")
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(Path(path).expanduser(), "rt", encoding="utf-8-sig") as file, no_collection():
            items = _items_in(file.read(), suffix)
        check_items(items)
    except UnicodeError as error:
        raise SetupError(f"the catalog {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"the catalog {path} cannot be read: {cause}.") from error
    return items


def check_items(items: list[Any]) -> None:
    """Raises a ValueError that names the first one that is no `Item`."""
    if not items:
        raise ValueError("it has no items")
    for index, item in enumerate(items):
        if not (type(item) is str or (type(item) is list and set(map(type, item)) in LIST_KINDS)):
            raise ValueError(f"{name_item(index, item)} must be text, a list of ids or a list of tokens")
        if not item:
            raise ValueError(f"{name_item(index, item)} is empty")
        text = item if type(item) is str else "".join(item) if type(item[0]) is str else ""
        if not text.isascii() and SURROGATE.search(text):
            raise ValueError(f"{name_item(index, item)} is not valid Unicode")


def name_item(index: int, item: object) -> str:
    return f"item {index} ({item!r:.80})"


def _items_in(text: str, suffix: str) -> list[Any]:
    if "\0" in text:
        raise UnicodeError
    if suffix in TABLE_SUFFIXES:
        return items_in_table(text)
    if suffix in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), 1)
        return _without_name([_parse(line, number) for number, line in lines if line.strip()])
    if suffix != ".json" and not STARTS_AS_JSON.match(text):
        return items_in_lines(text)
    whole = _parse(text, 1)
    if isinstance(whole, list):
        return _without_name(whole)
    if not isinstance(whole, dict):
        raise ValueError("it must hold a list of items, or an object whose values are items")
    if len(whole) == 1 and isinstance(
        column := next(iter(whole.values())), dict
    ):  # as pandas' to_json has it
        whole = column
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if len(lists) == 1:
        raise ValueError(f"{lists[0]!r:.80} could hold all items, or the tokens of one. Save a list of items")
    return list(whole.values())


def _without_name(rows: list[Any]) -> list[Any]:
    """The items of rows that are objects with one field, the same in all."""
    if rows and all(type(row) is dict and len(row) == 1 and row.keys() == rows[0].keys() for row in rows):
        return [item for row in rows for item in row.values()]
    return rows


def _parse(text: str, first_line: int) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"line {first_line + error.lineno - 1} is not JSON: {error.msg}") from error
