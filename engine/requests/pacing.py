"""Lets long work share an event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

SLICE_S = 0.002
REST_S = 0.001  # unlike no time at all, this also leaves the GIL to the step loop

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn for other tasks whenever making and using them has taken a while."""
    due = time.perf_counter() + SLICE_S
    for item in items:
        yield item
        if time.perf_counter() > due:
            await asyncio.sleep(REST_S)
            due = time.perf_counter() + SLICE_S
