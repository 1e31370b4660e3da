import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from inferlab.cli import main, run
from support.sweeps import RUN, command_engine, engine_pids, mlflow_runs, read_results, wait_until

pytestmark = pytest.mark.usefixtures("compose_once")


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def finished():
    return {file: file.stat().st_mtime_ns for file in Path("out").glob("*/*/result.json")}


@pytest.mark.parametrize("cause", [signal.SIGKILL, signal.SIGINT])
def test_a_sweep_that_is_stopped_leaves_no_engine_and_resumes(small, tracked, uri, cause, capsys):
    arguments = [*small, *tracked, *command_engine(ttft_s=0.4), "seed=1,2,3,4"]
    # Tests that run as a background job ignore SIGINT, and would pass that on.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [RUN, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as sweep:
        wait_until(lambda: len(finished()) >= 2)
        sweep.send_signal(signal.SIGSTOP)
        assert run(arguments) == 2
        assert "another run is using" in capsys.readouterr().err
        sweep.send_signal(cause)
        sweep.send_signal(signal.SIGCONT)
        assert "Traceback" not in sweep.communicate()[1]
    # An engine that is left alone ends by itself after 600 s.
    wait_until(lambda: not any(map(is_running, engine_pids())), timeout_s=300)
    kept = finished()
    assert 2 <= len(read_results("out")) == len(kept) < 4
    # A busy machine may have made one invalid, which is then measured again.
    valid = {file: time for file, time in kept.items() if "client_lag" not in file.read_text()}
    if cause == signal.SIGINT:
        parent, children = mlflow_runs(uri, "out")
        assert (sweep.returncode, parent.info.status) == (130, "KILLED")
        assert [child.info.status for child in children] == ["FINISHED"] * len(kept)

    assert run(arguments) == 0
    assert valid.items() < finished().items()
    parent, children = mlflow_runs(uri, "out")
    assert sorted(child.data.params["seed"] for child in children) == ["1", "2", "3", "4"]
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}


@pytest.fixture
def ctrl_c_works():
    """Tests that run as a background job ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize("third_press", [False, True])
def test_ctrl_c_twice_in_a_write_to_mlflow_leaves_one_closed_run_of_each(
    remote, tracked, uri, third_press, monkeypatch, capsys
):
    create_run = MlflowClient.create_run

    def press_twice_first(*arguments):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
        return create_run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "create_run", press_twice_first)
        if third_press:
            patch.setattr("inferlab.sweep.run.read_sweep", lambda folder: signal.raise_signal(signal.SIGINT))
        assert run([*remote, *tracked, "seed=1,2"]) == 130
    assert "Waiting for a write to MLflow" in (said := capsys.readouterr().err)
    assert "To go on" in said
    parent, children = mlflow_runs(uri, "out")
    assert [each.info.status for each in (parent, *children)] == ["KILLED", "FINISHED"]


class Killed(BaseException):
    """Nothing of ours handles it."""


def test_a_store_whose_making_is_cut_short_is_not_there_and_is_made_again(remote, monkeypatch):
    def copy_the_disk_and_die(engine):
        shutil.copytree("store", "at the kill")  # as SIGKILL would leave it, with the first tables made
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("mlflow.store.db.utils._upgrade_db", copy_the_disk_and_die)
        run([*remote, "tracking.uri=sqlite:///store/mlflow.db"])
    (half_made,) = filter(Path.is_file, Path("at the kill").iterdir())
    assert (half_made.name != "mlflow.db", half_made.stat().st_size > 0) == (True, True)
    store = Path("at the kill").rename("later").resolve()
    assert main(["sync", "out", "--uri", f"sqlite:///{store}/mlflow.db"]) == 0
    assert len(mlflow_runs(f"sqlite:///{store}/mlflow.db", "out")[1]) == 1
    assert {path.name for path in store.iterdir()} == {"mlflow.db", "mlflow-artifacts"}


@contextmanager
def mlflow_server(port, uri):
    def answers():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    server = psutil.Popen([*command, "--backend-store-uri", uri, "--workers", "1"])
    try:
        wait_until(answers)
        yield
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def test_a_sweep_outlasts_an_absent_mlflow_server_and_syncs_later(remote, uri, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        port = bound_but_deaf.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        assert run([*remote, f"tracking.uri={url}", "tracking.experiment=later", "seed=1,2"]) == 0
        assert capsys.readouterr().err.count("warning: cannot log to MLflow") == 1
        assert main(["sync", "out"]) == 1

    with mlflow_server(port, uri):
        assert main(["sync", "out"]) == 0
        assert main(["sync", "out"]) == 0
        parent, children = mlflow_runs(url, "out")
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 2
    assert len(list(Path("mlartifacts").rglob("result.json"))) == 2
