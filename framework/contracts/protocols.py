"""What each kind of plugin must do. A plugin is a dataclass whose fields are its options.

What it may do besides is in specs.py and metrics.py.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from inferlab.contracts.engines import Handle, Launch
from inferlab.contracts.records import Record
from inferlab.contracts.requests import DatasetContext, Request, Session
from inferlab.contracts.run import Run

# In place of a record, `send` may return a function that makes it, which is called when the client has time.
Send = Callable[[Request], Awaitable[Record | Callable[[], Record]]]


class Dataset(Protocol):
    """What to send."""

    def requests(self, context: DatasetContext) -> Iterable[Request | Session]:
        """The same requests for the same context. Raise ConfigError for bad input.

        It is also called before the engine starts, when `context.tokenizer` may be a stand-in that takes a
        word for a token.
        """


class PromptSource(Protocol):
    """Makes synthetic prompts."""

    def prompt(self, keys: Sequence[int], chunk_len: float, length: int) -> Sequence[int]:
        """A chunk of tokens for each key. Two prompts begin alike for as long as their keys do."""


class Engine(Protocol):
    """What answers."""

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        """Start, and stop on exit. Raise ConfigError for a wrong setting, EngineError for other failures."""


class Client(Protocol):
    """How to send."""

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        """Get ready for `connections` requests at once, and yield `send`.

        An exception from `send` is recorded as that request's failure; EngineError also ends the load.
        """


class Metric(Protocol):
    """What to report."""

    def measure(self, run: Run) -> Mapping[str, float]:
        """Named numbers. It is called only if a request succeeded."""
