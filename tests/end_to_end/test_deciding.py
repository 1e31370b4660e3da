"""From a file with references to the pick, in every place that shows it."""

import asyncio
import json
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

import inferlab
from inferlab.cli import main, run
from inferlab.load.plan import STARTING, Tally
from inferlab.results import progress
from support.scripted_server import ScriptedServer, usage
from support.sweeps import ROOT, mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")

PROMPTS = 40


async def search(request, body):
    """Prompt N's right answer is beam N % 8. With `flaw`, the first so many prompts get other answers."""
    number, width = int(body["prompt"].split()[-1]), body.get("n", 1)
    await asyncio.sleep(0.1 * width)
    texts = [f" Answer {number}" if beam == number % 8 else f" miss {beam}" for beam in range(width)]
    texts = [f" flaw {beam}" for beam in range(width)] if number < body.get("flaw", 0) else texts
    choices = [{"text": text, "score": -n, "finish_reason": "stop"} for n, text in enumerate(texts)]
    return web.json_response({"choices": choices, "usage": usage(2, 2 * width)})


@pytest.fixture
def server():
    with ScriptedServer(script=search, virtual_time=True) as server:
        yield server


@pytest.fixture
def common(server):
    rows = ({"prompt": f"question {n}", "gold": f"answer {n}"} for n in range(PROMPTS))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [
        *("engine=remote", f"engine.url={server.url}", "dataset=prompts", "dataset.path=rows.jsonl"),
        *("request.stream=false", "load.warmups=0", "output_dir=out", "tracking.uri=null"),
    ]


JUDGED = ["+metric=quality", "dataset.reference_column=gold"]


def test_a_sweep_picks_the_cheapest_width_that_is_good_enough(common, capsys):
    uri, began_ms = f"sqlite:///{Path.cwd()}/mlflow.db", time.time() * 1000
    sweep = [*common, *JUDGED, "request.beam_width=2,4,8", "repeats=2", "metric.cost.usd_per_hour=3.6"]
    assert run(sweep) == 0
    ended_ms = time.time() * 1000
    capsys.readouterr()
    pick = ["pick.lowest=usd_per_1k_requests", "pick.at_least.recall_at_10=0.5", f"tracking.uri={uri}"]
    assert run([*sweep, *pick]) == 0

    sentence = capsys.readouterr().out.strip().splitlines()[0]
    assert sentence.startswith("Pick request.beam_width=4: of the 2 valid points")
    assert "50% below the runner-up (request.beam_width=8), and the data can tell them apart" in sentence
    table = inferlab.load_results("out")
    assert table["picked"].tolist() == [False, True, False]
    assert table["recall_at_10"].tolist() == [0.25, 0.5, 1]
    assert table["recall_at_10_ci95"][1] == pytest.approx(0.15, abs=0.01)  # the repeats are all alike
    assert table["usd_per_1k_requests"].tolist() == pytest.approx([0.05, 0.1, 0.2], rel=0.02)
    header = Path("out/summary.md").read_text().splitlines()[2]
    assert header.index("request_throughput") < header.index("output_throughput")
    assert header.index("usd_per_1k") < header.index("usd_per_million")

    parent, children = mlflow_runs(uri, "out")
    assert (parent.data.tags["pick"], parent.data.metrics) == (sentence, {"invalid_points": 0})
    assert parent.data.tags["mlflow.note.content"].startswith("Pick request.beam_width=4")
    assert len(children) == 3
    assert all(began_ms <= c.info.start_time < c.info.end_time <= ended_ms for c in children)
    assert run([*sweep, f"tracking.uri={uri}"]) == 0
    assert not {"pick", "mlflow.note.content"} & mlflow_runs(uri, "out")[0].data.tags.keys()


def test_without_references_points_are_judged_by_agreement_with_the_baseline(common):
    flaws = ["request.extra_body.flaw=0,4,20", "baseline={request.extra_body.flaw:0}"]
    pick = ["pick.lowest=mean_e2el_ms", "pick.at_most.agreement=0.6"]
    assert run([*common, "+metric=quality", "dataset.shuffle=true", *flaws, *pick]) == 0
    table = inferlab.load_results("out")
    assert (table["agreement"].tolist(), table["picked"].tolist()) == ([1, 0.9, 0.5], [False, False, True])
    assert inferlab.load_results(Path("out", table["point"][1]))["agreement"].tolist() == [0.9]


def test_compare_gates_quality_by_its_prompts_with_one_repeat(common, capsys):
    flaws = ["request.extra_body.flaw=0,2,20", "baseline={request.extra_body.flaw:0}"]
    assert run([*common, *JUDGED, "request.beam_width=8", *flaws]) == 0
    capsys.readouterr()
    assert main(["compare", "out", "--fail-if-worse", "recall_at_10=10%", "--format", "json"]) == 1
    found = json.loads(capsys.readouterr().out)
    slight, grave = ({each["metric"]: each for each in pair["metrics"]} for pair in found["pairs"])
    assert (slight["recall_at_10"]["ratio"], slight["recall_at_10"]["judgement"]) == (
        0.95,
        "no detectable difference",
    )
    assert (grave["recall_at_10"]["over"], grave["recall_at_10"]["judgement"]) == ("prompts", "worse")
    assert grave["mean_e2el_ms"]["interval"] is None
    low, high = grave["recall_at_10"]["interval"]
    [reason] = found["gate"]["reasons"]
    assert f"flaw=20: recall_at_10 is 0.50x ({low:.2f} to {high:.2f})" in reason

    assert main(["compare", "out", "--fail-if-worse", "recall_at_10=45", "--format", "markdown"]) == 0
    markdown = capsys.readouterr().out
    assert markdown.startswith("**Gate: passed**")
    assert "| recall_at_10 | 1 | 0.500 | 0.50x (" in markdown
    assert main(["compare", "out", "--fail-if-worse", "10"]) == 1  # the table's quality is gated too


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["pick.lowest=mean_e2e_ms"],
            "no point will have the metric mean_e2e_ms. Did you mean mean_e2el_ms?",
        ),
        (["pick.lowest=mean_ttft_ms"], "It needs a stream"),
        (["pick.highest=recall_at_10"], "Add +metric=quality"),
        (["pick.lowest=usd_per_1k_requests"], "Add +metric=cost"),
        ([*JUDGED, "pick.highest=recall_at_20"], "metric.quality.k"),
        ([*JUDGED, "pick.highest=agreement"], "a baseline"),
        (["pick.at_most.mean_e2el_ms=5"], "nothing to minimize"),
        (["pick.lowest=failed", "pick.highest=completed"], "set one of them to null"),
        (["+metric=quality"], "nothing to hold the answers against"),
        (["+metric=quality", "dataset.path=some.jsonl"], "the row with id 1 has no reference"),
        ([*JUDGED, "request.detokenize=false"], "needs request.detokenize=true"),
        (["engine=builtin"], "Add engine=remote"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_before_any_load(
    server, common, overrides, message, capsys
):
    Path("some.jsonl").write_text('{"prompt": "a", "answer": "b"}\n{"prompt": "c"}')
    assert run([*common, *overrides]) == 2
    assert message in capsys.readouterr().err
    assert (server.bodies, Path("out").exists()) == ([], False)


def test_the_built_in_metrics_foresee_every_figure_that_they_give(common):
    metrics = ["metric=[latency,throughput,sessions,resources,server,quality]", "metric.goodput.e2el_ms=500"]
    assert run([*common, *metrics, "dataset.reference_column=gold", "metric.cost.usd_per_hour=1"]) == 0
    limits = [f"pick.at_least.{name}=0" for name in read_results("out")[0]["metrics"]]
    again = [*common, *metrics, "dataset.reference_column=gold", "metric.cost.usd_per_hour=1"]
    assert run([*again, "pick.lowest=failed", *limits]) == 0
    assert inferlab.load_results("out")["picked"].tolist() == [True]


def test_piped_progress_is_a_line_now_and_then(monkeypatch, capsys):
    now_s = 100
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now_s))
    with progress.load_progress("width=4", None) as advance:
        tallies = {100: STARTING, 105: Tally(), 110: Tally(5, 5, 0, 1), 125: Tally(20, 18, 2, 4.5)}
        for now_s, tally in tallies.items():  # noqa: B007
            advance(tally, 100)
    assert capsys.readouterr().err == "  width=4: 20/100, 2 failed, mean 250 ms, 0:01:20 left\n"


def test_a_flag_points_to_its_key_and_the_version_is_told(capsys):
    with pytest.raises(SystemExit, match="2"):
        run(["--num-prompts", "10", "--request-rate=3", "--random-input-len", "8"])
    said = capsys.readouterr().err
    assert all(
        f"write {key}=VALUE" in said for key in ("dataset.num_prompts", "load.rate", "dataset.input_len")
    )
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"inferlab {project['version']}\n"
