"""Measures points in this process, keeping an engine running for as long as the next can use it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, describe
from inferlab.measure.dry_run import check
from inferlab.measure.measurement import measure
from inferlab.results.files import LOG
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment
from inferlab.sweep.earlier_prompts import EarlierPrompts, Fingerprint
from inferlab.sweep.engine_log import EngineLog
from inferlab.sweep.progress import counted, load_progress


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
        self._sent: dict[object, set[Fingerprint]] = defaultdict(set)  # by the cache that may hold them
        self._earlier: dict[object, EarlierPrompts] = {}

    def run(self, assignments: Sequence[Assignment], on_stored: Callable[[Assignment, int], None]) -> None:
        """Measure what is missing. The points of one engine take turns, so that drift hits all alike."""
        engines: list[Any] = []
        turns = []
        for assignment in assignments:
            if _engine_of(assignment) not in engines:
                engines.append(_engine_of(assignment))
            group = 0 if self._interleave else engines.index(_engine_of(assignment))
            turns += [(group, repeat, assignment) for repeat in assignment.missing_repeats]
        turns.sort(key=lambda turn: turn[:2])
        self._start_failures = []
        for number, (_, repeat, assignment) in enumerate(turns):
            if handle := self._start(assignment, repeat):
                if not self.has_begun:
                    self._check_all(
                        [each for each in assignments if _engine_of(each) == _engine_of(assignment)], handle
                    )
                self._measure(assignment, repeat, handle, left=len(turns) - number)
            self.has_begun = True
            on_stored(assignment, repeat)

    def handle_of(self, assignment: Assignment) -> Handle:
        """Starts the point's engine, unless it is running."""
        settings = assignment.engine_settings
        if self._running is None or self._running[0] != settings:
            self._stop_engine()
            say(f"Starting the {assignment.config['engine']['plugin']} engine", stderr=True)
            starting = assignment.point.engine.start(assignment.point.launch(self._log.path))
            self._running = settings, self._engine.enter_context(starting)
        handle = self._running[1]
        assignment.secrets.hide(handle.api_key, "api_key")
        return handle

    def close(self) -> None:
        try:
            self._stop_engine()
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
            self._stop_engine()
        try:
            handle = self.handle_of(assignment)
        except Exception as error:
            self._start_failures.append(
                (settings, self._cause(error, assignment, repeat), self._log.new_text())
            )
            return self._start(assignment, repeat)
        if handle.model != assignment.point.model_name:
            self._say_once(assignment.secrets.scrub(f"The model is {handle.model}, as the server names it"))
        return handle

    def _check_all(self, assignments: list[Assignment], handle: Handle) -> None:
        """A prompt too long for the last point stops the run before the first. `measure` checks the first."""
        for assignment in counted(assignments[1:], "Checking the points against the model"):
            check(assignment.point, handle)

    def _measure(self, assignment: Assignment, repeat: int, handle: Handle, left: int) -> None:
        label = f"{assignment.results().label} ({left} to go)"
        try:
            with (
                self._sending(assignment, handle) as sent_before,
                load_progress(label, assignment.point.load.duration_s) as advance,
            ):
                measurement = measure(
                    assignment.point, handle, advance, announce=self._say_once, sent_before=sent_before
                )
        except Exception as error:
            assignment.store_failure(repeat, self._cause(error, assignment, repeat), self._log.new_text())
            self._stop_engine()
            return
        assignment.store(repeat, measurement, handle, self._log.new_text())
        if any(record.error for record in measurement.records):
            self._stop_engine()  # it may be dead, or still busy with what timed out

    @contextmanager
    def _sending(self, assignment: Assignment, handle: Handle) -> Iterator[set[Fingerprint]]:
        """Yields the prompts that the engine's cache may hold, and leaves word if the load is cut short."""
        cache = handle.url, handle.pid, handle.model
        if not assignment.attaches:
            yield self._sent[cache]
            return
        if cache not in self._earlier:
            self._earlier[cache] = EarlierPrompts(assignment, handle)
        with self._earlier[cache].sending(assignment, handle) as fingerprints:
            self._sent[cache] |= fingerprints
            yield self._sent[cache]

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

    def _stop_engine(self) -> None:
        if self._running and (handle := self._running[1]).url is None:  # its cache ends with it
            self._sent.pop((None, handle.pid, handle.model), None)
        self._running = None
        self._engine.close()
        self._log.new_text()


def _engine_of(assignment: Assignment) -> Any:
    return assignment.point.engine, assignment.point.model, assignment.point.in_process
