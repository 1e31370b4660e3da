"""Runs a server as a child process that never outlives the run."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import IO

from inferlab import ConfigError, EngineError, Handle, Launch
from inferlab.plugins.engines.attaching import attach
from inferlab.plugins.engines.routes import is_ready

WATCHDOG = Path(__file__).with_name("watchdog.py")
LOG_TAIL_LINES = 8


class ChildExited(EngineError):
    """The server ended before it was ready."""

    def __init__(self, program: str, status: int, output: str) -> None:
        tail = "\n".join(output.strip().splitlines()[-LOG_TAIL_LINES:])
        super().__init__(f"{program} ended with status {status} before it was ready. Its log ends:\n{tail}")
        self.status = status
        self.output = output


@dataclass(frozen=True)
class Command:
    """How to start a server."""

    argv: Sequence[str]
    url: str  # where it will answer
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout_s: float = 1800
    key: str = "engine.argv"  # the option that it comes from
    given_up: Event = field(default_factory=Event)  # set if nobody waits for it any more


@contextmanager
def serve(command: Command, launch: Launch, api_key: str | None) -> Iterator[Handle]:
    """Run a model's server until the block ends, and yield its handle once it answers."""
    with running(command, launch.log_path) as pid:
        yield replace(attach(command.url, launch, api_key, started_here=True), pid=pid)


@contextmanager
def running(command: Command, log_path: Path) -> Iterator[int]:
    """Run it until the block ends, and yield its pid once it answers."""
    program, url = command.argv[0], command.url
    if is_ready(url):
        raise EngineError(f"another server already answers at {url}. Stop it, or use engine=remote.")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_start = log_path.stat().st_size if log_path.exists() else 0
    with log_path.open("ab") as log, _guarded(command, log) as process:
        if not _becomes_ready(process, command):
            if (status := process.poll()) is None:
                raise EngineError(
                    f"{program} did not answer at {url} in {command.timeout_s:g} s. See engine.log."
                )
            raise ChildExited(program, status, log_path.read_bytes()[log_start:].decode(errors="replace"))
        yield process.pid


def output_of(command: Command) -> str:
    """What a command prints before it ends. One that serves instead is stopped."""
    with tempfile.TemporaryFile() as output:
        with _guarded(command, output) as process:
            _becomes_ready(process, command)
        output.seek(0)
        return output.read().decode(errors="replace")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _becomes_ready(process: subprocess.Popen[bytes], command: Command) -> bool:
    """Waits until it answers, or it ends, or the time is up."""
    deadline = time.monotonic() + command.timeout_s
    while not is_ready(command.url):
        if process.poll() is not None or time.monotonic() > deadline or command.given_up.wait(0.05):
            return False
    return True


@contextmanager
def _guarded(command: Command, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    # Both get sessions of their own, so that a Ctrl-C or a kill aimed at the run's group spares the watchdog.
    watch = [sys.executable, "-P", str(WATCHDOG)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        assert watchdog.stdin is not None
        try:
            process = subprocess.Popen(
                command.argv,
                env={**os.environ, **command.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(
                f"cannot run '{command.argv[0]}': {error.strerror}. "
                f"Install it, or give its path in {command.key}."
            ) from error
        try:
            os.write(watchdog.stdin.fileno(), b"%d\n" % process.pid)
            yield process
        finally:
            watchdog.communicate(b"stop\n")
            process.kill()  # in case the watchdog itself was killed
            process.wait()
