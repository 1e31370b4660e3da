"""A new metric is one file outside the project: docs/example_plugin's stalls.py, and nothing else of it."""

import json
import shutil
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import ClassVar

import pytest

import inferlab
from inferlab import ConfigError, Finding, MetricSpec
from inferlab.cli import main, run
from inferlab.measure.metering import automatic_metrics
from support.scripted_server import ScriptedServer, stream, text
from support.sweeps import ROOT, read_results


@pytest.fixture
def server():
    """It pauses for half a second after as many of an answer's five tokens as the request says."""

    async def script(request, body):
        pauses_s = [0.5 if place < body.get("pauses", 0) else 0.01 for place in range(4)]
        pieces = [piece for pause_s in pauses_s for piece in (text("a"), pause_s)]
        return await stream(request, *pieces, text("a", "length"), b"data: [DONE]\n\n")

    with ScriptedServer(script=script, virtual_time=True) as running:
        yield running


@pytest.fixture
def site(monkeypatch):
    (info := Path("site/stalls-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: stalls\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[inferlab]\nstalls = stalls\n")
    shutil.copy(ROOT / "docs/example_plugin/inferlab_example/stalls.py", "site")
    monkeypatch.syspath_prepend(Path("site").resolve())
    yield Path("site")
    sys.modules.pop("stalls", None)


def test_its_unit_direction_and_check_hold_everywhere_and_outlast_the_plugin(remote, site, capsys):
    cases = ", ".join(f"p{n}: {{request.extra_body: {{pauses: {n}}}}}" for n in (0, 1, 3))
    Path("experiments").mkdir()
    Path("experiments/pauses.yaml").write_text(f"cases: {{{cases}}}\nbaseline: {{case: p0}}\nrepeats: 2")
    sweep = [*remote, "dataset.output_len=5", "+experiment=pauses", "pick.lowest=stalls"]
    assert run(sweep) == 2
    assert "Add +metric=stalls" in capsys.readouterr().err
    assert run([*sweep, "+metric=stalls"]) == 0
    assert "Pick case=p0: of the 2 valid points" in capsys.readouterr().out
    assert read_results("out")[0]["specs"]["stalls"]["unit"] == "per answer"

    def shown():
        table = inferlab.load_results("out")[["stalls", "verdict", "reasons", "warnings", "picked"]]
        assert main(["report", "out"]) == 0
        capsys.readouterr()
        assert main(["compare", "out", "--fail-if-worse", "stalls=10", "--format", "json"]) == 1
        rows = json.loads(capsys.readouterr().out)["pairs"][0]["metrics"]
        judgement = next(row["judgement"] for row in rows if row["metric"] == "stalls")
        texts = [Path("out", name).read_text() for name in ("summary.md", "report.html")]
        return table.values.tolist(), judgement, *texts

    table, judgement, summary, report = installed = shown()
    assert table == [
        [0, "valid", "", "", True],
        [1, "valid", "", "stalled", False],
        [3, "invalid", "stalled", "", False],
    ]
    assert judgement == "worse"
    assert "the lowest number of stalls, 0 per answer" in summary
    assert "| stalls |" in summary and "valid, but stalled" in summary and "invalid: stalled" in summary
    assert "Number of stalls (per answer)" in report

    shutil.rmtree(site)
    assert main(["plugins"]) == 0
    assert "metric=stalls" not in capsys.readouterr().out
    assert shown() == installed


@pytest.mark.parametrize("option", ["metric_specs", "check_run", "suits_load"])
def test_an_option_that_is_called_like_a_new_member_stays_an_option(remote, monkeypatch, option):
    members = {"measure": lambda self, run: {"own_ms": getattr(self, option)}}
    plugin = make_dataclass("Own", [(option, int, 3)], namespace=members, frozen=True)
    monkeypatch.setattr("inferlab.plugins.Goodput", plugin)
    assert automatic_metrics({"own": plugin}) == {}
    assert run([*remote, f"metric.goodput.{option}=4"]) == 0
    (result,) = read_results("out")
    assert (result["metrics"]["own_ms"], result["specs"]["own_ms"]["better"]) == (4, "lower")
    assert "metric_failed" not in str(result["verdict"])


@dataclass(frozen=True)
class Unasked:
    metric_specs: ClassVar = [MetricSpec("unasked")]

    def suits_load(self, requests):
        return True

    def measure(self, run):
        return {"unasked": 1}


def refuse(*arguments):
    raise ConfigError("no")


@pytest.mark.parametrize(
    ("members", "joins", "warns"),
    [
        ({}, True, False),
        ({"__init__": refuse}, False, False),
        ({"suits_load": refuse}, False, False),
        ({"expected_names": refuse}, False, False),
        ({"watch": refuse}, False, True),
        ({"check_run": lambda self, run, values: [Finding("odd", "it is", "fatal")]}, True, True),
    ],
)
def test_a_broken_metric_that_nobody_chose_stops_no_run(remote, monkeypatch, members, joins, warns):
    monkeypatch.setattr("inferlab.plugins.Goodput", type("Broken", (Unasked,), members))
    assert run(remote) == 0
    (result,) = read_results("out")
    assert ("unasked" in result["metrics"], "metric_failed" in str(result["verdict"])) == (joins, warns)
    assert "mean_e2el_ms" in result["metrics"]
