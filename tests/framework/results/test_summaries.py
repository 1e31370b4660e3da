import csv
import json
import resource
from html.parser import HTMLParser

import pytest

import inferlab
from inferlab.cli import main
from inferlab.results.charts.drawing import MARK, Chart
from inferlab.results.charts.sections import Charts
from inferlab.results.folder import read_sweep
from inferlab.results.table import summarize
from support.sweeps import write_sweep


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_speed_up_is_over_the_baseline_at_the_same_other_values(tmp_path):
    latencies = {(4, True): 100, (4, False): 80, (60, True): 900, (60, False): 300}
    points = [({"a.width": w, "a.text": text}, {"mean_e2el_ms": [ms]}) for (w, text), ms in latencies.items()]
    table = summarize(read_sweep(write_sweep(tmp_path, points, baseline={"a.text": True})))
    assert [table.header, *table.rows] == [
        ["width", "text", "mean_e2el_ms", "speed-up", "verdict"],
        ["4", "true", "100", "baseline", "valid"],
        ["4", "false", "80", "1.25x", "valid"],
        ["60", "true", "900", "baseline", "valid"],
        ["60", "false", "300", "3.00x", "valid"],
    ]
    assert inferlab.load_results(tmp_path)["speedup"].tolist() == [1, 1.25, 1, 3]


def test_a_full_disk_leaves_the_old_charts(tmp_path):
    Charts(Chart("Old", MARK), []).save(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"trade-off\.svg"):
            Charts(Chart("New", MARK * 100), []).save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"trade-off.svg": MARK}


def test_repeats_show_their_interval(tmp_path):
    write_sweep(tmp_path, [({}, {"mean_e2el_ms": [9.0, 10.0, 11.0]})])
    assert summarize(read_sweep(tmp_path)).rows == [["10.0 ±2.5", "valid"]]  # 4.303 / sqrt(3)


def test_users_text_stays_text(tmp_path, capsys):
    script, formula, other = "<script>alert(1)</script>", "=1+1", "$\\x$ [red]|\x1b[2J"
    points = [({"name": name}, {"mean_e2el_ms": [1.0], "<b>": [-2.0]}) for name in (script, formula, other)]
    write_sweep(tmp_path, points, reasons=[{"code": "errors", "message": f"HTTP 500: {script}"}])
    assert main(["report", str(tmp_path)]) == 0

    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert f"HTTP 500: {script}" in page.text
    with (tmp_path / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [script, "'=1+1", other]
    assert rows[0]["<b>"] == "-2.0"
    markdown = (tmp_path / "summary.md").read_text()
    assert "<script>" not in markdown
    assert "\\[red\\]\\|" in markdown
    assert "[red]|?[2J" in capsys.readouterr().out


@pytest.mark.parametrize("unmeasured", ["p0", "p*"])
def test_the_report_shows_points_that_have_no_result(tmp_path, unmeasured):
    write_sweep(tmp_path, [({"width": width}, {"mean_e2el_ms": [1.0]}) for width in (1, 2, 3)])
    for result in tmp_path.glob(f"{unmeasured}/0/result.json"):
        result.unlink()
    (tmp_path / "p0/0/failure.json").write_text('{"config": {}, "cause": "it broke"}')
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert "it broke (width=1)" in page.text
    assert ("svg" in page.tags, "2 not run" in page.text) == (unmeasured == "p0", unmeasured == "p*")


def test_the_report_is_one_file_with_few_charts_however_many_points(tmp_path):
    metrics = {"mean_e2el_ms": [5.0, 6.0], "output_throughput": [7.0, 8.0]}
    write_sweep(tmp_path, [({"width": n % 20, "seed": n // 20}, metrics) for n in range(200)])
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert page.tags.count("tr") == 201
    assert page.tags.index("svg") < page.tags.index("table")
    assert page.tags.count("svg") == 1 + 2 + 2 + 2 + 10  # trade-off, metrics, time, distributions, timelines
    assert len(list(tmp_path.glob("charts/*.svg"))) == page.tags.count("svg")
    assert all(link.startswith("#") for link in page.links)


def test_the_report_draws_latency_by_turn_where_there_are_turns(tmp_path):
    write_sweep(tmp_path, [({}, {"mean_e2el_ms": [1.0]})])
    path = tmp_path / "p0/0/requests.jsonl"
    path.write_text(
        "\n".join(
            json.dumps(json.loads(path.read_text().splitlines()[0]) | {"turn": turn}) for turn in range(3)
        )
    )
    assert main(["report", str(tmp_path)]) == 0
    assert "Time to first token, by turn" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("repeats", "outcome"), [([1, 1], "same"), ([1, None], "undecided"), ([1, 0, None], "differs")]
)
def test_a_judgement_is_the_worst_of_its_repeats(tmp_path, repeats, outcome):
    specs = {"specs": {"alike": {"name": "alike", "outcomes": ["differs", "same"]}}}
    write_sweep(tmp_path, [({}, {"alike": [1] * len(repeats)}, specs)])
    for repeat, value in enumerate(repeats):
        path = tmp_path / "p0" / str(repeat) / "result.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"metrics": {} if value is None else {"alike": value}})
        )
    assert summarize(read_sweep(tmp_path)).rows == [[outcome, "valid"]]
