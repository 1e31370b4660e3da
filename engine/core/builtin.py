"""The built-in core: a step is schedule, run, update."""

import os
from bisect import bisect_right
from collections.abc import Generator
from collections.abc import Set as AbstractSet
from typing import NoReturn

import torch

from inferlab.engine.cache.coordinator import CacheCoordinator
from inferlab.engine.cache.groups import Extent
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.cache.prefix import Prefix, page_key
from inferlab.engine.core.runner import Runner, StepOutput
from inferlab.engine.core.scheduler import Scheduler
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.errors import RequestError, is_out_of_memory
from inferlab.engine.jobs import PAGE_TOKENS, Job, Setup, Stats, StepOutOfMemory, Update
from inferlab.engine.steps import StepInput


class BuiltinCore:
    """Implements `jobs.Core`. On a GPU, `update` gives the updates of the step before the one just queued."""

    setup: Setup  # start-up sets it last, once it knows what works

    def __init__(self, runner: Runner, max_prefill_tokens: int, *, prefix_caching: bool) -> None:
        self._runner = runner
        self._pool = PagePool(runner.pages, keep_released=prefix_caching)
        self._caches = CacheCoordinator(
            runner.config.cache_layout, runner.backend.cache_dtype.itemsize, self._pool
        )
        self._scheduler = Scheduler(self._caches, runner.max_rows, max_prefill_tokens)
        self._in_flight = StepOutput()
        self._steps = self._decode_rows = 0
        self._model_s = 0.0

    def step(self, aborted: AbstractSet[int] = frozenset()) -> list[Update]:
        return self.update(self.run(self.schedule(), aborted))

    def schedule(self) -> StepInput:
        if any(entry.history is not None for entry in self._in_flight.step.entries):
            return StepInput()  # the next step needs those tokens too, so the host must know them first
        return self._scheduler.schedule()

    @torch.inference_mode()
    def run(self, step: StepInput, aborted: AbstractSet[int] = frozenset()) -> StepOutput:
        try:
            return self._runner.run(step, aborted)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return StepOutput(step, out_of_memory=error)

    def update(self, output: StepOutput) -> list[Update]:
        if output.out_of_memory:
            self._drop(output, output.out_of_memory)
        if self._runner.backend.queues_ahead:
            output, self._in_flight = self._in_flight, output
        for job_id in output.aborted:
            self._scheduler.end(job_id)
        self._pool.discard(output.unwritten)
        if output.clock is None:
            return []
        try:
            output.clock.wait()
            updates = self._scheduler.update(output.prompt_scores, output.sampled)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._drop(output, error)
        self._steps += 1
        self._decode_rows += output.decode_rows
        self._model_s += output.clock.seconds()
        return updates

    @torch.inference_mode()
    def read(self, job: Job, first: int) -> Generator[torch.Tensor]:
        """The logits that follow each of `job.prompt[first:]`, in blocks. The core must have no other job."""
        self.add(job)
        try:
            while (step := self._scheduler.schedule()).entries:
                yield from self._runner.read(step, first)
        finally:
            self._scheduler.end(job.id)

    def add(self, job: Job) -> None:
        self.check(job)
        salt = job.cache_salt if self._pool.keep_released else os.urandom(16)
        prefix = Prefix(page_key(salt, job.source) if job.source else salt)
        self._scheduler.add(BeamSearch(job, prefix) if job.is_search else Sample(job, prefix))

    def end(self, job_id: int, choice: int | None = None) -> None:
        self._scheduler.end(job_id, choice)

    def pause(self, request: object, paused: bool) -> None:
        if paused:
            self._scheduler.paused.add(request)
        else:
            self._scheduler.paused.discard(request)

    def check(self, job: Job) -> None:
        prompt_len, width = len(job.prompt), job.rows if job.is_search else None
        if width and width > (max_rows := self._runner.max_rows):
            raise RequestError(
                f"the search is {width} beams wide, but this engine's max_batch_rows is {max_rows}",
                job.width_field,
            )
        steps = max(job.max_tokens - 1, 0)  # the last token is never stored
        context_len = self._runner.config.context_len
        beam_tokens = job.beam_tokens(steps) if width else 0
        pages = self._most_pages(prompt_len, len(job.source), width, steps, beam_tokens)
        if pages > self._pool.total or max(prompt_len + job.max_tokens, len(job.source)) > context_len:
            raise RequestError(
                f"{len(job.source) or prompt_len} prompt tokens and max_tokens {job.max_tokens}"
                + (f" for each of {width} beams" if width else "")
                + f" do not fit: the context is {context_len} tokens and the cache holds "
                f"{self._pool.total * PAGE_TOKENS}, where this needs the room of {pages * PAGE_TOKENS}. "
                "Ask for less, or raise the engine's cache_gb.",
                "max_tokens",
            )

    def room(self, prompt_len: int, width: int | None) -> int:
        def pages(steps: int) -> int:
            return self._most_pages(prompt_len, 0, width, steps, steps * (width or 1))

        return bisect_right(range(self._runner.config.context_len - prompt_len), self._pool.total, key=pages)

    def busy(self) -> bool:
        return self._scheduler.busy() or bool(self._in_flight.step.entries)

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

    def _most_pages(
        self, prompt_len: int, source_len: int, width: int | None, steps: int, beam_tokens: int
    ) -> int:
        """A sample goes on in the prompt's last page, and beams do not."""
        if width:
            return self._caches.most_pages(Extent(prompt_len, source_len, width, steps, beam_tokens))
        return self._caches.most_pages(Extent(prompt_len + steps, source_len))

    def _drop(self, failed: StepOutput, error: Exception) -> NoReturn:
        """End the jobs of a step that ran out of memory, and of the one that is queued beside it."""
        queued, self._in_flight = self._in_flight, StepOutput()
        job_ids = {entry.key.job.id for output in (failed, queued) for entry in output.step.entries}
        for job_id in job_ids:
            self._scheduler.end(job_id)
        self._pool.unpublish_all()  # some were published for this step to fill
        raise StepOutOfMemory(job_ids) from error
