"""Runs points elsewhere, through one of Hydra's launchers, such as Ray's or submitit's."""

import os
import platform
import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf

from inferlab.config.compose import Composed, Composer
from inferlab.config.hydra_internals import bare_hydra
from inferlab.config.options import SweepOptions, TrackingOptions
from inferlab.config.registry import discover
from inferlab.config.schema import flatten
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding
from inferlab.measure.machine import usable_cores
from inferlab.results import files
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment, make_assignment
from inferlab.sweep.point_runner import PointRunner
from inferlab.sweep.sealing import seal, unseal

THREADS = "OMP_NUM_THREADS"


def run_elsewhere(composer: Composer, folder: Path, assignments: Sequence[Assignment]) -> None:
    """Each assignment becomes one of the launcher's jobs. They write to the folder themselves."""
    context, config = bare_hydra(folder, launcher=composer.hydra.launcher)
    threads = _prepare_ray(config) if "ray" in config.hydra.launcher else None
    options = replace(composer.options, cases={}, tracking=TrackingOptions(None))
    points = [(_sealed(assignment), assignment.folder) for assignment in assignments]
    missing = [assignment.missing_repeats for assignment in assignments]
    met_speculation = any(assignment.adapted for assignment in assignments)
    say(f"Handing {len(assignments)} points to {composer.launcher}", stderr=True)
    with NamedTemporaryFile(dir=folder, prefix=".launch-") as witness:
        task = _Task(points, options, Path.cwd(), Path(witness.name), threads, met_speculation)
        outcomes = _launch(Plugins.instance().instantiate_launcher(context, task, config), len(points))

    jobs = [outcome for outcome in outcomes if isinstance(outcome, _Job)]
    for assignment, repeats, outcome in zip(assignments, missing, outcomes, strict=True):
        if not (isinstance(outcome, _Job) and outcome.config_error):
            _fail_what_is_missing(assignment, outcome)
        if outcome in jobs and any(outcome.shared_cores_with(job) for job in jobs if job is not outcome):
            _note_shared_cores(assignment, repeats)
    for job in jobs:
        if job.config_error:
            raise ConfigError(job.config_error)


@dataclass(frozen=True)
class _Job:
    """Where and when a job ran."""

    host: str
    cores: set[int]
    start_s: float
    end_s: float
    config_error: str | None

    def shared_cores_with(self, other: "_Job") -> bool:
        at_once = self.start_s < other.end_s and other.start_s < self.end_s
        return at_once and self.host == other.host and bool(self.cores & other.cores)


class _LostJob(Exception):
    """It was handed over, and gave nothing back."""


@dataclass(frozen=True)
class _Task:
    """What a launcher calls on the other machine: one point, with its own engine, its repeats in a row."""

    points: list[tuple[Composed, Path]]  # each with its folder
    options: SweepOptions
    working_dir: Path
    witness: Path  # a file in the sweep's folder, which only a machine that shares the disk sees
    threads: str | None  # the job's OMP_NUM_THREADS: empty for no limit, and None for the launcher's
    met_speculation: bool  # at another point of the sweep

    def __call__(self, config: DictConfig) -> _Job:
        start_s, config_error = time.time(), None
        if not self.witness.exists():  # whatever it measured would stay on this machine
            return _Job(platform.node(), set(), start_s, start_s, None)
        with suppress(OSError):
            os.chdir(self.working_dir)
        if self.threads:
            os.environ[THREADS] = self.threads
        elif self.threads is not None:
            os.environ.pop(THREADS, None)
        try:
            self._measure(*self.points[config.job])
        except ConfigError as error:
            config_error = str(error)
        return _Job(platform.node(), usable_cores(), start_s, time.time(), config_error)

    def _measure(self, point: Composed, folder: Path) -> None:
        point = replace(point, config=unseal(point.config))
        assignment = make_assignment(point, discover(), self.options, folder.parent)
        with closing(PointRunner(interleave=self.options.interleave)) as runner:
            runner.met_speculation = self.met_speculation
            runner.run([replace(assignment, folder=folder)], lambda assignment, repeat: None)


def _sealed(assignment: Assignment) -> Composed:
    config = assignment.composed.config
    sealed = seal(config, assignment.secrets.hide(config))
    return replace(assignment.composed, config=sealed, swept=assignment.swept)


def _prepare_ray(config: DictConfig) -> str | None:
    """Keeps Ray from limiting an engine's threads, and returns the limit that each job must restore."""
    # Ray sets the threads of a torch that a worker has loaded, so each job gets a new worker.
    OmegaConf.update(config, "hydra.launcher.ray.remote.max_calls", 1, force_add=True)
    # Ray allows a job one thread, unless it was given a number of cores or of threads.
    is_sized = re.search(f"{THREADS}|remote.num_cpus", " ".join(flatten(config.hydra.launcher)))
    return None if is_sized else os.environ.get(THREADS, "")


def _launch(launcher: Launcher, count: int) -> list[Any]:
    """What each job returned, or its exception. A launcher itself gives up at the first that is killed."""
    try:
        returns = launcher.launch([[f"+job={number}"] for number in range(count)], 0)
        waits = [partial(lambda done: done, each) for each in returns]
    except Exception as error:  # each launcher has its own
        if len(waits := _waits_left_in(error)) != count:
            return [error] * count
    return list(map(_outcome, waits))


def _outcome(wait: Callable[[], Any]) -> Any:
    try:
        done = wait()
    except Exception as error:
        return _LostJob(f"{type(error).__name__}: {error}")
    try:
        return done.return_value
    except Exception as error:
        return error


def _waits_left_in(error: Exception) -> list[Any]:
    """The launchers keep their jobs in a local variable, and offer no other way to them."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, names = frame.f_globals.get("__name__", ""), frame.f_locals
        if module.startswith("hydra_plugins.hydra_submitit_launcher") and "jobs" in names:
            return [partial(lambda job: job.results()[0], job) for job in names["jobs"]]
        if module.startswith("hydra_plugins.hydra_ray_launcher") and "runs" in names:
            return [partial(frame.f_globals["ray"].get, run) for run in names["runs"]]
    return []


def _fail_what_is_missing(assignment: Assignment, outcome: _Job | Exception) -> None:
    folder = assignment.folder.parent
    remedy = "Put output_dir on a disk that every machine has at the same path"
    if isinstance(outcome, _Job):
        cause = f"the job ran on {outcome.host}, which does not share the disk of {folder}. {remedy}"
    elif isinstance(outcome, _LostJob):  # Slurm's jobs come and go through that disk too
        cause = f"the job was killed, or its machine does not share the disk of {folder}: {outcome}"
    else:
        cause = f"the launcher gave no result: {type(outcome).__name__}: {outcome}"
    for repeat in set(assignment.missing_repeats) - set(assignment.results().failures):
        assignment.store_failure(repeat, cause, "")


def _note_shared_cores(assignment: Assignment, repeats: list[int]) -> None:
    note = Finding("shared_cores", "another point ran on the same cores at the same time")
    for repeat, result in assignment.results().results.items():
        if repeat in repeats:
            verdict = replace(result.verdict, notes=[*result.verdict.notes, note])
            files.write(assignment.folder / str(repeat) / files.RESULT, replace(result, verdict=verdict))
