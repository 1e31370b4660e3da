"""Replays an excerpt on the real server and on one simulated replica, and compares the two."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Verdict
from inferlab.contracts.metrics import CONVENTIONS, MetricPlugin
from inferlab.contracts.options import LoadOptions
from inferlab.contracts.run import Run, Window
from inferlab.contracts.specs import spec_of
from inferlab.measure.bounds import percent_of
from inferlab.measure.measurement import Measurement, measure
from inferlab.measure.point import Point
from inferlab.results.measured import PointResults
from inferlab.results.plans import Confirmation, Figures, worst
from inferlab.results.wording import figure, with_error
from inferlab.simulation.replay import Served
from inferlab.sweep.plan.excerpt import WARMING, Excerpt, Replay
from inferlab.sweep.plan.traffic import Traffic

# Both have the same arrivals, so chance is only in which step a request meets. This share is left of it
# in any load, and the second where a figure rests on one request.
LASTING_CHANCE, CHANCE_OF_ONE = 0.05, 0.25
OF_OTHER_LOADS = ("unsteady", "few_samples", "cache_miss")  # findings that the warming would set off


@dataclass(frozen=True)
class Replayer:
    """Measures a point's engine with the excerpt in place of the point's traffic."""

    excerpt: Excerpt
    traffic: Traffic

    def __call__(self, point: Point, handle: Handle, *rest: Any, **named: Any) -> Measurement:
        asked = point.load
        load = LoadOptions(
            1, window="all", warmups=asked.warmups, timeout_s=asked.timeout_s, retries=asked.retries
        )
        timed = {name: metric for name, metric in point.metrics.items() if name not in point.auditors}
        metrics = {name: self._narrowed(metric) for name, metric in timed.items()}
        replay = replace(
            point,
            dataset=Replay(self.excerpt, self.traffic.applied(point), handle, point.dataset_spec.synthetic),
            load=replace(load, max_error_share=asked.max_error_share),
            metrics=metrics,
            automatic_metrics={},
        )
        measurement = measure(replay, handle, *rest, **named)
        return replace(
            measurement,
            verdict=Verdict.of(
                each for each in measurement.verdict.findings if each.code not in OF_OTHER_LOADS
            ),
            in_window={r.index for r in measurement.records if r.request.id in self.excerpt.in_window},
        )

    def _narrowed(self, metric: object) -> Any:
        """The plugin, which takes its times and rates from the window's requests alone."""

        def narrow(member: Callable[[Run], Any]) -> Callable[[Run], Any]:
            def of_window(run: Run) -> Any:
                inside = [record for record in run.records if record.request.id in self.excerpt.in_window]
                return member(replace(run, steady=Window.whole(inside)))

            return of_window

        plugin = spec_of(metric, MetricPlugin)
        distributions = plugin.distributions and narrow(plugin.distributions)
        return SimpleNamespace(
            **vars(replace(plugin, measure=narrow(plugin.measure), distributions=distributions))
        )


@dataclass(frozen=True)
class Comparison:
    """The two stored results of one replay."""

    excerpt: Excerpt
    predicted: PointResults
    measured: PointResults
    limits: Mapping[str, float]

    @property
    def figures(self) -> dict[str, Figures]:
        """Of each limit, and of the mean latency, in which a slower server shows most surely."""
        pairs = {
            m: (self.predicted.mean(m), self.measured.mean(m)) for m in [*self.limits, CONVENTIONS.latency]
        }
        return {
            metric: Figures(predicted, self.predicted.expected_error(metric), measured)
            for metric, (predicted, measured) in pairs.items()
            if predicted is not None and measured is not None
        }

    @property
    def disagreement(self) -> str | None:
        """The figure that is furthest beyond its error and chance."""
        beyond = {}
        for metric, each in self.figures.items():
            if (
                abs(each.measured - each.predicted)
                > ((each.error or 0) + self._chance(metric)) * each.predicted
            ):
                beyond[metric] = each.measured / each.predicted - 1 if each.predicted else math.inf
        if not beyond:
            return None
        metric = max(beyond, key=lambda metric: abs(beyond[metric]))
        side = "above" if beyond[metric] > 0 else "below"
        return f"the measured {metric} was {abs(beyond[metric]):.0%} {side} the predicted"

    @property
    def fault(self) -> str | None:
        """Why the measurement says nothing of the prediction."""
        causes = [*(f.cause for f in self.measured.failures.values()), *map(str, self.measured.reasons)]
        causes += [f"it has no {metric}" for metric in self.limits if metric not in self.figures]
        return causes[0].rstrip(".") if causes else None

    @property
    def has_failed_requests(self) -> bool:
        return bool(self.measured.failures) or any(each.code == "errors" for each in self.measured.reasons)

    @property
    def missed(self) -> list[str]:
        return [m for m, each in self.figures.items() if each.measured > self.limits.get(m, math.inf)]

    def leaves_room(self, fleet: PointResults, replicas: int) -> bool:
        """Whether a fleet keeps its limits if it is as much slower than predicted as this replica was."""
        for metric, limit in self.limits.items():
            each, others = self.figures[metric], 1 - 1 / replicas  # which do not share its bad luck
            slower = each.measured / each.predicted - others * self._chance(metric) if each.predicted else 1
            if slower * (fleet.mean(worst(metric)) or 0) > limit or (replicas == 1 and metric in self.missed):
                return False
        return True

    def as_stored(self) -> Confirmation:
        return Confirmation(self.figures, self.predicted.folder.name, self.measured.folder.name)

    def in_words(self) -> str:
        shown = (
            f"{metric} {with_error(figure(each.predicted), each.error)} predicted and "
            f"{figure(each.measured)} measured"
            + (f" (limit {self.limits[metric]:g})" if metric in self.limits else "")
            for metric, each in self.figures.items()
        )
        return f"{describe(self.excerpt)}: {'; '.join(shown)}."

    def load(self) -> list[Served]:
        """For a new fit. Where the server does not say what it had cached, the simulation does."""
        expected = {row["id"]: row for row in self.predicted.requests(0)}
        served = []
        for row in self.measured.requests(0):
            if row["id"] != WARMING and row["first_token_s"] and not row["error"] and row["id"] in expected:
                keys = "prompt_tokens", "cached_tokens", "output_tokens"
                prompt, cached, output = (expected[row["id"]][k] if row[k] is None else row[k] for k in keys)
                served.append(
                    Served(row["sent_s"], prompt, cached, output, [row["first_token_s"], row["finished_s"]])
                )
        return sorted(served, key=lambda each: each.sent_s)

    def _chance(self, metric: str) -> float:
        share_past = 1 - (percent_of(metric) or 0) / 100
        return LASTING_CHANCE + CHANCE_OF_ONE / math.sqrt(max(1, share_past * len(self.excerpt.in_window)))


def describe(excerpt: Excerpt) -> str:
    span = f"from {excerpt.start_s:,.0f} to {excerpt.end_s:,.0f} s"
    return f"the {len(excerpt.in_window):,} requests that the busiest replica got in the worst window, {span}"


def expected_time(predicted: PointResults) -> timedelta:
    return timedelta(seconds=math.ceil(max((row["finished_s"] for row in predicted.requests(0)), default=0)))
