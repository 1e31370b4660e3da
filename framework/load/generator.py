"""The load generator's event loop: sends each request when it is due, and times its own delays."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from inferlab.contracts.errors import EngineError
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Chat, Request
from inferlab.load.slots import Slots
from inferlab.measure.planning import Workload
from inferlab.measure.preparing import Expected, Prepared

BATCH_TOKENS = 250_000
BATCHES_AHEAD = 4
SENDS_PER_TURN = 8  # in a burst, answers are read between this many sends
PULSE_S = 0.01
LULL_S = 0.00005  # a turn of the loop this short did nothing else
MOST_UNREAD = 4096  # answers; past this they are parsed at once, to bound memory
SILENT_TIMEOUTS = 3  # an engine that answers nothing for this many timeouts is taken for dead
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.5, 30.0  # where the server names no wait before a retry


@dataclass
class Outcome:
    """What a load leaves."""

    records: list[Record] = field(default_factory=list)
    prompts: list[Expected] = field(default_factory=list)  # of each request sent, in any order
    late_s: list[float] = field(default_factory=list)  # from when each request could go to when it went
    loop_lag_s: list[float] = field(default_factory=list)
    engine_lost: bool = False


class LoadGenerator:
    """Sends one workload once."""

    def __init__(self, workload: Workload, slots: Slots) -> None:
        self.outcome = Outcome()
        self.answered = 0
        self._workload = workload
        self._reading = asyncio.Lock()
        self._slots = slots
        self._preparing = ThreadPoolExecutor(1, "inferlab-prepare")
        self._batches = _batches(workload.requests)
        self._ahead: deque[asyncio.Future[list[Prepared]]] = deque()
        self._start = 0.0
        self._silent_since = math.inf  # the first send since the last answer

    async def get_ready(self) -> None:
        """Prepare the first requests, which for most workloads is all of them, before the clock starts."""
        self._prepare_more(BATCHES_AHEAD)
        await asyncio.gather(*self._ahead)

    async def run(self, send: Send, start: float) -> None:
        self._start = start
        pulse = asyncio.create_task(self._time_the_loop())
        try:
            async with asyncio.TaskGroup() as in_flight:
                self._sending = in_flight.create_task(self._send_all(send, in_flight))
                self._sending.add_done_callback(lambda task: self._slots.leave_to_others())
        finally:
            pulse.cancel()

    def close(self) -> None:
        self._preparing.shutdown(wait=False, cancel_futures=True)

    async def _send_all(self, send: Send, in_flight: asyncio.TaskGroup) -> None:
        workload = self._workload
        end_s = workload.load.duration_s or math.inf
        requests = self._prepared()
        unblocked_s = 0.0
        for index in range(len(workload.requests)):
            due_s = workload.due_s[index] if workload.due_s else 0.0
            if due_s >= end_s:
                return
            while (early_s := due_s - self._now_s()) > 0:
                await asyncio.sleep(early_s)
            if await self._slots.take() or not workload.due_s:
                unblocked_s = self._now_s()
            if unblocked_s >= end_s:
                self._slots.give_back()
                return
            free_s = max(due_s, unblocked_s)
            scheduled_s = due_s if workload.due_s else free_s
            in_flight.create_task(self._send_one(send, await anext(requests), index, scheduled_s, free_s))
            if (index + 1) % SENDS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _send_one(
        self, send: Send, prepared: Prepared, index: int, scheduled_s: float, free_s: float
    ) -> None:
        began = time.perf_counter()
        answer = first = await self._attempt(send, prepared.request, began)
        retries = 0
        while (pause_s := self._pause_s(answer, retries)) is not None:
            await asyncio.sleep(pause_s)
            answer, retries = await self._attempt(send, prepared.request, time.perf_counter()), retries + 1
        self._slots.give_back()
        self.answered += 1
        record = answer if isinstance(answer, Record) else await self._read_in_a_lull(answer, began)
        start = self._start
        record = replace(
            record,
            index=index,
            scheduled_s=scheduled_s,
            sent_s=(first if isinstance(first, Record) else record).sent_s - start,
            finished_s=record.finished_s - start,
            choices=[
                replace(choice, chunk_times_s=[moment - start for moment in choice.chunk_times_s])
                if choice.chunk_times_s
                else choice
                for choice in record.choices
            ],
            output_len=prepared.request.output_len,
            expected_prompt_tokens=prepared.expected.tokens,
            retries=retries,
        )
        self.outcome.records.append(record)
        self.outcome.prompts.append(prepared.expected)
        self.outcome.late_s.append(record.sent_s - free_s)

    async def _attempt(self, send: Send, request: Request, began: float) -> Record | Callable[[], Record]:
        timeout_s = self._workload.load.timeout_s
        self._silent_since = min(self._silent_since, began)
        try:
            async with asyncio.timeout(timeout_s):
                answer = await send(request)
        except TimeoutError:
            cause = f"no whole answer within load.timeout_s={timeout_s:g}"
            lost = time.perf_counter() - self._silent_since >= SILENT_TIMEOUTS * timeout_s
        except EngineError as error:
            cause, lost = str(error), True
        except Exception as error:
            return _failure(error, began)
        else:
            self._silent_since = math.inf
            return answer
        if lost:
            self.outcome.engine_lost = True
            self._sending.cancel()
        return Record(began, time.perf_counter(), error=cause)

    def _pause_s(self, answer: Record | Callable[[], Record], retries: int) -> float | None:
        """How long to wait before the next try, or None if there is to be none."""
        load = self._workload.load
        asked_s = answer.retry_after_s if isinstance(answer, Record) else None
        if asked_s is None or asked_s > load.timeout_s or retries == load.retries:
            return None
        return asked_s or min(FIRST_BACKOFF_S * 2.0**retries, LONGEST_BACKOFF_S)

    async def _read_in_a_lull(self, read: Callable[[], Record], began: float) -> Record:
        """Parsing one answer must not delay the timing of others, so it waits until the loop is idle."""
        async with self._reading:
            lull_s = LULL_S
            while self.answered - len(self.outcome.records) < MOST_UNREAD:
                turn_began = time.perf_counter()
                await asyncio.sleep(0)
                if time.perf_counter() - turn_began < lull_s:
                    break
                lull_s *= 1.2  # so that the wait ends on a slow machine too
            try:
                return read()
            except Exception as error:
                return _failure(error, began)

    async def _prepared(self) -> AsyncIterator[Prepared]:
        while self._ahead:
            batch = await self._ahead.popleft()
            self._prepare_more(1)
            for prepared in batch:
                yield prepared

    def _prepare_more(self, count: int) -> None:
        def prepare(batch: list[Request]) -> list[Prepared]:
            return [self._workload.preparer.prepare(request) for request in batch]

        loop = asyncio.get_running_loop()
        for batch in itertools.islice(self._batches, count):
            self._ahead.append(loop.run_in_executor(self._preparing, prepare, batch))

    async def _time_the_loop(self) -> None:
        while True:
            asleep = time.perf_counter()
            await asyncio.sleep(PULSE_S)
            lag_s = max(0.0, time.perf_counter() - asleep - PULSE_S)
            # A stall also swallows the pulses that were due during it, and would count only once.
            self.outcome.loop_lag_s += [
                lag_s - missed * PULSE_S for missed in range(int(lag_s / PULSE_S) + 1)
            ]

    def _now_s(self) -> float:
        return time.perf_counter() - self._start


def _failure(error: Exception, began: float) -> Record:
    return Record(began, time.perf_counter(), error=f"{type(error).__name__}: {error}")


def _batches(requests: list[Request]) -> Iterator[list[Request]]:
    batch, tokens = [], 0
    for request in requests:
        batch.append(request)
        prompt = request.prompt
        tokens += len(str(prompt)) // 4 if isinstance(prompt, str | Chat) else len(prompt)
        if tokens >= BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
