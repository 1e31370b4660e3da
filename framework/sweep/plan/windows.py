"""Scores parts of a load with the point's own metric plugins, and finds the window where each is worst."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from inferlab.contracts.metrics import MetricPlugin, MetricSpec
from inferlab.contracts.records import Record
from inferlab.contracts.run import Run
from inferlab.contracts.specs import spec_of
from inferlab.measure.bounds import Samples, percent_of, samples_of
from inferlab.measure.point import Point
from inferlab.measure.verdict.trends import queue_growth
from inferlab.results.plans import worst
from inferlab.sweep.plan.traffic import Arrivals

STEPS = 30  # a window slides by this part of its length
GROWTH = MetricSpec("queue_growth", "", "lower", "growth of the queue, where 1 is what chance gives")
LEAST_GROWTH = 0.1  # an error is a share, so a metric that is 0 could have none


@dataclass(frozen=True)
class Worst:
    """The window in which a metric is highest. A request belongs to the windows in which it was sent."""

    value: float
    start_s: float
    end_s: float
    records: list[Record]


@dataclass(frozen=True)
class Windows:
    """A metric plugin, so that a prediction states the errors of the worst windows as it does all others."""

    point: Point
    limited: Sequence[str]
    window_s: float
    arrivals: Arrivals

    @property
    def headline(self) -> list[str]:
        return list(map(worst, self.limited))

    @cached_property
    def metric_specs(self) -> list[MetricSpec]:
        known = {name: spec for plugin in self._plugins for name, spec in plugin.specs().items()}
        specs = (known.get(metric) or MetricSpec(metric) for metric in self.limited)
        return [
            *(MetricSpec(worst(s.name), s.unit, "lower", f"{s.title} in the worst window") for s in specs),
            GROWTH,
        ]

    def measure(self, run: Run) -> dict[str, float]:
        values = {worst(metric): window.value for metric, window in self.worst_of(run).items()}
        return values | {GROWTH.name: max(LEAST_GROWTH, self._growth(run))}

    def worst_of(self, run: Run) -> dict[str, Worst]:
        """Of each limited metric that the load has. Traffic that is shorter than a window is one window."""
        records, step_s, by_step = run.window.records, self.window_s / STEPS, defaultdict(list)
        first_s = min(record.sent_s for record in records)
        for record in records:
            by_step[int((record.sent_s - first_s) / step_s)].append(record)
        steps = sorted(by_step)
        parts, spans, found = [by_step[step] for step in steps], _spans(steps), {}
        value_of = self._over(parts, run)
        for metric in self.limited:
            if values := {span: value for span in spans if (value := value_of(metric, span)) is not None}:
                span = max(values, key=values.__getitem__)
                start_s, inside = first_s + spans[span] * step_s, [r for place in span for r in parts[place]]
                found[metric] = Worst(values[span], start_s, start_s + self.window_s, inside)
        return found

    def value(self, metric: str, run: Run) -> float | None:
        return self._over([run.records], run)(metric, range(1))

    def _over(self, parts: Sequence[Sequence[Record]], run: Run) -> Callable[[str, range], float | None]:
        """Gives a metric of consecutive parts. Windows overlap, so a part's samples are taken only once."""
        plugins = self._plugins

        def run_of(span: Iterable[int]) -> Run:
            records = [record for place in span for record in parts[place]]
            return replace(run, records=records, steady=None, note=lambda message: None)

        @cache
        def distributions(place: int) -> Mapping[str, Samples]:
            part = run_of([place])
            given = (
                plugin.distributions(part) for plugin in plugins if plugin.distributions and part.completed
            )
            return {name: np.asarray(samples, float) for each in given for name, samples in each.items()}

        @cache
        def giver(metric: str) -> MetricPlugin | None:
            """None if the metric is a statistic of samples."""
            is_statistic = percent_of(metric) or metric.startswith("mean_")
            if is_statistic and any(
                samples_of(metric, distributions(n)) is not None for n in range(len(parts))
            ):
                return None
            whole = run_of(range(len(parts)))
            unwatched = (plugin for plugin in plugins if not plugin.watch)  # a watch is of the whole load
            return next((plugin for plugin in unwatched if metric in plugin.measure(whole)), None)

        def value_of(metric: str, span: range) -> float | None:
            if plugin := giver(metric):
                return plugin.measure(part).get(metric) if (part := run_of(span)).completed else None
            of_parts = (samples_of(metric, distributions(place)) for place in span)
            samples = np.concatenate([np.empty(0), *(each for each in of_parts if each is not None)])
            if not len(samples):
                return None
            return float(
                np.percentile(samples, percent) if (percent := percent_of(metric)) else samples.mean()
            )

        return value_of

    def _growth(self, run: Run) -> float:
        """Users wait for their answers, so they build no queue. A trace's may drain, unless it is long."""
        if self.arrivals == "users" or not (growth := queue_growth(run.completed)):
            return 0.0
        lasting_s = min(self.window_s, max(r.sent_s for r in run.records) / 2) * (self.arrivals == "trace")
        return growth.size if growth.late_s - growth.early_s > lasting_s else 0.0

    @cached_property
    def _plugins(self) -> list[MetricPlugin]:
        metrics = {**self.point.automatic_metrics, **self.point.metrics}
        return [spec_of(metric, MetricPlugin) for metric in metrics.values()]


def _spans(steps: list[int]) -> dict[range, int]:
    """The places in `steps` that each window holds, and its first step. In a lull, many hold the same."""
    last_start = max(0, steps[-1] - STEPS + 1)
    starts = {min(max(0, step - back), last_start) for step in steps for back in range(STEPS)}
    return {
        range(bisect.bisect_left(steps, start), bisect.bisect_left(steps, start + STEPS)): start
        for start in sorted(starts)
    }
