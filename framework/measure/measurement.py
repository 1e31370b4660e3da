"""One measurement: its load is sent, then scored, then judged. Each stage takes the last one's value."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import REPLICA_LOST, Finding, Verdict
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.predictions import Prediction
from inferlab.contracts.records import Record
from inferlab.load.plan import Tally
from inferlab.measure.bounds import RISK, Bounds, bounds_of
from inferlab.measure.dry_run import planned_size
from inferlab.measure.machine import CoreUse, usable_cores
from inferlab.measure.metering import Scored
from inferlab.measure.point import Point
from inferlab.measure.predicting import prediction_of, without_judges
from inferlab.measure.sending import Sent, send_load
from inferlab.measure.sizing import MOST_LOADS, next_size
from inferlab.measure.trials import UNDECIDED, Decision, Look
from inferlab.measure.verdict.evidence import Evidence
from inferlab.measure.verdict.judge import judge

TOO_SHORT = ("load_not_reached", "too_short", "still_settling")


@dataclass(frozen=True, kw_only=True)
class Measurement(Scored):
    """A scored load with its verdict, as it is stored."""

    records: list[Record]
    verdict: Verdict
    failure: str | None  # why there are no metrics to keep: no request succeeded, or the engine was lost
    cores: CoreUse | None
    request: RequestOptions  # these two with the defaults that depend on the dataset decided
    load: LoadOptions
    fingerprints: dict[int, tuple[int, int]]  # of the prompts as they were sent, by a record's index
    in_window: set[int]  # the indices of the records that latencies and throughputs are of
    bounds: dict[str, Bounds]  # of the metrics that have samples
    decision: Decision | None  # if it is a trial of a capacity search
    size: int  # the sessions that were asked of the dataset
    next_size: int | None  # of a longer load, if this one was too short and one would help
    started: datetime
    finished: datetime
    prediction: Prediction | None = None  # if the engine is simulated


def measure(
    point: Point,
    handle: Handle,
    progress: Callable[[Tally, int], None] = lambda tally, total: None,
    *,
    announce: Callable[[str], None] = lambda message: None,
    sent_before: set[tuple[int, int]] | None = None,
    with_errors: bool = True,
) -> Measurement:
    """Send the point's load, and a longer one for as long as it is too short for what is asked of it.

    `progress` also gets the number of all requests. `sent_before` holds the prompts that this engine has had
    and may remember, in a cache that could not be emptied or for its drafts. It gains those of this load.
    A prediction's errors take further passes, which `with_errors=False` saves.
    """
    sent_before = set() if sent_before is None else sent_before
    point = point.for_speculation() if handle.speculates else point
    point, left_out = without_judges(point) if handle.simulation else (point, [])
    size = planned_size(point)
    for number in itertools.count(1):
        started, findings = datetime.now().astimezone(), [Finding("engine", note) for note in handle.notes]
        findings += left_out
        sent = send_load(point, handle, size, sent_before, findings.append, progress, announce)
        evidence = _score(sent, point, findings, sent_before)
        measurement = _judge(evidence, point, size, started)
        if not sent.began_clean or handle.remembers_answers:
            sent_before.update(measurement.fingerprints.values())
        if workers := _more_workers(point, measurement):
            point = replace(point, load=replace(point.load, workers=workers))
        elif measurement.next_size and (point.question.limits or number < MOST_LOADS):
            size = measurement.next_size
            is_settling = any(note.code == "still_settling" for note in measurement.verdict.notes)
            if is_settling and not point.question.limits:
                point = replace(point, question=replace(point.question, settles_slowly=True))
        else:
            break
    if not handle.simulation:
        return measurement
    has_errors = with_errors and not measurement.failure
    prediction = prediction_of(measurement.metrics, sent, point, progress) if has_errors else Prediction()
    return replace(measurement, prediction=prediction)


def _score(sent: Sent, point: Point, found: list[Finding], sent_before: set[tuple[int, int]]) -> Evidence:
    scored, cached = sent.meters.score(sent.run), None if sent.began_clean else sent_before
    if point.auditors:
        scored.kept.update(sent.meters.keep(sent.run, point.target(sent.run.handle)))
    is_trial = bool(point.question.limits)
    if sent.began_clean and sent.run.handle.remembers_answers:
        found = [*found, *_drafted_before(sent, sent_before)]
    return Evidence(sent.workload, sent.run, sent.outcome, scored, found, sent.meters.cores, cached, is_trial)


def _drafted_before(sent: Sent, sent_before: set[tuple[int, int]]) -> Iterator[Finding]:
    prompts = sent.outcome.summaries.values()
    if again := sum(prompt.fingerprint in sent_before for prompt in prompts):
        yield Finding(
            "unverified",
            f"{again} of {len(prompts)} prompts had been sent to this server before. If it drafts from "
            "earlier answers, as suffix decoding does, it needs a restart for each measurement",
        )


def _judge(evidence: Evidence, point: Point, size: int, started: datetime) -> Measurement:
    run, scored, verdict = evidence.run, evidence.scored, judge(evidence, point.dataset_spec)
    failure = verdict.reasons[0].message if evidence.load.engine_lost or not run.completed else None
    decision, longer = None, None
    if evidence.is_trial and not failure:
        look = Look(point, size, evidence, verdict)
        decision = look.decision()
        longer = look.next_size() if decision.outcome in UNDECIDED else None
    elif point.sizes_itself and not failure and any(note.code in TOO_SHORT for note in verdict.notes):
        longer = next_size(point, size, run)

    codes = [finding.code for finding in verdict.findings]
    shown = [spec.name for code in codes for spec in scored.specs.values() if code in spec.shown_with]
    return Measurement(
        **vars(replace(scored, headline=list(dict.fromkeys([*scored.headline, *shown])))),
        records=list(run.records),
        verdict=verdict,
        failure=failure,
        cores=evidence.cores,
        request=evidence.workload.options,
        load=replace(evidence.workload.load, window="steady" if run.steady else "all"),
        fingerprints={index: prompt.fingerprint for index, prompt in evidence.prompts.items()},
        in_window={record.index for record in (run.steady or run).records},
        bounds=bounds_of(scored.metrics, scored.distributions, RISK),
        decision=decision,
        size=size,
        next_size=None if REPLICA_LOST in codes else longer,
        started=started,
        finished=datetime.now().astimezone(),
    )


def _more_workers(point: Point, measurement: Measurement) -> int | None:
    """For a trial at which the client fell behind, if it can have more."""
    if measurement.decision is None or measurement.decision.outcome != "client" or point.in_process:
        return None
    workers = min(2 * point.load.workers, max(2, len(usable_cores())))
    return workers if workers > point.load.workers else None
