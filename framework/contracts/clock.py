"""The one clock by which a load is scheduled and its requests are timed."""

import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any


def _run_on_uvloop(load: Coroutine[Any, Any, Any]) -> Any:
    import uvloop  # only a load needs it, and the engine's server imports this package too

    return uvloop.run(load)


@dataclass(frozen=True)
class Clock:
    """By default the real one, which reads the same in every process.

    A simulated engine brings its own: an event loop whose time jumps to the next timer, and that loop's
    `time`. Such a clock cannot leave its process, so it needs `load.workers=1`.
    """

    now: Callable[[], float] = time.perf_counter  # in seconds
    # Runs a coroutine to its end, on an event loop whose timers go by `now`. A metric that samples
    # calls it beside the load, from another thread.
    run: Callable[[Coroutine[Any, Any, Any]], Any] = _run_on_uvloop
    # True if time stands still while this process computes. The load then sets no timers to watch itself.
    is_virtual: bool = False
