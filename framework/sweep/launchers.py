"""Joins a sweep to Hydra's plugins: a sweeper that picks its points, or a launcher that runs them elsewhere.

Those plugins write their config, overrides and jobs to disk, so they are given none with a secret in it.
"""

import itertools
import json
import math
import os
import platform
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from inferlab.config.catalog import discover
from inferlab.config.compose import Composed, Composer
from inferlab.config.options import SweepOptions, TrackingOptions
from inferlab.config.schema import suggestion
from inferlab.config.secrets import Secrets
from inferlab.config.sources import LAUNCHER, LAUNCHER_MODULE
from inferlab.errors import ConfigError
from inferlab.machine import usable_cores
from inferlab.results import folder as files
from inferlab.results.folder import PointResults, show
from inferlab.results.table import figure
from inferlab.results.terminal import say
from inferlab.sweep.bench import Bench
from inferlab.sweep.capacity import Launch
from inferlab.sweep.job import Job, make_job
from inferlab.verdict.findings import Finding


def has_own_sweeper(composer: Composer) -> bool:
    return bool(composer.hydra.runtime.choices["hydra/sweeper"] != "basic")


def has_own_launcher(composer: Composer) -> bool:
    return composer.hydra.runtime.choices["hydra/launcher"] not in ("inferlab", "basic")


def run_sweeper(composer: Composer, folder: Path, launch: Launch) -> list[str]:
    """Let a sweeper such as Optuna's ask for points, and return what it found."""
    objectives = []

    def measure(batch: Sequence[Sequence[str]]) -> list[float]:
        values = [_objective(point, composer.options) for point in launch(batch)]
        objectives.extend(values)
        return values

    sys.modules[LAUNCHER_MODULE] = sys.modules[__name__]
    Plugins.instance().register(SweepLauncher)
    context, config = _bare_hydra(folder, sweeper=composer.hydra.sweeper, launcher={"_target_": LAUNCHER})
    config.hydra.sweeper.params = None
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=context, task_function=measure, config=config
    )
    try:
        sweeper.sweep([str(override.input_line) for override in composer.axes.values()])
    except ValueError:
        if objectives and all(map(math.isnan, objectives)):
            return []  # Optuna has no best point to name; the table says why
        raise
    best = folder / "optimization_results.yaml"
    found: Any = OmegaConf.load(best) if best.exists() else {}
    if "best_params" not in found:
        return []
    values = " ".join(f"{key}={show(value)}" for key, value in found.best_params.items())
    return [f"Best {composer.options.objective}: {figure(found.best_value)}, with {values}."]


class SweepLauncher(Launcher):
    """Hands a sweeper's batch to the sweep whole, rather than point by point."""

    __module__ = LAUNCHER_MODULE

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._measure = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return [
            JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=objective)
            for overrides, objective in zip(job_overrides, self._measure(job_overrides), strict=True)
        ]


def _objective(point: PointResults, options: SweepOptions) -> float:
    if point.failures or not point.results or (options.strict and point.reasons):
        return math.nan
    value = point.mean(options.objective)
    if value is None:
        hint = suggestion(options.objective, point.metric_names)
        raise ConfigError(f"objective: the points have no metric {options.objective}.{hint}")
    return value


def run_elsewhere(composer: Composer, folder: Path, jobs: Sequence[Job]) -> None:
    """Run each job through a launcher such as Ray's or submitit's. They write to the folder themselves."""
    context, config = _bare_hydra(folder, launcher=composer.hydra.launcher)
    options = replace(composer.options, cases={}, tracking=TrackingOptions(None))
    points = [
        Composed(_seal(job.composed.config, Secrets().hide(job.composed.config)), job.swept) for job in jobs
    ]
    task = _Task(points, [job.folder for job in jobs], options, Path.cwd())
    launcher = Plugins.instance().instantiate_launcher(context, task, config)
    missing = [job.missing_repeats for job in jobs]
    say(f"Handing {len(jobs)} points to {composer.hydra.runtime.choices['hydra/launcher']}", stderr=True)
    try:
        stays = [done.return_value for done in launcher.launch([[f"+job={n}"] for n in range(len(jobs))], 0)]
    except Exception as error:  # each launcher has its own, for a job that was killed or never placed
        for job in jobs:
            for repeat in set(job.missing_repeats) - set(job.results().failures):
                job.store_failure(repeat, f"the launcher gave no result: {type(error).__name__}: {error}", "")
        return
    for job, repeats, stay in zip(jobs, missing, stays, strict=True):
        if any(stay.shared_cores_with(other) for other in stays if other is not stay):
            _note_shared_cores(job, repeats)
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
            job = make_job(
                replace(point, config=_unseal(point.config)), discover(), self.options, folder.parent
            )
            with closing(Bench(interleave=self.options.interleave)) as bench:
                bench.run([replace(job, folder=folder)], lambda job, repeat: None)
        except ConfigError as error:
            config_error = str(error)
        return _Stay(platform.node(), usable_cores(), start_s, time.time(), config_error)


@dataclass(frozen=True)
class _Sealed:
    """A secret that travels in the environment, which launchers pass on and do not store."""

    variable: str


def _seal(value: Any, hidden: Any) -> Any:
    if value == hidden:
        return value
    if isinstance(value, dict):
        return {key: _seal(value[key], hidden[key]) for key in value}
    text = json.dumps(value)
    variables = (f"INFERLAB_SECRET_{n}" for n in itertools.count())
    return _Sealed(next(name for name in variables if os.environ.setdefault(name, text) == text))


def _unseal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unseal(inner) for key, inner in value.items()}
    if not isinstance(value, _Sealed):
        return value
    if value.variable not in os.environ:
        raise ConfigError(f"the config holds a secret, but the launcher did not pass {value.variable} on")
    return json.loads(os.environ[value.variable])


def _note_shared_cores(job: Job, repeats: list[int]) -> None:
    note = Finding("shared_cores", "another point ran on the same cores at the same time")
    for repeat, result in job.results().results.items():
        if repeat in repeats:
            verdict = replace(result.verdict, notes=[*result.verdict.notes, note])
            files.write(job.folder / str(repeat) / files.RESULT, replace(result, verdict=verdict))


def _bare_hydra(folder: Path, **nodes: Any) -> tuple[HydraContext, DictConfig]:
    """A config that holds Hydra's own keys alone, and makes it write no file of its own."""
    loader = ConfigLoaderImpl(create_config_search_path(None))
    overrides = [f"hydra.sweep.dir={json.dumps(str(folder), ensure_ascii=False)}", "hydra.sweep.subdir=."]
    overrides += ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    config = loader.load_configuration(None, [*overrides, "hydra.job.name=inferlab"], RunMode.MULTIRUN)
    with open_dict(config):
        for name, node in nodes.items():
            OmegaConf.update(config, f"hydra.{name}", node, merge=False)
    return HydraContext(loader, Callbacks()), config
