"""What a metric sees of a load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from inferlab.contracts.engines import Handle
from inferlab.contracts.options import RequestOptions
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request


@dataclass(frozen=True)
class Window:
    """The part of a load that latencies and throughputs are taken from."""

    records: Sequence[Record]
    duration_s: float  # the time that the server took for this much work

    @classmethod
    def whole(cls, records: Sequence[Record]) -> "Window":
        return cls(records, max(r.finished_s for r in records) - min(r.sent_s for r in records))

    @property
    def completed(self) -> list[Record]:
        return [record for record in self.records if record.error is None]


@dataclass(frozen=True)
class Run:
    """A finished load, as a metric sees it."""

    records: Sequence[Record]
    options: RequestOptions
    handle: Handle
    note: Callable[[str], None]  # tells the user why a metric is missing
    watched: Any = None  # what this metric's own `watch` yielded
    unsent: Sequence[Request] = ()  # the turns that were left of sessions that ended early
    steady: Window | None = None  # None: the load is measured whole
    start_s: float = 0.0  # what the clock read as the load began. The records' times count from it
    # Gives a record's request as the client sent it: with a session's history, and with ids made into text.
    # None if that cannot be built again.
    as_sent: Callable[[Record], Request | None] = lambda record: record.request

    @property
    def completed(self) -> list[Record]:
        """The records of the requests that succeeded."""
        return [record for record in self.records if record.error is None]

    @property
    def duration_s(self) -> float:
        """From the first send to the last answer."""
        return Window.whole(self.records).duration_s

    @property
    def window(self) -> Window:
        """The steady state, or else the whole load. Take times and rates from it."""
        return self.steady or Window.whole(self.records)
