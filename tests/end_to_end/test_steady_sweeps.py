"""Whole sweeps in virtual time: the window, loads that size themselves, capacity and the pick."""

import json
import random
from pathlib import Path

import pandas
import pytest

import inferlab
from inferlab.cli import main, run
from support.scripted_server import ScriptedServer
from support.sweeps import mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")


@pytest.fixture
def server():
    with ScriptedServer(0.02, virtual_time=True) as running:
        yield running


@pytest.fixture
def synthetic(server, tiny_model):
    dataset = ["dataset.input_len=4", "dataset.output_len=1", f"tokenizer={tiny_model}"]
    return [*dataset, "engine=remote", f"engine.url={server.url}", "output_dir=out", "tracking.uri=null"]


def sent(server, *arguments):
    server.bodies.clear()
    assert run(arguments) == 0
    return len(server.bodies)


def stored_files():
    return {file: file.read_bytes() for file in Path("out").glob("*/[0-9]*/*")}


def as_an_earlier_release_stored_it():
    for file in Path("out").glob("*/*/result.json"):
        result = json.loads(file.read_text())
        del result["config"]["load"]["window"], result["inputs"], result["bounds"], result["decision"]
        del result["specs"]
        file.write_text(json.dumps(result))


def test_each_level_is_reached_and_the_result_says_how_it_was_measured(synthetic, capsys):
    assert run([*synthetic, "load.concurrency=1,16"]) == 0
    assert "of the steady state" in capsys.readouterr().out
    table, (_, result) = inferlab.load_results("out"), read_results("out")
    assert table[["completed", "window", "warnings"]].values.tolist() == [
        [32, "steady", ""],
        [128, "steady", ""],
    ]
    assert table["request_throughput"].tolist() == pytest.approx([50, 800])
    assert (result["config"]["dataset"]["num_prompts"], result["config"]["load"]["window"]) == (128, "steady")
    rows = pandas.read_json(f"out/{table['point'][1]}/0/requests.jsonl", lines=True)
    assert rows["in_window"].sum() == table["window_requests"][1] < len(rows)


@pytest.mark.parametrize(
    ("load", "again"),
    [
        (["load.concurrency=4"], 33),
        (["load.concurrency=16"], 129),  # it was measured with 32 prompts
        (["load.concurrency=1"], 0),
        (["load.rate=20"], 0),
        (["load.concurrency=16", "dataset.num_prompts=32"], 0),
        (["load.concurrency=4", "load.window=all"], 0),
    ],
)
def test_a_result_with_no_window_is_kept_where_both_give_the_same_load(synthetic, server, load, again):
    sent(server, *synthetic, *load, "load.window=all", "dataset.num_prompts=32")
    as_an_earlier_release_stored_it()
    before = stored_files()
    assert sent(server, *synthetic, *load) == again
    assert before.items() <= stored_files().items()
    assert sent(server, *synthetic, *load) == 0


def test_both_windows_can_be_swept_and_compare_says_that_they_differ(synthetic, capsys):
    assert run([*synthetic, "load.window=steady,all", "baseline={load.window:all}"]) == 0
    assert inferlab.load_results("out")["window"].tolist() == ["steady", "all"]
    assert main(["compare", "out"]) == 0
    assert "the windows differ: A's is all and B's is steady" in capsys.readouterr().out


def test_rare_slow_answers_keep_every_point_from_a_limit_on_p99(synthetic, server, capsys):
    chance = random.Random(0)
    server.ttft_s = lambda: 0.52 if chance.random() < 0.02 else 0.02
    pick = ["pick.lowest=mean_e2el_ms", "pick.at_most.p99_ttft_ms=100"]
    assert run([*synthetic, *pick, "seed=range(6)", "dataset.num_prompts=32"]) == 0
    table = inferlab.load_results("out")
    assert table["p99_ttft_ms"].min() < 100 and not table["picked"].any()
    assert "No valid point is shown to have p99" in (said := capsys.readouterr().out)
    assert "Raise dataset.num_prompts" in said

    server.ttft_s = 0.02
    assert run([*synthetic, *pick, "output_dir=sized"]) == 0
    assert inferlab.load_results("sized")[["completed", "picked"]].values.tolist() == [[512, True]]


def test_points_that_differ_by_noise_are_a_tie_wherever_the_pick_is_shown(synthetic, server, tracked, uri):
    chance = random.Random(0)
    server.ttft_s = lambda: chance.uniform(0.01, 0.03)
    assert run([*synthetic, *tracked, "pick.lowest=mean_e2el_ms", "seed=0,1"]) == 0
    assert pandas.read_csv("out/summary.csv")["tied"].tolist() == [True, True]
    for name in ("summary.md", "report.html"):
        text = Path("out", name).read_text()
        assert "A tie of seed=" in text and text.count("valid, tied") == 2 and ", picked" not in text
    assert sorted(mlflow_runs(uri, "out")[0].data.tags["pick.tied"].split("; ")) == ["seed=0", "seed=1"]


def test_cost_by_the_hour_needs_capacity_and_a_search_gives_it(synthetic, server, capsys):
    server.itl_s = 0.0
    cost = [*synthetic, "metric.cost.usd_per_hour=2", "pick.lowest=usd_per_1k_requests"]
    assert run([*cost, "load.rate=8", "dataset.input_len=4,8"]) == 0
    assert "Nothing is picked, as cost needs capacity: 2 points all kept up" in capsys.readouterr().out

    async def slow_when_busy(request, body):
        server.ttft_s = 0.02 if server.in_flight <= 2 else 0.2

    server.script = slow_when_busy
    search = ["capacity.limits.mean_e2el_ms=50", "capacity.over=concurrency", "capacity.max_concurrency=4"]
    assert sent(server, *cost, *search, "load.duration_s=1", "output_dir=search")
    assert "Capacity: 2 users sustained" in capsys.readouterr().out
    table = inferlab.load_results("search").set_index("load.concurrency").sort_index()
    assert table[["limits", "picked"]].values.tolist() == [["met", False], ["met", True], ["missed", False]]
    assert sent(server, *cost, *search, "load.duration_s=1", "output_dir=search") == 0
    assert sent(
        server, *cost, *search, "load.duration_s=1", "output_dir=search", "capacity.limits.mean_e2el_ms=60"
    )


@pytest.mark.parametrize(
    ("row", "keys", "again"),
    [
        ({"prompt": "a"}, [], 0),
        ({"messages": [{"role": "user", "content": "a"}]}, [], 1),
        ({"messages": [{"role": "user", "content": "a"}]}, ["client=chat"], 0),
        ({"prompt": "a", "answer": "a"}, ["+metric=quality", "dataset.reference_column=answer"], 1),
    ],
)
def test_what_an_earlier_release_sent_or_marked_otherwise_is_measured_again(remote, server, row, keys, again):
    Path("rows.jsonl").write_text(json.dumps(row))
    sent(server, *remote, *keys, "dataset.path=rows.jsonl")
    as_an_earlier_release_stored_it()
    assert sent(server, *remote, *keys, "dataset.path=rows.jsonl") == again


def test_a_temperature_of_0_that_is_swept_overrules_a_rows_own(remote, server):
    body = {"messages": [{"role": "user", "content": "a"}], "temperature": 0.7}
    Path("batch.jsonl").write_text(json.dumps({"custom_id": "1", "body": body}))
    sent(server, *remote, "dataset.path=batch.jsonl", "request.temperature=0,1")
    assert [body["temperature"] for body in server.bodies] == [0, 1]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["capacity.over=concurrency", "capacity.max_concurrency=2", "load.rate=5"], "Set load.rate=null"),
        (["request.stream=false"], "It needs a stream"),
    ],
)
def test_a_search_that_cannot_mean_anything_is_refused(synthetic, keys, said, capsys):
    assert run([*synthetic, "capacity.limits.p90_ttft_ms=100", "load.duration_s=2", *keys]) == 2
    assert said in capsys.readouterr().err
