"""Sends one request, with its retries, and reads the answer when that delays no other."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from inferlab.contracts.errors import EngineError
from inferlab.contracts.options import LoadOptions
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request

LULL_S = 0.00005  # a pass of the event loop this short did nothing else
MOST_UNREAD = 4096  # answers; past this they are parsed at once, to bound memory
SILENT_TIMEOUTS = 3  # an engine that answers nothing for this many timeouts is taken for dead
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.5, 30.0  # where the server names no wait before a retry


@dataclass(frozen=True)
class Tries:
    """The tries at one request. The last one's answer has come whole, and may not have been parsed."""

    began_s: float
    first: Record | None  # if there were others
    last: Record | Callable[[], Record]
    retries: int


class Sender:
    def __init__(
        self, send: Send, options: LoadOptions, now: Callable[[], float], on_engine_lost: Callable[[], None]
    ) -> None:
        self._send, self._options, self._now, self._on_engine_lost = send, options, now, on_engine_lost
        self._reading = asyncio.Lock()
        self._unread = 0
        self._silent_since = math.inf  # the first send since the last answer

    async def ask(self, request: Request) -> Tries:
        began_s, first, retries = self._now(), None, 0
        last = await self._attempt(request)
        while isinstance(last, Record) and (pause_s := self._pause_s(last, retries)) is not None:
            await asyncio.sleep(pause_s)
            first, last, retries = first or last, await self._attempt(request), retries + 1
        return Tries(began_s, first, last, retries)

    async def read(self, tries: Tries, patience_s: float | None) -> Record:
        """Parsing must not delay the timing of others, so it waits up to `patience_s` for an idle loop."""
        if isinstance(tries.last, Record):
            return tries.last
        if patience_s != 0:
            await self._lull(patience_s)
        try:
            return tries.last()
        except Exception as error:
            return self._failure(error, tries.began_s)

    async def _lull(self, patience_s: float | None) -> None:
        self._unread += 1
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s), self._reading:
                lull_s = LULL_S
                while self._unread < MOST_UNREAD:
                    pass_began = self._now()
                    await asyncio.sleep(0)
                    if self._now() - pass_began < lull_s:
                        break
                    lull_s *= 1.2  # so that the wait ends on a slow machine too
        self._unread -= 1

    async def _attempt(self, request: Request) -> Record | Callable[[], Record]:
        began_s, timeout_s = self._now(), self._options.timeout_s
        self._silent_since = min(self._silent_since, began_s)
        try:
            async with asyncio.timeout(timeout_s):
                answer = await self._send(request)
        except TimeoutError:
            cause = f"no whole answer within load.timeout_s={timeout_s:g}"
            lost = self._now() - self._silent_since >= SILENT_TIMEOUTS * timeout_s
        except EngineError as error:
            cause, lost = str(error), True
        except Exception as error:
            return self._failure(error, began_s)
        else:
            self._silent_since = math.inf
            return answer
        if lost:
            self._on_engine_lost()
        return Record(began_s, self._now(), error=cause)

    def _pause_s(self, failed: Record, retries: int) -> float | None:
        """How long to wait before the next try, or None if there is to be none."""
        asked_s = failed.retry_after_s
        if asked_s is None or asked_s > self._options.timeout_s or retries == self._options.retries:
            return None
        return asked_s or min(FIRST_BACKOFF_S * 2.0**retries, LONGEST_BACKOFF_S)

    def _failure(self, error: Exception, began_s: float) -> Record:
        return Record(began_s, self._now(), error=f"{type(error).__name__}: {error}")
