"""The unit that the scheduler admits, runs and preempts: one sample, or one whole beam search."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from inferlab.engine.jobs import PAGE_TOKENS, Job, Logprob
from inferlab.engine.state.prefix import Prefix, page_key
from inferlab.engine.state.recurrent import Transition


class Unit(ABC):
    """Counters move when a step is scheduled, tokens when its results arrive, which may be a step later."""

    resumes: bool  # whether it goes on after a preemption, or starts over
    is_screened = False  # whether the host must see each step's candidates before the next step

    def __init__(self, job: Job, prefix: Prefix, rows: int, choice: int = 0) -> None:
        self.job = job
        self.request = job.request
        self.prefix = prefix
        self.rows = rows
        self.choice = choice
        self.generated = array("i")  # the tokens that follow the prompt in `pages`
        # These are arrays, which go into each step's buffer as blocks of memory.
        self.pages = array("i")
        self.trail_pages = array("i")  # for the tokens that beams do not share
        self.seats = array("i")  # where the device keeps each row's newest token
        self.computed = 0  # tokens in `pages` whose keys and values are computed or scheduled
        self.published = 0  # leading pages that others can find
        self.picks = 0  # steps scheduled that pick a token
        self.most_picks = max(job.max_tokens, 1)
        self.decoding = False  # the model has read all of its tokens, and continues from the seats
        self.overtaken = 0
        self.has_run = False
        self.ended = False
        self.prompt_logprobs: list[Logprob] = []
        self._keys: list[bytes] = []  # of the pages that follow the prompt's full ones

    @property
    def length(self) -> int:
        return len(self.job.prompt) + len(self.generated)

    @property
    def unread(self) -> int:
        return self.length - self.computed

    @property
    def scores_prompt(self) -> bool:
        return self.job.score_prompt and len(self.prompt_logprobs) < len(self.job.prompt) - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """The prompt is never copied whole, as a job may have 1,024 samples."""
        prompt = self.job.prompt
        return [*prompt[start:end], *self.generated[max(start - len(prompt), 0) : max(end - len(prompt), 0)]]

    def page_key(self, page: int) -> bytes:
        """The name of a full page, which depends on those of all pages before it."""
        shared = len(self.job.prompt) // PAGE_TOKENS
        for new in range(len(self.prefix.keys) + len(self._keys), page + 1):
            before = self.page_key(new - 1) if new else self.prefix.salt
            key = page_key(before, self.tokens(new * PAGE_TOKENS, (new + 1) * PAGE_TOKENS))
            (self.prefix.keys if new < shared else self._keys).append(key)
        return self.prefix.keys[page] if page < shared else self._keys[page - shared]

    def next_sibling(self) -> "Unit | None":
        """The job's next unit. It is made only once this one starts, so a job that waits takes no memory."""
        return None

    def prefill(self, count: int) -> "Scheduled":
        """Schedule the next `count` unread tokens."""
        self.decoding = count == self.unread
        entry = Scheduled(self, self.computed, count, picks=self.decoding)
        self.computed += count
        self.picks += self.decoding
        return entry

    def restart(self) -> None:  # noqa: B027 - most units keep all that they have
        """Drop what was lost with the pages, before the unit is admitted."""

    @abstractmethod
    def pages_needed(self) -> tuple[int, int]:
        """How many pages and trail pages the next step needs."""

    @abstractmethod
    def decode(self) -> "Scheduled":
        """Schedule a step on the newest pick, which only the device may know yet."""


@dataclass(slots=True)  # a frozen one takes four times as long to make
class Scheduled:
    """One unit's share of a step."""

    unit: Unit
    position: int  # of its first token
    count: int  # tokens in a row, or beams side by side
    picks: bool = True  # false in the middle of a prompt
    from_seats: bool = False  # its tokens are the newest picks
    # Of its recurrent state, if the model has one. Beams have one, from the prompt's state to their trails.
    transitions: Sequence[Transition] = ()
