"""Runs a load in one thread or in several processes, which all start at the same moment.

A worker reports over a pipe: `None` once it is ready, tallies as it goes, `None` again after the
last, and then its outcome; or at any time an exception. It stops when the pipe closes, so it never
outlives the run.
"""

import asyncio
import gc
import multiprocessing
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Semaphore
from typing import Any

import uvloop

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.load.generator import LoadGenerator
from inferlab.load.plan import Outcome, Plan, Tally
from inferlab.load.scripts import Scripts
from inferlab.load.slots import Slots

REPORT_EVERY_S = 0.25
SPARE_FILES = 64
UNCAPPED_CONNECTIONS = 16  # opened ahead for timed arrivals, which open more as they need them
SWITCH_INTERVAL_S = 0.0005  # how long another thread may keep the event loop from the GIL
SPAWN = multiprocessing.get_context("spawn")


def run_load(
    plan: Plan,
    handle: Handle,
    around: AbstractContextManager[object],
    progress: Callable[[Tally], None],
) -> Outcome:
    """Send the plan. `around` is entered once every worker is ready, and left after the last answer."""
    shares = _split(plan)
    with ExitStack() as stack:
        stack.enter_context(_undisturbed())
        if len(shares) == 1:
            pipes = [stack.enter_context(_thread(plan, handle))]
        else:
            # Timed arrivals fall on any worker, so all slots are shared from the start.
            shared = SPAWN.Semaphore(min(plan.cap or 0, len(plan.sessions)) if plan.due_s else 0)
            pipes = [stack.enter_context(_process(share, handle, shared)) for share in shares]
        for pipe in pipes:
            _receive(pipe)
        with around:
            start = time.perf_counter()  # this clock is the same in every process
            for pipe in pipes:
                pipe.send(start)
            _follow(pipes, progress)
        for pipe in pipes:  # only now, as summing up would take cores from those still at work
            pipe.send(None)
        return _merge([_receive(pipe) for pipe in pipes])


def check_open_files(plan: Plan) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    needed = _connections(_split(plan)[0]) + SPARE_FILES
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise ConfigError(
            f"load.concurrency needs {needed} open files in one process, and the limit is {limit}. "
            "Raise it with `ulimit -Hn`, or set more load.workers."
        )


def _split(plan: Plan) -> list[Plan]:
    """Deal the slots to the workers in turn, and each round of sessions in a random order.

    In a fixed order, a file whose rows alternate between long and short would give one worker all the long.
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


def _connections(share: Plan) -> int:
    return min(len(share.sessions), share.cap or (UNCAPPED_CONNECTIONS if share.due_s else sys.maxsize))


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
        ramp_end_s=max(outcome.ramp_end_s for outcome in outcomes),
        engine_lost=any(outcome.engine_lost for outcome in outcomes),
    )
    for outcome in outcomes:
        whole.records += outcome.records
        whole.summaries |= outcome.summaries
        whole.declined += outcome.declined
        whole.late_s |= outcome.late_s
        whole.loop_lag_s += outcome.loop_lag_s
    whole.records.sort(key=lambda record: record.index)
    return whole


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise EngineError("a load worker ended before it had finished. Was it out of memory?") from None
    if isinstance(message, Exception):
        raise message
    return message


@contextmanager
def _thread(plan: Plan, handle: Handle) -> Iterator[Connection]:
    """Not the caller's, which may have an event loop of its own, as a notebook does."""
    ours, theirs = multiprocessing.Pipe()
    worker = threading.Thread(target=_work, args=(plan, handle, theirs), daemon=True)
    worker.start()
    try:
        yield ours
    finally:
        ours.close()
        worker.join(timeout=5)


@contextmanager
def _process(share: Plan, handle: Handle, shared: Semaphore) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    arguments = (share, replace(handle, reset_cache=None), theirs, shared)
    worker = SPAWN.Process(target=_work_apart, args=arguments, daemon=True)
    worker.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        worker.join(timeout=5)


def _work_apart(share: Plan, handle: Handle, pipe: Connection, shared: Semaphore) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then closes the pipe
    with _undisturbed():
        _work(share, handle, pipe, shared)


def _work(share: Plan, handle: Handle, pipe: Connection, shared: Semaphore | None = None) -> None:
    with pipe, suppress(ConnectionError, EOFError, asyncio.CancelledError):  # the run has stopped listening
        try:
            generator = uvloop.run(_generate(share, handle, pipe, shared))
            pipe.recv()
            result: Outcome | Exception = generator.outcome()
        except ExceptionGroup as group:
            result = group.exceptions[0]
        except Exception as error:
            result = error
        pipe.send(result)


async def _generate(share: Plan, handle: Handle, pipe: Connection, shared: Semaphore | None) -> LoadGenerator:
    if share.cap is None:
        slots = Slots(len(share.sessions))
    else:
        slots = Slots(0 if shared and share.due_s else min(share.cap, len(share.sessions)), shared)
    with closing(Scripts(share.sessions)) as scripts:
        await scripts.get_ready()
        async with share.client.connect(handle, _connections(share)) as send:
            pipe.send(None)
            gc.freeze()
            generator = LoadGenerator(share, slots, send, start=await asyncio.to_thread(pipe.recv))
            load = asyncio.create_task(generator.run(scripts.in_order()))
            while not (await asyncio.wait([load], timeout=REPORT_EVERY_S))[0]:
                gc.freeze()  # or a collection would go through every record so far, and stall the loop
                if pipe.poll():  # only its closing can make it readable
                    load.cancel()
                else:
                    pipe.send(generator.tally)
            await load
            pipe.send(None)
    return generator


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
