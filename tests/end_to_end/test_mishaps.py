"""What goes wrong around a sweep loses no measurement, and stores no secret."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web
from mlflow import MlflowClient

import inferlab
from inferlab.cli import main, run
from support import measuring
from support.scripted_server import ScriptedServer
from support.sweeps import (
    RUN,
    command_engine,
    engine_pids,
    files_holding,
    mlflow_runs,
    read_results,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("compose_once")


@pytest.mark.parametrize("concurrency", [1, 20])
def test_a_point_whose_engine_died_fails_and_is_tried_again(small, concurrency):
    async def die_after_two(request, body):
        if len(server.bodies) > 2:
            await server.die()

    Path("prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(20)))
    with ScriptedServer(script=die_after_two) as server:
        arguments = [*small, "engine=remote", f"engine.url={server.url}", f"load.concurrency={concurrency}"]
        assert run(arguments) == 1
    with ScriptedServer(port=int(server.url.rpartition(":")[2])):
        assert run(arguments) == 0
    assert read_results("out")[0]["metrics"]["completed"] == 20


@pytest.mark.parametrize(
    ("key", "requests"),
    [
        ("request.extra_body.prompt_cache_key", 6),
        ("client.headers.X-Team", 6),
        ("client.headers.X-Api-Key", 3),
    ],
)
def test_only_a_new_credential_is_no_reason_to_measure_again(remote, server, key, requests):
    assert [run([*remote, f"{key}={value}"]) for value in ("old-value", "new-value")] == [0, 0]
    assert len(server.bodies) == requests


def test_outputs_keep_a_headers_word_and_lose_a_credential(small, monkeypatch):
    async def repeat_them(request, body):
        return web.json_response({"choices": [{"text": "research hush-key", "finish_reason": "stop"}]})

    monkeypatch.setenv("MY_KEY", "hush-key")
    card = {"setup": {"device_name": "for hush-key", "notes": ["hello, hush-key"]}}
    with ScriptedServer(script=repeat_them, model="hush-key/model", card=card) as server:
        remote = ["engine=remote", f"engine.url={server.url}", "engine.api_key_env=MY_KEY"]
        assert run([*small, *remote, "client.headers.X-Team=research"]) == 0
    assert '"outputs":["research <hidden>"]' in next(Path("out").glob("*/0/requests.jsonl")).read_text()
    assert files_holding("hush", "out") == []


def test_a_killed_run_leaves_no_log_behind(small, monkeypatch):
    Path("temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temp").resolve()))
    with subprocess.Popen([RUN, *small, *command_engine(600, "--api-key", "hush-flag")]) as sweep:
        wait_until(lambda: files_holding("hush-flag", "temp"))
        sweep.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(Path("temp").iterdir()))


def test_each_case_resets_with_its_own_headers(small):
    teams = []

    async def note_the_team(request):
        if request.path not in ("/reset_prefix_cache", "/metrics"):
            raise web.HTTPNotFound
        teams.append(request.headers["X-Team"])
        return web.Response()

    Path("experiments").mkdir()
    Path("experiments/teams.yaml").write_text(
        "cases: {one: {client.headers.X-Team: red}, two: {client.headers.X-Team: blue}}"
    )
    with ScriptedServer(can_reset=False, elsewhere=note_the_team) as server:
        remote = ["engine=remote", f"engine.url={server.url}", "+metric=server"]
        assert run(["+experiment=teams", *small, *remote]) == 0
    # A reset, and the counters on attaching and around the load.
    assert teams == ["red"] * 4 + ["blue"] * 4


@dataclass(frozen=True)
class Dividing:
    by: int

    def measure(self, run):
        return {"share": 1 / self.by, "nothing": float("nan")}


def test_a_metric_that_fails_takes_nothing_from_the_others(server):
    measured = measuring.run(server, metrics={"broken": Dividing(0), "odd": Dividing(2)})
    assert (measured.metrics["completed"], measured.metrics["share"]) == (1, 0.5)
    assert "the metric broken gave no figures: ZeroDivisionError" in measuring.notes(measured)
    assert "no finite number: nothing" in measuring.notes(measured)


@dataclass(frozen=True, slots=True)
class Slotted:
    words: str = "a b"

    def requests(self, context):
        return [inferlab.Request(self.words, 2)]


def test_a_dataset_may_have_slots(server, monkeypatch):
    monkeypatch.setattr("inferlab.plugins.RandomDataset", Slotted)
    assert run(["engine=remote", f"engine.url={server.url}", "output_dir=out", "tracking.uri=null"]) == 0
    assert read_results("out")[0]["metrics"]["total_input_tokens"] == 2


@pytest.mark.parametrize(
    "damage", [lambda text: text[:100], lambda text: text.replace('"failed": 0.0', '"failed": NaN')]
)
def test_a_damaged_result_is_named_left_out_and_measured_again(remote, server, tracked, damage, capsys):
    arguments = [*remote, *tracked, "repeats=3"]
    assert run(arguments) == 0
    path = next(Path("out").glob("*/1/result.json"))
    path.write_text(damage(path.read_text()))
    capsys.readouterr()
    for command in (["report", "out"], ["compare", "out", "out"], ["sync", "out"]):
        assert main(command) == 0
        assert "1/result.json is damaged" in "".join(capsys.readouterr())
    assert run(arguments) == 0
    assert (len(server.bodies), inferlab.load_results("out")["repeats"].tolist()) == (4 * 3, [3])


def test_engines_take_turns_if_asked(small):
    assert run([*small, *command_engine(), "engine.env.MODE=a,b", "repeats=2", "interleave=true"]) == 0
    files = sorted(Path("out").glob("*/*/result.json"), key=lambda file: file.stat().st_mtime_ns)
    assert [json.loads(file.read_text())["config"]["engine"]["env"]["MODE"] for file in files] == [*"abab"]
    assert len(engine_pids()) == 4


def test_a_percentile_that_a_column_names_is_computed(remote, capsys):
    assert run([*remote, "columns=[p95_ttft_ms]"]) == 0
    assert read_results("out")[0]["metrics"].keys() >= {"p90_ttft_ms", "p95_ttft_ms"}
    assert "p95_ttft_ms" in Path("out/summary.md").read_text().splitlines()[0]


def test_a_deleted_experiment_gets_a_remedy_that_works(remote, tracked, uri, tmp_path, capsys):
    client = MlflowClient(uri)
    client.delete_experiment(client.create_experiment(tmp_path.name))
    assert run([*remote, *tracked]) == 0
    assert "--experiment NEW_NAME" in capsys.readouterr().err
    assert main(["sync", "out", "--experiment", f"{tmp_path.name} again"]) == 0
    assert len(mlflow_runs(uri, "out")[1]) == 1


def test_two_first_runs_share_a_new_database_whose_address_has_options(remote):
    uri = "sqlite:///new/q.db?timeout=30"
    sweeps = [subprocess.Popen([RUN, *remote, f"tracking.uri={uri}", f"output_dir={name}"]) for name in "ab"]
    assert [sweep.wait() for sweep in sweeps] == [0, 0]
    assert {path.name for path in Path("new").iterdir()} == {"q.db", "mlflow-artifacts"}
    assert [len(mlflow_runs(f"sqlite:///{Path.cwd()}/new/q.db", name)[1]) for name in "ab"] == [3, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_says_where_and_how_to_resume(remote, server, capsys):
    assert run([*remote, "repeats=1"]) == 0
    second = next(Path("out").glob("*/0")).with_name("1")
    second.mkdir()
    (second / f".requests.jsonl.{os.getpid()}.part").symlink_to("/dev/full")  # where it is written first
    assert run([*remote, "repeats=2"]) == 1
    assert "No space left on device. The finished measurements are kept" in (said := capsys.readouterr().err)
    assert f"output_dir={Path('out').resolve()}" in said
    assert (run([*remote, "repeats=2"]), len(server.bodies)) == (0, 3 * 3)


def test_empty_sections_and_odd_names_of_cases_are_accepted(remote):
    Path("experiments").mkdir()
    Path("experiments/odd.yaml").write_text(
        "tracking:\nload:\ncases:\n  =1+1: {seed: 1}\n  a b, c: {seed: 2}"
    )
    assert run(["+experiment=odd", *remote]) == 0
    assert inferlab.load_results("out")["case"].tolist() == ["=1+1", "a b, c"]
    Path("experiments/odd.yaml").write_text("cases:\n  it's: {seed: 1}")
    assert run(["+experiment=odd", *remote]) == 0
    assert inferlab.load_results("out")["case"].tolist() == ["it's"]


def test_a_secret_in_the_urls_query_is_not_stored(small, server):
    url = f"{server.url}/v1?api-version=1&client_secret=hush-1&auth=hush-2&signature=hush-3"
    assert run([*small, "engine=remote", f"engine.url={url}"]) == 0
    assert files_holding("hush", "out") == []


def test_the_stored_config_says_when_rows_had_their_own_lengths(small, server):
    Path("rows.jsonl").write_text('{"prompt": "a", "max_tokens": 3}')
    rows = ["dataset.path=rows.jsonl", "dataset.output_len=null"]
    assert run([*small, *rows, "engine=remote", f"engine.url={server.url}"]) == 0
    assert read_results("out")[0]["config"]["dataset"]["output_len"] is None
