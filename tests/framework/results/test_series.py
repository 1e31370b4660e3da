"""What a plugin saw over time, from its `series` to the result folder and the report."""

import json
import math
from dataclasses import dataclass

import pytest

from inferlab import Series
from inferlab.results import files
from inferlab.results.folder import read_sweep
from inferlab.results.report import write_report
from inferlab.results.table import remarks
from support.measuring import run
from support.scripted_server import ScriptedServer
from support.sweeps import write_sweep

HEAT = [Series("heat", [0, 0.1, 0.2], [20, 30, 25 + replica], "C", replica) for replica in (0, 1)]


@dataclass(frozen=True)
class Thermometer:
    def measure(self, run):
        return {}

    def series(self, run):
        yield Series("heat", [2, 1, 3], [20, 10, math.nan])
        yield Series("unread", [1], [math.nan])
        yield Series("long", range(100_000), [1] * 100_000)


@pytest.fixture
def folder(tmp_path):
    return write_sweep(tmp_path, [({"size": size}, {"mean_e2el_ms": [5, 6]}) for size in (1, 2)])


def test_a_series_is_kept_in_order_finite_and_short():
    with ScriptedServer() as server:
        heat, long = run(server, metrics={"heat": Thermometer()}).series
    assert heat == Series("heat", [1, 2], [10, 20])
    assert len(long.values) <= 1000 < 99_000 < long.times_s[-1]


def test_the_report_draws_the_series_of_the_points_that_have_some(folder):
    files.write_series(folder / "p1" / "0", HEAT)
    write_report(read_sweep(folder))
    (chart,) = (folder / "charts").glob("the-server-*.svg")
    assert chart.name == "the-server-with-size-2.svg"
    assert all(text in chart.read_text() for text in ("Latency (ms)", "Heat (C)", "replica 0", "replica 1"))


@pytest.mark.parametrize("content", ["{", '{"series": [{"title": "a", "times_s": [1], "values": []}]}'])
def test_a_damaged_file_of_series_is_named_and_left_out(folder, content):
    (folder / "p0" / "0" / files.SERIES).write_text(content)
    point = read_sweep(folder).points[0]
    assert point.series(0) == []
    assert "series.json is damaged" in point.damaged[0]


def test_each_slow_point_keeps_its_own_sentence_once(folder):
    for path in folder.glob("*/*/result.json"):
        result, (point, repeat) = json.loads(path.read_text()), path.parts[-3:-1]
        result["verdict"]["notes"] = [{"code": "slow", "message": f"replica {point[1]} held 1{repeat}"}]
        path.write_text(json.dumps(result))
    assert [(remark.kind, remark.text) for remark in remarks(read_sweep(folder))] == [
        ("slow", "replica 0 held 10 (size=1)"),
        ("slow", "replica 1 held 10 (size=2)"),
    ]
