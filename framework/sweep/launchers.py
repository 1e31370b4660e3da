"""Runs points elsewhere, through one of Hydra's launchers, such as Ray's or submitit's."""

import os
import platform
import re
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from inferlab.config.catalog import discover
from inferlab.config.compose import Composed, Composer
from inferlab.config.hydra_internals import bare_hydra
from inferlab.config.options import SweepOptions, TrackingOptions
from inferlab.config.schema import flatten
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding
from inferlab.measure.machine import usable_cores
from inferlab.results import files
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment, make_assignment
from inferlab.sweep.bench import Bench
from inferlab.sweep.jobs import THREADS, LostJob, thread_limit, wait_for_all
from inferlab.sweep.sealing import seal, unseal


def uses_other_launcher(composer: Composer) -> bool:
    return composer.hydra.runtime.choices["hydra/launcher"] not in ("inferlab", "basic")


def run_elsewhere(composer: Composer, folder: Path, assignments: Sequence[Assignment]) -> None:
    """Each assignment becomes one of the launcher's jobs. They write to the folder themselves."""
    context, config = bare_hydra(folder, launcher=composer.hydra.launcher)
    options = replace(composer.options, cases={}, tracking=TrackingOptions(None))
    points = [
        replace(
            assignment.composed,
            config=seal(assignment.composed.config, assignment.secrets.hide(assignment.composed.config)),
            swept=assignment.swept,
        )
        for assignment in assignments
    ]
    name = composer.hydra.runtime.choices["hydra/launcher"]
    is_ray = "ray" in config.hydra.launcher
    if is_ray:  # Ray sets the threads of a torch that a worker has loaded, so each job gets a new worker
        OmegaConf.update(config, "hydra.launcher.ray.remote.max_calls", 1, force_add=True)
    # Ray allows a job one thread, unless it was given a number of cores or of threads.
    is_sized = re.search(f"{THREADS}|remote.num_cpus", " ".join(flatten(config.hydra.launcher)))
    missing = [assignment.missing_repeats for assignment in assignments]
    say(f"Handing {len(assignments)} points to {name}", stderr=True)
    with NamedTemporaryFile(dir=folder, prefix=".launch-") as witness:
        task = _Task(
            points,
            [assignment.folder for assignment in assignments],
            options,
            Path.cwd(),
            Path(witness.name),
            restores_threads=is_ray and not is_sized,
            threads=os.environ.get(THREADS),
        )
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        jobs = [[f"+job={number}"] for number in range(len(assignments))]
        outcomes = wait_for_all(lambda: launcher.launch(jobs, 0), len(jobs))

    stays = [outcome for outcome in outcomes if isinstance(outcome, _Stay)]
    for assignment, repeats, outcome in zip(assignments, missing, outcomes, strict=True):
        if not (isinstance(outcome, _Stay) and outcome.config_error):
            _fail_what_is_missing(assignment, outcome)
        if outcome in stays and any(outcome.shared_cores_with(s) for s in stays if s is not outcome):
            _note_shared_cores(assignment, repeats)
    for stay in stays:
        if stay.config_error:
            raise ConfigError(stay.config_error)


@dataclass(frozen=True)
class _Stay:
    """Where and when a job ran."""

    host: str
    cores: set[int]
    start_s: float
    end_s: float
    config_error: str | None

    def shared_cores_with(self, other: "_Stay") -> bool:
        at_once = self.start_s < other.end_s and other.start_s < self.end_s
        return at_once and self.host == other.host and bool(self.cores & other.cores)


@dataclass(frozen=True)
class _Task:
    """What a launcher calls on the other machine: one point, with its own engine, its repeats in a row."""

    points: list[Composed]
    folders: list[Path]
    options: SweepOptions
    working_dir: Path
    witness: Path  # a file in the sweep's folder, which only a machine that shares the disk sees
    restores_threads: bool
    threads: str | None  # the limit that the command itself ran under

    def __call__(self, config: DictConfig) -> _Stay:
        start_s, config_error = time.time(), None
        if not self.witness.exists():  # whatever it measured would stay on this machine
            return _Stay(platform.node(), set(), start_s, start_s, None)
        with suppress(OSError):
            os.chdir(self.working_dir)
        point, folder = self.points[config.job], self.folders[config.job]
        try:
            with thread_limit(self.threads) if self.restores_threads else nullcontext():
                self._measure(point, folder)
        except ConfigError as error:
            config_error = str(error)
        return _Stay(platform.node(), usable_cores(), start_s, time.time(), config_error)

    def _measure(self, point: Composed, folder: Path) -> None:
        point = replace(point, config=unseal(point.config))
        assignment = make_assignment(point, discover(), self.options, folder.parent)
        with closing(Bench(interleave=self.options.interleave)) as bench:
            bench.run([replace(assignment, folder=folder)], lambda assignment, repeat: None)


def _fail_what_is_missing(assignment: Assignment, outcome: _Stay | Exception) -> None:
    folder = assignment.folder.parent
    remedy = "Put output_dir on a disk that every machine has at the same path"
    if isinstance(outcome, _Stay):
        cause = f"the job ran on {outcome.host}, which does not share the disk of {folder}. {remedy}"
    elif isinstance(outcome, LostJob):  # Slurm's jobs come and go through that disk too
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
