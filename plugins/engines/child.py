"""Runs a server as a child process that never outlives the run."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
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


@contextmanager
def serve(
    argv: Sequence[str],
    url: str,
    launch: Launch,
    *,
    env: Mapping[str, str] | None = None,
    api_key: str | None = None,
    timeout_s: float = 1800,
) -> Iterator[Handle]:
    """Run `argv` until the block ends, and yield its handle once it answers at `url`."""
    if is_ready(url):
        raise EngineError(f"another server already answers at {url}. Stop it, or use engine=remote.")
    launch.log_path.parent.mkdir(parents=True, exist_ok=True)
    log_start = launch.log_path.stat().st_size if launch.log_path.exists() else 0
    with launch.log_path.open("ab") as log, _guarded(argv, env or {}, log) as process:
        if not _becomes_ready(process, url, timeout_s):
            if (status := process.poll()) is None:
                raise EngineError(f"{argv[0]} did not answer at {url} in {timeout_s:g} s. See engine.log.")
            output = launch.log_path.read_bytes()[log_start:].decode(errors="replace")
            raise ChildExited(argv[0], status, output)
        yield replace(attach(url, launch, api_key, started_here=True), pid=process.pid)


def output_of(argv: Sequence[str], url: str, env: Mapping[str, str], timeout_s: float) -> str:
    """What a command prints before it ends. One that serves at `url` instead is stopped."""
    with tempfile.TemporaryFile() as output:
        with _guarded(argv, env, output) as process:
            _becomes_ready(process, url, timeout_s)
        output.seek(0)
        return output.read().decode(errors="replace")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _becomes_ready(process: subprocess.Popen[bytes], url: str, timeout_s: float) -> bool:
    """Waits until it answers at `url`, or it ends, or the time is up."""
    deadline = time.monotonic() + timeout_s
    while not is_ready(url):
        if process.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@contextmanager
def _guarded(
    argv: Sequence[str], env: Mapping[str, str], log: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    # Both get sessions of their own, so that a Ctrl-C or a kill aimed at the run's group spares the watchdog.
    watch = [sys.executable, "-P", str(WATCHDOG)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        assert watchdog.stdin is not None
        try:
            process = subprocess.Popen(
                argv,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(
                f"cannot run '{argv[0]}': {error.strerror}. Install it, or give its path in engine.argv."
            ) from error
        try:
            os.write(watchdog.stdin.fileno(), b"%d\n" % process.pid)
            yield process
        finally:
            watchdog.communicate(b"stop\n")
            process.kill()  # in case the watchdog itself was killed
            process.wait()
