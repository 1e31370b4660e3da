"""Reads a catalog's items from a spreadsheet's one column. A ValueError says why it is none."""

import csv
import io
import itertools
import re

SEPARATORS = ",;\t"
# A header is made of these words.
COLUMN_WORDS = re.compile(
    r"(label|item|name|title|choice|option|answer|intent|topic|tag|product|value|text|id|string|catalog)s?"
    r"|class(es)?|(categor|entit|cit|countr)(y|ies)"
)
IDENTIFIER = re.compile(r"[a-z][a-z_]*")
# Markdown's fences, and comments or Excel's hint at the top.
AROUND_TABLE = re.compile(r"\A(\s*(```\w*|# .*|sep=.)\n)+|\n```\s*\Z")
TITLE_LINES = 5
AS_TEXT = "Save the items alone, one on each line, in a .txt file"


def items_in_lines(text: str) -> list[str]:
    """Of a text file, which has no header. A space at a line's end cannot be seen, and would be a token."""
    lines = (_quoted_cells(text) if '"' in text else None) or text.split("\n")
    items = [line.rstrip() for line in lines if line.strip()]
    if len(items) > 1 and all("\t" in item.lstrip() for item in items):
        raise ValueError(f"each line has tabs, and a table does not say which cells are items. {AS_TEXT}")
    return items


def items_in_table(text: str) -> list[str]:
    """Of a CSV file, below its header if it has one."""
    cells = _only_column(AROUND_TABLE.sub(lambda match: "\n" * match[0].count("\n"), text))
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


def _quoted_cells(text: str) -> list[str] | None:
    """If a spreadsheet saved the text: it quotes the lines that need it, and only those, or else all."""
    try:
        rows = [row for row in csv.reader(io.StringIO(text), delimiter="\0", strict=True) if row]
    except csv.Error:
        return None
    ways = [*((separator, csv.QUOTE_MINIMAL) for separator in SEPARATORS), (",", csv.QUOTE_ALL)]
    for separator, quoting in ways:
        csv.writer(saved := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)  # type: ignore[arg-type]
        if saved.getvalue().split() == text.split():
            return [cell for (cell,) in rows]
    return None


def _only_column(text: str) -> list[str]:
    first_line = text.lstrip("\n").partition("\n")[0]
    unquoted = re.sub(r'"[^"]*"', "", first_line)
    # Under a header with no separator, a comma is part of an item.
    usual = "\0" if _is_header(first_line) else ","
    reader = csv.reader(
        io.StringIO(text),
        delimiter=next((each for each in SEPARATORS if each in unquoted), usual),
        strict=True,
    )
    cells: list[str] = []
    column = 0
    try:
        for row in itertools.dropwhile(lambda row: not row, reader):
            if not cells and len(row) == 2 and not row[0]:  # pandas' index has no name
                row, column = ["", "item"], 1
            if any(cell.strip() for cell in row[column + 1 :]):
                raise csv.Error(f"it has several, and a table does not say which cells are items. {AS_TEXT}")
            cells.append(row[column].rstrip() if len(row) > column else "")
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not one cell: {error}") from error
    return cells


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
