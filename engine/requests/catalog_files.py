"""Finds a catalog's items in its file: a JSON list, an object's values, lines, or a table's one column."""

import itertools
import os
import re
from typing import Any

from inferlab.engine.errors import SetupError
from inferlab.engine.host.collector import no_collection
from inferlab.readers.files import LINE, NO_SEPARATOR, File, csv_rows, open_file

Item = str | list[int] | list[str]  # text, ids, or the names of tokens

SURROGATE = re.compile("[\ud800-\udfff]")
LIST_KINDS: tuple[set[type], ...] = ({int}, {str}, set())
STARTS_WITH_LIST = re.compile(r'\s*\[\s*["\[]')
STARTS_WITH_LONG_LIST = re.compile(r"\s*\[[^]\n]*\n")  # of several lines, so it is not one item of JSON Lines
# A header is made of these words.
COLUMN_WORDS = re.compile(
    r"(label|item|name|title|choice|option|answer|intent|topic|tag|product|value|text|id|string|catalog)s?"
    r"|class(es)?|(categor|entit|cit|countr)(y|ies)"
)
IDENTIFIER = re.compile(r"[a-z][a-z_]*")
# Markdown's fences, and comments or Excel's hint at the top.
AROUND_TABLE = re.compile(r"\A(\s*(```\w*|# .*|sep=.)\n)+|\n```\s*\Z")
TITLE_LINES = 5
SEVERAL_COLUMNS = (
    "a table does not say which cells are items. Save the items alone, one on each line, in a .txt file"
)


def read_catalog(path: str | os.PathLike[str]) -> list[Item]:
    """The file's items, in order. Raises SetupError if it cannot be read, or holds something else."""
    try:
        with no_collection(), open_file(path, whole=True) as file:
            items = _items_in(file)
        check_items(items)
    except ValueError as error:
        raise SetupError(f"the catalog {path} cannot be read: {error}.") from error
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


def _items_in(file: File) -> list[Any]:
    if file.format == "table":
        return _below_header(_only_column(file.start))
    if file.format == "parquet":
        return _without_name(list(file.parquet_rows()))
    if file.format == "jsonl" and not STARTS_WITH_LONG_LIST.match(file.start):
        return _without_name([value for _, value in file.json_values()])
    if file.format != "text" or STARTS_WITH_LIST.match(file.start):
        return _items_in_json(file.json_document())
    items = [text for _, text in file.texts(may_all_be_quoted=True)]
    if len(items) > 1 and all("\t" in item.lstrip() for item in items):
        raise ValueError(f"each line has tabs, and {SEVERAL_COLUMNS}")
    return items


def _items_in_json(whole: Any) -> list[Any]:
    if isinstance(whole, list):
        return _without_name(whole)
    if not isinstance(whole, dict):
        raise ValueError("it must hold a list of items, or an object whose values are items")
    if len(whole) == 1 and isinstance(column := next(iter(whole.values())), dict):
        whole = column  # as pandas saves a frame with one column
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if len(lists) == 1:
        raise ValueError(f"{lists[0]!r:.80} could hold all items, or the tokens of one. Save a list of items")
    return list(whole.values())


def _without_name(rows: list[Any]) -> list[Any]:
    """The items of rows that are objects with one field, the same in all."""
    if rows and all(type(row) is dict and len(row) == 1 and row.keys() == rows[0].keys() for row in rows):
        return [item for row in rows for item in row.values()]
    return rows


def _only_column(text: str) -> list[str]:
    text = AROUND_TABLE.sub(lambda match: "\n" * match[0].count("\n"), text)
    first_line = text.lstrip("\n").partition("\n")[0]
    unquoted = re.sub(r'"[^"]*"', "", first_line)
    # Under a header with no separator, a comma is part of an item.
    usual = NO_SEPARATOR if _is_header(first_line) else ","
    rows = csv_rows(LINE.findall(text), next((each for each in ",;\t" if each in unquoted), usual))
    cells: list[str] = []
    column = 0
    for line, row in itertools.dropwhile(lambda numbered: not numbered[1], rows):
        if not cells and len(row) == 2 and not row[0]:  # pandas' index has no name
            row, column = ["", "item"], 1
        if any(cell.strip() for cell in row[column + 1 :]):
            raise ValueError(f"line {line} has several cells, and {SEVERAL_COLUMNS}")
        cells.append(row[column].rstrip() if len(row) > column else "")
    return cells


def _below_header(cells: list[str]) -> list[str]:
    """A catalog's column needs no header, so a first cell that could be either is refused."""
    for place, cell in enumerate(cells[:TITLE_LINES]):
        # A title has an empty row below it.
        if _is_header(cell) and (place == 0 or not cells[place - 1]):
            items = list(filter(None, cells[place + 1 :]))
            if cell != "text" or not all(map(IDENTIFIER.fullmatch, items)):  # it may go with image and audio
                return items
    items = list(filter(None, cells))
    if items and _may_be_header(items[0], items[1:]):
        raise ValueError(f"{items[0]!r:.80} could be a header or an item. Head the column with `item`")
    return items


def _is_header(cell: str) -> bool:
    return all(map(COLUMN_WORDS.fullmatch, _words(cell)))


def _may_be_header(first: str, others: list[str]) -> bool:
    """It ends as a column's name does, or is of another form than all below it."""
    is_named = COLUMN_WORDS.fullmatch(_words(first)[-1]) or first == "0"  # pandas' name for one with none
    forms = (IDENTIFIER.fullmatch, lambda cell: not any(map(str.isdigit, cell)))
    stands_out = len(others) > 1 and any(form(first) and not any(map(form, others)) for form in forms)
    return stands_out or bool(is_named and not (first == "0" and others[:1] == ["1"]))


def _words(cell: str) -> list[str]:
    return re.split(r"[\s_-]+", cell.strip().casefold())
