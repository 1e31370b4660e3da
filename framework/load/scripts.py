"""Has sessions' scripts written on another thread, a bounded amount ahead of the load."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from inferlab.load.plan import PlannedSession, Script

BATCH_SIZE = 250_000
BATCHES_AHEAD = 32  # writing text during the load takes the GIL from it, so only a very long load should


class Scripts:
    def __init__(self, sessions: Iterable[PlannedSession]) -> None:
        self._thread = ThreadPoolExecutor(1, "inferlab-prepare")
        self._batches = _batches(sessions)
        self._ahead: deque[asyncio.Future[list[Script]]] = deque()

    async def get_ready(self) -> None:
        """Write the first, which for most loads is all of them, before the clock starts."""
        self._write_more(BATCHES_AHEAD)
        await asyncio.gather(*self._ahead)

    async def in_order(self) -> AsyncIterator[Script]:
        while self._ahead:
            batch = await self._ahead.popleft()
            self._write_more(1)
            for script in batch:
                yield script

    def close(self) -> None:
        """Waits for the batch that is being written, so that the thread does not outlive the load."""
        self._thread.shutdown(cancel_futures=True)

    def _write_more(self, count: int) -> None:
        def write(batch: list[PlannedSession]) -> list[Script]:
            return [session.script() for session in batch]

        for batch in itertools.islice(self._batches, count):
            self._ahead.append(asyncio.get_running_loop().run_in_executor(self._thread, write, batch))


def _batches(sessions: Iterable[PlannedSession]) -> Iterator[list[PlannedSession]]:
    batch, size = [], 0
    for session in sessions:
        batch.append(session)
        if (size := size + session.size) >= BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
