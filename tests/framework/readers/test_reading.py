"""The one reader, on files that are larger than what it reads at a time."""

import gzip
import json
import math
import subprocess
import sys

import pandas
import pytest

from inferlab.engine import SetupError, read_catalog
from inferlab.readers.files import BLOCK_CHARS, ReadError, open_file
from inferlab.readers.tables import read_header, rows_below

ROWS = [{"id": 2**64 - 1 - n, "text": "é, \\ ]" * (n % 50), "share": n / 7} for n in range(2000)]


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        data = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
        return tmp_path / name

    return write


def json_values(path):
    with open_file(path) as file:
        return list(file.json_values(unpack_list=True))


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)), range(1, 2001)),
        ("A.JSON.GZ", json.dumps(ROWS), [1] * 2000),
        ("a.json", json.dumps(ROWS, indent=1), range(2, 10_002, 5)),
    ],
    ids=["lines", "one line", "indented"],
)
def test_json_values_come_whole_and_with_their_lines(write, name, text, lines):
    assert len(text) > 4 * BLOCK_CHARS
    assert json_values(write(name, text)) == list(zip(lines, ROWS, strict=True))


def test_a_gap_and_half_a_character_are_left_for_the_caller_to_judge(write):
    (_, gap), (_, half) = json_values(write("a.json", json.dumps([math.nan, "\ud83d"])))
    assert (math.isnan(gap), half) == (True, "\ud83d")


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ('{"a": oops}\n', "line 30001 is not JSON: Expecting value$"),
        ('{"a": 1\n{"a": 2}\n', "line 30002 is not JSON: .* starts on line 30001"),
        ('{"a": "cut', "line 30001 is not JSON: Unterminated"),
        ("[" * 100_000, "line 30001 is not JSON"),
    ],
    ids=["word", "brace", "cut", "deep"],
)
def test_a_fault_far_into_a_json_file_is_named_by_its_line(write, end, message):
    with pytest.raises(ReadError, match=message):
        json_values(write("a.jsonl", '{"a": 1}\n' * 30_000 + end))


def test_the_rows_of_a_long_table_keep_their_lines(write):
    cells = [f"row {n}\nof two lines" for n in range(10_000)]
    text = "A title\n\n" + pandas.DataFrame({"Text": cells, "n": "1"}).to_csv(index=False, sep=";")
    with open_file(write("a.csv.gz", text)) as file:
        lines = file.lines()
        rows = list(rows_below(read_header(lines, ["text"], ""), lines))
    assert rows == [(4 + 2 * n, {"Text": cell, "n": "1"}) for n, cell in enumerate(cells)]


def test_a_long_column_loses_a_spreadsheets_quotes(write):
    cells = [f'row {n},\n"quoted"' for n in range(10_000)]
    with open_file(write("a.txt", pandas.Series(cells).to_csv(index=False, header=False))) as file:
        assert [text for _, text in file.texts()] == cells


def test_a_line_keeps_its_leading_space_whether_or_not_others_are_quoted(write):
    for text in (" yes \na, b\n", ' yes \n"a, b"\n'):
        with open_file(write("a.txt", text)) as file:
            assert list(file.texts()) == [(1, " yes"), (2, "a, b")]


def test_a_catalog_loses_its_quotes_even_if_the_first_comes_late(write):
    items = [*(f"item {n}" for n in range(20_000)), "red, dry"]
    assert read_catalog(write("a.txt", pandas.Series(items).to_csv(index=False, header=False))) == items


def test_a_catalog_may_be_a_parquet_column(tmp_path):
    pandas.DataFrame({"ids": [[1, 2], [3]]}).to_parquet(tmp_path / "a.parquet")
    assert read_catalog(tmp_path / "a.parquet") == [[1, 2], [3]]


def test_a_catalogs_list_is_never_taken_for_the_tokens_of_one_item(write):
    assert read_catalog(write("a.jsonl", json.dumps(["yes", "no"], indent=1))) == ["yes", "no"]
    with pytest.raises(SetupError, match="line 2 is not JSON"):
        read_catalog(write("a.json", '["yes", "no"]\n["up", "down"]'))


def test_reading_text_imports_no_large_library(write):
    program = (
        "import sys; from inferlab.engine import read_catalog; import inferlab.readers.tables;"
        "read_catalog(sys.argv[1]); print({'torch', 'transformers', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, write("a.csv", "item\nyes\nno\n")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
