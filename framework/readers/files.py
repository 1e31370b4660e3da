"""Opens a text, table, JSON or Parquet file, and reads it piece by piece so that its size does not matter."""

import csv
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TextIO

import orjson

Format = Literal["text", "table", "json", "jsonl", "parquet"]

FORMATS: dict[str, Format] = {
    ".csv": "table",
    ".tsv": "table",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
NOT_TEXT = "it is not UTF-8 text. Save it as UTF-8 text or CSV; if it is gzipped, name it *.gz"
NO_SEPARATOR = "\0"  # with one column nothing separates, and a comma is part of the value
BLOCK_CHARS = 2**16
LONGEST_CELL = 2**31 - 1
LINE = re.compile(r".*\n|.+")
STARTS_WITH_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class ReadError(ValueError):
    """Why a file cannot be read, with the line if there is one. The caller adds the file's name."""


@contextmanager
def open_file(
    path: str | os.PathLike[str], *, whole: bool = False, newline: str | None = None
) -> Iterator["File"]:
    """Whatever goes wrong while it is read is a ReadError. With `whole`, `File.start` is all of its text.

    `newline` is that of `open`.
    """
    source = Path(path).expanduser()
    name = source.name.lower()
    decode: Any = partial(gzip.open, mode="rt") if name.endswith(".gz") else io.TextIOWrapper
    csv.field_size_limit(LONGEST_CELL)
    try:
        with source.open("rb") as raw, decode(raw, encoding="utf-8-sig", newline=newline) as text:
            if raw.peek().startswith(b"PAR1") and not name.endswith(".txt"):
                yield File(source, "parquet", "", text)
                return
            start = text.read(None if whole else BLOCK_CHARS)
            if "\0" in start:
                raise ReadError(NOT_TEXT)
            by_content: Format = "json" if STARTS_WITH_OBJECT.match(start) else "text"
            yield File(source, FORMATS.get(Path(name.removesuffix(".gz")).suffix, by_content), start, text)
    except UnicodeDecodeError as error:
        raise ReadError(NOT_TEXT) from error
    except (OSError, EOFError, zlib.error) as error:
        raise ReadError(getattr(error, "strerror", None) or error) from error


@dataclass(frozen=True)
class File:
    """An open file, which can be read once, by one of its methods."""

    path: Path
    format: Format
    start: str  # the text that was read ahead, to tell how the file is laid out
    rest: TextIO

    @property
    def first_lines(self) -> list[str]:
        """Those of `start`, less a last one that may have been cut short."""
        lines: list[str] = LINE.findall(self.start)
        return lines[:-1] if len(self.start) == BLOCK_CHARS else lines

    def lines(self) -> Iterator[str]:
        return itertools.chain(io.StringIO(self.start + self.rest.readline()), self.rest)

    def texts(self, *, may_all_be_quoted: bool = False) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number, and without the quotes that a spreadsheet added."""
        lines: Iterable[tuple[int, str]]
        if '"' in self.start and self._is_saved_column(may_all_be_quoted):
            lines = ((number, "".join(cells)) for number, cells in csv_rows(self.lines(), NO_SEPARATOR))
        else:
            lines = enumerate(self.lines(), 1)
        # A space at a line's end cannot be seen, and would be a token.
        return ((number, text) for number, line in lines if (text := line.rstrip()))

    def json_document(self) -> Any:
        """The file's one value. This is faster than `json_values`, but holds all in memory."""
        try:
            return orjson.loads(self.start + self.rest.read())
        except orjson.JSONDecodeError as error:
            raise ReadError(f"line {error.lineno} is not JSON: {error.msg}") from error

    def json_values(self, *, unpack_list: bool = False) -> Iterator[tuple[int, Any]]:
        """The values that follow each other, or with `unpack_list` those in a list, each with its line.

        Python's own decoder reads each. ijson gives no lines, refuses the NaN that Python writes for a gap,
        and silently turns half a surrogate pair into a question mark.
        """
        decoder, text, position, line = json.JSONDecoder(), self.start, 0, 1
        in_list = False

        def move_to(place: int) -> None:
            nonlocal position, line
            position, line = place, line + text.count("\n", position, place)

        def read_more() -> bool:
            nonlocal text, position
            if more := self.rest.read(max(BLOCK_CHARS, len(text) - position)):
                text, position = text[position:] + more, 0
            return bool(more)

        while True:
            move_to(BETWEEN_VALUES.match(text, position).end())  # type: ignore[union-attr]
            if position == len(text):
                if not read_more():
                    break
            elif text[position] == ("]" if in_list else "[") and (in_list or unpack_list):
                in_list = unpack_list = not in_list
                move_to(position + 1)
            else:
                try:
                    value, end = decoder.raw_decode(text, position)
                except json.JSONDecodeError as error:
                    is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                    if is_cut and read_more():
                        continue
                    below = text[position : error.pos].count("\n")
                    within = f", in the value that starts on line {line}" if below else ""
                    raise ReadError(f"line {line + below} is not JSON: {error.msg}{within}") from error
                except (ValueError, RecursionError) as error:
                    raise ReadError(f"line {line} is not JSON: {error}") from error
                unpack_list = False
                yield line, value
                move_to(end)
        if in_list:
            raise ReadError(f"on line {line}, the file ends before its list does")

    def parquet_rows(self) -> Iterator[dict[str, Any]]:
        from pyarrow import ArrowException, parquet

        try:
            with parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size=256, use_threads=False):
                    yield from batch.to_pylist()
        except (ArrowException, ValueError) as error:
            raise ReadError(f"it is not valid Parquet: {error}") from error

    def _is_saved_column(self, may_all_be_quoted: bool) -> bool:
        """Whether a spreadsheet saved this text. If so, saving its cells again gives the same text."""
        rows = [row for row in csv.reader(self.first_lines, delimiter=NO_SEPARATOR) if row]
        if len(self.start) == BLOCK_CHARS:
            rows = rows[:-1]  # a cell of several lines may have been cut short
        ways: list[dict[str, Any]] = [{"delimiter": separator} for separator in ",;\t"]
        for way in [*ways, {"quoting": csv.QUOTE_ALL}] if may_all_be_quoted else ways:
            csv.writer(saved := io.StringIO(), **way).writerows(rows)
            words = saved.getvalue().split()
            if '"' in saved.getvalue() and words == self.start.split()[: len(words)]:
                return True
        return False


def csv_rows(
    lines: Iterable[str], separator: str, *, first_line: int = 1, skip_spaces: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ReadError(f"line {line} is not a CSV row: {error}") from error
