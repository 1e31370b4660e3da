"""Holds Ctrl-C back while something is written that must not be left half made."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inferlab.results.terminal import say


@contextmanager
def uninterrupted(waiting: str) -> Iterator[None]:
    """Each press says `waiting`, and KeyboardInterrupt is raised when the block has ended."""
    is_pressed = False

    def hold(number: int, frame: object) -> None:
        nonlocal is_pressed
        is_pressed = True
        with suppress(RuntimeError, OSError):  # the press may have come in the middle of another line
            say(waiting, stderr=True)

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
