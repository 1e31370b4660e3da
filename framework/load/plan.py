"""What the load generator is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Protocol

from inferlab.contracts.options import LoadOptions
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request
from inferlab.contracts.specs import ClientSpec


class PlannedTurn(Protocol):
    index: int  # of its record
    think_s: float  # from the end of the last answer
    not_before_s: float  # from the start of the load
    joins: bool  # whether it also waits for the scripts that began beside it
    overlaps: int  # how many of the steps that follow it in its script do not wait for its answer

    async def request_after(self, last: Record | None) -> Request | None:
        """What to send, given the client's record of the session's last turn. None ends the session."""

    def summary(self) -> Any:
        """What to keep of a turn that was sent. It is asked for after the load, in the session's order."""


Script = list["PlannedTurn | Script"]  # a script inside another is a subagent, and runs beside it


class PlannedSession(Protocol):
    @property
    def size(self) -> int:
        """How much work and memory its script takes, in any unit."""

    @property
    def overlaps(self) -> int:
        """The most turns that may run beside one of its own."""

    def script(self) -> Script:
        """Called ahead of time, on another thread."""


@dataclass(frozen=True)
class Ramp:
    """Spreads a closed loop's users over a cycle: the time from one session's start to the next's."""

    phases: Sequence[float]  # for each user, from 0 to 1
    # None: all begin at once, their first sessions show the cycle, and their second ones are spread over it.
    cycle_s: float | None = None


@dataclass(frozen=True)
class Plan:
    client: ClientSpec
    sessions: Sequence[PlannedSession]  # in the order in which they begin
    due_s: Sequence[float] | None  # None: each begins when a slot comes free
    cap: int | None  # on the sessions under way
    options: LoadOptions
    ramp: Ramp | None = None
    homes: Sequence[int] = ()  # for sticky routing: the replica of each session, by its number


@dataclass
class Tally:
    """How a load is going."""

    answered: int = 0  # a busy client may parse an answer, and so count it below, long after it came
    completed: int = 0
    failed: int = 0
    latency_s: float = 0.0  # of the completed ones, added up

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(one + two for one, two in zip(astuple(self), astuple(other), strict=True)))


STARTING = Tally()  # the first report of progress, before a load's warm-ups


@dataclass(frozen=True)
class Exchange:
    """A request that was sent, with all its tries. Its own times count from the start of the load."""

    index: int
    record: Record  # of the last try, just as the client gave it
    scheduled_s: float
    sent_s: float  # of the first try
    finished_s: float
    retries: int


@dataclass
class Outcome:
    """What a load leaves."""

    start_s: float = 0.0  # what the clock read when it started
    exchanges: list[Exchange] = field(default_factory=list)  # in the order of their indices
    summaries: dict[int, Any] = field(default_factory=dict)  # by a record's index
    declined: list[int] = field(default_factory=list)  # the turns that ended their session unsent
    late_s: dict[int, float] = field(default_factory=dict)  # how long after it could have left each one did
    loop_lag_s: list[float] = field(default_factory=list)
    ramp_end_s: float = 0.0  # when the last user joined in; 0 if there was no ramp
    engine_lost: bool = False
    replicas: dict[tuple[int, int], int] = field(default_factory=dict)  # of a fleet, by session and turn
