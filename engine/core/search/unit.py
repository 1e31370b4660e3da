"""The unit that the scheduler admits, runs and preempts: one sample, or one whole beam search."""

from abc import ABC, abstractmethod
from array import array
from typing import Any, NamedTuple

import numpy as np

from inferlab.engine.cache.prefix import Prefix, page_key
from inferlab.engine.jobs import PAGE_TOKENS, Job, Logprob, Update
from inferlab.engine.steps import IN_ITS_SEAT, Scheduled, UnitKey


class PromptScores(NamedTuple):
    """The log-probabilities of the tokens that follow a chunk of a prompt."""

    position: int
    logprobs: list[Logprob]


class Unit(ABC):
    """Only the scheduler changes it, and the device sees only its `Scheduled` entries.

    Counters move when a step is scheduled, and tokens when its results arrive, which may be a step later.
    """

    resumes: bool  # whether it goes on after a preemption, or starts over

    def __init__(self, job: Job, prefix: Prefix, rows: int, choice: int = 0) -> None:
        self.key = UnitKey(job, choice)
        self.job = job
        self.request = job.request
        self.prefix = prefix
        self.rows = rows
        self.choice = choice
        self.generated = array("i")  # the tokens that follow the prompt in the pages that its rows share
        self.seats = array("i")  # where the device keeps each row's last token. Replaced, and never changed
        self.computed = 0  # tokens in those pages that are computed or scheduled
        self.steps = 0  # scheduled so far that sample a token
        self.most_steps = max(job.max_tokens, 1)
        self.decoding = False  # the model has read all of its tokens, and continues from the seats
        self.overtaken = 0
        self.has_run = False
        self._prompt_logprobs: list[Logprob] = []
        self._keys: list[bytes] = []  # of the pages that follow the prompt's full ones

    @property
    def length(self) -> int:
        return len(self.job.prompt) + len(self.generated)

    @property
    def unread(self) -> int:
        return self.length - self.computed

    @property
    def scores_prompt(self) -> bool:
        return self.job.score_prompt and len(self._prompt_logprobs) < len(self.job.prompt) - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """The prompt is never copied whole, as a job may have 1,024 samples."""
        prompt = self.job.prompt
        return [*prompt[start:end], *self.generated[max(start - len(prompt), 0) : max(end - len(prompt), 0)]]

    def page_key(self, page: int) -> bytes:
        """The name of a full page, which depends on those of all pages before it."""
        shared = len(self.job.prompt) // PAGE_TOKENS
        for new in range(len(self.prefix.keys) + len(self._keys), page + 1):
            before = self.page_key(new - 1) if new else self.prefix.root
            key = page_key(before, self.tokens(new * PAGE_TOKENS, (new + 1) * PAGE_TOKENS))
            (self.prefix.keys if new < shared else self._keys).append(key)
        return self.prefix.keys[page] if page < shared else self._keys[page - shared]

    def next_sibling(self) -> "Unit | None":
        """The job's next unit. It is made only once this one starts, so a job that waits takes no memory."""
        return None

    def prefill(self, count: int) -> Scheduled:
        """Schedule the next `count` unread tokens."""
        start, self.decoding = self.computed, count == self.unread
        step = self.steps if self.decoding else None
        self.computed += count
        self.steps += self.decoding
        history = self._history() if self.decoding and self.job.needs_history else None
        ids = self.tokens(start, start + count)
        return Scheduled(
            self.key, start, count, self.seats, step, ids, history, self._node(), self.scores_prompt
        )

    def accept_scores(self, scores: PromptScores) -> None:
        self._prompt_logprobs[scores.position :] = scores.logprobs

    def restart(self) -> None:  # noqa: B027 - most units keep all that they have
        """Drop what was lost with the pages, before the unit is admitted."""

    @abstractmethod
    def tokens_to_hold(self) -> tuple[int, int]:
        """After its next step: those that its rows share, and all its beams' own."""

    @abstractmethod
    def decode(self) -> Scheduled:
        """Schedule a step on the last sampled tokens, which only the device may know yet."""

    @abstractmethod
    def accept(self, result: Any) -> list[Update]:
        """Take in what a step sampled. The unit has ended if an update has a finish reason."""

    def _history(self) -> np.ndarray:
        return np.array([self.tokens(0, self.length)], np.int32)

    def _node(self) -> int:
        return IN_ITS_SEAT
