"""One simulated server: gives requests to its scheduler as they come, and answers each when it has ended."""

import asyncio
import math
from array import array
from collections.abc import Callable
from dataclasses import replace
from random import Random

from inferlab import Clock, Record, Request, Tokenized
from inferlab.plugins.engines.prometheus import ACCEPTED, DRAFTS
from inferlab.simulation.intake import Intake
from inferlab.simulation.profile import Profile
from inferlab.simulation.scheduler import Scheduler, Sequence

COUNTERS = (
    *("request_success", "prompt_tokens", "generation_tokens"),
    *("prefix_cache_queries", "prefix_cache_hits", "num_preemptions"),
)
TOO_LONG = "the request is too long for the server"


class SimulatedReplica:
    def __init__(
        self, profile: Profile, context_len: int | None, clock: Clock, chance: Random | None
    ) -> None:
        self._profile, self._now, self._chance = profile, clock.now, chance
        self._context_len = context_len or math.inf
        self.restart()

    def restart(self) -> None:
        self.scheduler, self._intake = Scheduler(self._profile), Intake(self._profile, self._chance)
        self._awaited: dict[Sequence, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        # It is told the time before each change, so that the gauges can be read with no timer.
        self.before_change: Callable[[float], None] = lambda time_s: None

    async def answer(self, request: Request, tokenized: Tokenized) -> Record:
        sent_s, options, prompt_tokens = self._now(), request.options, max(1, tokenized.prompt_tokens)
        await asyncio.sleep(self._intake.arrival_s(sent_s, prompt_tokens) - sent_s)
        rows = max(options.beam_width, options.n)
        sequence = Sequence(prompt_tokens, request.output_len, tokenized.blocks, rows)
        try:
            await self._serve(sequence)
        except ValueError as error:
            return Record(sent_s, self._now(), error=f"{TOO_LONG}: {error}", error_kind=TOO_LONG)
        times_s = array("d", sequence.times_s) if options.streamed else ()
        choice = replace(tokenized.answer, chunk_times_s=times_s, finish_reason="length")
        output_tokens = options.choices * request.output_len
        return Record(
            sent_s,
            self._now(),
            [choice] * options.choices,
            prompt_tokens,
            sequence.cached_tokens,
            output_tokens,
        )

    def read_counters(self) -> str:
        counts: dict[str, float] = {name: self.scheduler.counters[name] for name in COUNTERS}
        if length := self._profile.accept_length:
            drafts = counts["generation_tokens"] / length
            counts |= {DRAFTS: drafts, ACCEPTED: drafts * (length - 1)}
        return "".join(f"{name}_total {count}\n" for name, count in counts.items())

    async def _serve(self, sequence: Sequence) -> None:
        if (length := sequence.prompt_tokens + sequence.output_tokens) > self._context_len:
            raise ValueError(f"it has {length:,} tokens, and the context has {self._context_len:,}")
        self._advance_to(self._now())
        self.scheduler.add(sequence, self._now())
        self._awaited[sequence] = ending = asyncio.get_running_loop().create_future()
        self._set_timer()
        try:
            await ending
        except asyncio.CancelledError:  # by its timeout
            self._advance_to(self._now())
            self.scheduler.abort(sequence, self._now())
            self._set_timer()
            raise
        finally:
            del self._awaited[sequence]

    def _advance_to(self, time_s: float) -> None:
        while (due_s := self.scheduler.due_s) <= time_s:
            self.before_change(due_s)
            for sequence in self.scheduler.advance():
                if not (ending := self._awaited[sequence]).cancelled():
                    ending.set_result(None)
        self.before_change(time_s)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due_s := self.scheduler.due_s) < math.inf:
            self._timer = asyncio.get_running_loop().call_at(due_s, self._wake, due_s)

    def _wake(self, due_s: float) -> None:
        self._timer = None
        self._advance_to(due_s)
        self._set_timer()
