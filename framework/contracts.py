"""What each kind of plugin must do. A plugin is a dataclass whose fields are its options."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from inferlab.records import DatasetContext, Handle, Launch, Record, Request, Run

# In place of a record, `send` may return a function that makes it, which is called when the client has time.
Send = Callable[[Request], Awaitable[Record | Callable[[], Record]]]


class Dataset(Protocol):
    """What to send."""

    def requests(self, context: DatasetContext) -> Iterable[Request]:
        """The same requests for the same context. Raise ConfigError for bad input.

        It is also called before the engine starts, and then only runs up to its first use of the
        tokenizer, so read and check files first.
        """


class Engine(Protocol):
    """What answers."""

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        """Start, and stop on exit. Raise ConfigError for a wrong setting, EngineError for other failures."""


class Client(Protocol):
    """How to send.

    Two members are optional. `in_process = True` asks for the engine in this process.
    `prepare(request, tokenizer) -> Request` turns a prompt into the form that is sent, off the clock.
    """

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        """Get ready for `connections` requests at once, and yield `send`.

        An exception from `send` is recorded as that request's failure; EngineError also ends the load.
        """


class Metric(Protocol):
    """What to report.

    An optional `watch(handle)` is a context manager that surrounds the load, without the warm-ups.
    What it yields is `run.watched`. An optional `headline` names the numbers that the final table shows.
    `samples = True` makes its watch the last to start and the first to end.
    """

    def measure(self, run: Run) -> Mapping[str, float]:
        """Named numbers. It is called only if a request succeeded."""
