"""Reads the rows of a table from its lines, below any title and above any total."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from inferlab import ConfigError
from inferlab.plugins.datasets.rows import Row, plain

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # with one column nothing separates, and a comma is part of the value
HEADER_WITHIN_LINES = 50
NAME = re.compile(r"\"?[^\W\d]")  # how a column's name begins
COLUMN_NAME = re.compile(r"[\w.-]*( [\w-]+)?")
TITLE = re.compile(r"\"?(# |sep=|[^,;\t|]*:\"?[,;\t|])")  # a comment, Excel's hint, or a label
BATCH_PREFIX = re.compile(r"^(body|params)\.")
FENCE = re.compile(r"\s*```\w*\s*")  # Markdown's, around what was copied from a page
TOTAL = re.compile(r"(grand )?(totals?|sum):?\s*", re.IGNORECASE)
SUM = re.compile(r"[\d\s.,'%]*")


class Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]


def table_rows(path: str, lines: Iterator[str], names: Collection[str], hint: str) -> Iterator[Row]:
    above: list[str] = []
    header = _find_header(lines, names, above)
    lack = f"{path} has no header with a column named {' or '.join(names)}"
    if header is None:
        raise ConfigError(f"{lack}. {hint}")
    if other := next((line for line in above[:-1] if _could_head(line, above[-1])), None):
        raise ConfigError(
            f"{lack}: line {above.index(other) + 1} has {other.strip()!r:.100}. {hint} If that is a title, "
            f"and line {header.line} the header, remove the title."
        )
    for name in names:
        if [*map(plain, header.titles)].count(plain(name)) > 1:
            raise ConfigError(f"{path}, line {header.line}: two columns are named '{name}'. Rename one.")
    return _without_total(rows_below(header, path, lines))


def is_table(lines: list[str], names: Collection[str]) -> bool:
    """Whether a text with these first lines has columns, and not a prompt on each line."""
    filled = [line for line in lines if says_something([line])]
    if len(filled) > 1 and "\t" in filled[0].strip() and all("\t" in line.lstrip() for line in filled):
        return True
    header = _find_header(iter(filled), names, [])
    if header is None:
        return False
    # A prompt too may hold one of the names between two commas.
    are_names = all(COLUMN_NAME.fullmatch(title) for title in header.titles)
    widths = {len(row) for row in csv.reader(filled, delimiter=header.separator, skipinitialspace=True)}
    is_even = " " not in filled[0].strip() or (len(filled) > 1 and len(widths) == 1)
    is_tabbed = header.separator == "\t" and all(header.titles[1:])
    return is_tabbed or (header.line == 1 and are_names and is_even)


def rows_below(header: Header, path: str, lines: Iterator[str]) -> Iterator[Row]:
    separator, keys = header.separator, list(map(plain, header.titles))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(keys) :]):
                raise csv.Error(f"it has more cells than the header; quote a value that holds {separator!r}")
            repeats_header = len(cells) > 1 and plain(cells[0]) == keys[0] and [*map(plain, cells)] == keys
            if says_something(cells) and not repeats_header:
                fields, given = (
                    dict(itertools.zip_longest(each, cells[: len(each)])) for each in (keys, header.titles)
                )
                yield Row(path, line, fields, separator, given=given)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: this is not a CSV row: {error}") from error


def says_something(cells: list[str]) -> bool:
    text = "".join(cells)
    return bool(text.strip()) and not FENCE.fullmatch(text)


def _find_header(lines: Iterator[str], names: Collection[str], read: list[str]) -> Header | None:
    """The first line with a wanted name. It, and those above it, are added to `read`."""
    wanted = {
        key
        for name in map(plain, names)
        for key in (name, name.partition(".")[0], BATCH_PREFIX.sub("", name))
    }
    for line in itertools.islice(lines, HEADER_WITHIN_LINES):
        read.append(line)
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if wanted.intersection(BATCH_PREFIX.sub("", key) for key in map(plain, cells)):
                titles = [cell.strip() for cell in cells]
                return Header(len(read), separator if len(cells) > 1 else NO_SEPARATOR, titles)
    return None


def _could_head(line: str, below: str) -> bool:
    """Whether `below` may be a mere row under `line`, with a value that happens to be a column's name."""
    if TITLE.match(line) or not says_something([line]):
        return False
    pairs = [
        [next(csv.reader([each], delimiter=separator)) for each in (line, below)] for separator in SEPARATORS
    ]
    if all(len(row) == 1 for _, row in pairs):
        return bool(NAME.match(line)) and " " not in line.strip()
    # The first column is often an index, with no name.
    return any(
        len(row) > 1 and len(head) > 1 and _count_names(head[1:]) >= _count_names(row[1:]) and any(head[1:])
        for head, row in pairs
    )


def _count_names(cells: list[str]) -> int:
    return sum(bool(NAME.match(cell)) for cell in cells)


def _without_total(rows: Iterator[Row]) -> Iterator[Row]:
    """Only the last row can be a spreadsheet's total, so one that looks like it waits for the next."""
    held = None
    for row in rows:
        if held:
            yield held
        first, *others = (cell or "" for cell in row.given.values())
        held = row if others and TOTAL.fullmatch(first) and all(map(SUM.fullmatch, others)) else None
        if not held:
            yield row
