"""Runs points elsewhere, through one of Hydra's launchers, such as Ray's or submitit's."""

import os
import platform
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from inferlab.config.catalog import discover
from inferlab.config.compose import Composed, Composer
from inferlab.config.hydra_internals import bare_hydra
from inferlab.config.options import SweepOptions, TrackingOptions
from inferlab.config.secrets import Secrets
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding
from inferlab.measure.machine import usable_cores
from inferlab.results import files
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment, make_assignment
from inferlab.sweep.bench import Bench
from inferlab.sweep.sealing import seal, unseal


def uses_other_launcher(composer: Composer) -> bool:
    return composer.hydra.runtime.choices["hydra/launcher"] not in ("inferlab", "basic")


def run_elsewhere(composer: Composer, folder: Path, assignments: Sequence[Assignment]) -> None:
    """Each assignment becomes one of the launcher's jobs. They write to the folder themselves."""
    context, config = bare_hydra(folder, launcher=composer.hydra.launcher)
    options = replace(composer.options, cases={}, tracking=TrackingOptions(None))
    points = [
        Composed(
            seal(
                assignment.composed.config,
                Secrets(assignment.point.secret_keys).hide(assignment.composed.config),
            ),
            assignment.swept,
        )
        for assignment in assignments
    ]
    task = _Task(points, [assignment.folder for assignment in assignments], options, Path.cwd())
    launcher = Plugins.instance().instantiate_launcher(context, task, config)
    missing = [assignment.missing_repeats for assignment in assignments]
    say(
        f"Handing {len(assignments)} points to {composer.hydra.runtime.choices['hydra/launcher']}",
        stderr=True,
    )
    try:
        stays = [
            done.return_value for done in launcher.launch([[f"+job={n}"] for n in range(len(assignments))], 0)
        ]
    except Exception as error:  # each launcher has its own, for a job that was killed or never placed
        for assignment in assignments:
            for repeat in set(assignment.missing_repeats) - set(assignment.results().failures):
                assignment.store_failure(
                    repeat, f"the launcher gave no result: {type(error).__name__}: {error}", ""
                )
        return
    for assignment, repeats, stay in zip(assignments, missing, stays, strict=True):
        if any(stay.shared_cores_with(other) for other in stays if other is not stay):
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

    def __call__(self, config: DictConfig) -> _Stay:
        start_s, config_error = time.time(), None
        with suppress(OSError):
            os.chdir(self.working_dir)
        point, folder = self.points[config.job], self.folders[config.job]
        try:
            assignment = make_assignment(
                replace(point, config=unseal(point.config)), discover(), self.options, folder.parent
            )
            with closing(Bench(interleave=self.options.interleave)) as bench:
                bench.run([replace(assignment, folder=folder)], lambda assignment, repeat: None)
        except ConfigError as error:
            config_error = str(error)
        return _Stay(platform.node(), usable_cores(), start_s, time.time(), config_error)


def _note_shared_cores(assignment: Assignment, repeats: list[int]) -> None:
    note = Finding("shared_cores", "another point ran on the same cores at the same time")
    for repeat, result in assignment.results().results.items():
        if repeat in repeats:
            verdict = replace(result.verdict, notes=[*result.verdict.notes, note])
            files.write(assignment.folder / str(repeat) / files.RESULT, replace(result, verdict=verdict))
