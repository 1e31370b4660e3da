"""Sends one load: empties the cache, warms up, plays the sessions and completes their records."""

import secrets
import socket
from collections.abc import Callable, Set
from contextlib import nullcontext
from dataclasses import dataclass
from urllib.parse import urlsplit

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run
from inferlab.load.plan import STARTING, Outcome, Ramp, Tally
from inferlab.load.workers import check_open_files, run_load
from inferlab.measure.metering import Meters, expected_names, metrics_for
from inferlab.measure.planning import Workload, build_workload
from inferlab.measure.point import Point
from inferlab.measure.ramp import plan_ramp
from inferlab.measure.records import completed_records
from inferlab.measure.window import steady_window


@dataclass(frozen=True)
class Sent:
    workload: Workload
    outcome: Outcome
    run: Run
    meters: Meters
    began_clean: bool  # whether earlier prompts were kept from helping


def send_load(
    point: Point,
    handle: Handle,
    size: int,
    sent_before: Set[tuple[int, int]],
    found: Callable[[Finding], None],
    progress: Callable[[Tally, int], None],
    announce: Callable[[str], None],
) -> Sent:
    """`size` is the number of sessions, as far as the dataset leaves that open."""
    is_empty = handle.cache == "none" or (handle.reset_cache is not None and handle.reset_cache())
    salt = 0 if is_empty else 1 + secrets.randbits(64)
    # vLLM may say that it emptied a cache that it did not, and its reset spares a store outside the GPU.
    # A salt of the user's own stays the same from one measurement to the next.
    salts = handle.cache == "salt" and "cache_salt" not in point.request.extra_body
    is_clean = is_empty or salts
    workload = build_workload(
        point,
        handle,
        size,
        salt,
        lambda note: found(Finding("dataset", note)),
        announce,
        frozenset() if is_clean else sent_before,
    )
    workload = workload.salted(secrets.randbits(64)) if salts else workload
    check_open_files(workload.plan())
    expected_names(point.metrics, workload.requests)  # a metric may refuse them

    def report(tally: Tally) -> None:
        progress(tally, len(workload.requests))

    report(STARTING)
    warmups, ramp = _warm_up(workload, handle, point.seed, salt)
    meters = Meters(metrics_for(point, workload.requests), handle, found)
    outcome = run_load(workload.plan(ramp), handle, meters.watching(), report)

    outcome.records = completed_records(outcome, warmups, workload, handle, found)
    outcome.engine_lost |= any(record.error for record in outcome.records) and _is_gone(handle)
    run = Run(
        outcome.records,
        workload.options,
        handle,
        lambda note: found(Finding("unverified", note)),
        unsent=_unsent(outcome, workload),
        steady=steady_window(workload, outcome, settles_slowly=point.question.settles_slowly),
    )
    return Sent(workload, outcome, run, meters, began_clean=is_clean)


def _warm_up(workload: Workload, handle: Handle, seed: int, salt: int) -> tuple[Outcome, Ramp | None]:
    """All the prompts that were sent off the record, and how the load is to begin."""
    sent = Outcome()

    def send(warmups: Workload) -> Outcome:
        outcome = run_load(warmups.plan(), handle, nullcontext(), lambda tally: None)
        sent.summaries |= dict(enumerate(outcome.summaries.values(), start=len(sent.summaries)))
        return outcome

    if workload.load.warmups:
        send(workload.warmups(salt))
    return sent, plan_ramp(workload, seed, send_trial_round=lambda: send(workload.trial_round(salt)))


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
