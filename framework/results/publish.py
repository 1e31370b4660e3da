"""Makes from a result folder what people look at: the summaries, the report and MLflow's runs."""

import os
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from inferlab.config.options import DEFAULT_URI
from inferlab.config.secrets import HIDDEN, Secrets
from inferlab.contracts.errors import ConfigError
from inferlab.results import files
from inferlab.results.files import Index
from inferlab.results.folder import read_sweep
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.table import markdown, write_csv
from inferlab.results.terminal import say
from inferlab.results.tracking import DeletedExperiment, Tracker, absolute, how_to_open

WAITING = (
    "Waiting for a write to MLflow to end. The first takes some seconds. "
    "Ctrl-\\ quits at once, and `inferlab sync` then logs the rest."
)


def write_summaries(sweep: SweepResults) -> Path:
    """Write summary.csv, summary.md, report.html and its charts, and return the report's path."""
    from inferlab.results.report import write_report  # matplotlib takes a second to import

    with files.replacing(sweep.folder / files.SUMMARY_CSV) as unfinished:
        write_csv(sweep, unfinished)
    files.write_text(sweep.folder / files.SUMMARY_MD, markdown(sweep))
    return write_report(sweep)


def sync(folder: Path, uri: str | None, experiment: str | None = None) -> bool:
    """Log a sweep's folder to MLflow, and say whether that worked."""
    sweep = read_sweep(folder)
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or sweep.index.tracking.uri or DEFAULT_URI
    if HIDDEN in uri:
        raise ConfigError(f"the password in {uri} was not stored: give the whole address with --uri")
    for damage in (damage for point in sweep.points for damage in point.damaged):
        say(f"warning: {damage}, and is left out", stderr=True)
    if experiment:
        index = replace(sweep.index, tracking=replace(sweep.index.tracking, experiment=experiment))
        sweep = replace(sweep, index=index)
    with closing(Publisher(uri)) as publisher:
        publisher.finish(sweep)
    return not publisher.failed


class Publisher:
    """Logs to MLflow for as long as that works. A sweep loses nothing when it stops working."""

    def __init__(self, uri: str | None) -> None:
        self.failed = False
        self._uri = uri and absolute(uri)
        self._secrets = Secrets()
        self._shown_uri = self._secrets.hide(self._uri)
        self._tracker: Tracker | None = None

    @property
    def run_id(self) -> str | None:
        return self._tracker.run_id if self._tracker else None

    def log_point(self, folder: Path, index: Index, point: PointResults) -> None:
        if self._uri and not self.failed:
            with self._writing(folder):
                self._connect(self._uri, folder, index).log_point(point)

    def finish(self, sweep: SweepResults) -> None:
        """Write the summaries, log all that MLflow lacks, and say where things are."""
        known = {damage for point in sweep.points for damage in point.damaged}
        report = write_summaries(sweep)
        for damage in (each for point in sweep.points for each in point.damaged if each not in known):
            say(f"warning: {damage}, and is left out of the charts")
        say(f"Results: {sweep.folder}\nReport:  {report}")
        for point in sweep.points:
            self.log_point(sweep.folder, sweep.index, point)
        if self._uri and not self.failed:
            with self._writing(sweep.folder):
                tracker = self._connect(self._uri, sweep.folder, sweep.index)
                files.write(sweep.folder / files.INDEX, replace(sweep.index, mlflow_run_id=tracker.run_id))
                tracker.finish(sweep)
                say(f"MLflow:  {how_to_open(self._shown_uri)}")

    def close(self) -> None:
        """Ends the sweep's run in MLflow, if `finish` was cut short or never came."""
        if self._tracker:
            with _uninterrupted(), suppress(Exception):  # MLflow may be what failed
                self._tracker.abandon()

    def _connect(self, uri: str, folder: Path, index: Index) -> Tracker:
        self._tracker = self._tracker or Tracker(uri, folder, index)
        return self._tracker

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        """Ctrl-C waits for the block, so that no run is left half made. A failure is only a warning."""
        with _uninterrupted():
            try:
                yield
            except Exception as error:  # MLflow passes on whatever its stores and their drivers raise
                self.failed = True
                self._warn(error, folder)

    def _warn(self, error: Exception, folder: Path) -> None:
        cause = self._secrets.scrub(str(error).strip().partition("\n")[0])[:300]
        other = " --experiment NEW_NAME" if isinstance(error, DeletedExperiment) else ""
        say(
            f"warning: cannot log to MLflow at {self._shown_uri}: {cause}\n"
            f"The results are safe. Log them later with: inferlab sync {shlex.quote(str(folder))}{other}",
            stderr=True,
        )


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, and raises KeyboardInterrupt when the block has ended."""
    is_pressed = False

    def hold(number: int, frame: object) -> None:
        nonlocal is_pressed
        is_pressed = True
        with suppress(RuntimeError, OSError):  # the press may have come in the middle of another line
            say(WAITING, stderr=True)

    # Only the main thread gets signals, and a program's own handlers are its own affair.
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    held = [each for each in signals if signal.getsignal(each) is signal.default_int_handler]
    try:
        for each in held:
            signal.signal(each, hold)
        yield
    finally:
        for each in held:
            signal.signal(each, signal.default_int_handler)
    if is_pressed:
        raise KeyboardInterrupt
