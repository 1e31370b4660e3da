"""Caps the sessions under way, also where several workers send them."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.synchronize import Semaphore

LOOK_EVERY_S = 0.002  # at the slots that other workers have freed


class Slots:
    """One worker's slots, and those that all workers draw on.

    A worker keeps the slots that it starts with for as long as it has sessions to begin. Handing each one
    on would let the quickest worker gather them all.
    """

    def __init__(self, own: int, shared: Semaphore | None, now: Callable[[], float]) -> None:
        self._free: deque[float | None] = deque([None] * own)  # since when, if it has been in use
        self._shared, self._now = shared, now
        self._keeps = own > 0
        self._freed = asyncio.Event()

    async def take(self) -> float | None:
        """Wait for a slot, and say when it came free. None if it may have been free all along."""
        waited = False
        while not self._free:
            if self._shared is not None and self._shared.acquire(block=False):
                return self._now() if waited else None
            waited = True
            self._freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY_S if self._shared else None):
                    await self._freed.wait()
        return self._free.popleft()

    def give_back(self) -> None:
        if self._shared and not self._keeps:
            self._shared.release()
        else:
            self._free.append(self._now())
        self._freed.set()

    def leave_to_others(self) -> None:
        """This worker will take no more."""
        free, self._free, self._keeps = self._free, deque(), False
        for _ in free:
            self.give_back()
