"""Runs a load in one thread or in several processes, which all start at the same moment.

A worker reports over a pipe: `None` once it is ready, tallies as it goes, `None` again after the
last, and then its outcome; or at any time an exception. It stops when the pipe closes, so it never
outlives the run.
"""

import asyncio
import gc
import heapq
import multiprocessing
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnProcess
from multiprocessing.synchronize import Semaphore
from typing import Any

from inferlab.contracts.clock import Clock
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request
from inferlab.load.generator import LoadGenerator
from inferlab.load.plan import Outcome, Plan, Tally
from inferlab.load.routing import Router, Traffic, connections_to_each
from inferlab.load.scripts import Scripts
from inferlab.load.slots import Slots

REPORT_EVERY_S = 0.25
SPARE_FILES = 64
UNCAPPED_CONNECTIONS = 16  # opened ahead for timed arrivals, which open more as they need them
MOST_FOR_OVERLAPS = 256  # connections that are opened ahead for turns that run together
SWITCH_INTERVAL_S = 0.0005  # how long another thread may keep the event loop from the GIL
SPAWN = multiprocessing.get_context("spawn")


def run_load(
    plan: Plan,
    handle: Handle,
    around: AbstractContextManager[object],
    progress: Callable[[Tally], None],
) -> Outcome:
    """Send the plan. `around` is entered once every worker is ready, and left after the last answer."""
    shares, shared = _split(plan), None
    if len(shares) > 1 and handle.clock != Clock():
        raise ConfigError("load.workers must be 1 for an engine that has a clock of its own")
    if len(shares) > 1:  # timed arrivals fall on any worker, so their slots are all shared from the start
        shared = SPAWN.Semaphore(min(plan.cap or 0, len(plan.sessions)) if plan.due_s else 0)
        handle = _without_functions(handle)
    traffic = Traffic.none_yet(len(handle.targets), SPAWN) if len(handle.targets) > 1 else None
    with _undisturbed(), ExitStack() as stack:
        workers = [_Worker(share, handle, shared, Router(share, traffic)) for share in shares]
        pipes = [stack.enter_context(_started(worker)) for worker in workers]
        for pipe in pipes:
            _receive(pipe)
        with around:
            start_s = handle.clock.now()
            for pipe in pipes:
                pipe.send(start_s)
            _follow(pipes, progress)
        for pipe in pipes:  # only now, as summing up would take cores from those still at work
            pipe.send(None)
        return _merge([_receive(pipe) or workers[0].left.pop() for pipe in pipes])


def check_open_files(plan: Plan, replicas: int = 1) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    needed = replicas * connections_to_each(replicas, _connections_ahead(_split(plan)[0])) + SPARE_FILES
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise ConfigError(
            f"load.concurrency needs {needed} open files in one process, and the limit is {limit}. "
            "Raise it with `ulimit -Hn`, or set more load.workers."
        )


def _split(plan: Plan) -> list[Plan]:
    """Deal the slots to the workers in turn, and each round of sessions in a random order.

    In a fixed order, rows that alternate between long and short would give one worker all the long ones.
    """
    cap, due_s, ramp = plan.cap, plan.due_s, plan.ramp
    count = min(plan.options.workers, len(plan.sessions), cap or sys.maxsize)
    if count == 1:
        return [plan]
    places, dealer = list(range(len(plan.sessions))), random.Random(0)
    for first in range(0, len(places) - count + 1, count):
        places[first : first + count] = dealer.sample(range(first, first + count), count)
    return [
        replace(
            plan,
            sessions=[plan.sessions[place] for place in places[worker::count]],
            due_s=due_s and [due_s[place] for place in places[worker::count]],
            cap=cap and len(range(worker, cap, count)),
            ramp=ramp and replace(ramp, phases=ramp.phases[worker::count]),
        )
        for worker in range(count)
    ]


def _without_functions(handle: Handle) -> Handle:
    """They may not be picklable, and a worker needs none."""
    replicas = tuple(map(_without_functions, handle.replicas))
    router = handle.router and _without_functions(handle.router)
    return replace(handle, reset_cache=None, read_counters=None, replicas=replicas, router=router)


def _connections(share: Plan) -> int:
    return min(len(share.sessions), share.cap or (UNCAPPED_CONNECTIONS if share.due_s else sys.maxsize))


def _connections_ahead(share: Plan) -> int:
    """One for each session under way, and more for the turns that run beside its own."""
    sessions = _connections(share)
    widest = heapq.nlargest(sessions, (session.overlaps for session in share.sessions))
    return sessions + min(MOST_FOR_OVERLAPS, sum(widest))


def _follow(pipes: list[Connection], progress: Callable[[Tally], None]) -> None:
    tallies, running = {pipe: Tally() for pipe in pipes}, list(pipes)
    while running:
        ready = wait(running)
        for pipe in [pipe for pipe in running if pipe in ready]:
            if (tally := _receive(pipe)) is None:
                running.remove(pipe)
            else:
                tallies[pipe] = tally
        progress(sum(tallies.values(), Tally()))


def _merge(outcomes: list[Outcome]) -> Outcome:
    whole = Outcome(
        outcomes[0].start_s,
        ramp_end_s=max(outcome.ramp_end_s for outcome in outcomes),
        engine_lost=any(outcome.engine_lost for outcome in outcomes),
    )
    for outcome in outcomes:
        whole.exchanges += outcome.exchanges
        whole.summaries |= outcome.summaries
        whole.declined += outcome.declined
        whole.replicas |= outcome.replicas
        whole.late_s |= outcome.late_s
        whole.loop_lag_s += outcome.loop_lag_s
    whole.exchanges.sort(key=lambda exchange: exchange.index)
    return whole


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise EngineError("a load worker ended before it had finished. Was it out of memory?") from None
    if isinstance(message, Exception):
        raise message
    return message


@dataclass(frozen=True)
class _Worker:
    share: Plan
    handle: Handle
    shared: Semaphore | None  # the slots that all workers draw on; None if this is the only one
    router: Router
    left: list[Outcome] = field(default_factory=list)  # by a lone worker, which need not pickle it

    def work_apart(self, pipe: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then closes the pipe
        with _undisturbed():
            self.work(pipe)

    def work(self, pipe: Connection) -> None:
        with pipe, suppress(ConnectionError, EOFError, asyncio.CancelledError):  # the run no longer listens
            try:
                generator = self.handle.clock.run(self._generate(pipe))
                pipe.recv()
                self.left.append(replace(generator.outcome(), replicas=self.router.chosen))
                result: Outcome | Exception | None = self.left.pop() if self.shared else None
            except ExceptionGroup as group:
                result = group.exceptions[0]
            except Exception as error:
                result = error
            pipe.send(result)

    async def _generate(self, pipe: Connection) -> LoadGenerator:
        share, clock, now = self.share, self.handle.clock, self.handle.clock.now

        def report() -> None:
            gc.freeze()  # or a collection would go through every record so far, and stall the loop
            if pipe.poll():  # only its closing can make it readable
                load.cancel()
            else:
                pipe.send(generator.tally)

        if share.cap is None:
            slots = Slots(len(share.sessions), None, now)
        else:
            slots = Slots(0 if self.shared and share.due_s else _connections(share), self.shared, now)
        with closing(Scripts(share.sessions)) as scripts:
            await scripts.get_ready()
            async with self.router.connect(self.handle, _connections_ahead(share)) as send:
                pipe.send(None)
                gc.freeze()
                send = _reporting(send, report) if clock.is_virtual else send
                generator = LoadGenerator(share, slots, send, clock, await asyncio.to_thread(pipe.recv))
                load = asyncio.create_task(generator.run(scripts.in_order()))
                while not (clock.is_virtual or (await asyncio.wait([load], timeout=REPORT_EVERY_S))[0]):
                    report()
                await load
                pipe.send(None)
        return generator


def _reporting(send: Send, report: Callable[[], None]) -> Send:
    """In virtual time, reports go by the real time that has passed. A timer would tick through idle weeks."""
    reported_s = time.monotonic()

    def report_if_due() -> None:
        nonlocal reported_s
        if time.monotonic() - reported_s >= REPORT_EVERY_S:
            reported_s = time.monotonic()
            with suppress(ConnectionError):  # the next report finds the pipe closed
                report()

    async def reporting(request: Request) -> Record | Callable[[], Record]:
        report_if_due()
        answer = await send(request)
        report_if_due()
        return answer

    return reporting


@contextmanager
def _started(worker: _Worker) -> Iterator[Connection]:
    """A lone worker gets a thread, as the caller's may have an event loop already, as in a notebook."""
    ours, theirs = multiprocessing.Pipe()
    runner: threading.Thread | SpawnProcess
    if worker.shared is None:
        (runner := threading.Thread(target=worker.work, args=(theirs,), daemon=True)).start()
    else:
        with _ctrl_c_held_back():
            (runner := SPAWN.Process(target=worker.work_apart, args=(theirs,), daemon=True)).start()
        theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        runner.join(timeout=5)


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, and so is spared while it imports, before it can ignore the signal."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the file limit, other threads and full garbage collections from holding the load back."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard, hard)
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
