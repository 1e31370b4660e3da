"""Measures jobs in this process, keeping an engine running for as long as the next job can use it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from inferlab.errors import ConfigError, describe
from inferlab.measurement import check, measure
from inferlab.records import Handle
from inferlab.results.folder import LOG
from inferlab.results.terminal import say
from inferlab.sweep.engine_log import EngineLog
from inferlab.sweep.job import Job
from inferlab.sweep.progress import counted, progress_bar


class Bench:
    """Owns at most one running engine. `close` stops it."""

    def __init__(self, *, interleave: bool = False) -> None:
        self.has_begun = False  # whether any load was sent or any failure stored
        self.late_config_error = False
        self._interleave = interleave
        self._engine = ExitStack()
        self._running: tuple[Any, Handle] | None = None
        self._start_failures: list[tuple[Any, str, str]] = []  # an engine's settings, the cause and the log
        self._log = EngineLog()
        self._said: set[str] = set()
        self._sent: dict[object, set[tuple[int, int]]] = defaultdict(set)  # by the cache that may hold them

    def run(self, jobs: Sequence[Job], on_stored: Callable[[Job, int], None]) -> None:
        """Measure what is missing. The jobs of one engine take turns, so that drift hits all alike."""
        engines: list[Any] = []
        turns = []
        for job in jobs:
            if _engine_of(job) not in engines:
                engines.append(_engine_of(job))
            group = 0 if self._interleave else engines.index(_engine_of(job))
            turns += [(group, repeat, job) for repeat in job.missing_repeats]
        turns.sort(key=lambda turn: turn[:2])
        self._start_failures = []
        for number, (_, repeat, job) in enumerate(turns):
            if handle := self._start(job, repeat):
                if not self.has_begun:
                    self._check_all([each for each in jobs if _engine_of(each) == _engine_of(job)], handle)
                self._measure(job, repeat, handle, left=len(turns) - number)
            self.has_begun = True
            on_stored(job, repeat)

    def close(self) -> None:
        try:
            self._stop_engine()
        finally:
            self._log.close()

    def _start(self, job: Job, repeat: int) -> Handle | None:
        """The job's engine. If that does not start, the failure is stored, and it is not tried again."""
        launch = job.point.launch(self._log.path)
        settings = job.point.engine, launch
        for failed, cause, log in self._start_failures:
            if failed == settings:
                job.store_failure(repeat, cause, log)
                return None
        if self._interleave or self._running is None or self._running[0] != settings:
            self._stop_engine()
            say(f"Starting the {job.config['engine']['plugin']} engine", stderr=True)
            try:
                self._running = settings, self._engine.enter_context(job.point.engine.start(launch))
            except Exception as error:
                self._start_failures.append((settings, self._cause(error, job, repeat), self._log.new_text()))
                return self._start(job, repeat)
        handle = self._running[1]
        job.secrets.hide(handle.api_key, "api_key")
        if handle.model != launch.model:
            self._say_once(job.secrets.scrub(f"The model is {handle.model}, as the server names it"))
        return handle

    def _check_all(self, jobs: list[Job], handle: Handle) -> None:
        """A prompt too long for the last point stops the run before the first. `measure` checks the first."""
        for job in counted(jobs[1:], "Checking the points against the model"):
            check(job.point, handle)

    def _measure(self, job: Job, repeat: int, handle: Handle, left: int) -> None:
        sent_before = self._sent[handle.url, handle.pid, handle.model]
        try:
            with progress_bar(f"{job.results().label}  ({left} to go)") as advance:
                measurement = measure(
                    job.point, handle, advance, announce=self._say_once, sent_before=sent_before
                )
        except Exception as error:
            job.store_failure(repeat, self._cause(error, job, repeat), self._log.new_text())
            self._stop_engine()
            return
        job.store(repeat, measurement, handle, self._log.new_text())
        if any(record.error for record in measurement.records):
            self._stop_engine()  # it may be dead, or still busy with what timed out

    def _cause(self, error: Exception, job: Job, repeat: int) -> str:
        """What to store as the failure. A wrong config ends the run instead, if nothing has happened yet."""
        if isinstance(error, ConfigError):
            if not self.has_begun:
                raise ConfigError(job.secrets.scrub(str(error))) from None
            self.late_config_error = True
        return describe(error).replace(str(self._log.path), str(job.folder / str(repeat) / LOG))

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message, stderr=True)

    def _stop_engine(self) -> None:
        if self._running and (handle := self._running[1]).url is None:  # its cache ends with it
            self._sent.pop((None, handle.pid, handle.model), None)
        self._running = None
        self._engine.close()
        self._log.new_text()


def _engine_of(job: Job) -> Any:
    return job.point.engine, job.point.model, job.point.in_process
