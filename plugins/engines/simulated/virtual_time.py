"""A clock that jumps to the next timer. Waiting takes no time, and a load always gives the same times."""

import asyncio
import math
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from inferlab import Clock

Args = TypeVarTuple("Args")
T = TypeVar("T")


class VirtualTime:
    def __init__(self) -> None:
        self.now_s = 0.0
        self.clock = Clock(lambda: self.now_s, self._run, is_virtual=True)

    def _run(self, load: Coroutine[Any, Any, Any]) -> Any:
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.run(load)


class _Jump(selectors.SelectSelector):
    """It stands where an event loop would wait for sockets, and moves the time on instead."""

    def __init__(self, time: VirtualTime) -> None:
        super().__init__()
        self._time = time

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:  # there is no timer, so only another thread can end the wait
            return super().select()
        # The least step past it, or a wait that is too short for a float to show would never end.
        self._time.now_s = math.nextafter(self._time.now_s + timeout, math.inf)
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, time: VirtualTime) -> None:
        super().__init__(_Jump(time))
        self._time = time

    def time(self) -> float:
        return self._time.now_s

    def run_in_executor(self, executor: Any, func: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """At once and on this thread, as the time would run away while another worked."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
