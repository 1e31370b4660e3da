"""What each kind of plugin must do, and may do. A plugin is a dataclass whose fields are its options."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Literal, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from inferlab.contracts.engines import Handle, Launch
from inferlab.contracts.records import Record
from inferlab.contracts.requests import DatasetContext, Request, Session
from inferlab.contracts.run import Run

# In place of a record, `send` may return a function that makes it, which is called when the client has time.
Send = Callable[[Request], Awaitable[Record | Callable[[], Record]]]
Direction = Literal["higher", "lower"]


class Dataset(Protocol):
    """What to send."""

    def requests(self, context: DatasetContext) -> Iterable[Request | Session]:
        """The same requests for the same context. Raise ConfigError for bad input.

        It is also called before the engine starts, and then only runs up to its first use of the
        tokenizer, so read and check files first.
        """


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


# A plugin may have any of the members below.


@runtime_checkable
class WatchingMetric(Protocol):
    def watch(self, handle: Handle) -> AbstractContextManager[object]:
        """Surrounds the load, without the warm-ups. What it yields is `run.watched`."""


@runtime_checkable
class SamplingMetric(Protocol):
    samples: bool  # true makes its watch the last to start and the first to end


@runtime_checkable
class MetricWithHeadline(Protocol):
    headline: Sequence[str]  # the numbers that tables show, in place of the first


@runtime_checkable
class MetricWithChosenHeadline(Protocol):
    def headline_for(self, run: Run) -> Sequence[str]:
        """In place of `headline`, where the numbers to show depend on the load."""


@runtime_checkable
class DirectedMetric(Protocol):
    better: Mapping[str, Direction]  # for `compare`, which otherwise goes by a number's name


@runtime_checkable
class ForeseeingMetric(Protocol):
    def expected_names(self, requests: Sequence[Request]) -> Iterable[str]:
        """Before any load: the numbers that it may give. Raise ConfigError for requests that it cannot judge.

        There are no requests yet if the dataset needs the engine's tokenizer.
        """


@runtime_checkable
class DistributedMetric(Protocol):
    def distributions(self, run: Run) -> Mapping[str, ArrayLike]:
        """The samples behind figures such as `p99_NAME` and `mean_NAME`, by NAME and in the order sent.

        The pick and the capacity search then know how far to trust those figures.
        """


@runtime_checkable
class ScoringMetric(Protocol):
    def score_request(self, record: Record) -> Mapping[str, float]:
        """The scores whose means `measure` gives. Their intervals are then over prompts, and not repeats."""
