from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

import inferlab.plugins
from inferlab.measure.verdict import judge, traffic
from inferlab.results.charts.sections import Charts
from support.scripted_server import ScriptedServer

COMPOSED = {}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They take a second a sweep. The summaries' own tests draw them, as do runs in another process."""
    monkeypatch.setattr("inferlab.results.report.draw_charts", lambda sweep, picked: Charts(None, []))


@pytest.fixture(autouse=True)
def no_client_lag(monkeypatch):
    """A busy machine can raise it at any time on loads of milliseconds. The client's own tests provoke it."""
    checks = tuple(check for check in judge.OF_ANY_KIND if check is not traffic.client_lag)
    monkeypatch.setattr(judge, "OF_ANY_KIND", checks)


@pytest.fixture
def compose_once(monkeypatch):
    """For tests that install no package. Hydra takes most of a small run's time."""
    compose = ConfigLoaderImpl.load_configuration

    def remembered(loader, name, overrides, mode):
        if Path("experiments").exists() or Path("conf").exists():  # the test's own, which it may change
            return compose(loader, name, overrides, mode)
        plugins = [each for each in vars(inferlab.plugins).values() if isinstance(each, type)]
        if (key := (name, *overrides, *plugins)) not in COMPOSED:
            COMPOSED[key] = compose(loader, name, overrides, mode)
        return COMPOSED[key]

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", remembered)


@pytest.fixture
def small(empty_folder):
    """Overrides for three short requests, with results in ./out and no MLflow."""
    Path("prompts.txt").write_text("one two three\nfour five six\nseven eight nine\n")
    dataset = ["dataset=prompts", "dataset.path=prompts.txt", "dataset.output_len=2"]
    return [*dataset, "load.warmups=0", "output_dir=out", "tracking.uri=null"]


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def remote(small, server):
    return [*small, "engine=remote", f"engine.url={server.url}"]


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """One MLflow database for all tests, as making one takes seconds."""
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def uri(database):
    return f"sqlite:///{database}"


@pytest.fixture
def tracked(uri, tmp_path):
    """Overrides that log to an MLflow experiment of the test's own."""
    return [f"tracking.uri={uri}", f"tracking.experiment={tmp_path.name}"]
