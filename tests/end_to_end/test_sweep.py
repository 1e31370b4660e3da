import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

import inferlab
from inferlab.cli import run
from support.batching import Settings
from support.batching_server import BatchingServer
from support.scripted_server import ScriptedServer
from support.sweeps import command_engine, engine_pids, files_holding, mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")


def test_a_grid_leaves_folders_a_table_and_mlflow_runs(remote, tracked, uri, capsys):
    grid = ["-m", "request.beam_width=1,4", "request.truncate_prompt_tokens=1,2"]
    assert run([*remote, *tracked, *grid, "repeats=2", "tracking.tags.team=x"]) == 0

    results = read_results("out")
    assert [result["metrics"]["total_input_tokens"] for result in results] == [3, 3, 6, 6] * 2
    assert all(result["format"] == 1 and result["verdict"]["valid"] for result in results)
    assert (results[0]["config"]["model"], results[0]["config"]["load"]["concurrency"]) == ("scripted", 4)
    assert {"versions", "hardware", "dataset_digest"} <= results[0]["environment"].keys()
    repeat = next(Path("out").glob("*/1"))
    assert {file.name for file in repeat.iterdir()} == {"result.json", "requests.jsonl", "engine.log"}
    assert len((repeat / "requests.jsonl").read_text().splitlines()) == 3

    out = capsys.readouterr().out
    assert re.findall(r"^ (\d) +(\d) +(\d) .*±.* valid", out, re.M) == [(w, n, n) for w in "14" for n in "12"]
    assert f"mlflow ui --backend-store-uri {uri}" in out

    parent, children = mlflow_runs(uri, "out")
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 4
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}
    (child,) = (
        c for c in children if c.info.run_name == "request.beam_width=4 request.truncate_prompt_tokens=2"
    )
    mean = sum(result["metrics"]["mean_e2el_ms"] for result in results[-2:]) / 2
    assert child.data.metrics["mean_e2el_ms"] == pytest.approx(mean)
    assert (child.data.params["request.beam_width"], child.data.tags["team"]) == ("4", "x")
    assert Path(child.info.artifact_uri.removeprefix("file://"), "1", "result.json").exists()
    assert Path(parent.info.artifact_uri.removeprefix("file://"), "report.html").exists()


def test_repeats_take_turns_and_a_second_run_measures_only_what_is_new(remote, server):
    def measured(*overrides):
        server.bodies.clear()
        assert run([*remote, *overrides]) == 0
        return [body["max_tokens"] for body in server.bodies[::3]]

    assert measured("dataset.output_len=2,3", "repeats=2") == [2, 3, 2, 3]
    assert measured("dataset.output_len=3", "repeats=2") == []
    assert measured("dataset.output_len=2,3,4", "repeats=2") == [4, 4]
    Path("prompts.txt").write_text("a\nb\nc\n")
    assert measured("dataset.output_len=2") == [2]
    assert len(list(Path("out").glob("*/*/result.json"))) == 7


def test_points_with_the_same_engine_settings_share_one_start(small):
    assert run([*small, *command_engine(), "seed=1,2,3", "engine.env.MODE=a,b"]) == 0
    assert len(read_results("out")) == 6
    assert len(engine_pids()) == 2
    assert len(files_holding("started with", "out")) == 2


def test_a_failed_point_does_not_stop_the_sweep_and_is_tried_again(remote, server, tracked, uri, capsys):
    async def refuse_three(request, body):
        return web.Response(status=500, text="<script>no</script>") if body["max_tokens"] == 3 else None

    arguments = [*remote, *tracked, "dataset.output_len=2,3,4"]
    server.script = refuse_three
    assert run(arguments) == 1
    (failure,) = Path("out").glob("*/0/failure.json")
    assert "HTTP 500" in json.loads(failure.read_text())["cause"]
    assert "<script>" not in Path("out/report.html").read_text()
    assert inferlab.load_results("out")["verdict"].tolist() == ["valid", "failed", "valid"]
    assert sorted(child.info.status for child in mlflow_runs(uri, "out")[1]) == [
        "FAILED",
        "FINISHED",
        "FINISHED",
    ]

    server.script, server.bodies = None, []
    assert run(arguments) == 0
    assert {body["max_tokens"] for body in server.bodies} == {3}
    assert not failure.exists()
    children = mlflow_runs(uri, "out")[1]
    assert [(c.info.status, c.data.params["model"]) for c in children] == [("FINISHED", "scripted")] * 3


def test_an_invalid_point_fails_the_run_only_under_strict(remote, server, capsys):
    async def refuse_one(request, body):
        return web.Response(status=500) if body["prompt"].startswith("one") else None

    server.script = refuse_one
    assert run(remote) == 0
    assert "invalid: errors" in capsys.readouterr().out
    assert run([*remote, "strict=true"]) == 1


def test_a_server_that_is_not_there_is_reported_once(small, capsys):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}"
        assert run([*small, "engine=remote", f"engine.url={url}", "seed=1,2,3"]) == 1
    assert capsys.readouterr().out.count(url) == 1


def test_a_prompt_too_long_for_the_last_point_stops_the_run_before_the_first(tiny_model, capsys):
    with ScriptedServer(card={"max_model_len": 100}) as server:
        remote = ["engine=remote", f"engine.url={server.url}", f"tokenizer={tiny_model}"]
        assert run([*remote, "dataset.input_len=10,200"]) == 2
        assert server.bodies == []
    assert "context of 100 tokens" in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_secrets_reach_the_server_and_no_file(small, tracked, database, monkeypatch, capsys):
    async def quote_the_headers(request, body):
        return (
            web.Response(status=400, text=str(request.headers)) if body["prompt"].startswith("one") else None
        )

    monkeypatch.setenv("MY_KEY", "hush-key")
    with ScriptedServer(api_key="hush-key", script=quote_the_headers) as server:
        remote = ["engine=remote", f"engine.url={server.url}", "engine.api_key_env=MY_KEY"]
        assert run([*small, *tracked, *remote, "client.headers.X-Team=hush-header"]) == 0
        assert server.headers[0]["X-Team"] == "hush-header"
    command = [*command_engine(0, "--api-key", "hush-flag"), "engine.env.SERVER_TOKEN=hush-env"]
    assert run([*small, *tracked, *command, "output_dir=out2"]) == 0

    assert files_holding("hush", ".", database.parent) == []
    assert "hush" not in "".join(capsys.readouterr())
    assert any(file.name == "requests.jsonl" for file in files_holding("X-Team", "out"))
    assert any(file.name == "engine.log" for file in files_holding("'--api-key', '<hidden>'", "out2"))


def test_the_capacity_experiment_stays_near_what_a_server_of_fifty_a_second_can_do(small, capsys):
    Path("prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(600)))
    search = [
        "capacity.min_rate=5",
        "capacity.max_rate=320",
        "capacity.tolerance=0.7",
        "load.burstiness=1000",
    ]
    limits = ["capacity.limits.p90_ttft_ms=200", "capacity.limits.p90_tpot_ms=null"]
    with BatchingServer(Settings(max_running=1, step_s=0.01), virtual_time=True) as server:
        remote = ["engine=remote", f"engine.url={server.url}"]
        assert run(["+experiment=capacity", *small, *remote, *search, *limits]) == 0
    table = inferlab.load_results("out")
    assert dict(table[["load.rate", "limits"]].values) == {40: "met", 113.1: "missed", 67.26: "missed"}
    found = re.search(r"Capacity: (\S+) requests/s sustained. Failed at 67.26", capsys.readouterr().out)
    assert 39.5 < float(found[1]) <= 40


def test_python_runs_an_experiment_and_loads_it(remote):
    folder = inferlab.run_experiment("beam_sweep", [*remote, "request.detokenize_candidates=false"])
    frame = inferlab.load_results(folder)
    assert frame["request.beam_width"].tolist() == [4, 20, 60]
    assert frame["total_output_tokens"].tolist() == [3 * 2 * width for width in (4, 20, 60)]
    with pytest.raises(inferlab.ConfigError, match="beam_width"):
        inferlab.run_experiment(overrides=["request.beamwidth=2"])


@pytest.mark.parametrize(
    ("extra", "absent"),
    [(["--help"], ["hydra", "mlflow", "torch", "pandas"]), ([], ["mlflow", "torch", "pandas"])],
)
def test_what_a_command_does_not_need_may_be_missing(remote, extra, absent):
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); from inferlab.cli import run; sys.exit(run())"
    )
    done = subprocess.run([sys.executable, "-c", code, *remote, *extra], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr


def test_the_datasets_digest_is_of_its_files_contents_and_not_its_name(remote):
    def digest(name, text):
        Path(name).write_text(text)
        assert run([*remote, f"dataset.path={name}"]) == 0
        return read_results("out")[0]["environment"]["dataset_digest"]

    assert digest("a.txt", "one") == digest("b.txt", "one") != digest("a.txt", "two")


@pytest.mark.parametrize(
    ("sessions", "duration_s", "answer"),
    [
        (400, 12, "6 users sustained .* Failed at 7 users: p90_ttft_ms"),
        (25, "null", r"at least [2-6] users .* raise dataset.num_prompts"),
        (5, 3, "unknown.* too few to bound p90: raise dataset.num_prompts"),
    ],
)
def test_the_capacity_search_finds_how_many_users_fit(small, sessions, duration_s, answer, capsys):
    Path("chats.json").write_text(json.dumps([{"turns": [f"{n} one", "two"]} for n in range(sessions)]))
    chats = [
        "client=chat",
        "dataset.path=chats.json",
        "dataset.sessions=true",
        f"load.duration_s={duration_s}",
    ]
    search = ["capacity.over=concurrency", "capacity.max_concurrency=50", "capacity.limits.p90_ttft_ms=650"]
    with ScriptedServer(lambda: 0.1 * server.in_flight, virtual_time=True) as server:
        assert run([*small, "engine=remote", f"engine.url={server.url}", *chats, *search]) == 0
    assert re.search(f"Capacity: {answer}", capsys.readouterr().out)


def test_sessions_repeat_and_resume(remote, server):
    Path("chats.json").write_text(json.dumps([{"id": "a", "turns": ["one", "two"]}]))
    chats = [
        *remote,
        "client=chat",
        "dataset.path=chats.json",
        "dataset.sessions=true",
        "load.think_time_s=[0,0.01]",
    ]
    assert [run([*chats, f"repeats={repeats}"]) for repeats in (1, 2)] == [0, 0]
    assert (len(server.bodies), inferlab.load_results("out")["sessions_completed"].tolist()) == (4, [1])
