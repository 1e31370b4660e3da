"""Finds the rows of a dataset's file, however the tool that saved it has laid them out."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from inferlab import ConfigError
from inferlab.plugins.datasets.rows import Row, by_plain_name
from inferlab.readers.files import File, ReadError, open_file
from inferlab.readers.tables import BLANK, is_table, plain, read_header, rows_below

WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "prompts", "questions", "requests")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".parquet")


def files_at(path: str) -> list[Path]:
    """The file itself, or the files of JSON and Parquet in a folder, without its hidden ones."""
    if not (place := Path(path).expanduser()).is_dir():
        return [place]
    return sorted(f for f in place.iterdir() if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))


def read_rows(path: str, names: Collection[str], hint: str, *, bare: str | None = None) -> Iterator[Row]:
    """The rows of a file whose header holds one of `names`; `hint` says what to do if it does not.

    With `bare`, a line of plain text or a JSON string is a row too, with that one field.
    """
    try:
        with open_file(path) as file:
            if file.format == "parquet":
                yield from (Row.of(path, f"row {n}", row) for n, row in enumerate(file.parquet_rows(), 1))
            elif file.format in ("json", "jsonl"):
                yield from _json_rows(path, file, names, bare)
            elif file.format == "table" or bare is None:
                yield from _table_rows(path, file, names, hint)
            elif is_table(file.first_lines, names):
                hint += f" If each line is a prompt, put `{bare}` above them."
                yield from _table_rows(path, file, names, hint)
            else:
                texts = ((line, text) for line, text in file.texts() if not BLANK.fullmatch(text))
                yield from (Row(path, f"line {line}", {}, {bare: text}) for line, text in texts)
    except ReadError as error:
        raise ConfigError(f"dataset.path: cannot read {path}: {error}") from error


def _table_rows(path: str, file: File, names: Collection[str], hint: str) -> Iterator[Row]:
    lines = file.lines()
    header = read_header(lines, names, hint)
    for line, cells in rows_below(header, lines):
        yield Row.of(path, f"line {line}", cells, header.separator)


def _json_rows(path: str, file: File, names: Collection[str], bare: str | None) -> Iterator[Row]:
    values, unit = file.json_values(unpack_list=True), "line"
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict) and (inner := _rows_in(whole, names)):
        first, unit = list(enumerate(inner, 1)), "row"
    for number, value in itertools.chain(first, values):
        if isinstance(value, str) and bare:
            value = {bare: value}
        if not isinstance(value, dict):
            raise ConfigError(f"{path}, {unit} {number}: a row must be a JSON object, not {str(value)[:40]}")
        for question, fields in enumerate(_questions_in(value), 1):
            within = "" if fields is value else f", question {question}"
            yield Row.of(path, f"{unit} {number}{within}", fields)


def _rows_in(whole: dict[str, Any], names: Collection[str]) -> list[Any] | None:
    """The rows that one object holds, as pandas and many exports save them. None if it is itself a row."""
    wanted = {plain(name) for name in names}
    values, own = list(whole.values()), [key for key in whole if plain(key) in wanted]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if own or _are_numbers(values[0]):  # a column for each name
            return [{name: column[key] for name, column in whole.items()} for key in values[0]]
        if len(values) > 1 and wanted & by_plain_name(values[0]).keys():  # a row for each id
            return values
    if by_plain_name(whole).keys() & {name.partition(".")[0] for name in wanted if "." in name}:
        return None
    if _are_numbers(whole):
        return values
    if own:
        # A single conversation has lists too.
        are_columns = plain(own[0]) != "turns" and all(map(_is_column, values))
        if are_columns and len(set(map(len, values))) == 1:
            return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
        return None
    return _wrapped(whole)


def _questions_in(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each question of one of SQuAD's articles or paragraphs. Any other row stays as it is."""
    for key, inner_key in (("paragraphs", "qas"), ("qas", "question")):
        parts = article.get(key)
        if isinstance(parts, list) and parts and all(isinstance(p, dict) and inner_key in p for p in parts):
            shared = {name: value for name, value in article.items() if name != key}
            for part in parts:
                yield from _questions_in(shared | part)
            return
    if article.get("qas") != []:
        yield article


def _wrapped(whole: dict[str, Any]) -> list[Any] | None:
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if len(whole) > 1:
        lists = [key for key in lists if plain(key) in WRAPPERS]
    if len(lists) != 1:
        return None
    rows: list[Any] = whole[lists[0]]
    columns = whole.get("columns")  # pandas' orient="split"
    if isinstance(columns, list) and all(isinstance(row, list) and len(row) == len(columns) for row in rows):
        return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
    is_a_chat = any(isinstance(row, dict) and row.keys() & {"role", "from"} for row in rows)
    return None if is_a_chat else rows


def _are_numbers(keyed: dict[str, Any]) -> bool:
    """As the keys of pandas' usual index are."""
    return bool(keyed) and all(key.isdecimal() for key in keyed)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(each, dict) for each in value)
