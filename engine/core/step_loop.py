"""The thread that owns a core: it builds it, feeds it and steps it."""

import gc
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from inferlab.engine.errors import EngineStopped, OutOfMemory
from inferlab.engine.jobs import Core, Job, Stats, StepOutOfMemory, Update

log = logging.getLogger(__name__)

SHUT_DOWN = "the engine was shut down"
OUT_OF_MEMORY = (
    "the engine ran out of memory in this request's step. Send it again, or lower the engine's cache_gb, "
    "max_batch_rows or max_prefill_tokens."
)

# Called on another thread, at most once a step, so it must only pass its argument on.
Listener = Callable[[list[Update] | EngineStopped], object]


class StepLoop:
    """Any thread may call its methods. They take effect between steps, and an abort cuts a long one short."""

    def __init__(self, build: Callable[[], Core]) -> None:
        self.stats = Stats()  # as of the last command, or a step's start or end
        self.stopped: EngineStopped | None = None
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._listeners: dict[int, Listener] = {}  # by job id
        self._aborted: set[int] = set()  # the cancel flag: jobs that a command in the queue will end
        self._is_over = False
        self._admission = threading.Lock()  # so that no job slips in unheard while the loop stops
        self._submitted = self._added = self._in_stats = 0  # counts of jobs
        # Thread pools and CUDA's state are per thread, so the core is built where it will run.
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
        """Jobs that wait. A core may count each sample of a job, so the jobs in flight bound its count."""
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

    def end_choice(self, job_id: int, choice: int) -> None:
        self._commands.put(lambda: self.core.end(job_id, choice))

    def pause(self, request: object, paused: bool) -> None:
        self._commands.put(lambda: self.core.pause(request, paused))

    def release(self, job_ids: list[int], *, abort: bool) -> None:
        for job_id in job_ids:
            self._listeners.pop(job_id, None)
        if abort and job_ids:
            self._abort(job_ids)

    def reset_prefix_cache(self) -> None:
        """Jobs that are submitted after this call find the cache empty."""
        self.check_alive()
        self._commands.put(self.core.reset_prefix_cache)

    def check_alive(self) -> None:
        if self.stopped:
            raise EngineStopped(*self.stopped.args)

    def close(self) -> None:
        def leave() -> None:
            self._is_over = True

        self._abort(self._stop(SHUT_DOWN))
        self._commands.put(leave)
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
            while not self._is_over:
                self._turn(core)
        except BaseException as error:
            log.exception("the step loop failed")
            self._stop(f"the engine's step loop failed: {error!r}")

    def _turn(self, core: Core) -> None:
        if not core.busy():
            self._commands.get()()  # sleeps until there is something to do
        self._obey(core)
        if self._is_over or not core.busy():
            return
        step = core.schedule()
        self._take_stats(core)  # or the prompts of this step would seem to wait until its end
        try:
            updates = core.update(core.run(step, self._aborted))
        except StepOutOfMemory as failure:
            log.error("a step ran out of memory, and its requests have failed: %r", failure.__cause__)
            updates = []
            for tell in filter(None, set(map(self._listeners.get, failure.job_ids))):
                tell(OutOfMemory(OUT_OF_MEMORY))
        self._take_stats(core)

        deliveries: dict[Listener, list[Update]] = {}
        for update in updates:
            if listener := self._listeners.get(update.job_id):
                deliveries.setdefault(listener, []).append(update)
        for listener, delivery in deliveries.items():
            listener(delivery)

    def _abort(self, job_ids: list[int]) -> None:
        def end() -> None:
            for job_id in job_ids:
                self.core.end(job_id)
            self._aborted.difference_update(job_ids)

        self._aborted.update(job_ids)
        self._commands.put(end)

    def _obey(self, core: Core) -> None:
        """Run the commands that wait."""
        count = self._commands.qsize()
        for _ in range(count):
            self._commands.get()()
        if count:
            self._take_stats(core)

    def _take_stats(self, core: Core) -> None:
        self.stats, self._in_stats = core.stats(), self._added

    def _stop(self, reason: str) -> list[int]:
        """Tell every listener, and give the ids of the jobs that were unfinished."""
        with self._admission:
            self.stopped = EngineStopped(reason)
            listeners = self._listeners.copy()
        for listener in set(listeners.values()):
            listener(EngineStopped(reason))
        return list(listeners)
