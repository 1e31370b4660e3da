"""The thread that owns a core: it builds it, feeds it and steps it."""

import gc
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from inferlab.engine.jobs import Core, Job, Stats, Update

log = logging.getLogger(__name__)

SHUT_DOWN = "the engine was shut down"


class EngineStopped(RuntimeError):
    """The engine was closed, or its step loop failed."""


# Called on the loop's thread, at most once a step, so it must only pass its argument on.
Listener = Callable[[list[Update] | EngineStopped], object]


class StepLoop:
    """Any thread may call its methods. They take effect between two steps."""

    def __init__(self, build: Callable[[], Core]) -> None:
        self.stats = Stats()  # as of the last step
        self.stopped: EngineStopped | None = None
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._listeners: dict[int, Listener] = {}  # by job id
        self._admission = threading.Lock()  # so that no job slips in unheard while the loop stops
        self._submitted = self._added = self._in_stats = 0  # counts of jobs
        # OpenMP's pool and CUDA's state are per thread, so the core is built where it will run.
        built: Future[Core] = Future()
        self._thread = threading.Thread(target=self._run, args=(build, built), name="step loop", daemon=True)
        self._thread.start()
        self._core: Core | None = built.result()

    @property
    def core(self) -> Core:
        """Other threads may use only its `setup`, `check` and `room`."""
        if (core := self._core) is None:
            raise EngineStopped(SHUT_DOWN)
        return core

    @property
    def waiting(self) -> int:
        """Jobs that wait. A core may count each sample of a job, so the jobs in flight bound its figure."""
        return min(self._submitted - self._in_stats + self.stats.waiting, len(self._listeners))

    def submit(self, jobs: list[Job], listener: Listener) -> None:
        """Start `jobs`. `listener` hears of each until `release` is called for it."""

        def add() -> None:
            for job in jobs:
                self.core.add(job)
            self._added += len(jobs)

        with self._admission:
            self.check_alive()
            self._listeners.update({job.id: listener for job in jobs})
            self._submitted += len(jobs)
            self._commands.put(add)

    def abort_choice(self, job_id: int, choice: int) -> None:
        self._commands.put(lambda: self.core.abort(job_id, choice))

    def release(self, job_id: int, *, abort: bool) -> None:
        self._listeners.pop(job_id, None)
        if abort:
            self._commands.put(lambda: self.core.abort(job_id))

    def reset_prefix_cache(self) -> None:
        """Jobs that are submitted after this call find the cache empty."""
        self.check_alive()
        self._commands.put(self.core.reset_prefix_cache)

    def check_alive(self) -> None:
        if self.stopped:
            raise EngineStopped(*self.stopped.args)

    def close(self) -> None:
        def stop() -> None:
            for job_id in self._stop(SHUT_DOWN):
                self.core.abort(job_id)

        self._commands.put(stop)
        self._thread.join()
        self._core = None
        # The next engine, here or in another process, sizes its cache from the memory that is free.
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def _run(self, build: Callable[[], Core], built: Future[Core]) -> None:
        try:
            core = build()
            self.stats = core.stats()
        except BaseException as error:
            built.set_exception(error)
            return
        built.set_result(core)
        try:
            while not self.stopped:
                self._turn(core)
        except BaseException as error:
            log.exception("the step loop failed")
            self._stop(f"the engine's step loop failed: {error!r}")

    def _turn(self, core: Core) -> None:
        if not core.busy():
            self._commands.get()()  # sleeps until there is something to do
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        updates = core.step() if core.busy() and not self.stopped else []
        self.stats, self._in_stats = core.stats(), self._added

        deliveries: dict[Listener, list[Update]] = {}
        for update in updates:
            if listener := self._listeners.get(update.job_id):
                deliveries.setdefault(listener, []).append(update)
        for listener, delivery in deliveries.items():
            listener(delivery)

    def _stop(self, reason: str) -> list[int]:
        """Tell every listener, and give the ids of the jobs that were unfinished."""
        with self._admission:
            self.stopped = EngineStopped(reason)
            listeners = self._listeners.copy()
        for listener in set(listeners.values()):
            listener(EngineStopped(reason))
        return list(listeners)
