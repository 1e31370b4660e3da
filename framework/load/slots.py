"""Caps the sessions under way, also where several workers send them."""

import asyncio
from contextlib import suppress
from multiprocessing.synchronize import Semaphore

LOOK_EVERY_S = 0.002  # at the slots that other workers have freed


class Slots:
    """One worker's slots, and those that all workers draw on.

    A worker keeps the slots that it starts with for as long as it has sessions to begin. Handing each one
    on would let the quickest worker gather them all.
    """

    def __init__(self, own: int, shared: Semaphore | None = None) -> None:
        self._free, self._shared = own, shared
        self._keeps = own > 0
        self._freed = asyncio.Event()

    async def take(self) -> bool:
        """Wait for a slot, and say whether there was none at once."""
        waited = False
        while not self._take_now():
            waited = True
            self._freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY_S if self._shared else None):
                    await self._freed.wait()
        return waited

    def give_back(self) -> None:
        if self._shared and not self._keeps:
            self._shared.release()
        else:
            self._free += 1
        self._freed.set()

    def leave_to_others(self) -> None:
        """This worker will take no more."""
        free, self._free, self._keeps = self._free, 0, False
        for _ in range(free):
            self.give_back()

    def _take_now(self) -> bool:
        if self._free:
            self._free -= 1
            return True
        return self._shared is not None and self._shared.acquire(block=False)
