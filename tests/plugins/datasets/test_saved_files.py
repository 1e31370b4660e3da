"""Prompts, traces and catalogs as Excel, pandas and logs save them."""

import csv
import json

import numpy as np
import pandas
import pytest

from inferlab import Chat, ConfigError, DatasetContext, Tokenizer
from inferlab.engine import SetupError, read_catalog
from inferlab.plugins import PromptsDataset, TimedTraceDataset

QUESTIONS = pandas.DataFrame({"prompt": ["Hi, you", 'Say "no"', "Two\nlines"], "answer": ["a", "b", "c"]})
CHAT = [{"role": "system", "content": 'It\'s "so".\n'}, {"role": "user", "content": "Größe, [1 2]?"}]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


@pytest.fixture
def told():
    return []


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), newline="")
        return str(tmp_path / name)

    return write


@pytest.fixture
def read(write, told):
    def read(name, text, **options):
        return PromptsDataset(write(name, text), **options).requests(
            DatasetContext(0, None, note=told.append)
        )

    return read


@pytest.fixture
def arrivals_s(write, tiny_model):
    def arrivals_s(times, **options):
        rows = "".join(f'"{time}",5,1\n' for time in times)
        dataset = TimedTraceDataset(
            write("t.csv", f"timestamp,input_length,output_length\n{rows}"), **options
        )
        return [request.arrival_s for request in dataset.requests(DatasetContext(0, Tokenizer(tiny_model)))]

    return arrivals_s


def prompts(requests):
    return [request.prompt for request in requests]


@pytest.mark.parametrize(
    "text",
    [
        "id,question,type\n1,What is 2+2?,text\n2,And this?,image\n3,Why?,text\n",
        "Title;;\n\nid;question;type\n\nq1;Why;image\n\nq2;How;text\n\nq3;Who;image\n",
        ",question,kind,notes\nq1,Why,query\nq2,How,reply,none\n",
        "id, question, type\nq1, Why, text\nq2, How, image\n",
        "id,question,tags\n1,Why,a;text;b\n2,How,c\n",
        'id,question\n1,"Read this\ntext\naloud"\n2,How\n',
        "question\nWhy?\nquery\nHow?\n",
    ],
)
def test_a_value_that_is_a_usual_name_makes_no_header(read, text):
    with pytest.raises(ConfigError, match=r"no header .*line \d has .*question.*dataset\.column"):
        read("a.csv", text)
    assert len(read("a.csv", text, column="question")) in (2, 3)


@pytest.mark.parametrize(
    "title",
    ["Prompts, March", "My prompts,", "Author:,Ann", "# made by,hand", "Exported,2024-01-01", "sep=,"],
)
def test_a_title_is_no_header(read, title):
    assert prompts(read("a.csv", f"{title}\nid,prompt\n1,a\n")) == ["a"]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("index", [False, True])
def test_a_table_in_a_txt_file_is_a_table(read, separator, index):
    requests = read("a.txt", QUESTIONS.to_csv(sep=separator, index=index, lineterminator="\r\n"))
    assert [[request.prompt, request.reference] for request in requests] == QUESTIONS.to_numpy().tolist()


@pytest.mark.parametrize("text", ["question\tanswer\nWhy?\tSo.\n", "Why?\tSo.\nHow?\tThus.\n"])
def test_a_tabbed_table_with_no_known_header_is_refused(read, text):
    with pytest.raises(ConfigError, match=r"no header .*dataset\.column"):
        read("a.txt", text)


@pytest.mark.parametrize("header", [False, True])
def test_a_column_in_a_txt_file_loses_the_spreadsheets_quotes(read, header):
    text = QUESTIONS.prompt.to_csv(index=False, header=header)
    assert prompts(read("a.txt", text)) == list(QUESTIONS.prompt)


@pytest.mark.parametrize(
    "lines",
    [
        ["Name one: picture, text, sound", "text"],
        ["text, please", "more"],
        ['"To be or not to be"', "Go on"],
        ['"Hi, you"', "Well, then"],
        ['"Hi," she said', '"Bye'],
        ["if x:\treturn", "Go on"],
    ],
)
def test_lines_that_only_resemble_a_table_stay_as_they_are(read, lines):
    assert prompts(read("a.txt", " \n".join(lines))) == lines


@pytest.mark.parametrize(
    ("times", "expected_s"),
    [
        (["15:46.7", "15:51.0", "16:01.4"], [0, 4.3, 14.7]),
        (["15:46,7", "15:51", "45:46,7"], [0, 4.3, 1800]),
        (["59:58.5", "00:01.0", "59:59.5", "00:02.0"], [0, 2.5, 1, 3.5]),
        (["59:58.5", "75:00.0"], [0, 901.5]),
        (["23:59:58", "00:00:01"], [0, 3]),
        (["00:00:01", "23:59:58"], [3, 0]),
        (["01:00:00", "20:00:00", "00:30:00", "23:00:00"], [0, 19 * 3600, 23.5 * 3600, 46 * 3600]),
        (["10:00:02", "10:00:00", "10:00:01.5"], [2, 0, 1.5]),
        (["11:59:58 PM", "12:00:01 AM"], [0, 3]),
        (["0 days 23:59:58", "1 days 00:00:01"], [0, 3]),
        (["23:59:58", "24:00:01"], [0, 3]),
        (["01:59:58 PDT", "01:00:01 PST"], [0, 3]),
        (["01:59:58-07:00", "01:00:01-08:00"], [0, 3]),
        (["2024-03-10 01:59:58 EST", "2024-03-10 03:00:01 EDT"], [0, 3]),
        (["27.10.2024 02:59:58 CEST", "27.10.2024 02:00:01 CET"], [0, 3]),
        (["Oct 27 2024 02:59:58 GMT+0200 (Summer Time)", "Oct 27 2024 02:00:01 GMT+0100"], [0, 3]),
        (["2024-01-31 10:00:00 IST", "2024-01-31 10:00:03 IST"], [0, 3]),
        (["Dec 31 23:59:58", "Jan 1 00:00:01"], [0, 3]),
    ],
)
def test_clock_times_keep_their_gaps(arrivals_s, times, expected_s):
    assert arrivals_s(times) == pytest.approx(expected_s)


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["15:46", "15:51"], "line 2, .*hours and minutes, or minutes and seconds"),
        (["16:00:00", "08:00:00"], "line 3, .*earlier or later than 16:00:00"),
        (["2024-11-03 01:59:58", "2024-11-03 01:00:01"], "line 3, .*clocks are put back"),
        (["01:59:58", "01:00:01"], "line 3, .*clocks are put back"),
        (["10:00:00 UTC", "15:30:03 IST"], "line 3, .*time zone that is not known"),
        (["2024-01-31 10:00:00", "10:00:03"], "line 3, .*do not both say their day"),
        (["2024-01-31 10:00:00", "00:03.5"], "line 3, .*neither a number nor a date"),
        (["1.70016E+12", "1.70016E+12"], "line 2, .*lost its last digits"),
        (["45246.7609490741", "45246.7609953704"], "line 2, .*sec_multiplier=86400"),
    ],
)
def test_times_that_could_mean_two_things_are_refused(arrivals_s, times, cause):
    with pytest.raises(ConfigError, match=cause):
        arrivals_s(times)


def test_a_spreadsheets_days_are_read_once_they_are_named(arrivals_s):
    times = ["45246.7609490741", "45246.7609953704"]
    assert arrivals_s(times, sec_multiplier=86400) == pytest.approx([0, 4], abs=1e-3)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list", "wrapped"])
@pytest.mark.parametrize("index", [[0, 1, 2], [10, 2, 1], ["x", "y", "z"]], ids=str)
def test_each_of_pandas_json_forms_gives_the_rows(read, orient, index):
    frame = QUESTIONS.set_axis(index)
    others = {"list": frame.to_dict("list"), "wrapped": {"tags": ["x"], "data": frame.to_dict("records")}}
    requests = read("a.json", others.get(orient) or frame.to_json(orient=orient))
    assert [[request.prompt, request.reference] for request in requests] == QUESTIONS.to_numpy().tolist()


def test_a_trace_and_a_series_in_pandas_json_are_read(write, read, tiny_model):
    frame = pandas.DataFrame({"timestamp": [0, 1500], "input_length": [7, 9], "output_length": 1})
    requests = TimedTraceDataset(write("t.json", frame.to_json())).requests(
        DatasetContext(0, Tokenizer(tiny_model))
    )
    assert [(request.arrival_s, len(request.prompt)) for request in requests] == [(0, 7), (1.5, 9)]
    assert prompts(read("a.json", QUESTIONS.prompt.to_json())) == list(QUESTIONS.prompt)


@pytest.mark.parametrize(
    "row", [{"question": "q", "choices": ["a", "b"]}, {"question": "q", "answers": [{"text": "a"}]}]
)
def test_a_list_in_a_files_only_row_is_not_its_rows(read, row):
    with pytest.raises(ConfigError, match="the row has only question"):
        read("a.jsonl", row)


def squad(*questions):
    return {
        "version": "v2.0",
        "data": [{"title": "Hull", "paragraphs": [{"context": "A port.", "qas": questions}]}],
    }


@pytest.mark.parametrize("reference_column", ["answers", "answers.text"])
def test_squad_is_read_as_published_and_as_the_hub_has_it(read, told, reference_column):
    answers = [{"text": text, "answer_start": 2} for text in ("port", "A port", "port")]
    nested = squad(
        {"id": "x", "question": "Who?", "answers": [], "is_impossible": True},
        {"id": "y", "question": "What?", "answers": answers, "is_impossible": False},
    )
    flat = {"id": "y", "context": "A port.", "question": "What?", "answers": {"text": ["port", "A port"]}}
    for whole in (nested, flat):
        [request] = read("a.json", whole, reference_column=reference_column)
        assert (request.id, request.prompt) == ("y", "A port.\n\nWhat?")
        assert request.references == ["port", "A port"]
    assert told == ["1 row, from row 1, question 1 on: left out, as the question has no answer"]
    assert prompts(read("a.json", nested, template="{title}: {question}")) == ["Hull: Who?", "Hull: What?"]


@pytest.mark.parametrize("name", ["messages", "prompt"])
@pytest.mark.parametrize("through_parquet", [False, True])
def test_lists_in_a_csv_are_read_as_pandas_prints_them(read, tmp_path, name, through_parquet):
    frame = pandas.DataFrame([{name: CHAT, "tools": [TOOL], "gold": {"text": ["x", "y's"], "start": [1, 2]}}])
    if through_parquet:  # its lists come back as NumPy's, which print with no commas
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pandas.read_parquet(tmp_path / "a.parquet")
    [request] = read("a.csv", frame.to_csv(), reference_column="gold.text")
    assert (request.prompt, request.references) == (Chat(CHAT, [TOOL]), ["x", "y's"])


@pytest.mark.parametrize("cell", ["[{'role': 'user'", "[open('x')]", str(np.array(["a"] * 2000)), "[" * 9999])
def test_a_cell_that_is_no_whole_list_is_refused(read, cell):
    with pytest.raises(ConfigError, match="line 2, field 'messages': it is neither JSON"):
        read("a.csv", pandas.DataFrame({"messages": [cell]}).to_csv())


def test_an_id_with_a_point_is_still_the_id_and_a_gap_is_none(read):
    rows = [{"id": id_, "prompt": "a", "max_tokens": np.nan} for id_ in (101.0, np.nan, 1.5)]
    assert [request.id for request in read("a.json", rows)] == [101, 1, "1.5"]


@pytest.mark.parametrize(
    ("outer", "column"),
    [("params", None), ("params", "params.messages"), ("body", "body.messages"), ("log", "log.messages")],
)
@pytest.mark.parametrize("form", ["json", "csv"])
def test_what_stands_beside_a_nested_prompt_is_sent(read, outer, column, form):
    inner = {
        "id": "inner",
        "system": CHAT[0]["content"],
        "messages": CHAT[1:],
        "tools": [TOOL],
        "max_tokens": 9,
    }
    rows = [{"id": "outer", outer: inner}]
    text = rows if form == "json" else pandas.json_normalize(rows).to_csv()
    [request] = read(f"a.{form}", text, column=column)
    assert (request.prompt, request.output_len, request.id) == (Chat(CHAT, [TOOL]), 9, "outer")


ITEMS = pandas.Series([" red", "red wine, dry", '5" nail', "Grüße"], name="label")
CATALOGS = {
    "header.csv": ITEMS.to_csv(index=False),
    "index.csv": ITEMS.to_csv(),
    "bare.csv": ITEMS.to_csv(index=False, header=False),
    "words.csv": "\ufeff" + ITEMS.rename("Product Name").to_csv(index=False, sep=";", lineterminator="\r\n"),
    "title.csv": "My list;\n;\n" + ITEMS.to_frame().assign(**{"": ""}).to_csv(index=False, sep=";"),
    "copied.csv": f"```csv\n# Made: today\nsep=,\n{ITEMS.to_csv(index=False)}```\n",
    "excel.txt": ITEMS.to_csv(index=False, header=False, lineterminator="\r\n"),
    "tabs.txt": ITEMS.to_csv(index=False, header=False, sep="\t"),
    "all.txt": ITEMS.to_csv(index=False, header=False, quoting=csv.QUOTE_ALL),
    "frame.json": ITEMS.to_frame().to_json(),
    "records.jsonl": ITEMS.to_frame().to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("name", CATALOGS)
def test_a_column_is_a_catalog(write, name):
    assert read_catalog(write(name, CATALOGS[name])) == list(ITEMS)


@pytest.mark.parametrize("items", [['"Heroes"', "Low"], ['"Weird Al" Yankovic', "Cher"], ['"a, b"', "c, d"]])
def test_quotes_that_no_spreadsheet_wrote_stay_in_an_item(write, items):
    assert read_catalog(write("a.txt", "\n".join(items))) == items


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id;label\n1;yes\n", "line 1 .*which cells"),
        ("a.csv", "Rome\nParis, France\n", "line 2 .*which cells"),
        ("a.txt", "1\tyes\n2\tno\n", "which cells"),
        ("a.csv", "colour\nRed\nDark Blue\n", "'colour' could be a header or an item"),
        ("a.csv", "SKU\nA-1\nA-2\n", "'SKU' could be a header or an item"),
        ("a.csv", "text\nimage\naudio\n", "'text' could be a header or an item"),
        ("a.csv", "Business class\nEconomy\n", "'Business class' could be a header or an item"),
    ],
)
def test_a_catalog_whose_items_are_in_doubt_is_refused(write, name, text, cause):
    with pytest.raises(SetupError, match=cause):
        read_catalog(write(name, text))


def test_the_index_that_pandas_saves_is_no_answer(read):
    assert [request.reference for request in read("q.csv", QUESTIONS[["prompt"]].to_csv())] == [None] * 3


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("prompt, expected answer\nWhy?, So\nWho?, Me\n", {}),
        ("question\tanswer\r\nWhy?\tSo\r\nWho?\t\r\n", {"column": "question"}),
    ],
)
def test_a_table_in_a_text_file_may_have_spaces_and_gaps(read, text, options):
    assert [request.prompt for request in read("q.txt", text, **options)] == ["Why?", "Who?"]


def test_its_answers_are_not_sent_where_the_last_is_missing(read):
    with pytest.raises(ConfigError, match=r"dataset\.column"):
        read("q.txt", "question\tanswer\r\nWhy?\tSo\r\nWho?\t\r\n")


def test_dates_with_no_year_have_a_leap_day_only_if_they_show_it(arrivals_s):
    assert arrivals_s(["Feb 28 23:59:58", "Mar  1 00:00:01"]) == [0, 3]
    assert arrivals_s(["Feb 28 23:59:58", "Feb 29 00:00:01", "Mar  1 00:00:01"]) == [0, 3, 86_403]
