"""Reads a text, CSV, JSON, JSON Lines or Parquet file a row at a time, so that its size does not matter."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from inferlab import ConfigError
from inferlab.plugins.datasets.rows import Row, by_plain_name, plain

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
FENCE = re.compile(r"\s*```\w*\s*")  # Markdown's, around what was copied from a page
TOTAL = re.compile(r"(grand )?(totals?|sum):?\s*", re.IGNORECASE)
SUM = re.compile(r"[\d\s.,'%]*")
BLOCK_CHARS = 2**16
LONGEST_CELL = 2**31 - 1


def read_rows(path: str, names: Collection[str], hint: str, *, bare: str | None = None) -> Iterator[Row]:
    """The rows of a file whose header holds one of `names`; `hint` says what to do if it does not.

    With `bare`, a line of plain text or a JSON string is a row too, with that one field.
    """
    try:
        source = Path(path).expanduser()
        with source.open("rb") as raw:
            is_parquet = raw.read(4) == b"PAR1" and source.suffix.lower() != ".txt"
        if is_parquet:
            yield from _parquet_rows(path, source)
            return
        opener: Any = gzip.open if path.lower().endswith(".gz") else open
        with opener(source, "rt", encoding="utf-8-sig") as file:
            yield from _text_rows(path, file, names, hint, bare)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8; if gzipped, name it *.gz.") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"dataset.path: cannot read {path}: {cause}") from error


def _text_rows(path: str, file: TextIO, names: Collection[str], hint: str, bare: str | None) -> Iterator[Row]:
    start = file.read(BLOCK_CHARS)
    if "\0" in start:
        raise ConfigError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    file.seek(0)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and re.match(r'\s*(\[\s*)?\{\s*"', start)):
        return _json_rows(path, file, bare)
    if suffix in TABLE_SUFFIXES or bare is None:
        return _without_total(_table_rows(path, file, names, hint))
    lines = ((number, line.rstrip("\n")) for number, line in enumerate(file, 1))
    return (Row(path, number, {bare: line}) for number, line in lines if _says_something([line]))


def _json_rows(path: str, file: TextIO, bare: str | None) -> Iterator[Row]:
    for line, value in _json_values(path, file):
        if isinstance(value, str) and bare:
            value = {bare: value}
        if not isinstance(value, dict):
            raise ConfigError(f"{path}, line {line}: a row must be a JSON object, not {str(value)[:40]}")
        yield Row(path, line, by_plain_name(value), given=value)


def _json_values(path: str, file: TextIO) -> Iterator[tuple[int, Any]]:
    """The values of one array, or values that simply follow each other, each with its line."""
    decoder = json.JSONDecoder()
    text, position, line = "", 0, 1
    in_array: bool | None = None

    def move_to(place: int) -> None:
        nonlocal position, line
        position, line = place, line + text.count("\n", position, place)

    def read_more() -> bool:
        nonlocal text, position
        more = file.read(max(BLOCK_CHARS, len(text) - position))
        text, position = text[position:] + more, 0
        return bool(more)

    while True:
        move_to(BETWEEN_VALUES.match(text, position).end())  # type: ignore[union-attr]
        if position == len(text):
            if not read_more():
                break
        elif text[position] == ("]" if in_array else "[") and in_array is not False:
            in_array = not in_array
            move_to(position + 1)
        else:
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                if is_cut and read_more():
                    continue
                raise ConfigError(f"{path}, line {line}: this is not JSON: {error.msg}") from error
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{path}, line {line}: this is not JSON: {error}") from error
            in_array = bool(in_array)
            yield line, value
            move_to(end)
    if in_array:
        raise ConfigError(f"{path}, line {line}: the file ends before its list does")


def _table_rows(path: str, lines: TextIO, names: Collection[str], hint: str) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_CELL)
    header_line, separator, titles = _find_header(path, lines, names, hint)
    header = list(map(plain, titles))
    for name in names:
        if header.count(plain(name)) > 1:
            raise ConfigError(f"{path}, line {header_line}: two columns are named '{name}'. Rename one.")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header; quote a value that holds {separator!r}")
            repeats_header = (
                len(cells) > 1 and plain(cells[0]) == header[0] and [*map(plain, cells)] == header
            )
            if _says_something(cells) and not repeats_header:
                fields, given = (
                    dict(itertools.zip_longest(keys, cells[: len(keys)])) for keys in (header, titles)
                )
                yield Row(path, line, fields, separator, given=given)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: this is not a CSV row: {error}") from error


def _says_something(cells: list[str]) -> bool:
    text = "".join(cells)
    return bool(text.strip()) and not FENCE.fullmatch(text)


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


def _find_header(
    path: str, lines: Iterator[str], names: Collection[str], hint: str
) -> tuple[int, str, list[str]]:
    """Read past any title, to the first line with a wanted name: its number, separator and names."""
    wanted = {key for name in map(plain, names) for key in (name, name.partition(".")[0])}
    for number, line in enumerate(itertools.islice(lines, HEADER_WITHIN_LINES), 1):
        for separator in SEPARATORS:
            header = [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if wanted.intersection(map(plain, header)):
                # With one column nothing separates, and a comma is part of the value.
                return number, separator if len(header) > 1 else "\0", header
    raise ConfigError(f"{path} has no header with a column named {' or '.join(names)}. {hint}")


def _parquet_rows(path: str, source: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Row(path, number, by_plain_name(fields), unit="row", given=fields)
    except (ArrowException, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet: {error}") from error
