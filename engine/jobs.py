"""What passes between the text side of the engine and its core, which sees token ids only."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

PAGE_TOKENS = 16
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow, and would change nothing

# Called between two steps with each live beam's generated ids and its 2·W candidates. It may answer,
# in the candidates' shape, which of them finish their beam.
Screen = Callable[[list[list[int]], list[list[int]]], list[list[bool]] | None]


@dataclass(frozen=True)
class Sampling:
    """How each of a job's independent answers draws its tokens. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    min_p: float = 0.0
    seed: int | None = None
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Beams:
    """A beam search, as wide as its job's `n`."""

    length_penalty: float = 1.0
    # The model's end tokens, ignored or not: one in the last place adds nothing to a beam's length.
    model_end_ids: frozenset[int] = frozenset()
    screen: Screen | None = None


@dataclass(frozen=True)
class Job:
    """One prompt, already checked, and how to continue it."""

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    search: Sampling | Beams = field(default_factory=Sampling)
    n: int = 1
    end_ids: frozenset[int] = frozenset()  # the model's end tokens, unless ignored, and the stop ids
    logprobs: int | None = None  # how many alternatives to report beside each token
    score_prompt: bool = False


@dataclass(frozen=True)
class Logprob:
    """A token's raw log-probability, and the likeliest (id, log-probability) pairs at its place."""

    value: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Update:
    """New tokens of one choice. A beam search sends each choice whole when it ends, best first.

    A choice that ends on one of `end_ids` has that id last in `token_ids`, a beam too.
    """

    job_id: int
    choice: int
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # from the second prompt token; in a choice's first update
    cached_tokens: int = 0  # of the job's prompt
    score: float | None = None  # what a beam was ranked by
    # How many choices the job has in all: a search that runs out of tokens finds fewer than its width.
    choices: int = 1


@dataclass(frozen=True)
class Setup:
    """What a core really runs with."""

    context_len: int
    vocab_size: int
    device: str  # such as "cpu" or "cuda:0"
    device_name: str
    backend: str
    dtype: str
    weights: str
    notes: tuple[str, ...] = ()  # what the user should be told, such as that no compiler was found


@dataclass(frozen=True)
class Stats:
    """A core's present load, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    total_pages: int = 0
    free_pages: int = 0
    cached_pages: int = 0  # held by no request, and kept for reuse
    preemptions: int = 0
    steps: int = 0
    model_s: float = 0.0  # time in model steps; on a GPU, by CUDA events


class Core(Protocol):
    """Turns jobs into updates. One thread calls it, except for `check` and `room`, which any may."""

    setup: Setup

    def check(self, job: Job) -> None:
        """Raise RequestError if the job could never run here."""

    def room(self, prompt_len: int, width: int | None) -> int:
        """The largest `max_tokens` that fits the context and the cache; `width` is None but for beams."""

    def add(self, job: Job) -> None: ...

    def abort(self, job_id: int, choice: int | None = None) -> None:
        """Drop a job, or one of its sampled choices. One that has ended is ignored."""

    def busy(self) -> bool:
        """Whether `step` has anything to do."""

    def step(self) -> list[Update]: ...

    def reset_prefix_cache(self) -> None: ...

    def stats(self) -> Stats: ...
