"""Reads a text, CSV, JSON, JSON Lines or Parquet file a row at a time, so that its size does not matter."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from inferlab import ConfigError
from inferlab.plugins.datasets.layouts import questions_in, rows_in
from inferlab.plugins.datasets.rows import Row, by_plain_name
from inferlab.plugins.datasets.tables import (
    NO_SEPARATOR,
    Header,
    is_table,
    rows_below,
    says_something,
    table_rows,
)

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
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
    csv.field_size_limit(LONGEST_CELL)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and re.match(r'\s*(\[\s*)?\{\s*"', start)):
        return _json_rows(path, file, names, bare)
    # The block's last line may be cut short.
    first_lines = (start.rpartition("\n")[0] if len(start) == BLOCK_CHARS else start).split("\n")
    if suffix in TABLE_SUFFIXES or bare is None:
        return table_rows(path, file, names, hint)
    if is_table(first_lines, names):
        return table_rows(path, file, names, f"{hint} If each line is a prompt, put `{bare}` above them.")
    if _has_quoted_cells(start):
        return rows_below(Header(0, NO_SEPARATOR, [bare]), path, file)
    # A space at a line's end cannot be seen, and would be a token of the prompt.
    lines = ((number, line.rstrip()) for number, line in enumerate(file, 1))
    return (Row(path, number, {bare: line}) for number, line in lines if says_something([line]))


def _has_quoted_cells(start: str) -> bool:
    """Whether a spreadsheet saved this text: it quotes the lines that need it, and only those."""
    cells = [row for row in csv.reader(io.StringIO(start), delimiter=NO_SEPARATOR) if row]
    if len(start) == BLOCK_CHARS:
        cells = cells[:-1]
    for separator in ",;\t" * ('"' in start):
        csv.writer(saved := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(cells)
        if '"' in saved.getvalue() and "".join(start.split()).startswith("".join(saved.getvalue().split())):
            return True
    return False


def _json_rows(path: str, file: TextIO, names: Collection[str], bare: str | None) -> Iterator[Row]:
    values, unit = _json_values(path, file), "line"
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict) and (inner := rows_in(whole, names)):
        first, unit = list(enumerate(inner, 1)), "row"
    for number, value in itertools.chain(first, values):
        if isinstance(value, str) and bare:
            value = {bare: value}
        if not isinstance(value, dict):
            raise ConfigError(f"{path}, {unit} {number}: a row must be a JSON object, not {str(value)[:40]}")
        for place, fields in enumerate(questions_in(value), 1):
            where = (number, unit) if fields is value else (place, f"{unit} {number}, question")
            yield Row(path, where[0], by_plain_name(fields), unit=where[1], given=fields)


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


def _parquet_rows(path: str, source: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Row(path, number, by_plain_name(fields), unit="row", given=fields)
    except (ArrowException, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet: {error}") from error
