"""What passes between the text side of the engine and its core, which sees token ids only."""

from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.trie import Catalog

PAGE_TOKENS = 16
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow, and would change nothing

# Called between two steps with the live beams' generated ids, [beams, steps], and their candidates,
# [beams, 2·W]. It may answer, in the candidates' shape, which of them finish their beam.
StopChecker = Callable[[NDArray[np.integer], NDArray[np.integer]], NDArray[np.bool_] | None]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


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

    @cached_property
    def minds_repeats(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class EarlyStopping(Enum):
    """When a search by transformers' rules ends, once as many beams have finished as it is wide."""

    AT_ONCE = True
    HEURISTIC = False  # when the best live beam would lose to all of them, if it ended now
    NEVER = "never"  # when it would lose at any length


@dataclass(frozen=True)
class LogitRules:
    """transformers' logits processors. They see the prompt and the answer, but not the source."""

    min_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()
    forced_last_id: int | None = None  # the token of an answer that reaches `max_tokens`
    renormalize: bool = False  # whether a beam's probabilities add up to 1 again after the other rules

    @cached_property
    def bad_ids(self) -> list[int]:
        """The bad words of one token."""
        return [word[0] for word in self.bad_words if len(word) == 1]

    @cached_property
    def bad_phrases(self) -> dict[int, NDArray[np.int32]]:
        """The longer ones, by their length."""
        lengths = set(map(len, self.bad_words)) - {1}
        return {n: np.array([word for word in self.bad_words if len(word) == n], np.int32) for n in lengths}

    @property
    def needs_history(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.no_repeat_ngram_size or self.bad_phrases)


@dataclass(frozen=True)
class Beams:
    """A beam search, which answers with its job's `n` best."""

    length_penalty: float = 1.0
    # The model's EOS tokens, ignored or not: one in the last place adds nothing to a beam's length.
    eos_ids: frozenset[int] = frozenset()
    stop_checker: StopChecker | None = None
    widths: tuple[int, ...] = ()  # beams kept alive after each step, the last repeating. None given: `n`
    early_stopping: EarlyStopping | None = (
        None  # with one, beams finish and rank as in transformers, not vLLM
    )


@dataclass(frozen=True)
class Job:
    """One prompt, already checked, and how to continue it."""

    id: int
    prompt: list[int]  # what the decoder starts from
    max_tokens: int  # 0 only scores the prompt
    search: Sampling | Beams = field(default_factory=Sampling)
    n: int = 1
    stop_ids: frozenset[int] = frozenset()  # the model's EOS tokens, unless ignored, and the stop ids
    logprobs: int | None = None  # how many top logprobs to report beside each token
    score_prompt: bool = False
    request: object = field(default_factory=object)  # the same for all prompts of one request
    catalog: Catalog | None = None  # its shortest answer fits `max_tokens`, and its longest is no shorter
    cache_salt: bytes = b""  # only jobs with the same one share the prefix cache
    source: list[int] = field(default_factory=list)  # what the encoder reads, if the model has one
    rules: LogitRules | None = None

    @cached_property
    def is_search(self) -> bool:
        return isinstance(self.search, Beams)

    @cached_property
    def sampling(self) -> Sampling:
        assert isinstance(self.search, Sampling)
        return self.search

    @cached_property
    def needs_only_temperature(self) -> bool:
        """Whether its samples have no penalty, rule, filter, seed, catalog or logprobs."""
        sampling = self.sampling
        if (
            self.catalog
            or self.rules
            or self.logprobs is not None
            or sampling.logit_bias
            or sampling.minds_repeats
        ):
            return False
        is_filtered = sampling.top_k or sampling.min_p or sampling.top_p < 1
        return sampling.temperature < GREEDY_BELOW or (sampling.seed is None and not is_filtered)

    @cached_property
    def sorted_stop_ids(self) -> NDArray[np.int32]:
        return np.array(sorted(self.stop_ids), np.int32)

    @cached_property
    def stop_checker(self) -> StopChecker | None:
        return self.search.stop_checker if isinstance(self.search, Beams) else None

    @cached_property
    def needs_history(self) -> bool:
        """Whether a step needs all earlier tokens on the host, and so cannot be queued ahead."""
        return bool(self.stop_checker or (self.rules and self.rules.needs_history))

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """A search's, but no more than can exist in its catalog."""
        asked = (isinstance(self.search, Beams) and self.search.widths) or (self.n,)
        if self.catalog is None:
            return asked[: self.max_tokens]
        steps = range(self.max_tokens - 1)  # in the last, beams only finish
        return (*(min(asked[min(step, len(asked) - 1)], self.catalog.most_live(step)) for step in steps), 0)

    @property
    def rows(self) -> int:
        """The most that it runs at once."""
        return max(*self.widths, 1) if self.is_search else self.n

    @property
    def width_field(self) -> str:
        """The field of the request that set `rows`."""
        asked = self.search.widths if isinstance(self.search, Beams) else ()
        return "beam_width_array" if len(asked) > 1 else "beam_width" if asked else "n"

    def width(self, step: int) -> int:
        return self.widths[min(step, len(self.widths) - 1)]

    def beam_tokens(self, steps: int) -> int:
        """The tokens that a search samples in its first steps."""
        return sum(self.widths[:steps]) + max(steps - len(self.widths), 0) * self.widths[-1]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's raw log-probability, and the likeliest tokens at its place."""

    value: float
    top_ids: Sequence[int]  # these two are arrays, which take 8 bytes a token where pairs would take 120
    top_values: Sequence[float]

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_ids, self.top_values, strict=True))


def logprob_bytes(num_top_logprobs: int) -> int:
    """The memory of a Logprob. A beam's token has two, which share their arrays."""
    return 340 + 8 * num_top_logprobs


class Update(NamedTuple):  # made for each token, in a third of the time that a frozen dataclass takes
    """New tokens of one choice. A beam search sends each choice whole when it ends, best first.

    A choice that ends on one of `stop_ids` has that id last in `token_ids`, a beam too.
    """

    job_id: int
    choice: int
    token_ids: Sequence[int]  # a beam's are an array, as they may wait long for their reader
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # from the second prompt token; in a choice's first update
    cached_tokens: int = 0  # of the job's prompt
    score: float | None = None  # what a beam was ranked by
    # How many choices the job has in all: a search that runs out of tokens finds fewer than its width.
    choices: int = 1
    item: int | None = None  # the catalog's, in a choice's last update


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
    threads: int = 1  # the cores that it works on, when they are free
    quantization: str = "none"
    cache_dtype: str = "auto"  # auto: the same as dtype
    encoder_decoder: bool = False  # then the prompt and the answer each have a context of their own
    beam_width: int = 1  # of a request that sets none


@dataclass(frozen=True)
class Stats:
    """A core's present load, and its totals since it started."""

    running: int = 0
    waiting: int = 0  # not of paused requests, or one that is never read would keep the queue full
    total_pages: int = 0
    free_pages: int = 0
    cached_pages: int = 0  # held by no request, and kept for reuse
    preemptions: int = 0
    steps: int = 0
    decode_rows: int | None = None  # samples and beams in the steps after their prompts', if it counts them
    model_s: float = 0.0  # time in model steps; on a GPU, by CUDA events


class StepOutOfMemory(Exception):
    """The core has dropped the jobs of a step that ran out of memory, and can go on."""

    def __init__(self, job_ids: set[int]) -> None:
        self.job_ids = job_ids


class Core(Protocol):
    """Turns jobs into updates. One thread calls it, except for `check` and `room`, which any may.

    A step is `update(run(schedule(), aborted))`, and only `stats` is called between the three.
    """

    setup: Setup

    def check(self, job: Job) -> None:
        """Raise RequestError if the job could never run here."""

    def room(self, prompt_len: int, width: int | None) -> int:
        """The largest `max_tokens` that fits the context and the cache; `width` is None but for beams."""

    def add(self, job: Job) -> None: ...

    def end(self, job_id: int, choice: int | None = None) -> None:
        """Drop a job, or one of its sampled choices that has begun. One that has ended is ignored."""

    def pause(self, request: object, paused: bool) -> None:
        """Make no more updates for a request than those under way, or go on with it."""

    def busy(self) -> bool:
        """Whether a step has anything to do."""

    def schedule(self) -> Any:
        """Decide what the step runs."""

    def run(self, step: Any, aborted: AbstractSet[int]) -> Any:
        """Other threads add to `aborted` the ids of jobs that are about to end, whose work may be skipped."""

    def update(self, output: Any) -> list[Update]:
        """May raise StepOutOfMemory. After any other error the core is of no use."""

    def reset_prefix_cache(self) -> None: ...

    def stats(self) -> Stats: ...
