"""Sends each request to one of a fleet's replicas."""

from asyncio import CancelledError
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from math import ceil, inf
from multiprocessing.context import SpawnContext
from multiprocessing.sharedctypes import SynchronizedArray

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import EngineError
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Request
from inferlab.load.plan import Plan
from inferlab.load.sender import SILENT_TIMEOUTS


@dataclass(frozen=True)
class Traffic:
    """The requests of each replica. It is in shared memory, so that all workers route as one."""

    in_flight: "SynchronizedArray[int]"
    sent: "SynchronizedArray[int]"

    @classmethod
    def none_yet(cls, replicas: int, context: SpawnContext) -> "Traffic":
        lock = context.RLock()
        return cls(context.Array("q", replicas, lock=lock), context.Array("q", replicas, lock=lock))


@dataclass(frozen=True)
class Router:
    """One worker's way to the engine. It has no `traffic` unless the load chooses among replicas."""

    plan: Plan
    traffic: Traffic | None
    chosen: dict[tuple[int, int], int] = field(default_factory=dict)  # the replica, by session and turn

    @asynccontextmanager
    async def connect(self, handle: Handle, connections: int) -> AsyncIterator[Send]:
        """Gives the client a connection to each replica, so that any client can be used with a fleet."""
        async with AsyncExitStack() as stack:
            each = connections_to_each(len(handle.targets), connections)
            clients = (self.plan.client.connect(target, each) for target in handle.targets)
            sends = [await stack.enter_async_context(client) for client in clients]
            yield self._routing(sends, self.traffic, handle.clock.now) if self.traffic else sends[0]

    def _routing(self, sends: Sequence[Send], traffic: Traffic, now: Callable[[], float]) -> Send:
        health = _Health(len(sends), SILENT_TIMEOUTS * self.plan.options.timeout_s, now)

        async def send(request: Request) -> Record | Callable[[], Record]:
            with traffic.sent.get_lock():
                replica = self.chosen[request.session, request.turn] = self._choose(request, traffic)
                traffic.sent[replica] += 1
                traffic.in_flight[replica] += 1
            try:
                with health.awaiting(replica):
                    return await sends[replica](request)
            finally:
                with traffic.sent.get_lock():
                    traffic.in_flight[replica] -= 1

        return send

    def _choose(self, request: Request, traffic: Traffic) -> int:
        sent, in_flight = traffic.sent[:], traffic.in_flight[:]
        match self.plan.options.routing:
            case "round_robin":
                return sum(sent) % len(sent)
            case "least_busy":
                return min(range(len(sent)), key=lambda replica: (in_flight[replica], sent[replica]))
            case "sticky":
                return self.plan.homes[request.session]


class _Health:
    """Decides when a replica's loss ends the load, which an EngineError does."""

    def __init__(self, replicas: int, patience_s: float, now: Callable[[], float]) -> None:
        self._patience_s, self._now = patience_s, now
        self._may_answer, self._has_answer = set(range(replicas)), False
        self._silent_since: dict[int, float] = {}  # each replica's first send since its last answer

    @contextmanager
    def awaiting(self, replica: int) -> Iterator[None]:
        self._silent_since.setdefault(replica, self._now())
        try:
            yield
        except EngineError as error:
            self._may_answer.discard(replica)
            if self._may_answer and not self._has_answer:  # with no answer at all, the fleet would seem dead
                raise ConnectionError(error) from None
            raise
        except CancelledError:  # by its timeout. The others' answers would keep the load going for hours
            if self._now() - self._silent_since.get(replica, inf) >= self._patience_s:
                raise EngineError(f"replica {replica} gave no answer for {self._patience_s:g} s") from None
            raise
        self._has_answer = True
        self._silent_since.pop(replica, None)


def connections_to_each(replicas: int, connections: int) -> int:
    """Requests never fall evenly, so each gets more than its share."""
    return min(connections, ceil(2 * connections / replicas))
