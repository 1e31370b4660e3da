"""The built-in core: a step is schedule, run, update."""

import os
from collections.abc import Sequence

import torch

from inferlab.engine.cache.pages import PagePool, pages_for
from inferlab.engine.cache.prefix import Prefix
from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import PAGE_TOKENS, Beams, Job, Stats, Update
from inferlab.engine.options import EngineOptions
from inferlab.engine.runner import Step
from inferlab.engine.scheduler import Scheduler
from inferlab.engine.search.beam import BeamSearch
from inferlab.engine.search.sample import Sample
from inferlab.engine.search.unit import Unit
from inferlab.engine.startup import start


class Engine:
    """Implements `jobs.Core`."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        started = start(model, options)
        self.setup = started.setup
        self._runner = started.runner
        self._queues_ahead = started.queues_ahead
        self._max_rows = options.max_batch_rows
        self._pool = PagePool(started.pages, keep_released=options.prefix_caching)
        self._scheduler = Scheduler(self._pool, options.max_batch_rows, started.max_prefill_tokens)
        self._units: dict[int, dict[int, Unit]] = {}  # by job and choice
        self._in_flight: Step | None = None
        self._steps = 0
        self._model_s = 0.0

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """On a GPU this queues the next step and then returns the updates of the one before."""
        earlier, self._in_flight = self._in_flight, None
        if earlier is not None and any(_is_screened(piece.unit) for piece in earlier.pieces):
            return self._update(earlier)  # a screen is shown the beams, so the host must know them first
        pieces = self._scheduler.schedule()
        step = self._runner.launch(pieces) if pieces else None
        if self._queues_ahead:
            step, self._in_flight = earlier, step
        return self._update(step) if step is not None else []

    def add(self, job: Job) -> None:
        self.check(job)
        prefix = Prefix(salt=b"" if self._pool.keep_released else os.urandom(16))
        units: Sequence[Unit]
        if isinstance(job.search, Beams):
            units = [BeamSearch(job, prefix, job.search)]
        else:
            units = [Sample(job, prefix, job.search, choice) for choice in range(job.n)]
        self._units[job.id] = dict(enumerate(units))
        self._scheduler.waiting.extend(units)

    def abort(self, job_id: int, choice: int | None = None) -> None:
        units = self._units.get(job_id, {})
        for index in list(units) if choice is None else units.keys() & {choice}:
            unit = units.pop(index)
            unit.ended = True
            self._scheduler.remove(unit)
        if not units:
            self._units.pop(job_id, None)

    def check(self, job: Job) -> None:
        width = job.n if isinstance(job.search, Beams) else None
        if width and width > self._max_rows:
            raise RequestError(f"n is {width}, but this engine's max_batch_rows is {self._max_rows}", "n")
        if job.max_tokens > self.room(len(job.prompt), width):
            raise RequestError(
                f"{len(job.prompt)} prompt tokens and max_tokens {job.max_tokens}"
                + (f" for each of {width} beams" if width else "")
                + f" do not fit: the context is {self.setup.context_len} tokens and the cache holds "
                f"{self._pool.total * PAGE_TOKENS}. Ask for less, or raise the engine's cache_gb.",
                "max_tokens",
            )

    def room(self, prompt_len: int, width: int | None) -> int:
        # A sample goes on in the prompt's last page, and beams do not. The last pick is never stored.
        spare = self._pool.total * PAGE_TOKENS - (
            pages_for(prompt_len) * PAGE_TOKENS if width else prompt_len
        )
        in_cache = spare // (width or 1) + 1 if spare >= 0 else -1
        return min(self.setup.context_len - prompt_len, in_cache)

    def busy(self) -> bool:
        return bool(self._units) or self._in_flight is not None

    def reset_prefix_cache(self) -> None:
        self._pool.unpublish_all()

    def stats(self) -> Stats:
        return Stats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            total_pages=self._pool.total,
            free_pages=self._pool.free,
            cached_pages=self._pool.cached,
            preemptions=self._scheduler.preemptions,
            steps=self._steps,
            model_s=self._model_s,
        )

    def _update(self, step: Step) -> list[Update]:
        updates = step.finish()
        for update in updates:
            if update.finish_reason is not None:
                self.abort(update.job_id, update.choice)
        self._steps += 1
        self._model_s += step.clock.seconds()
        return updates


def _is_screened(unit: Unit) -> bool:
    return isinstance(unit, BeamSearch) and unit.beams.screen is not None
