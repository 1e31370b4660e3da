"""Reads the rows of a text, CSV, JSON or JSON Lines file, gzipped or not, each with its line number."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from inferlab import ConfigError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Row:
    path: str
    line: int
    fields: dict[str, Any]  # by `plain` name
    separator: str | None = None  # of a CSV file

    def get(self, name: str) -> Any:
        """A field's value; None if it is missing or blank."""
        value = self.fields.get(plain(name))
        return None if isinstance(value, str) and not value.strip() else value

    def error(self, field: str, reason: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {self.line}, field '{field}': {reason}")


def read_rows(path: str, names: Collection[str], hint: str, *, bare: str | None = None) -> Iterator[Row]:
    """The rows of a file whose header holds one of `names`; `hint` says what to do if it does not.

    With `bare`, a line of plain text or a JSON string is a row too, with that one field.
    """
    text = _read_text(path)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return _json_rows(path, text, bare)
    if suffix in TABLE_SUFFIXES or bare is None:
        return _table_rows(path, text, names, hint)
    lines = enumerate(text.split("\n"), 1)
    return (Row(path, number, {bare: line}) for number, line in lines if line.strip())


@lru_cache(maxsize=1024)  # every row asks for the same few
def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _read_text(path: str) -> str:
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    try:
        with opener(Path(path).expanduser(), "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8; if gzipped, name it *.gz.") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"dataset.path: cannot read {path}: {cause}") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def _json_rows(path: str, text: str, bare: str | None) -> Iterator[Row]:
    """The values of one array, or values that simply follow each other, as in JSON Lines."""
    decoder = json.JSONDecoder()
    text = text.rstrip()
    in_array = text.lstrip().startswith("[")
    position = text.index("[") + 1 if in_array else 0
    end = len(text) - (in_array and text.endswith("]"))
    line, counted = 1, 0
    while (position := BETWEEN_VALUES.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {line}: this is not JSON: {error}") from error
        if isinstance(value, str) and bare:
            value = {bare: value}
        if not isinstance(value, dict):
            raise ConfigError(f"{path}, line {line}: a row must be a JSON object, not {str(value)[:40]}")
        yield Row(path, line, {plain(name): field for name, field in value.items()})
    if in_array and end == len(text):
        raise ConfigError(f"{path}, line {line}: the file ends before its list does")


def _table_rows(path: str, text: str, names: Collection[str], hint: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    header_line, separator, header = _find_header(path, lines, names, hint)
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
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield Row(path, line, dict(zip(header, cells, strict=False)), separator)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: this is not a CSV row: {error}") from error


def _find_header(
    path: str, lines: Iterator[str], names: Collection[str], hint: str
) -> tuple[int, str, list[str]]:
    """Read past any title, to the first line with a wanted name: its number, separator and names."""
    wanted = set(map(plain, names))
    for number, line in enumerate(itertools.islice(lines, HEADER_WITHIN_LINES), 1):
        for separator in SEPARATORS:
            header = [
                plain(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if wanted.intersection(header):
                # With one column nothing separates, and a comma is part of the value.
                return number, separator if len(header) > 1 else "\0", header
    raise ConfigError(f"{path} has no header with a column named {' or '.join(names)}. {hint}")
