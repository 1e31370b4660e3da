"""Predicts a fleet, and decides whether it keeps the limits even at the slow end of the error."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.predictions import Prediction
from inferlab.contracts.records import Record
from inferlab.contracts.run import Run, Window
from inferlab.measure.measurement import Measurement, measure
from inferlab.measure.point import Point
from inferlab.measure.trials import Decision, Outcome
from inferlab.measure.verdict.traffic import CLEAR_QUEUE_GROWTH
from inferlab.results.plans import worst
from inferlab.results.progress import load_progress
from inferlab.results.wording import figure
from inferlab.simulation.profile import Profile
from inferlab.simulation.replay import Served, replay
from inferlab.sweep.assignment import Method
from inferlab.sweep.plan.excerpt import Excerpt
from inferlab.sweep.plan.traffic import Traffic
from inferlab.sweep.plan.windows import GROWTH, Windows

FEW_REQUESTS = 100  # in a window, so that a high percentile is its slowest request

Objection = tuple[Outcome, str]


@dataclass(frozen=True)
class Predictor:
    """It decides as a trial does. `near` is within the error of a limit, and `invalid` past all help."""

    profile: Profile
    traffic: Traffic
    limits: Mapping[str, float]
    window_s: float

    @property
    def method(self) -> Method:
        return Method(self._predict, [asdict(self.traffic), self.limits, self.window_s])

    def keeps_limits(self, point: Point, times: float) -> bool:
        """With so many times the traffic. Nothing is stored, so one pass at the slow end is enough."""
        with point.engine.start(point.launch(Path(os.devnull))) as handle:
            assert handle.simulation is not None
            slowest = handle.simulation.at_its_slowest() if handle.simulation.at_its_slowest else handle
            with load_progress(f"Headroom: predicting {times:.2f} times the traffic", None) as advance:
                measurement = measure(self._scored(point, times), slowest, advance, with_errors=False)
        assert slowest.simulation is not None
        errors = {worst(metric): slowest.simulation.own_error(metric) or 0.0 for metric in self.limits}
        return not (
            measurement.failure or self._objection(replace(measurement, prediction=Prediction(errors)))
        )

    def excerpt(self, point: Point) -> Excerpt:
        """Of the window that comes nearest to a limit. The folder lacks the times of the chunks."""
        with (
            point.engine.start(point.launch(Path(os.devnull))) as handle,
            load_progress("Finding the worst window", None) as advance,
        ):
            measurement = measure(self.traffic.applied(point), handle, advance, with_errors=False)
        windows = self._windows(point).worst_of(_run_of(measurement, handle))
        nearest = max(windows, key=lambda metric: windows[metric].value / (self.limits[metric] or 1))
        return Excerpt.of(measurement.records, windows[nearest], self.profile)

    def _predict(self, point: Point, handle: Handle, *rest: Any, **named: Any) -> Measurement:
        measurement = measure(self._scored(point), handle, *rest, **named)
        if not measurement.metrics:  # no request succeeded
            return measurement
        for metric in self.limits:
            if worst(metric) not in measurement.metrics:
                failures = (note for note in measurement.verdict.notes if note.code == "metric_failed")
                causes = "".join(f" {failure.message}." for failure in failures)
                raise ConfigError(f"plan.limits.{metric}: no window has such a metric.{causes}")
        if not (objection := _refusals(measurement)) and (objection := self._objection(measurement)):
            objection = self._missed_alone(self._windows(point), measurement, handle) or objection
        records = measurement.records
        in_flight = sum(r.finished_s - r.sent_s for r in records) / max(r.finished_s for r in records)
        return replace(
            measurement,
            failure=None,  # a fleet that fell silent is only too small
            size=self.traffic.sessions or measurement.size,
            decision=Decision(*objection or ("sustained", ""), in_flight),
        )

    def _scored(self, point: Point, times: float = 1.0) -> Point:
        metrics = {"worst windows": self._windows(point), **point.metrics}
        return replace(self.traffic.applied(point, times), metrics=metrics)

    def _objection(self, measurement: Measurement) -> Objection | None:
        if timeouts := [each.message for each in measurement.verdict.reasons if each.code == "errors"]:
            return "failed", timeouts[0]
        metrics = measurement.metrics
        for metric, limit in self.limits.items():
            if (value := metrics[worst(metric)]) > limit:
                return "failed", f"{metric} reaches {figure(value)}, over the limit of {limit:g}"
        if metrics[GROWTH.name] > CLEAR_QUEUE_GROWTH:
            return "failed", "the queue keeps growing"
        for metric, limit in self.limits.items():
            if (most := _at_most(worst(metric), measurement)) > limit:
                reaches = f"{metric} reaches {figure(metrics[worst(metric)])}"
                return "near", f"{reaches}, and within its error {figure(most)}, over the limit of {limit:g}"
        if _at_most(GROWTH.name, measurement) > CLEAR_QUEUE_GROWTH:
            return "near", "the queue keeps growing if the server is as slow as it may be"
        return None

    def _missed_alone(self, windows: Windows, measurement: Measurement, handle: Handle) -> Objection | None:
        run = _run_of(measurement, handle)
        for metric, window in windows.worst_of(run).items():
            limit, count = self.limits[metric], len(window.records)
            if window.value <= limit:
                continue
            if (
                alone := windows.value(metric, replace(run, records=_alone(window.records, self.profile)))
                or 0
            ) > limit:
                thin = ". A longer plan.window_s would hold more requests" * (count < FEW_REQUESTS)
                return "invalid", (
                    f"even if each has a replica to itself, the {count:,} requests of the window from "
                    f"{window.start_s:,.0f} s have a predicted {metric} of {figure(alone)}, over the limit "
                    f"of {limit:g}{thin}"
                )
        return None

    def _windows(self, point: Point) -> Windows:
        return Windows(point, list(self.limits), self.window_s, self.traffic.arrivals)


def _at_most(metric: str, measurement: Measurement) -> float:
    errors = measurement.prediction.errors if measurement.prediction else {}
    return measurement.metrics[metric] * (1 + errors.get(metric, 0))


def _refusals(measurement: Measurement) -> Objection | None:
    """Requests that failed at once, rather than by their timeout."""
    records, load = measurement.records, measurement.load
    refused = [r for r in records if r.error and r.finished_s - r.sent_s < load.timeout_s / 2]
    if len(refused) <= load.max_error_share * len(records):
        return None
    failed = f"{len(refused):,} of {len(records):,} requests fail on any replica"
    return "invalid", f"{failed} ({refused[0].error}). Set load.max_error_share to allow that"


def _run_of(measurement: Measurement, handle: Handle) -> Run:
    steady = Window.whole([record for record in measurement.records if record.index in measurement.in_window])
    return Run(measurement.records, measurement.request, handle, lambda message: None, steady=steady)


def _alone(records: Sequence[Record], profile: Profile) -> list[Record]:
    """As each would be served by an idle replica, whose cache holds all that earlier requests had."""
    has_cache = profile.limits.prefix_caching
    profile = replace(profile, limits=replace(profile.limits, prefix_caching=True, kv_cache_tokens=None))

    @cache
    def times_s(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> list[float]:
        return replay(profile, [Served(0.0, prompt_tokens, cached_tokens, output_tokens, [0.0])])[0][
            0
        ].times_s

    def alone(record: Record) -> Record:
        # A later turn's history may be unknown to the ideal, which goes by the tokens that the client knows.
        unknown = record.prompt_tokens if record.ideal_cached_tokens is None and record.request.turn else 0
        cached = max(has_cache * (record.ideal_cached_tokens or unknown or 0), record.cached_tokens or 0)
        times = times_s(record.prompt_tokens or 1, cached, record.answer_tokens)
        choices = [replace(c, chunk_times_s=times if c.chunk_times_s else ()) for c in record.choices]
        return replace(record, scheduled_s=0.0, sent_s=0.0, finished_s=times[-1], choices=choices)

    return [alone(record) for record in records if record.error is None]
