"""Finds the header of a table below any title, and reads the rows between it and any total."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from inferlab.readers.files import NO_SEPARATOR, ReadError, csv_rows

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
NAME = re.compile(r"\"?[^\W\d]")  # how a column's name begins
COLUMN_NAME = re.compile(r"[\w.-]*( [\w-]+)?")
TITLE = re.compile(r"\"?(# |sep=|[^,;\t|]*:\"?[,;\t|])")  # a comment, Excel's hint, or a label
BATCH_PREFIX = re.compile(r"^(body|params)\.")
BLANK = re.compile(r"\s*(```\w*\s*)?")  # or Markdown's fence, around what was copied from a page
TOTAL = re.compile(r"(grand )?(totals?|sum):?\s*", re.IGNORECASE)
SUM = re.compile(r"[\d\s.,'%]*")


class Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]


@lru_cache(maxsize=1024)  # every row asks for the same few
def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def read_header(lines: Iterator[str], names: Collection[str], hint: str) -> Header:
    """Reads up to the first line that holds one of `names`. `hint` says what to do if there is none."""
    read: list[str] = []
    header = _find_header(lines, names, read)
    lack = f"it has no header with a column named {' or '.join(names)}"
    if header is None:
        raise ReadError(f"{lack}. {hint}")
    if other := next((line for line in read[:-1] if _could_head(line, read[-1])), None):
        raise ReadError(
            f"{lack}: line {read.index(other) + 1} has {other.strip()!r:.100}. {hint} If that is a title, "
            f"and line {header.line} the header, remove the title."
        )
    for name in names:
        if [*map(plain, header.titles)].count(plain(name)) > 1:
            raise ReadError(f"on line {header.line}, two columns are named '{name}'. Rename one.")
    return header


def rows_below(header: Header, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's line, and its cells by their titles."""
    keys, width = list(map(plain, header.titles)), len(header.titles)
    # Only the last row can be a spreadsheet's total, so one that looks like it waits for the next.
    held = None
    for line, cells in csv_rows(lines, header.separator, first_line=header.line + 1, skip_spaces=True):
        if any(cell.strip() for cell in cells[width:]):
            raise ReadError(
                f"line {line} has more cells than the header. Quote a value that holds {header.separator!r}."
            )
        repeats_header = len(cells) > 1 and plain(cells[0]) == keys[0] and [*map(plain, cells)] == keys
        if BLANK.fullmatch("".join(cells)) or repeats_header:
            continue
        if held:
            yield held
        row = line, dict(itertools.zip_longest(header.titles, cells[:width]))
        held = row if width > 1 and TOTAL.fullmatch(cells[0]) and all(map(SUM.fullmatch, cells[1:])) else None
        if not held:
            yield row


def is_table(lines: list[str], names: Collection[str]) -> bool:
    """Whether a text with these first lines has columns, rather than one value on each line."""
    filled = [line for line in lines if not BLANK.fullmatch(line)]
    if len(filled) > 1 and "\t" in filled[0].strip() and all("\t" in line.lstrip() for line in filled):
        return True
    header = _find_header(iter(filled), names, [])
    if header is None:
        return False
    # A sentence too may hold one of the names between two commas.
    are_names = all(COLUMN_NAME.fullmatch(title) for title in header.titles)
    widths = {len(row) for row in csv.reader(filled, delimiter=header.separator, skipinitialspace=True)}
    is_even = " " not in filled[0].strip() or (len(filled) > 1 and len(widths) == 1)
    is_tabbed = header.separator == "\t" and all(header.titles[1:])
    return is_tabbed or (header.line == 1 and are_names and is_even)


def _find_header(lines: Iterator[str], names: Collection[str], read: list[str]) -> Header | None:
    """The first line with a wanted name. It, and those above it, are added to `read`."""
    wanted = set(map(plain, names))
    wanted |= {part for name in wanted for part in (name.partition(".")[0], BATCH_PREFIX.sub("", name))}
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
    if TITLE.match(line) or BLANK.fullmatch(line):
        return False
    pairs = [[next(csv.reader([text], delimiter=each)) for text in (line, below)] for each in SEPARATORS]
    if all(len(row) == 1 for _, row in pairs):
        return bool(NAME.match(line)) and " " not in line.strip()
    # The first column is often an index, with no name.
    return any(
        len(row) > 1 and any(head[1:]) and _count_names(head[1:]) >= _count_names(row[1:])
        for head, row in pairs
    )


def _count_names(cells: list[str]) -> int:
    return sum(bool(NAME.match(cell)) for cell in cells)
