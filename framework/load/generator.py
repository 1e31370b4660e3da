"""The load generator's event loop: begins each session when it is due, plays it, and times its own delays."""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator
from dataclasses import replace

from inferlab.contracts.clock import Clock
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Record
from inferlab.load.plan import Exchange, Outcome, Plan, PlannedTurn, Script, Tally
from inferlab.load.sender import Sender, Tries
from inferlab.load.slots import Slots

STARTS_AT_ONCE = 16  # in a burst of sessions, answers are read after this many have begun
PULSE_S = 0.01


class LoadGenerator:
    """Sends one plan once. Its times count from `start_s`."""

    def __init__(self, plan: Plan, slots: Slots, send: Send, clock: Clock, start_s: float) -> None:
        self.tally = Tally()
        self._plan, self._slots, self._now, self._start = plan, slots, clock.now, start_s
        self._can_lag = not clock.is_virtual
        self._end_s = plan.options.duration_s or math.inf
        self._sender = Sender(send, plan.options, clock.now, self._give_up)
        self._outcome = Outcome(start_s)
        self._sent: list[PlannedTurn] = []
        self._first_round_s: list[float] = []  # when the users' first sessions ended, in order
        self._tasks = asyncio.TaskGroup()
        self._idle: set[asyncio.Task[None]] = set()  # those that wait to send, and so may be cancelled

    async def run(self, scripts: AsyncIterator[Script]) -> None:
        pulse = asyncio.create_task(self._time_the_loop())
        try:
            async with self._tasks:
                self._beginning = self._tasks.create_task(self._begin_all(scripts))
                self._beginning.add_done_callback(lambda task: self._slots.leave_to_others())
        finally:
            pulse.cancel()

    def outcome(self) -> Outcome:
        """It may take a while, as each turn that was sent is summed up."""
        in_order = sorted(self._sent, key=lambda turn: turn.index)
        return replace(self._outcome, summaries={turn.index: turn.summary() for turn in in_order})

    async def _begin_all(self, scripts: AsyncIterator[Script]) -> None:
        times_s, unblocked_s, ramp = self._plan.due_s, 0.0, self._plan.ramp
        phases = iter(ramp.phases if ramp else ())
        if ramp and ramp.cycle_s is not None:
            for share in phases:
                await self._slots.take()
                self._free_slot_at(share * ramp.cycle_s)
        for number in range(len(self._plan.sessions)):
            due_s = times_s[number] if times_s else 0.0
            if due_s >= self._end_s:
                return
            await self._wait_until(due_s)
            if (freed := await self._slots.take()) is not None:
                unblocked_s = freed - self._start
            elif not times_s:
                unblocked_s = self._now_s()
            if unblocked_s >= self._end_s:
                self._slots.give_back()
                return
            free_s = max(due_s, unblocked_s)
            script, phase = await anext(scripts), next(phases, None)
            self._tasks.create_task(self._hold_slot(script, due_s if times_s else free_s, free_s, phase))
            if (number + 1) % STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _hold_slot(self, script: Script, due_s: float, free_s: float, phase: float | None) -> None:
        """A ramp's first sessions have a `phase`: the point in the second cycle when the slot is freed."""
        try:
            await self._play(script, due_s, free_s)
        finally:
            if phase is None:
                self._slots.give_back()
            else:
                self._first_round_s.append(self._now_s())
                median_s = self._first_round_s[len(self._first_round_s) // 2]
                self._free_slot_at((1 + phase) * median_s)

    def _free_slot_at(self, time_s: float) -> None:
        if (pause_s := min(time_s, self._end_s) - self._now_s()) > 0:
            self._outcome.ramp_end_s = max(self._outcome.ramp_end_s, time_s)
        asyncio.get_running_loop().call_later(pause_s, self._slots.give_back)

    async def _play(self, script: Script, since_s: float, free_s: float) -> None:
        """Think times count from `since_s`: at first when the session was due, then its last answer's end."""
        last, subagents = None, []
        # The turns that later ones overlap, by the place of the first that waits for them.
        overlapped: dict[int, list[asyncio.Task[Exchange | None]]] = {}
        for place, turn in enumerate(script):
            if place in overlapped:
                awaited = [await task for task in overlapped[place]]
                answered = [each for each in awaited if each and each.record.error is None]
                if len(answered) < len(awaited):
                    break
                last = last or answered[-1].record
                since_s = max(since_s, *(each.finished_s for each in answered))
            if isinstance(turn, list):
                subagents.append(self._tasks.create_task(self._play(turn, since_s, free_s)))
                continue
            due_s = max(since_s + turn.think_s, turn.not_before_s)
            if turn.joins and subagents:
                await asyncio.wait(subagents)
                due_s = max(due_s, self._now_s())
            if turn.overlaps:
                task = self._tasks.create_task(self._exchange(turn, last, due_s, free_s))
                overlapped.setdefault(place + 1 + turn.overlaps, []).append(task)
                since_s = max(since_s, free_s)  # or a session that waited for a slot would open in a burst
                continue
            if (tries := await self._ask(turn, last, due_s)) is None:
                break
            if turn is script[-1]:  # no turn needs this answer, so the slot is freed before it is parsed
                self._tasks.create_task(self._record(turn, tries, due_s, free_s, patience_s=None))
                break
            following = script[place + 1]
            patience_s = 0 if isinstance(following, list) or following.overlaps else following.think_s / 2
            exchange = await self._record(turn, tries, due_s, free_s, patience_s)
            last, since_s = exchange.record, exchange.finished_s
            if last.error is not None:
                break
        if subagents or overlapped:
            await asyncio.wait([*subagents, *itertools.chain.from_iterable(overlapped.values())])

    async def _exchange(
        self, turn: PlannedTurn, last: Record | None, due_s: float, free_s: float
    ) -> Exchange | None:
        tries = await self._ask(turn, last, due_s)
        return None if tries is None else await self._record(turn, tries, due_s, free_s, patience_s=0)

    async def _ask(self, turn: PlannedTurn, last: Record | None, due_s: float) -> Tries | None:
        """Sends a turn when it is due. None if it is not to be sent, which ends those that wait for it."""
        if self._outcome.engine_lost:
            return None
        if due_s >= self._end_s:
            if self._plan.cap:  # a user who is still thinking keeps the slot until the load ends
                await self._wait_until(self._end_s)
            return None
        if (request := await turn.request_after(last)) is None:
            self._outcome.declined.append(turn.index)
            return None
        await self._wait_until(due_s)
        tries = await self._sender.ask(request)
        self.tally.answered += 1
        return tries

    async def _record(
        self, turn: PlannedTurn, tries: Tries, due_s: float, free_s: float, patience_s: float | None
    ) -> Exchange:
        record = await self._sender.read(tries, patience_s)
        sent_s, finished_s = (tries.first or record).sent_s - self._start, record.finished_s - self._start
        if record.error is None:
            self.tally.completed += 1
            self.tally.latency_s += finished_s - sent_s
        else:
            self.tally.failed += 1
        self._sent.append(turn)
        self._outcome.late_s[turn.index] = sent_s - max(due_s, free_s)
        exchange = Exchange(turn.index, record, due_s, sent_s, finished_s, tries.retries)
        self._outcome.exchanges.append(exchange)
        return exchange

    async def _wait_until(self, due_s: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._idle.add(task)
        while (early_s := due_s - self._now_s()) > 0:
            await asyncio.sleep(early_s)
        self._idle.remove(task)

    def _give_up(self) -> None:
        """Send nothing more. Requests in flight end by themselves, and keep their records."""
        self._outcome.engine_lost = True
        for task in (self._beginning, *self._idle):
            task.cancel()

    async def _time_the_loop(self) -> None:
        while self._can_lag:
            asleep = self._now()
            await asyncio.sleep(PULSE_S)
            lag_s = max(0.0, self._now() - asleep - PULSE_S)
            # A stall also swallows the pulses that were due during it, and would count only once.
            self._outcome.loop_lag_s += [
                lag_s - missed * PULSE_S for missed in range(int(lag_s / PULSE_S) + 1)
            ]

    def _now_s(self) -> float:
        return self._now() - self._start
