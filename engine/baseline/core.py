"""Queues jobs for `generate`, and runs like ones together in one call."""

import time
from collections.abc import Set as AbstractSet
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import Empty, SimpleQueue

from inferlab.engine.backends.threads import Cores
from inferlab.engine.backends.trie import DeviceTries
from inferlab.engine.baseline.beams import BeamCall
from inferlab.engine.baseline.call import Call
from inferlab.engine.baseline.loading import load
from inferlab.engine.baseline.samples import SampleCall
from inferlab.engine.errors import RequestError, is_out_of_memory
from inferlab.engine.jobs import Beams, Job, Sampling, Stats, StepOutOfMemory, Update
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions

CPU_BATCH_TOKENS = 16_384  # a CPU gains nothing from a larger batch
# When a call ends with others waiting, its clients get this long to join them. Otherwise steady
# clients would take turns in two half-empty batches, and the baseline would look twice as slow.
GATHER_S = 0.015
LONGEST_WAIT_S = 0.1  # for a report, during which no abort is heard

Report = list[Update] | Future[None]  # a call's future comes last


class TransformersCore:
    """Implements `jobs.Core`. `generate` cannot be stepped, so it runs on a thread and reports each step."""

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._worker = ThreadPoolExecutor(1, "generate")
        self._model, self.setup, self._cache_tokens = self._worker.submit(load, files, options).result()
        on_cpu = self.setup.device == "cpu"
        self._batch_tokens = min(self._cache_tokens, CPU_BATCH_TOKENS) if on_cpu else self._cache_tokens
        self._max_rows = options.max_batch_rows
        self._waiting: dict[int, Job] = {}
        self._paused: set[object] = set()
        self._cores = self._worker.submit(Cores).result()
        self._tries = DeviceTries(self._model.device)
        self._call: Call | None = None
        self._reports: SimpleQueue[Report] = SimpleQueue()
        self._gather_until = self._reported_at = self._model_s = 0.0
        self._steps = 0

    def check(self, job: Job) -> None:
        if isinstance(job.search, Sampling):
            for name in ("presence_penalty", "frequency_penalty"):
                if getattr(job.search, name):
                    raise RequestError(f"engine=transformers does not support {name}", name)
        elif job.logprobs is not None:
            raise RequestError("engine=transformers does not support logprobs in a beam search", "logprobs")
        widest = min(self._max_rows, self.setup.vocab_size // 2) if job.is_search else self._max_rows
        field = job.width_field
        if job.rows > widest:
            raise RequestError(f"{field} is {job.rows}, and this engine takes at most {widest}", field)
        if job.rows * (_read_tokens(job) + job.max_tokens) > self._cache_tokens:
            raise RequestError(
                f"{field}={job.rows} times {_read_tokens(job)} prompt tokens plus max_tokens="
                f"{job.max_tokens} do not fit the cache of {self._cache_tokens} tokens. Ask for less, or "
                "raise cache_gb.",
                "max_tokens",
            )

    def room(self, prompt_len: int, width: int | None) -> int:
        return min(self.setup.context_len, self._cache_tokens // (width or 1)) - prompt_len

    def add(self, job: Job) -> None:
        self._waiting[job.id] = job

    def end(self, job_id: int, choice: int | None = None) -> None:
        if choice is None:
            self._waiting.pop(job_id, None)
        if self._call:
            self._call.end(job_id, choice)

    def pause(self, request: object, paused: bool) -> None:
        """A call cannot hold back some of its samples, so it runs to its end, which `cache_gb` bounds."""
        if paused:
            self._paused.add(request)
        else:
            self._paused.discard(request)

    def busy(self) -> bool:
        return bool(self._call) or any(job.request not in self._paused for job in self._waiting.values())

    def schedule(self) -> float:
        """Start a call if it is time, and say how long to wait for a report."""
        if self._call is None:
            if (pause := self._gather_until - time.perf_counter()) > 0:
                return pause
            self._start()
        return LONGEST_WAIT_S

    def run(self, step: float, aborted: AbstractSet[int] = frozenset()) -> Report | None:
        try:
            return self._reports.get(timeout=step)
        except Empty:
            return None

    def update(self, output: Report | None) -> list[Update]:
        if (report := output) is None:
            return []
        now = time.perf_counter()
        self._model_s += now - self._reported_at
        self._reported_at = now
        if isinstance(report, list):
            self._steps += 1
            return report
        assert self._call is not None
        jobs, self._call = self._call.jobs, None
        self._gather_until = now + GATHER_S if self._waiting else 0.0
        if (error := report.exception()) and is_out_of_memory(error):
            raise StepOutOfMemory({job.id for job in jobs}) from error
        report.result()
        return []

    def reset_prefix_cache(self) -> None:
        """There is none."""

    def stats(self) -> Stats:
        return Stats(
            running=len(self._call.jobs) if self._call else 0,
            waiting=sum(job.request not in self._paused for job in self._waiting.values()),
            steps=self._steps,
            model_s=self._model_s,
        )

    def _start(self) -> None:
        jobs = self._next_batch()
        for job in jobs:
            del self._waiting[job.id]
        self._call = (BeamCall if jobs[0].is_search else SampleCall)(
            self._model, self._tries, jobs, self._reports.put, self._paused
        )
        self._reported_at = time.perf_counter()
        self._worker.submit(self._call.run, self._cores).add_done_callback(self._reports.put)

    def _next_batch(self) -> list[Job]:
        """The oldest job, and those with the same settings that fit beside it."""
        first, *others = (job for job in self._waiting.values() if job.request not in self._paused)
        jobs, longest, settings = [first], _read_tokens(first), _settings(first)
        if isinstance(first.search, Sampling) and first.search.seed is not None and first.search.temperature:
            return jobs  # a call has one stream of random numbers
        for job in others:
            if _settings(job) == settings:
                rows, longest = (len(jobs) + 1) * job.rows, max(longest, _read_tokens(job))
                if rows > self._max_rows or rows * (longest + job.max_tokens) > self._batch_tokens:
                    break
                jobs.append(job)
        return jobs


def _read_tokens(job: Job) -> int:
    """`generate` keeps a copy of them all for each row."""
    return len(job.source) + len(job.prompt)


def _settings(job: Job) -> Job:
    search = replace(job.search, stop_checker=None) if isinstance(job.search, Beams) else job.search
    return replace(job, id=0, prompt=job.prompt if job.source else [], source=[], search=search, request=None)
