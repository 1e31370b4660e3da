"""One measurement, from dataset to verdict."""

import secrets
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding, Verdict
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.protocols import Direction
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run
from inferlab.contracts.tokenizer import TokenizerUnknown
from inferlab.load.plan import Outcome, Tally
from inferlab.load.workers import check_open_files, run_load
from inferlab.measure.ideal_cache import with_ideal_cache
from inferlab.measure.machine import CoreUse
from inferlab.measure.metering import Meters, expected_names
from inferlab.measure.planning import Workload, build_workload
from inferlab.measure.point import Point
from inferlab.measure.verdict.counts import check_counts
from inferlab.measure.verdict.evidence import Evidence
from inferlab.measure.verdict.judge import judge
from inferlab.measure.verdict.streams import check_streams

# What a table must show beside its usual figures, where there is a finding of that code.
FIGURE_OF_CODE = {
    "errors": "error_share",
    "some_errors": "error_share",
    "retried": "retries",
    "slot_wait": "mean_wait_ms",
    "outgrown": "turns_not_sent",
}


@dataclass(frozen=True)
class Measurement:
    records: list[Record]
    metrics_by_plugin: dict[str, dict[str, float]]  # empty if no request succeeded
    headline: list[str]
    better: dict[str, Direction]
    verdict: Verdict
    failure: str | None  # why there are no figures to keep: no request succeeded, or the engine was lost
    cores: CoreUse | None
    request: RequestOptions  # these two with the defaults that depend on the dataset decided
    load: LoadOptions
    scores: dict[int, dict[str, float]]  # by a record's index
    fingerprints: dict[int, tuple[int, int]]  # of the prompts as they were sent, by a record's index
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
    """Empty the cache, warm up, send the load and judge it.

    `progress` also gets the number of all requests. `sent_before` holds the prompts that this engine has had
    while its cache could not be emptied, and gains those of this load.
    """
    started = datetime.now().astimezone()
    findings = [Finding("engine", note) for note in handle.notes]
    found = findings.append
    sent_before = set() if sent_before is None else sent_before

    is_empty = handle.cache == "none" or (handle.reset_cache is not None and handle.reset_cache())
    salt = 0 if is_empty else 1 + secrets.randbits(64)
    # A salt of the user's own stays the same from one measurement to the next.
    salts = not is_empty and handle.cache == "salt" and "cache_salt" not in point.request.extra_body
    workload = build_workload(point, handle, salt, lambda note: found(Finding("dataset", note)), announce)
    workload = workload.salted(salt) if salts else workload
    plan = workload.plan()
    check_open_files(plan)

    expected_names(point.metrics, workload.requests)  # a metric may refuse them

    def report(tally: Tally) -> None:
        progress(tally, len(workload.requests))

    report(Tally())
    warmups = Outcome()
    if workload.load.warmups:
        warmups = run_load(workload.warmups(salt).plan(), handle, nullcontext(), lambda tally: None)
    meters = Meters(point.metrics_for(sessions=workload.has_turns), handle, found)
    outcome = run_load(plan, handle, meters.watching(), report)

    outcome.records = _examined(outcome, workload, handle, found)
    if "sessions" in meters or any(record.cached_tokens for record in outcome.records):
        outcome.records = with_ideal_cache(outcome, warmups)
    run = Run(
        outcome.records,
        workload.options,
        handle,
        lambda note: found(Finding("unverified", note)),
        unsent=_unsent(outcome, workload),
    )
    metrics = meters.measure(run) if run.completed else {}
    scores = meters.score(run)

    outcome.engine_lost |= len(run.completed) < len(run.records) and _is_gone(handle)
    names = [name for numbers in metrics.values() for name in numbers]
    cached = None if is_empty or salts else sent_before
    verdict = judge(Evidence(workload, run, outcome, names, meters.cores, cached), findings)
    fingerprints = {index: prompt.fingerprint for index, prompt in outcome.summaries.items()}
    if cached is not None:
        cached.update(fingerprints.values())

    failure = verdict.reasons[0].message if outcome.engine_lost or not run.completed else None
    shown = [FIGURE_OF_CODE.get(finding.code) for finding in (*verdict.reasons, *verdict.notes)]
    headline = list(dict.fromkeys([*meters.headline(metrics), *filter(None, shown)]))
    return Measurement(
        records=outcome.records,
        metrics_by_plugin=metrics,
        headline=headline,
        better=meters.directions(),
        verdict=verdict,
        failure=failure,
        cores=meters.cores,
        request=workload.options,
        load=workload.load,
        scores=scores,
        fingerprints=fingerprints,
        started=started,
        finished=datetime.now().astimezone(),
    )


def check(point: Point, handle: Handle | None = None) -> set[str] | None:
    """Raise ConfigError for bad input, and give the names of the metrics to come, if they are known.

    Without a handle, what needs the model is left for later.
    """
    if point.in_process and point.load.workers > 1:
        raise ConfigError("load.workers must be 1 for a client that calls the engine in this process")
    with suppress(TokenizerUnknown):
        workload = build_workload(point, handle)
        check_open_files(workload.plan())
        return expected_names(point.metrics_for(sessions=workload.has_turns), workload.requests)
    return expected_names(point.metrics_for(sessions=True), [])


def _examined(
    outcome: Outcome, workload: Workload, handle: Handle, found: Callable[[Finding], None]
) -> list[Record]:
    """The records, each with its request, and without the counts and times that cannot be true."""
    records = []
    for record in outcome.records:
        request, expected = workload.requests[record.index], outcome.summaries[record.index]
        records.append(
            replace(
                record, request=request, output_len=request.output_len, expected_prompt_tokens=expected.tokens
            )
        )
    if workload.preparer.generates:
        records = check_counts(records, workload, handle, found)
    return check_streams(records, found) if workload.options.streamed else records


def _unsent(outcome: Outcome, workload: Workload) -> list[Request]:
    begun = {record.request.session for record in outcome.records}
    return [
        r
        for index, r in enumerate(workload.requests)
        if r.session in begun and index not in outcome.summaries
    ]


def _is_gone(handle: Handle) -> bool:
    """A server that dies with every request in flight refuses no later one, so the load cannot tell."""
    if handle.url is None:
        return False
    address = urlsplit(handle.url)
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        socket.create_connection((address.hostname, port), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
