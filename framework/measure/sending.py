"""Sends one load in three stages: plans the workload, prepares the server, and plays the sessions."""

import secrets
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding
from inferlab.contracts.options import LoadOptions
from inferlab.contracts.requests import Request
from inferlab.contracts.run import Run
from inferlab.load.plan import STARTING, Outcome, Plan, Tally
from inferlab.load.workers import check_open_files, run_load
from inferlab.measure.affinity import homes_of
from inferlab.measure.answer_room import is_scored
from inferlab.measure.liveness import is_engine_lost
from inferlab.measure.metering import Meters, expected_names, metrics_for
from inferlab.measure.planning import Workload, build_workload
from inferlab.measure.point import Point
from inferlab.measure.records import completed_records
from inferlab.measure.tokenizing import Tokenizing
from inferlab.measure.turns import sent_request
from inferlab.measure.warmups import warm_up
from inferlab.measure.window import steady_window


@dataclass(frozen=True)
class Sent:
    workload: Workload
    outcome: Outcome
    run: Run
    meters: Meters
    plan: Plan
    salt: int
    began_clean: bool = True  # whether earlier prompts were kept from helping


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
    point.check_target(handle)
    is_empty = handle.cache == "none" or (handle.reset_cache is not None and handle.reset_cache())
    salt = 0 if is_empty else 1 + secrets.randbits(64)
    if is_empty and handle.remembers_answers and not is_scored(point):
        salt = _salt_for_new_prompts(sent_before)
    # vLLM may say that it emptied a cache that it did not, and its reset spares a store outside the GPU.
    # A salt of the user's own stays the same from one measurement to the next.
    salts = handle.cache == "salt" and "cache_salt" not in point.request.extra_body
    is_clean = is_empty or salts

    def note(message: str) -> None:
        found(Finding("dataset", message))

    workload = build_workload(point, handle, size, salt, note, announce, set() if is_clean else sent_before)
    if salts:  # under a new salt, a server finds nothing that it cached under another
        salted = replace(workload.preparer, extra_body={"cache_salt": f"{secrets.randbits(64):x}"})
        workload = replace(workload, preparer=salted)
    plan = workload.plan()
    if not handle.simulation:
        check_open_files(plan, len(handle.targets))
    plan = replace(plan, homes=_homes(workload, handle))
    expected_names(point.metrics, workload.requests)  # a metric may refuse them
    return replace(_play(point, handle, workload, plan, salt, found, progress), began_clean=is_clean)


def send_again(sent: Sent, point: Point, handle: Handle, progress: Callable[[Tally, int], None]) -> Sent:
    """The same load, to another simulated engine that has had none yet."""
    return _play(point, handle, sent.workload, sent.plan, sent.salt, lambda finding: None, progress)


def _play(
    point: Point,
    handle: Handle,
    workload: Workload,
    plan: Plan,
    salt: int,
    found: Callable[[Finding], None],
    progress: Callable[[Tally, int], None],
) -> Sent:
    def note_unverified(message: str) -> None:
        found(Finding("unverified", message))

    def report(tally: Tally) -> None:
        progress(tally, len(workload.requests))

    report(STARTING)
    warmups, ramp = warm_up(workload, handle, point.seed, salt)

    meters = Meters(metrics_for(point, workload.requests, handle), handle, found)
    outcome = run_load(replace(plan, ramp=ramp), handle, meters.watching(), report)
    records = completed_records(outcome, warmups, workload, found, is_simulated=bool(handle.simulation))
    outcome.engine_lost = is_engine_lost(handle, outcome, records, found)
    unsent, by_index = _unsent(outcome, workload), {record.index: record for record in records}
    run = Run(records, workload.options, handle, note_unverified, unsent=unsent, start_s=outcome.start_s)
    run = replace(run, as_sent=partial(sent_request, workload.preparer, outcome.summaries, by_index))
    steady = steady_window(workload, outcome, run, settles_slowly=point.question.settles_slowly)
    return Sent(workload, outcome, replace(run, steady=steady), meters, plan, salt)


def _homes(workload: Workload, handle: Handle) -> list[int]:
    routing, replicas = workload.load.routing, len(handle.targets)
    if handle.router and routing != LoadOptions.routing:
        raise ConfigError(
            f"load.routing={routing} cannot apply, as engine.router chooses the replicas. Set that "
            "router's own policy instead."
        )
    if routing != "sticky" or replicas == 1:
        return []
    preparer = workload.preparer
    return homes_of(
        workload.sessions, replicas, preparer.hashed if isinstance(preparer, Tokenizing) else None
    )


def _salt_for_new_prompts(sent_before: Set[tuple[int, int]]) -> int:
    """A server may draft from its earlier answers, which it remembers when its prefix cache is emptied.

    This is 0 for its first load and grows with each, so the same command still sends the same prompts.
    """
    return len(sent_before)


def _unsent(outcome: Outcome, workload: Workload) -> list[Request]:
    begun = {workload.requests[index].session for index in outcome.summaries}
    unsent = (request for index, request in enumerate(workload.requests) if index not in outcome.summaries)
    return [request for request in unsent if request.session in begun]
