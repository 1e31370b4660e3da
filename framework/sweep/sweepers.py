"""Lets one of Hydra's sweepers, such as Optuna's, pick a sweep's points."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from inferlab.config.compose import Composer
from inferlab.config.hydra_internals import LAUNCHER, bare_hydra, offer_launcher
from inferlab.config.options import SweepOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.results.measured import PointResults
from inferlab.results.pairs import Pair
from inferlab.results.wording import figure, show, with_error
from inferlab.sweep.capacity import MeasureBatch

BEST = "optimization_results.yaml"  # Optuna's sweeper writes it


def run_sweeper(composer: Composer, folder: Path, launch: MeasureBatch) -> list[str]:
    """Let a sweeper such as Optuna's ask for points, and return what it found."""
    objectives: list[float] = []
    points: list[PointResults] = []

    def measure(batch: Sequence[Sequence[str]]) -> list[float]:
        launched = launch(batch)
        values = [_objective(point, composer.options) for point in launched]
        points.extend(launched)
        objectives.extend(values)
        return values

    offer_launcher(SweepLauncher)
    context, config = bare_hydra(folder, sweeper=composer.hydra.sweeper, launcher={"_target_": LAUNCHER})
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
    best = folder / BEST
    found: Any = OmegaConf.load(best) if best.exists() else {}
    if "best_params" not in found:
        return []
    values = " ".join(f"{key}={show(value)}" for key, value in found.best_params.items())
    metric, value = composer.options.objective, found.best_value
    scored = {p.folder: p for p, each in zip(points, objectives, strict=True) if not math.isnan(each)}
    # A study that Optuna has kept may have its best from an earlier command, whose error is not at hand.
    winner = next((point for point in scored.values() if point.mean(metric) == value), None)
    if not any(point.is_predicted for point in ([winner] if winner else points)):
        return [f"Best {metric}: {figure(value)}, with {values}."]
    error = winner.expected_error(metric) if winner else None
    OmegaConf.save({**found, "predicted": True, "expected_error": error}, best)
    changes = [Pair(p, winner).change(metric, 1) for p in scored.values() if winner and p is not winner]
    level = sum(change is None or change[0] <= 0 <= change[1] for change in changes)
    doubt = f" Given the expected error, {level} of the other points may be as good." * bool(level)
    return [f"Best predicted {metric}: {with_error(figure(value), error)}, with {values}.{doubt}"]


class SweepLauncher(Launcher):
    """Hands a sweeper's batch to the sweep whole, rather than point by point."""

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
