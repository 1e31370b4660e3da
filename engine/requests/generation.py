"""One request on its way through the engine: its jobs go in, and their updates come out as outputs."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from inferlab.engine.core.step_loop import StepLoop
from inferlab.engine.errors import EngineStopped
from inferlab.engine.jobs import Job, Update
from inferlab.engine.requests.catalogs import Catalogs
from inferlab.engine.requests.choice import ChoiceWriter, LazyOutput
from inferlab.engine.requests.job_building import build_jobs
from inferlab.engine.requests.mailbox import Delivery, Mailbox
from inferlab.engine.requests.metrics import Totals
from inferlab.engine.requests.pacing import paced
from inferlab.engine.requests.params import ChatParams, CompletionParams
from inferlab.engine.requests.prompts import Prompter, TokenizedPrompt
from inferlab.engine.requests.stop_checker import TextStopChecker

T = TypeVar("T")


@dataclass(frozen=True)
class Parts:
    """What all of an engine's requests share."""

    prompter: Prompter
    catalogs: Catalogs
    loop: StepLoop
    totals: Totals
    job_ids: Iterator[int]


@dataclass
class _Progress:
    """How far one prompt's job has come."""

    job: Job
    prompt: TokenizedPrompt
    first_index: int
    writers: dict[int, ChoiceWriter] = field(default_factory=dict)
    finished: int = 0


class Generation:
    """Building it checks the request in full. Nothing runs until `wait`, `whole` or `steps` is called, once.

    Until its output is asked for, a choice is kept as ids and arrays, so its memory is known beforehand.
    """

    def __init__(
        self, params: CompletionParams | ChatParams, prompts: list[TokenizedPrompt], parts: Parts
    ) -> None:
        self._params = params
        self._parts = parts
        self.prompts = prompts
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        # Beams come only when they end. Pausing them for a reader would keep their seats from others.
        self._mailbox = Mailbox(counts_updates=not params.use_beam_search)
        # A stop checker makes the device wait for the host at every step, so there is one only if needed.
        needs_stop_checker = params.use_beam_search and (params.stop or params.detokenize_candidates)
        stop_checker = (
            TextStopChecker(params, len(prompts), parts.prompter.tokenizer, self._mailbox.post, parts.totals)
            if needs_stop_checker
            else None
        )
        catalog, core = parts.catalogs.of(params), parts.loop.core
        self.jobs = build_jobs(params, prompts, parts.prompter, core, parts.job_ids, stop_checker, catalog)
        self._progresses: list[_Progress] = []
        self._unfinished: dict[int, _Progress] = {}

    def wait(self) -> Iterator[LazyOutput]:
        """Block until every choice is whole."""
        has_mail = threading.Event()
        with self._running(has_mail.set):
            while self._unfinished:
                has_mail.clear()
                if not (deliveries := self._mailbox.take()):
                    has_mail.wait()
                for _ in self._read(deliveries):
                    pass
        return self._whole_choices()

    async def whole(self) -> Iterator[LazyOutput]:
        """The choices, in order, once all are whole."""
        async with aclosing(self._arrivals()) as arrivals:
            async for writers in arrivals:
                async for _ in paced(writers):
                    pass
        return self._whole_choices()

    async def steps(self) -> AsyncGenerator[Iterator[LazyOutput]]:
        """What has come since last time. Read each to its end. Closing the generator aborts the request."""
        if self._params.use_beam_search and self._params.detokenize_candidates:
            yield await self.whole()  # a reader that stalls must not hold up its chores
            return
        async with aclosing(self._arrivals()) as arrivals:
            async for writers in arrivals:
                yield (self._output(writer) for writer in writers if writer)

    async def _arrivals(self) -> AsyncGenerator[Iterator[ChoiceWriter | None]]:
        has_mail, event_loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # the caller's event loop has closed
                event_loop.call_soon_threadsafe(has_mail.set)

        with self._running(wake):
            while self._unfinished:
                has_mail.clear()
                if deliveries := self._mailbox.take():
                    yield self._read(deliveries)
                else:
                    await has_mail.wait()

    @contextmanager
    def _running(self, wake: Callable[[], None]) -> Iterator[None]:
        loop = self._parts.loop
        for number, (job, prompt) in enumerate(zip(self.jobs, self.prompts, strict=True)):
            self._progresses.append(_Progress(job, prompt, number * job.n))
        self._unfinished = {progress.job.id: progress for progress in self._progresses}
        with self._mailbox.opened(wake, partial(loop.pause, self.jobs[0].request)):
            loop.submit(self.jobs, self._mailbox.post)
            try:
                yield
            finally:
                loop.release(list(self._unfinished), abort=True)

    def _read(self, deliveries: list[Delivery]) -> Iterator[ChoiceWriter | None]:
        """Works a little for each item, which is the writer that has something new, if any."""
        for delivery in deliveries:
            if isinstance(delivery, EngineStopped):
                raise delivery
            if isinstance(delivery, list):
                yield from self._timed(map(self._add, delivery))
            else:
                for _ in self._timed(delivery):
                    self._parts.loop.check_alive()  # a chore can take many seconds
                    yield None

    def _add(self, update: Update) -> ChoiceWriter | None:
        """None for tokens past a stop string, which the core makes until it hears of it."""
        progress, totals = self._unfinished.get(update.job_id), self._parts.totals
        if progress is None:
            return None
        if not progress.writers:
            self.cached_tokens += update.cached_tokens
            totals.cached_tokens += update.cached_tokens
            totals.prompt_tokens += len(progress.prompt.ids)
        writer = progress.writers.get(update.choice)
        if writer is None:
            index = progress.first_index + update.choice
            writer = ChoiceWriter(index, progress.prompt, self._params, progress.job)
            progress.writers[update.choice] = writer
        if writer.finish_reason:
            return None

        generated = writer.add(update)
        self.completion_tokens += generated
        totals.generated_tokens += generated
        if writer.finish_reason:
            if not update.finish_reason:
                self._parts.loop.end_choice(update.job_id, update.choice)
            progress.finished += 1
            if progress.finished == update.choices:
                totals.finished_jobs += 1
                del self._unfinished[update.job_id]
                self._parts.loop.release([update.job_id], abort=False)
        return writer

    def _whole_choices(self) -> Iterator[LazyOutput]:
        for progress in self._progresses:
            for choice in sorted(progress.writers):
                yield self._output(progress.writers.pop(choice))

    def _output(self, writer: ChoiceWriter) -> LazyOutput:
        started = time.perf_counter()
        lazy = writer.take()
        self._count_time(started)
        return lazy if lazy.logprobs is None else replace(lazy, logprobs=self._timed(lazy.logprobs))

    def _timed(self, work: Iterator[T]) -> Iterator[T]:
        started = time.perf_counter()
        for item in work:
            self._count_time(started)
            yield item
            started = time.perf_counter()

    def _count_time(self, started: float) -> None:
        if self._params.detokenize or self._params.detokenize_candidates:
            self._parts.totals.detokenize_s += time.perf_counter() - started
