"""Stops an engine's process tree when the run that started it says so, or dies.

It is a script of its own, because a run that gets SIGKILL can clean up nothing. It reads the engine's
pid from standard input, and acts on the next line or at the end of the input.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

GRACE_S = 10


def main() -> None:
    if line := sys.stdin.readline():
        sys.stdin.readline()
        stop_tree(int(line))


def stop_tree(leader: int) -> None:
    """Ask every process to end, and kill those that take too long."""
    tree = _tree(leader)
    for stop in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError):
            os.killpg(leader, stop)
        for process in tree:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != leader:
                    process.send_signal(stop)
        deadline = time.monotonic() + GRACE_S
        while any(map(_alive, tree)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _tree(leader: int) -> set[psutil.Process]:
    """The leader's session, which outlives the leader, and any descendants that left it."""
    tree = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader:
                tree |= {process, *process.children(recursive=True)}
    return tree


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    main()
