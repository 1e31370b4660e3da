"""One sampled or greedy answer. A job's `n` samples share their prompt's pages through the page pool."""

from typing import NamedTuple

from inferlab.engine.cache.prefix import Prefix
from inferlab.engine.core.search.unit import Unit
from inferlab.engine.jobs import Job, Logprob, Update
from inferlab.engine.steps import IN_ITS_SEAT, Scheduled
from inferlab.engine.trie import ROOT


class Sampled(NamedTuple):
    token: int
    logprob: Logprob | None = None
    node: int = ROOT  # that it leads to, in the job's catalog
    is_item: bool = False  # whether it completes an answer there


class Sample(Unit):
    resumes = True

    def __init__(self, job: Job, prefix: Prefix, choice: int = 0) -> None:
        super().__init__(job, prefix, rows=1, choice=choice)
        self._reached = ROOT  # the node that `generated` leads to
        self._is_plain = job.catalog is None and not job.needs_history

    def next_sibling(self) -> Unit | None:
        choice = self.choice + 1
        return Sample(self.job, self.prefix, choice) if choice < self.job.n else None

    def tokens_to_hold(self) -> tuple[int, int]:
        return len(self.job.prompt) + self.steps, 0

    def decode(self) -> Scheduled:
        position, step = self.computed, self.steps
        self.computed, self.steps = position + 1, step + 1
        if self._is_plain:
            return Scheduled(self.key, position, 1, self.seats, step)
        history = self._history() if self.job.needs_history else None
        return Scheduled(self.key, position, 1, self.seats, step, None, history, self._node())

    def accept(self, result: int | Sampled) -> list[Update]:
        """A bare token takes less work, between an answer's first and its last."""
        job = self.job
        if (
            type(result) is not int
            or result in job.stop_ids
            or not 0 < len(self.generated) < job.max_tokens - 1
        ):
            return [self._accept(Sampled(result) if isinstance(result, int) else result)]
        self.generated.append(result)
        return [
            Update(
                job.id, self.choice, [result], None, None, None, self.prefix.cached_tokens or 0, None, job.n
            )
        ]

    def _accept(self, sampled: Sampled) -> Update:
        job = self.job
        is_first = not self.generated
        new = [sampled.token] if job.max_tokens else []
        self.generated.extend(new)
        self._reached = sampled.node
        stopped = sampled.is_item if job.catalog else not job.stop_ids.isdisjoint(new)
        return Update(
            job.id,
            self.choice,
            new,
            finish_reason="stop" if stopped else "length" if len(self.generated) == job.max_tokens else None,
            logprobs=None if sampled.logprob is None else [sampled.logprob] * len(new),
            prompt_logprobs=self._prompt_logprobs if is_first and job.score_prompt else None,
            cached_tokens=self.prefix.cached_tokens or 0,
            choices=job.n,
            item=int(job.catalog.trie.items[sampled.node]) if job.catalog and sampled.is_item else None,
        )

    def _node(self) -> int:
        """For the step that was just scheduled."""
        return self._reached if len(self.generated) == self.steps - 1 else IN_ITS_SEAT
