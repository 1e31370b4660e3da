"""The unit that the scheduler admits, runs and preempts: one sample, or one whole beam search."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from inferlab.engine.cache.prefix import Prefix, extend_keys
from inferlab.engine.jobs import Job, Logprob


class Unit(ABC):
    """Counters move when a step is scheduled, tokens when its results arrive, which may be a step later."""

    def __init__(self, job: Job, prefix: Prefix, rows: int) -> None:
        self.job = job
        self.prefix = prefix
        self.rows = rows
        self.tokens = list(job.prompt)  # those that lie in `pages`, in order
        self.pages: list[int] = []
        self.trail_pages: list[int] = []  # for the tokens that beams do not share
        self.seats: list[int] = []  # where the device keeps each row's newest token
        self.computed = 0  # tokens in `pages` whose keys and values are computed or scheduled
        self.published = 0  # leading pages that others can find
        self.picks = 0  # steps scheduled that pick a token
        self.decoding = False  # the model has read all of `tokens`, and continues from the seats
        self.overtaken = 0
        self.ended = False
        self.prompt_logprobs: list[Logprob] = []
        self._keys: list[bytes] = []

    @property
    def keys(self) -> list[bytes]:
        extend_keys(self._keys, self.tokens, self.prefix.salt)
        return self._keys

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def all_scheduled(self) -> bool:
        return self.picks >= max(self.job.max_tokens, 1)

    @property
    def scores_prompt(self) -> bool:
        return self.job.score_prompt and len(self.prompt_logprobs) < len(self.job.prompt) - 1

    def read(self, count: int) -> "Piece":
        """Schedule the next `count` unread tokens."""
        self.decoding = count == self.unread
        piece = Piece(self, self.computed, count, picks=self.decoding)
        self.computed += count
        self.picks += self.decoding
        return piece

    def restart(self) -> None:  # noqa: B027 - most units keep all that they have
        """Drop what was lost with the pages, before the unit is admitted."""

    @abstractmethod
    def pages_needed(self) -> tuple[int, int]:
        """How many pages and trail pages the next step needs."""

    @abstractmethod
    def decode(self) -> "Piece":
        """Schedule a step on the newest pick, which only the device may know yet."""


@dataclass(frozen=True, slots=True)
class Piece:
    """One unit's share of a step."""

    unit: Unit
    position: int  # of its first token
    count: int  # tokens in a row, or beams side by side
    picks: bool = True  # false in the middle of a prompt
    from_seats: bool = False  # its tokens are the newest picks
