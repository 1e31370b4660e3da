"""Runs a point's metric plugins around a load and after it. One that fails takes nothing from the others."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from inferlab.contracts.audits import Target
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, describe
from inferlab.contracts.findings import SIGNATURE, Finding
from inferlab.contracts.metrics import CorpusScore, MetricPlugin, MetricSpec, Series
from inferlab.contracts.protocols import Metric
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run
from inferlab.contracts.specs import spec_of
from inferlab.measure.bounds import Samples
from inferlab.measure.machine import CoreUse, CoreWatch
from inferlab.measure.point import Point

MOST_VALUES = 1000  # that are kept of a series


@dataclass(frozen=True)
class Scored:
    """What the metric plugins made of one load."""

    metrics_by_plugin: dict[str, dict[str, float]] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # of each request, by its index
    corpus_scores: dict[str, CorpusScore] = field(default_factory=dict)
    specs: dict[str, MetricSpec] = field(default_factory=dict)
    headline: list[str] = field(default_factory=list)  # the metrics that tables show
    distributions: dict[str, Samples] = field(default_factory=dict)
    series: list[Series] = field(default_factory=list)
    kept: dict[str, bytes] = field(default_factory=dict)  # what each auditor will need, by its name

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for values in self.metrics_by_plugin.values() for name, value in values.items()}


class Meters:
    """The metric plugins of one measurement."""

    def __init__(
        self, metrics: Mapping[str, Metric], handle: Handle, found: Callable[[Finding], None]
    ) -> None:
        self.cores: CoreUse | None = None
        self._handle, self._found = handle, found
        self._watched: dict[str, object] = {}
        self._failed: set[str] = set()
        self._plugins: dict[str, MetricPlugin] = {}
        for name, metric in metrics.items():
            with self._noting_failure(name):  # a member may be a property
                self._plugins[name] = spec_of(metric, MetricPlugin)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Those that sample the machine start last, so that they do not see what the others do first."""
        with ExitStack() as stack:
            for name in sorted(self._plugins, key=lambda name: (bool(self._plugins[name].samples), name)):
                stack.enter_context(self._watch(name, self._plugins[name]))
            cores = CoreWatch(self._handle) if self._handle.pid else None
            yield
            self.cores = cores.use() if cores else None

    def score(self, run: Run) -> Scored:
        scored = Scored()
        for name, plugin in self._plugins.items():
            with self._noting_failure(name):
                scored.specs.update(plugin.specs())
                if name not in self._failed:
                    self._add(scored, name, plugin, replace(run, watched=self._watched.get(name)))
        return scored

    def keep(self, run: Run, target: Target) -> dict[str, bytes]:
        kept = {}
        for name, plugin in self._plugins.items():
            if plugin.keep and plugin.auditor and run.completed and name not in self._failed:
                with self._noting_failure(name):
                    kept[name] = plugin.keep(run, target)
        return kept

    def _add(self, scored: Scored, name: str, plugin: MetricPlugin, run: Run) -> None:
        """If the plugin fails on the way, what it has given so far stays."""
        values = self._finite(plugin.measure(run)) if run.completed else {}
        scored.specs.update(plugin.specs(values))
        if run.completed:
            scored.metrics_by_plugin[name] = values
            usual = list(values)[:1] if plugin.headline is None else plugin.headline
            scored.headline.extend(plugin.headline_for(run) if plugin.headline_for else usual)
            for key, samples in plugin.distributions(run).items() if plugin.distributions else ():
                scored.distributions[key] = np.asarray(samples, float)
            for key, score in plugin.score_corpus(run).items() if plugin.score_corpus else ():
                scored.corpus_scores[key] = replace(score, resamples=list(map(float, score.resamples)))
                self._found(Finding(SIGNATURE, f"{key} is {score.signature}"))
        plain = map(_plain, plugin.series(run)) if plugin.series and run.records else ()
        scored.series.extend(series for series in plain if series.values)
        for record in run.records:
            if plugin.score_request and (given := self._finite(plugin.score_request(record))):
                scored.scores.setdefault(record.index, {}).update(given)
        for finding in plugin.check_run(run, values) if plugin.check_run and run.completed else ():
            self._found(Finding(str(finding.code), str(finding.message), finding.severity))

    @contextmanager
    def _watch(self, name: str, plugin: MetricPlugin) -> Iterator[None]:
        entered = ExitStack()
        if plugin.watch:
            # Nothing is measured yet, so a wrong setting may still end the run, unless nobody asked for it.
            with self._noting_failure(name, unless=() if plugin.is_automatic else ConfigError):
                self._watched[name] = entered.enter_context(plugin.watch(self._handle))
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

    def _finite(self, given: Mapping[str, float]) -> dict[str, float]:
        finite = {key: float(value) for key, value in given.items() if math.isfinite(float(value))}
        if lost := [key for key in given if key not in finite]:
            self._found(Finding("metric_failed", f"left out, as no finite number: {', '.join(lost)}"))
        return finite


def _plain(series: Series) -> Series:
    """As it can be stored: finite numbers in the order of time, and not too many."""
    rows = np.column_stack([series.times_s, series.values]).astype(float)
    rows = rows[np.isfinite(rows).all(axis=1)]
    times_s, values = rows[np.argsort(rows[:, 0], kind="stable")][:: 1 + len(rows) // MOST_VALUES].T
    replica = None if series.replica is None else int(series.replica)
    return Series(str(series.title), times_s.round(4).tolist(), values.tolist(), str(series.unit), replica)


def automatic_metrics(offered: Mapping[str, type]) -> dict[str, Metric]:
    """The plugins that join a load unasked if they suit it. One that is broken stays out."""
    automatic = {}
    for name, cls in offered.items():
        with suppress(Exception):
            may_join = hasattr(cls, "suits_load") or hasattr(cls, "suits_engine")
            if may_join and (plugin := spec_of(metric := cls(), MetricPlugin)).is_automatic:
                plugin.foresee([])
                automatic[name] = metric
    return automatic


def metrics_for(point: Point, requests: Sequence[Request], handle: Handle | None) -> dict[str, Metric]:
    """The point's own plugins, and the automatic ones that suit this load and do not refuse it."""
    metrics = dict(point.metrics)
    for name, metric in point.automatic_metrics.items():
        with suppress(Exception):
            if (plugin := spec_of(metric, MetricPlugin)).suits(requests, handle):
                plugin.foresee(requests)
                metrics.setdefault(name, metric)
    return metrics


def expected_names(metrics: Mapping[str, Metric], requests: Sequence[Request]) -> set[str] | None:
    """All the metrics that may come of these requests, or None if a plugin does not say."""
    foreseen: list[list[str] | None] = []
    for metric in metrics.values():
        try:
            foreseen.append(spec_of(metric, MetricPlugin).foresee(requests))
        except ConfigError:
            raise
        except Exception:  # this costs the foresight, and not the run
            foreseen.append(None)
    return None if None in foreseen else {name for names in foreseen for name in names or ()}


def specs_of(cls: type, options: Mapping[str, object]) -> dict[str, MetricSpec]:
    """What a plugin would give with these options. If it refuses them, its class may still tell."""
    with suppress(Exception):
        plugin = spec_of(cls(**options), MetricPlugin)
        return plugin.specs(plugin.foresee([]) or plugin.headline or ())
    with suppress(Exception):
        return {spec.name: spec for spec in spec_of(cls, MetricPlugin).metric_specs}
    with suppress(Exception):
        return {name: MetricSpec(name) for name in spec_of(cls, MetricPlugin).headline or ()}
    return {}
