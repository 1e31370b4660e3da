"""One measurement, from dataset to verdict."""

import secrets
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding, Verdict
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.protocols import Direction
from inferlab.contracts.records import Record, Run
from inferlab.contracts.tokenizer import TokenizerUnknown
from inferlab.load.generator import Outcome
from inferlab.load.workers import check_open_files, run_load
from inferlab.measure.machine import CoreUse
from inferlab.measure.metering import Meters
from inferlab.measure.planning import build_workload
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

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for numbers in self.metrics_by_plugin.values() for name, value in numbers.items()}


def measure(
    point: Point,
    handle: Handle,
    progress: Callable[[int, int], None] | None = None,
    *,
    announce: Callable[[str], None] = lambda message: None,
    sent_before: set[tuple[int, int]] | None = None,
) -> Measurement:
    """Empty the cache, warm up, send the load and judge it.

    `progress` gets (finished, all) requests. `sent_before` holds the prompts that this engine has had while
    its cache could not be emptied, and gains those of this load.
    """
    findings = [Finding("engine", note) for note in handle.notes]
    found = findings.append
    sent_before = set() if sent_before is None else sent_before

    is_empty = handle.cache == "none" or (handle.reset_cache is not None and handle.reset_cache())
    salt = 0 if is_empty else 1 + secrets.randbits(64)
    # A salt of the user's own stays the same from one measurement to the next.
    salts = not is_empty and handle.cache == "salt" and "cache_salt" not in point.request.extra_body
    asked = build_workload(point, handle, salt, lambda note: found(Finding("dataset", note)), announce)
    workload = asked.salted(salt) if salts else asked
    check_open_files(workload)

    def report(done: int) -> None:
        if progress:
            progress(done, len(workload.requests))

    report(0)
    warmups = Outcome()
    if workload.load.warmups:
        warmups = run_load(workload.warmups(salt), handle, nullcontext(), lambda done: None)
    meters = Meters(point.metrics, handle, found)
    outcome = run_load(workload, handle, meters.watching(), report)

    records = check_counts(outcome.records, asked, handle, found)
    if asked.options.streamed:
        records = check_streams(records, found)
    run = Run(records, asked.options, handle, lambda note: found(Finding("unverified", note)))
    metrics = meters.measure(run) if run.completed else {}

    lost = outcome.engine_lost or (len(run.completed) < len(records) and _is_gone(handle))
    names = [name for numbers in metrics.values() for name in numbers]
    outcome = replace(outcome, records=records, engine_lost=lost)
    cached = None if is_empty or salts else sent_before
    verdict = judge(Evidence(asked, handle, outcome, warmups, names, meters.cores, cached), findings)
    if cached is not None:
        cached.update(prompt.fingerprint for prompt in outcome.prompts)

    failure = verdict.reasons[0].message if lost or not run.completed else None
    shown = [FIGURE_OF_CODE.get(finding.code) for finding in (*verdict.reasons, *verdict.notes)]
    headline = list(dict.fromkeys([*meters.headline(metrics), *filter(None, shown)]))
    return Measurement(
        records,
        metrics,
        headline,
        meters.directions(),
        verdict,
        failure,
        meters.cores,
        asked.options,
        asked.load,
    )


def check(point: Point, handle: Handle | None = None) -> None:
    """Raise ConfigError for bad input. Without a handle, what needs the model is left for later."""
    if point.in_process and point.load.workers > 1:
        raise ConfigError("load.workers must be 1 for a client that calls the engine in this process")
    with suppress(TokenizerUnknown):
        check_open_files(build_workload(point, handle))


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
