"""The built-in core: a step is schedule, run, update."""

import os
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

import torch

from inferlab.engine.core.runner import Runner, Step
from inferlab.engine.core.scheduler import Scheduler
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.core.search.unit import Scheduled
from inferlab.engine.core.states import States
from inferlab.engine.errors import RequestError, is_out_of_memory
from inferlab.engine.host.heap import Heap
from inferlab.engine.jobs import (
    PAGE_TOKENS,
    Beams,
    Job,
    Meanwhile,
    Setup,
    Stats,
    StepOutOfMemory,
    Update,
    pages_for,
)
from inferlab.engine.state.pages import PagePool
from inferlab.engine.state.prefix import Prefix


class _MostlyAborted(Exception):
    """Leaves a forward pass between two layers."""


class BuiltinCore:
    """Implements `jobs.Core`."""

    setup: Setup  # start-up sets it last, once it knows what works

    def __init__(self, runner: Runner, max_prefill_tokens: int, *, prefix_caching: bool) -> None:
        self._runner = runner
        self._pool = PagePool(runner.pages, keep_released=prefix_caching)
        states = States(self._pool, runner.state_sizes) if runner.state_sizes else None
        self._scheduler = Scheduler(self._pool, runner.max_rows, max_prefill_tokens, states)
        self._in_flight: Step | None = None
        self._heap = Heap()
        self._steps = self._decode_rows = 0
        self._model_s = 0.0

    @torch.inference_mode()
    def step(self, meanwhile: Meanwhile = lambda: False) -> list[Update]:
        """On a GPU this queues the next step and then returns the updates of the one before."""
        earlier = self._in_flight
        if earlier is not None and any(entry.unit.is_screened for entry in earlier.scheduled):
            self._in_flight = None
            return self._update(earlier)  # a screen is shown the beams, so the host must know them first
        scheduled = self._scheduler.schedule()
        with self._dropping_if_out_of_memory(scheduled):
            step = self._launch(scheduled, meanwhile)
        if self._runner.queues_ahead:
            step, self._in_flight = earlier, step
        return self._update(step) if step is not None else []

    @torch.inference_mode()
    def read(self, tokens: list[int], first: int) -> Generator[torch.Tensor]:
        """The logits that follow each of `tokens[first:]`, in blocks. The core must have no other job."""
        self.add(job := Job(0, tokens, max_tokens=0))
        try:
            while scheduled := self._scheduler.schedule():
                yield from self._runner.read(scheduled[0], first)
        finally:
            self._scheduler.end(job.id)

    def add(self, job: Job) -> None:
        self.check(job)
        prefix = Prefix(salt=job.cache_salt if self._pool.keep_released else os.urandom(16))
        if isinstance(job.search, Beams):
            self._scheduler.add(BeamSearch(job, prefix, job.search))
        else:
            self._scheduler.add(Sample(job, prefix, job.search, choice=0))

    def end(self, job_id: int, choice: int | None = None) -> None:
        self._scheduler.end(job_id, choice)

    def pause(self, request: object, paused: bool) -> None:
        if paused:
            self._scheduler.paused.add(request)
        else:
            self._scheduler.paused.discard(request)

    def check(self, job: Job) -> None:
        prompt_len, width = len(job.prompt), job.rows if isinstance(job.search, Beams) else None
        if width and width > (max_rows := self._runner.max_rows):
            raise RequestError(
                f"the search is {width} beams wide, but this engine's max_batch_rows is {max_rows}",
                job.width_field,
            )
        steps = max(job.max_tokens - 1, 0)  # the last pick is never stored
        pages = self._most_pages(prompt_len, width, steps, job.beam_tokens(steps) if width else steps)
        if pages > self._pool.total or prompt_len + job.max_tokens > self._runner.shape.context_len:
            raise RequestError(
                f"{prompt_len} prompt tokens and max_tokens {job.max_tokens}"
                + (f" for each of {width} beams" if width else "")
                + f" do not fit: the context is {self._runner.shape.context_len} tokens and the cache holds "
                f"{self._pool.total * PAGE_TOKENS}, where this needs the room of {pages * PAGE_TOKENS}. "
                "Ask for less, or raise the engine's cache_gb.",
                "max_tokens",
            )

    def room(self, prompt_len: int, width: int | None) -> int:
        def pages(steps: int) -> int:
            return self._most_pages(prompt_len, width, steps, steps * (width or 1))

        return bisect_right(range(self._runner.shape.context_len - prompt_len), self._pool.total, key=pages)

    def busy(self) -> bool:
        return self._scheduler.busy() or self._in_flight is not None

    def reset_prefix_cache(self) -> None:
        self._pool.unpublish_all()

    def stats(self) -> Stats:
        return Stats(
            running=len(self._scheduler.running),
            waiting=self._scheduler.waiting.count(but=self._scheduler.paused),
            total_pages=self._pool.total,
            free_pages=self._pool.free,
            cached_pages=self._pool.cached,
            preemptions=self._scheduler.preemptions,
            steps=self._steps,
            decode_rows=self._decode_rows,
            model_s=self._model_s,
        )

    def _most_pages(self, prompt_len: int, width: int | None, steps: int, picks: int) -> int:
        """A sample goes on in the prompt's last page, and beams do not."""
        pages = pages_for(prompt_len) + pages_for(picks) if width else pages_for(prompt_len + picks)
        if sizes := self._runner.state_sizes:  # its own state, and the snapshot that it may start from
            pages += 2 * sizes.state_pages + sizes.trail_pages(width or 0, steps)
        return pages

    def _launch(self, scheduled: list[Scheduled], meanwhile: Meanwhile) -> Step | None:
        """A CPU's step can take many seconds, so it starts over without the aborted units if that pays."""
        pages_of = [entry.unit.pages for entry in scheduled]  # an abort takes them from the unit

        def between_layers() -> None:
            if not meanwhile():
                return
            aborted = [pair for pair in zip(scheduled, pages_of, strict=True) if pair[0].unit.ended]
            if 2 * sum(entry.count for entry, _ in aborted) <= sum(entry.count for entry in scheduled):
                return
            if any(entry.transitions and not entry.unit.ended for entry in scheduled):
                return  # some layers have already moved its state on
            unwritten = [page for entry, pages in aborted for page in pages[entry.position // PAGE_TOKENS :]]
            unwritten += [page for entry, _ in aborted for step in entry.transitions for page in step.target]
            if not any(map(self._pool.is_held, unwritten)):  # by a unit that counts on this step to fill them
                self._pool.discard(unwritten)
                raise _MostlyAborted

        def between_blocks() -> None:
            meanwhile()
            self._heap.trim_if_grown()

        if not scheduled:
            return None
        if self._runner.queues_ahead:
            return self._runner.launch(scheduled)
        with suppress(_MostlyAborted):
            return self._runner.launch(scheduled, between_layers, between_blocks)
        return self._launch([entry for entry in scheduled if not entry.unit.ended], meanwhile)

    @contextmanager
    def _dropping_if_out_of_memory(self, scheduled: list[Scheduled]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            queued, self._in_flight = self._in_flight, None
            job_ids = {entry.unit.job.id for entry in [*scheduled, *(queued.scheduled if queued else ())]}
            for job_id in job_ids:
                self._scheduler.end(job_id)
            self._pool.unpublish_all()  # some were published for this step to fill
            raise StepOutOfMemory(job_ids) from error

    def _update(self, step: Step) -> list[Update]:
        with self._dropping_if_out_of_memory(step.scheduled):
            updates = step.finish()
        for update in updates:
            if update.finish_reason is not None:
                self._scheduler.end(update.job_id, update.choice)
        self._steps += 1
        self._decode_rows += sum(entry.count for entry in step.scheduled if entry.from_seats)
        self._model_s += step.clock.seconds()
        return updates
