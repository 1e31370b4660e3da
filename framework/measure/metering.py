"""Runs a point's metrics around a load and after it. One that fails takes nothing from the others."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, describe
from inferlab.contracts.findings import Finding
from inferlab.contracts.protocols import (
    DirectedMetric,
    Direction,
    DistributedMetric,
    ForeseeingMetric,
    Metric,
    MetricWithChosenHeadline,
    MetricWithHeadline,
    SamplingMetric,
    ScoringMetric,
    WatchingMetric,
)
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run
from inferlab.measure.bounds import Samples
from inferlab.measure.machine import CoreUse, CoreWatch
from inferlab.measure.point import Point


def automatic_metrics(offered: Mapping[str, type]) -> dict[str, Metric]:
    """Those that join a load unasked if they suit it, with their default options."""
    return {name: cls() for name, cls in offered.items() if hasattr(cls, "suits")}


def metrics_for(point: Point, requests: Sequence[Request]) -> dict[str, Metric]:
    automatic: Mapping[str, Any] = point.automatic_metrics
    joining = {
        name: one for name, one in automatic.items() if name not in point.metrics and one.suits(requests)
    }
    return {**point.metrics, **joining}


def expected_names(metrics: Mapping[str, Metric], requests: Sequence[Request]) -> set[str] | None:
    """All the numbers that may come of these requests, or None if a metric does not say."""
    foreseeing = [metric for metric in metrics.values() if isinstance(metric, ForeseeingMetric)]
    names = {name for metric in foreseeing for name in metric.expected_names(requests)}
    return names if len(foreseeing) == len(metrics) else None


class Meters:
    """The metrics of one measurement."""

    def __init__(
        self, metrics: Mapping[str, Metric], handle: Handle, found: Callable[[Finding], None]
    ) -> None:
        self.cores: CoreUse | None = None
        self._metrics, self._handle, self._found = metrics, handle, found
        self._watched: dict[str, object] = {}
        self._chosen_headlines: dict[str, Sequence[str]] = {}
        self._failed: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Those that sample the machine go last, so that what the others do first is not in their figures."""
        last = {
            name for name, each in self._metrics.items() if isinstance(each, SamplingMetric) and each.samples
        }
        with ExitStack() as stack:
            for name in sorted(self._metrics, key=lambda name: (name in last, name)):
                stack.enter_context(self._watch(name))
            cores = CoreWatch(self._handle) if self._handle.pid else None
            yield
            self.cores = cores.use() if cores else None

    def measure(self, run: Run) -> dict[str, dict[str, float]]:
        """The numbers of each metric."""
        numbers = {}
        for name, metric in self._metrics.items():
            if name not in self._failed:
                with self._noting_failure(name):
                    given = metric.measure(replace(run, watched=self._watched.get(name)))
                    numbers[name] = self._finite({key: float(value) for key, value in given.items()})
                    if isinstance(metric, MetricWithChosenHeadline):
                        self._chosen_headlines[name] = metric.headline_for(run)
        return numbers

    def score(self, run: Run) -> dict[int, dict[str, float]]:
        """The scores of each request that has any, by its index."""
        scores: dict[int, dict[str, float]] = {}
        for name, metric in self._metrics.items():
            if name not in self._failed and isinstance(metric, ScoringMetric):
                with self._noting_failure(name):
                    for record in run.records:
                        if given := {
                            key: float(value) for key, value in metric.score_request(record).items()
                        }:
                            scores.setdefault(record.index, {}).update(self._finite(given))
        return scores

    def distributions(self, run: Run) -> dict[str, Samples]:
        samples: dict[str, Samples] = {}
        for name, metric in self._metrics.items():
            if name not in self._failed and isinstance(metric, DistributedMetric):
                with self._noting_failure(name):
                    given = metric.distributions(replace(run, watched=self._watched.get(name)))
                    samples |= {key: np.asarray(values, float) for key, values in given.items()}
        return samples

    def headline(self, numbers: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
        for name, own in numbers.items():
            metric = self._metrics[name]
            usual = metric.headline if isinstance(metric, MetricWithHeadline) else list(own)[:1]
            yield from self._chosen_headlines.get(name, usual)

    def directions(self) -> dict[str, Direction]:
        directed = (metric for metric in self._metrics.values() if isinstance(metric, DirectedMetric))
        return {name: direction for metric in directed for name, direction in metric.better.items()}

    @contextmanager
    def _watch(self, name: str) -> Iterator[None]:
        entered = ExitStack()
        if isinstance(metric := self._metrics[name], WatchingMetric):
            with self._noting_failure(name, unless=ConfigError):  # nothing is measured yet, so none is lost
                self._watched[name] = entered.enter_context(metric.watch(self._handle))
        try:
            yield
        finally:
            with self._noting_failure(name):
                entered.close()

    @contextmanager
    def _noting_failure(self, name: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except Exception as error:
            self._failed.add(name)
            self._found(Finding("metric_failed", f"the metric {name} gave no figures: {describe(error)}"))

    def _finite(self, numbers: dict[str, float]) -> dict[str, float]:
        finite = {key: value for key, value in numbers.items() if math.isfinite(value)}
        if lost := [key for key in numbers if key not in finite]:
            self._found(Finding("metric_failed", f"left out, as no finite number: {', '.join(lost)}"))
        return finite
