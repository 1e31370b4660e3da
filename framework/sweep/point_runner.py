"""Measures points in this process, keeping an engine running for as long as the next can use it."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError, describe
from inferlab.contracts.findings import REPLICA_LOST
from inferlab.measure.dry_run import check
from inferlab.results.files import LOG
from inferlab.results.progress import counted, load_progress
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment
from inferlab.sweep.earlier_prompts import EarlierPrompts

# A process of its own, because a run that gets SIGKILL can clean up nothing.
JANITOR = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class PointRunner:
    """Owns at most one running engine. `close` stops it."""

    def __init__(self, *, interleave: bool = False) -> None:
        self.has_begun = False  # whether any load was sent or any failure stored
        self.late_config_error = False
        self.met_speculation = False  # once true, every point gets the prompts for it, so that they compare
        self._interleave = interleave
        self._engine = ExitStack()
        self._running: tuple[Any, Handle] | None = None
        self._start_failures: list[tuple[Any, str, str]] = []  # an engine's settings, the cause and the log
        self._log = EngineLog()
        self._said: set[str] = set()
        self._prompts: dict[object, EarlierPrompts] = {}  # by the cache that may hold them

    def run(self, assignments: Sequence[Assignment], on_stored: Callable[[Assignment, int], None]) -> None:
        """Measure what is missing. The points of one engine take turns, so that drift hits all alike."""
        engines = list(map(_engine_of, assignments))
        turns = [
            (0 if self._interleave else engines.index(engine), repeat, assignment)
            for engine, assignment in zip(engines, assignments, strict=True)
            for repeat in assignment.missing_repeats
        ]
        turns.sort(key=lambda turn: turn[:2])
        self._start_failures = []
        for number, (_, repeat, assignment) in enumerate(turns):
            if handle := self._start(assignment, repeat):
                if not self.has_begun:
                    _check_the_rest(assignment, assignments, handle)
                self._measure(assignment, repeat, handle, left=len(turns) - number)
            self.has_begun = True
            on_stored(assignment, repeat)

    def handle_of(self, assignment: Assignment) -> Handle:
        """Starts the point's engine, unless it is running."""
        settings = assignment.engine_settings
        if self._running is None or self._running[0] != settings:
            self.stop_engine()
            say(f"Starting the {assignment.config['engine']['plugin']} engine", stderr=True)
            starting = assignment.point.engine.start(assignment.point.launch(self._log.path))
            self._running = settings, self._engine.enter_context(starting)
        handle = self._running[1]
        assignment.secrets.hide(handle.api_key, "api_key")
        return handle

    def started(self, assignment: Assignment) -> Handle:
        """The same, but an engine that does not start leaves its log in the point's folder."""
        if handle := self._start(assignment, 0):
            return handle
        raise EngineError(assignment.results().failures[0].cause)

    def close(self) -> None:
        try:
            self.stop_engine()
        finally:
            self._log.close()

    def _start(self, assignment: Assignment, repeat: int) -> Handle | None:
        """The point's engine. If that does not start, the failure is stored, and it is not tried again."""
        settings = assignment.engine_settings
        for failed, cause, log in self._start_failures:
            if failed == settings:
                assignment.store_failure(repeat, cause, log)
                return None
        if self._interleave:
            self.stop_engine()
        try:
            handle = self.handle_of(assignment)
        except Exception as error:
            cause, log = self._cause(error, assignment, repeat), self._log.new_text()
            self._start_failures.append((settings, cause, log))
            assignment.store_failure(repeat, cause, log)
            return None
        if handle.model != assignment.point.model_name:
            self._say_once(assignment.secrets.scrub(f"The model is {handle.model}, as the server names it"))
        return handle

    def _measure(self, assignment: Assignment, repeat: int, handle: Handle, left: int) -> None:
        self.met_speculation |= handle.speculates
        assignment = assignment.for_speculation() if self.met_speculation else assignment
        label = f"{assignment.results().label} ({'predicted, ' * bool(handle.simulation)}{left} to go)"
        try:
            if (cache := (handle.url, handle.pid, handle.model)) not in self._prompts:
                self._prompts[cache] = EarlierPrompts(assignment, handle)
            with (
                self._prompts[cache].sending(assignment, handle) as sent_before,
                load_progress(label, assignment.point.load.duration_s) as advance,
            ):
                measurement = assignment.method.measure(
                    assignment.point, handle, advance, announce=self._say_once, sent_before=sent_before
                )
        except Exception as error:
            assignment.store_failure(repeat, self._cause(error, assignment, repeat), self._log.new_text())
            self.stop_engine()
            return
        assignment.store(repeat, measurement, handle, self._log.new_text())
        has_lost_replica = any(reason.code == REPLICA_LOST for reason in measurement.verdict.reasons)
        if has_lost_replica or any(record.error for record in measurement.records):
            self.stop_engine()  # it may be dead, or still busy with what timed out

    def _cause(self, error: Exception, assignment: Assignment, repeat: int) -> str:
        """What to store as the failure. A wrong config ends the run instead, if nothing has happened yet."""
        if isinstance(error, ConfigError):
            if not self.has_begun:
                raise ConfigError(assignment.secrets.scrub(str(error))) from None
            self.late_config_error = True
        return describe(error).replace(str(self._log.path), str(assignment.folder / str(repeat) / LOG))

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message, stderr=True)

    def stop_engine(self) -> None:
        if self._running and (handle := self._running[1]).url is None:  # its cache ends with it
            self._prompts.pop((None, handle.pid, handle.model), None)
        self._running = None
        self._engine.close()
        self._log.new_text()


def _check_the_rest(first: Assignment, assignments: Sequence[Assignment], handle: Handle) -> None:
    """A prompt too long for the last point stops the run before the first, which `measure` checks."""
    same_engine = [
        each for each in assignments if each is not first and _engine_of(each) == _engine_of(first)
    ]
    for assignment in counted(same_engine, "Checking the points against the model"):
        check(assignment.point, handle)


def _engine_of(assignment: Assignment) -> Any:
    return assignment.point.engine, assignment.point.model, assignment.point.in_process


class EngineLog:
    """Where engines write: outside the result folder, as their output may hold secrets.

    The file is deleted when this is closed, or when this process ends in any way.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="inferlab-"), LOG)
        self._read: dict[Path, int] = {}  # how many bytes of each file
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", JANITOR, self.path.parent],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def new_text(self) -> str:
        """What the engine has written since the last call. Replicas and routers have files beside it."""
        text = b""
        for path in sorted(self.path.parent.glob("*.log")):
            with path.open("rb") as log:
                log.seek(self._read.get(path, 0))
                new, self._read[path] = log.read(), log.tell()
            text += f"==> {path.stem} <==\n".encode() + new if new and path != self.path else new
        return text.decode(errors="replace")

    def close(self) -> None:
        self._janitor.communicate()
