import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import OmegaConf

import inferlab
from inferlab.cli import run
from support.sweeps import RUN, command_engine, engine_pids, files_holding, mlflow_runs, read_results

LOCAL_RAY = "+hydra.launcher.ray.init={address:local,num_cpus:2,include_dashboard:false}"


@pytest.fixture
def ray_stays_on_loopback(tmp_path, monkeypatch):
    """Even with its usage reports off, Ray asks the clouds' metadata services, unless this file exists."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: use 127.0.0.1


@pytest.mark.usefixtures("ray_stays_on_loopback")
@pytest.mark.parametrize(
    ("package", "launcher"),
    [("submitit", ["hydra/launcher=submitit_local"]), ("ray", ["hydra/launcher=ray", LOCAL_RAY])],
)
def test_points_run_at_once_with_their_own_engines_and_one_parent(small, tracked, uri, package, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{package}_launcher")
    sweep = [*command_engine(ttft_s=0.5), "engine.env.SERVER_TOKEN=hush-env", "seed=1,2", "repeats=2"]
    command = [RUN, *small, *tracked, *launcher, *sweep]
    unlimited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    done = subprocess.run(command, capture_output=True, text=True, env=unlimited)
    assert done.returncode == 0, done.stdout + done.stderr

    results = read_results("out")
    assert [result["config"]["seed"] for result in results] == [1, 1, 2, 2]
    assert all("shared_cores" in [note["code"] for note in result["verdict"]["notes"]] for result in results)
    assert len(set(engine_pids())) == 2
    parent, children = mlflow_runs(uri, "out")
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 2
    assert files_holding("hush", ".", Path(uri.removeprefix("sqlite:///")).parent) == []
    assert len(files_holding("] <hidden>", "out")) == 2  # each engine did get the secret, and printed it
    assert len(files_holding("threads: None", "out")) == 2


def causes():
    return [json.loads(file.read_text())["cause"] for file in Path("out").glob("*/*/failure.json")]


def test_one_killed_job_takes_nothing_from_those_that_still_run(small, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)

    def note_the_loss(error, *arguments):
        Path("noticed").touch()

    # The first job's engine kills it. The second's starts only once the launcher has given up.
    monkeypatch.setattr("submitit.core.utils.UncompletedJobError.__init__", note_the_loss)
    script = (
        'if [ $JOB = 1 ]; then kill -9 $PPID; exit; fi; until [ -e noticed ]; do sleep 0.05; done; exec "$@"'
    )
    Path("start.sh").write_text(script)
    engine, argv = command_engine()
    sweep = [engine, argv.replace("[", "[sh,start.sh,", 1), "engine.env.JOB=1,2"]
    assert run([*small, *sweep, "hydra/launcher=submitit_local"]) == 1
    assert inferlab.load_results("out")["repeats"].tolist() == [0, 1]
    assert [cause.startswith("the job was killed") for cause in causes()] == [True]


def test_a_machine_without_the_sweeps_disk_is_named_and_measures_nothing(remote, server, monkeypatch):
    Plugins.instance()  # its first call loads each plugin's module anew, which would undo the patch below
    launchers = pytest.importorskip("hydra_plugins.hydra_submitit_launcher.submitit_launcher")

    def launch_with_an_empty_disk(launcher, jobs, first):
        shared = Path("out").rename("shared")
        stays = [launcher.task_function(OmegaConf.create({"job": number})) for number in range(len(jobs))]
        shutil.rmtree("out", ignore_errors=True)
        shared.rename("out")
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=stay) for stay in stays]

    monkeypatch.setattr(launchers.BaseSubmititLauncher, "launch", launch_with_an_empty_disk)
    assert (run([*remote, "hydra/launcher=submitit_slurm"]), server.bodies) == (1, [])
    (cause,) = causes()
    assert f"{platform.node()}, which does not share the disk of {Path('out').resolve()}" in cause


def test_optuna_chooses_among_cases_of_any_name(remote):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    optuna = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"]
    assert run([*remote, *optuna, "cases.a, b.seed=1", "cases.1.10.seed=2"]) == 0
    assert {result["config"]["seed"] for result in read_results("out")} == {1, 2}


def test_optuna_minimizes_the_objective(small, capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    optuna = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"]
    search = ["objective=total_output_tokens", "dataset.output_len=range(2,30)"]
    assert run([*small, *command_engine(), *optuna, *search]) == 0
    tried = inferlab.load_results("out")["dataset.output_len"]
    assert len(tried) > 2
    best = f"Best total_output_tokens: {3 * tried.min()}, with dataset.output_len={tried.min()}."
    assert best in capsys.readouterr().out
    assert len(engine_pids()) == 1
