"""Measures jobs in this process, keeping an engine running for as long as the next job can use it."""

import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inferlab.errors import ConfigError, EngineError
from inferlab.measurement import check, measure
from inferlab.records import Handle
from inferlab.results.folder import LOG
from inferlab.results.terminal import say
from inferlab.sweep.job import Job
from inferlab.sweep.progress import progress_bar


class Bench:
    """Owns at most one running engine. `close` stops it."""

    def __init__(self) -> None:
        self.has_begun = False  # whether any load was sent or any failure stored
        self.late_config_error = False
        self._engine = ExitStack()
        self._running: tuple[Any, Handle] | None = None
        # The engine writes outside the result folder, as its output may hold secrets.
        self._scratch = tempfile.TemporaryDirectory(prefix="inferlab-")
        self._log = Path(self._scratch.name) / LOG
        self._log_read = 0

    def run(self, jobs: Sequence[Job], on_stored: Callable[[Job, int], None]) -> None:
        """Measure what is missing. The jobs of one engine take turns, so that drift hits all alike."""
        settings = [_engine_settings(job) for job in jobs]
        for first, own in enumerate(settings):
            if own in settings[:first]:
                continue
            group = [job for job, other in zip(jobs, settings, strict=True) if other == own]
            turns = sorted(((n, job) for job in group for n in job.missing_repeats), key=lambda turn: turn[0])
            self._run_turns(turns, on_stored)

    def close(self) -> None:
        self._stop_engine()
        self._scratch.cleanup()

    def _run_turns(self, turns: list[tuple[int, Job]], on_stored: Callable[[Job, int], None]) -> None:
        start_failure = None
        for number, (repeat, job) in enumerate(turns):
            if start_failure is None:
                try:
                    handle = self._engine_for(job)
                except Exception as error:
                    start_failure = self._cause(error, job, repeat), self._new_log()
            if start_failure is not None:
                job.store_failure(repeat, *start_failure)
            else:
                if number == 0 and not self.has_begun:
                    self._check_all([job for _, job in turns], handle)
                self._measure(job, repeat, handle, left=len(turns) - number)
            self.has_begun = True
            on_stored(job, repeat)

    def _engine_for(self, job: Job) -> Handle:
        settings = _engine_settings(job)
        if self._running is None or self._running[0] != settings:
            self._stop_engine()
            say(f"Starting the {job.config['engine']['plugin']} engine", stderr=True)
            handle = self._engine.enter_context(job.point.engine.start(job.point.launch(self._log)))
            self._running = settings, handle
        job.secrets.hide(self._running[1].api_key, "api_key")
        return self._running[1]

    def _check_all(self, jobs: list[Job], handle: Handle) -> None:
        """A prompt too long for the last point stops the run before the first. `measure` checks the first."""
        for job in list({job.folder: job for job in jobs}.values())[1:]:
            check(job.point, handle)

    def _measure(self, job: Job, repeat: int, handle: Handle, left: int) -> None:
        try:
            with progress_bar(f"{job.results().label}  ({left} to go)") as advance:
                measurement = measure(job.point, handle, advance)
        except Exception as error:
            job.store_failure(repeat, self._cause(error, job, repeat), self._new_log())
            self._stop_engine()
            return
        job.store(repeat, measurement, handle, self._new_log())
        if any(record.error for record in measurement.records):
            self._stop_engine()  # it may be dead, or still busy with what timed out

    def _cause(self, error: Exception, job: Job, repeat: int) -> str:
        """What to store as the failure. A wrong config ends the run instead, if nothing has happened yet."""
        if isinstance(error, ConfigError):
            if not self.has_begun:
                raise ConfigError(job.secrets.scrub(str(error))) from None
            self.late_config_error = True
        elif not isinstance(error, EngineError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        return str(error).replace(str(self._log), str(job.folder / str(repeat) / LOG))

    def _new_log(self) -> str:
        """What the engine has written since the last call."""
        with self._log.open("a+b") as log:
            log.seek(self._log_read)
            text = log.read()
        self._log_read += len(text)
        return text.decode(errors="replace")

    def _stop_engine(self) -> None:
        self._running = None
        self._engine.close()
        self._new_log()


def _engine_settings(job: Job) -> Any:
    return job.point.engine, job.point.model, job.point.in_process
