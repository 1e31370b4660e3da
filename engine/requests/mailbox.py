"""Carries a request's updates from the step loop to its reader, and pauses the request if they pile up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from inferlab.engine.errors import EngineStopped
from inferlab.engine.jobs import Update, logprob_bytes

MAX_BACKLOG_BYTES = 8 * 2**20
UPDATE_BYTES = 250

# Text work that is too long for the step loop. Its request is paused until the reader has run it to its end.
Chore = Iterator[None]
Delivery = list[Update] | Chore | EngineStopped


class Mailbox:
    def __init__(self, *, counts_updates: bool) -> None:
        self._counts_updates = counts_updates
        self._lock = threading.Lock()
        self._deliveries: list[Delivery] = []
        self._posted_bytes = self._taken_bytes = 0
        self._is_open = self._paused = False

    @contextmanager
    def opened(self, wake: Callable[[], None], pause: Callable[[bool], None]) -> Iterator[None]:
        """`wake` is called on the poster's thread. What is posted at other times is dropped."""
        self._wake, self._pause, self._is_open = wake, pause, True
        try:
            yield
        finally:
            with self._lock:
                self._deliveries, self._posted_bytes, self._taken_bytes, self._is_open = [], 0, 0, False
                self._set_paused()

    def post(self, delivery: Delivery) -> None:
        size = self._size(delivery)
        with self._lock:
            if not self._is_open:
                return
            self._deliveries.append(delivery)
            self._posted_bytes += size
            self._set_paused()
        self._wake()

    def take(self) -> list[Delivery]:
        """All that has come. It counts as unread until the reader comes back for more."""
        with self._lock:
            deliveries, self._deliveries = self._deliveries, []
            self._posted_bytes, self._taken_bytes = 0, self._posted_bytes
            self._set_paused()
        return deliveries

    def _set_paused(self) -> None:
        paused = self._posted_bytes + self._taken_bytes >= MAX_BACKLOG_BYTES
        if paused != self._paused:
            self._paused = paused
            self._pause(paused)

    def _size(self, delivery: Delivery) -> int:
        if isinstance(delivery, list):
            return sum(map(_bytes_of, delivery)) if self._counts_updates else 0
        return 0 if isinstance(delivery, EngineStopped) else MAX_BACKLOG_BYTES


def _bytes_of(update: Update) -> int:
    logprobs = update.prompt_logprobs or update.logprobs
    return UPDATE_BYTES + (len(logprobs) * logprob_bytes(len(logprobs[0].top_ids)) if logprobs else 0)
