"""A release's config keys keep working, and what it stored still opens.

Each folder beside this file was written by its release, with paths made relative, and is never edited:

    options.txt     its config keys and their defaults, as `documented_keys` lists them
    experiments/    its experiment files; points.jsonl has how each of their points differs from the defaults
    sweep/          `run +experiment=stored output_dir=results`, and the MLflow runs that this logged
"""

import io
import json
import shutil
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import pandas
import pytest
import yaml
from mlflow import MlflowClient

import inferlab
from inferlab.cli import main, run
from inferlab.config.options import SweepOptions
from inferlab.config.schema import defaults_of, flatten
from inferlab.sweep.stored_results import STORED
from support.scripted_server import ScriptedServer
from support.sweeps import mlflow_runs, read_results


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of the release's folder, as the working directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def stored(release, monkeypatch):
    monkeypatch.chdir("sweep")
    return pandas.read_csv("results/summary.csv")


def assert_holds(found, expected):
    """Later releases may add columns."""
    as_stored = pandas.read_csv(io.StringIO(found.to_csv()))
    pandas.testing.assert_frame_equal(as_stored[expected.columns], expected)


def measurements():
    found = {file: file.read_bytes() for file in Path("results").glob("*/*/*")}
    assert len(found) >= 2 * 2 * 3  # points, repeats and files
    return found


def printed(command, *arguments):
    with redirect_stdout(io.StringIO()) as text:
        assert command(arguments) == 0
    return text.getvalue()


def points(*overrides):
    """The config of each point of a sweep, by dotted keys."""
    return [flatten(point) for point in yaml.safe_load_all(printed(run, *overrides, "--cfg", "job"))]


def documented_keys():
    for key, value in (points()[0] | flatten(defaults_of(SweepOptions))).items():
        yield f"key {key}={json.dumps(value)}"
    plugin = None
    for line in filter(None, printed(main, "plugins").splitlines()):
        if line.startswith(" "):
            yield f"option {plugin} {line.strip()}"
        else:
            plugin = line.split()[0]


def test_its_keys_are_still_there_with_the_same_defaults(release):
    then = set(Path("options.txt").read_text().splitlines())
    assert sorted(then - set(documented_keys())) == []


def test_its_experiment_files_mean_the_same_points(release):
    rows = [json.loads(line) for line in Path("points.jsonl").read_text().splitlines()]
    for name in dict.fromkeys(row["experiment"] for row in rows):
        expected = [row["differs"] for row in rows if row["experiment"] == name]
        found = json.loads(json.dumps(points(f"+experiment={name}")).replace(f"{Path.cwd()}/", ""))
        pairs = zip(found, expected, strict=True)
        assert [{key: point[key] for key in differs} for point, differs in pairs] == expected


def test_its_results_load_compare_and_report_with_every_figure(stored, capsys):
    before = measurements()
    assert_holds(inferlab.load_results("results"), stored)
    assert main(["compare", "results", "results", "--fail-if-worse", "500"]) == 0
    assert "mean_e2el_ms" in capsys.readouterr().out
    assert main(["report", "results"]) == 0
    assert_holds(pandas.read_csv("results/summary.csv"), stored)
    chart = Path("results/charts/trade-off.svg").read_text()
    assert "</svg>" in chart
    assert chart in Path("results/report.html").read_text()
    assert measurements() == before


def install_engine(monkeypatch, **versions):
    """As if the packages were those that the stored sweep ran on, but for `versions`."""
    then = read_results("results")[0]["environment"]["versions"]
    monkeypatch.setattr("inferlab.sweep.environment.installed_version", (then | versions).get)


def test_its_sweep_resumes_with_nothing_to_measure_while_the_engine_is_the_same(stored, monkeypatch):
    install_engine(monkeypatch)
    before = measurements()
    assert run(["+experiment=stored", "output_dir=results", "tracking.uri=null"]) == 0
    assert measurements() == before
    assert_holds(inferlab.load_results("results"), stored)


def test_its_sweep_resumes_on_a_later_engine_beside_the_old_results(stored, monkeypatch, capsys):
    install_engine(monkeypatch, inferlab="99.0")
    monkeypatch.setattr("inferlab.results.publish.write_summaries", lambda sweep: None)  # a second of charts
    before = measurements()
    with ScriptedServer() as server:
        handle = inferlab.Handle("scripted", url=server.url, cache="none")
        monkeypatch.setattr("inferlab.plugins.Builtin.start", lambda engine, launch: nullcontext(handle))
        assert run(["+experiment=stored", "output_dir=results", "tracking.uri=null"]) == 0
    assert "and now runs on 99.0" in capsys.readouterr().err
    assert [result["environment"]["versions"]["inferlab"] for result in read_results("results")] == [
        "99.0"
    ] * 4
    assert before.items() < measurements().items()
    old, new = (f"results/{table['point'][1]}" for table in (stored, inferlab.load_results("results")))
    assert inferlab.load_results(old)["mean_e2el_ms"][0] == pytest.approx(stored["mean_e2el_ms"][1])
    assert main(["compare", old, new]) == 0


def test_its_mlflow_runs_are_found_again_and_keep_their_data(stored):
    uri, logged = f"sqlite:///{Path.cwd()}/mlflow.db", json.loads(Path("mlflow_runs.json").read_text())
    client = MlflowClient(uri)
    experiment = client.create_experiment("stored", Path("artifacts").resolve().as_uri())
    ids = []
    for data in logged:  # the parent comes first
        parent = {"mlflow.parentRunId": ids[0]} if ids else {}
        ids.append(client.create_run(experiment, tags=data["tags"] | parent).info.run_id)
        for key, value in data["params"].items():
            client.log_param(ids[-1], key, value)
        for key, value in data["metrics"].items():
            client.log_metric(ids[-1], key, value)

    assert main(["sync", "results", "--uri", uri]) == 0
    parent, children = mlflow_runs(uri, "results")
    assert (parent.info.run_id, {child.info.run_id for child in children}) == (ids[0], set(ids[1:]))
    for run_id, data in zip(ids, logged, strict=True):
        found = client.get_run(run_id).data
        assert data["params"].items() <= found.params.items()
        assert data["metrics"].items() <= found.metrics.items()


def test_keys_added_since_a_release_stay_out_of_digests():
    """Or its sweeps would be measured again, whichever plugins they use."""

    def options(lines):
        pairs = [line.split()[1:3] for line in lines if line.startswith("option ")]
        return {(plugin, option.partition("=")[0]) for plugin, option in pairs}

    now, added = options(documented_keys()), set()
    for listing in Path(__file__).parent.glob("*/options.txt"):
        then = options(listing.read_text().splitlines())
        added |= {pair for pair in now - then if pair[0] in dict(then)}
    later = {(plugin, key) for plugin, keys in STORED.later_keys.items() if plugin != "any" for key in keys}
    assert added == later
