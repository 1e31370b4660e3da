"""One measurement, from dataset to verdict."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding, Verdict
from inferlab.contracts.metrics import MetricSpec
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.records import Record
from inferlab.load.plan import Tally
from inferlab.measure.bounds import RISK, Bounds, bounds_of
from inferlab.measure.dry_run import planned_size
from inferlab.measure.machine import CoreUse, usable_cores
from inferlab.measure.metering import Scores
from inferlab.measure.point import Point
from inferlab.measure.probing import UNDECIDED, Decision, Look
from inferlab.measure.sending import Sent, send_load
from inferlab.measure.sizing import MOST_LOADS, next_size
from inferlab.measure.verdict.evidence import Evidence
from inferlab.measure.verdict.judge import judge

TOO_SHORT = ("load_not_reached", "too_short", "still_settling")


@dataclass(frozen=True)
class Measurement:
    records: list[Record]
    metrics_by_plugin: dict[str, dict[str, float]]  # empty if no request succeeded
    headline: list[str]
    specs: dict[str, MetricSpec]
    verdict: Verdict
    failure: str | None  # why there are no metrics to keep: no request succeeded, or the engine was lost
    cores: CoreUse | None
    request: RequestOptions  # these two with the defaults that depend on the dataset decided
    load: LoadOptions
    scores: dict[int, dict[str, float]]  # by a record's index
    fingerprints: dict[int, tuple[int, int]]  # of the prompts as they were sent, by a record's index
    in_window: set[int]  # the indices of the records that latencies and throughputs are of
    bounds: dict[str, Bounds]  # of the metrics that have samples
    decision: Decision | None  # if it is a probe of a capacity search
    size: int  # the sessions that were asked of the dataset
    next_size: int | None  # of a longer load, if this one was too short and one would help
    started: datetime
    finished: datetime

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for numbers in self.metrics_by_plugin.values() for name, value in numbers.items()}


def measure(
    point: Point,
    handle: Handle,
    progress: Callable[[Tally, int], None] = lambda tally, total: None,
    *,
    announce: Callable[[str], None] = lambda message: None,
    sent_before: set[tuple[int, int]] | None = None,
) -> Measurement:
    """Send the point's load, and a longer one for as long as it is too short for what is asked of it.

    `progress` also gets the number of all requests. `sent_before` holds the prompts that this engine has had
    while its cache could not be emptied, and gains those of this load.
    """
    sent_before = set() if sent_before is None else sent_before
    size = planned_size(point)
    for number in itertools.count(1):
        started, findings = datetime.now().astimezone(), [Finding("engine", note) for note in handle.notes]
        sent = send_load(point, handle, size, sent_before, findings.append, progress, announce)
        scores = sent.meters.score(sent.run)
        measurement = _judged(point, size, sent, scores, findings, sent_before, started)
        if workers := _more_workers(point, measurement):
            point = replace(point, load=replace(point.load, workers=workers))
        elif measurement.next_size and (point.question.limits or number < MOST_LOADS):
            size = measurement.next_size
            if (
                any(note.code == "still_settling" for note in measurement.verdict.notes)
                and not point.question.limits
            ):
                point = replace(point, question=replace(point.question, settles_slowly=True))
        else:
            break
    return measurement


def _judged(
    point: Point,
    size: int,
    sent: Sent,
    scores: Scores,
    findings: list[Finding],
    sent_before: set[tuple[int, int]],
    started: datetime,
) -> Measurement:
    run, meters, metrics, is_probe = sent.run, sent.meters, scores.metrics, bool(point.question.limits)
    cached = None if sent.began_clean else sent_before
    evidence = Evidence(sent.workload, run, sent.outcome, list(metrics), meters.cores, cached, is_probe)
    verdict = judge(evidence, findings)
    fingerprints = {index: prompt.fingerprint for index, prompt in sent.outcome.summaries.items()}
    if cached is not None:
        cached.update(fingerprints.values())

    failure = verdict.reasons[0].message if sent.outcome.engine_lost or not run.completed else None
    decision, longer = None, None
    if is_probe and not failure:
        look = Look(point, size, evidence, verdict, scores)
        decision = look.decision()
        longer = look.next_size() if decision.outcome in UNDECIDED else None
    elif point.sizes_itself and not failure and any(note.code in TOO_SHORT for note in verdict.notes):
        longer = next_size(point, size, run)

    codes = [finding.code for finding in (*verdict.reasons, *verdict.notes)]
    shown = [spec.name for code in codes for spec in scores.specs.values() if code in spec.shown_with]
    return Measurement(
        records=sent.outcome.records,
        metrics_by_plugin=scores.by_plugin,
        headline=list(dict.fromkeys([*scores.headline, *shown])),
        specs=scores.specs,
        verdict=verdict,
        failure=failure,
        cores=meters.cores,
        request=sent.workload.options,
        load=replace(sent.workload.load, window="steady" if run.steady else "all"),
        scores=scores.by_request,
        fingerprints=fingerprints,
        in_window={record.index for record in (run.steady or run).records},
        bounds=bounds_of(metrics, scores.distributions, RISK),
        decision=decision,
        size=size,
        next_size=longer,
        started=started,
        finished=datetime.now().astimezone(),
    )


def _more_workers(point: Point, measurement: Measurement) -> int | None:
    """For a probe at which the client fell behind, if it can have more."""
    if measurement.decision is None or measurement.decision.outcome != "client" or point.in_process:
        return None
    workers = min(2 * point.load.workers, max(2, len(usable_cores())))
    return workers if workers > point.load.workers else None
