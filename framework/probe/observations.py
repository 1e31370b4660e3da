"""What a probe has measured, as it is kept in its folder."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from inferlab.contracts.simulations import ChatTemplate
from inferlab.probe.timeline import Timeline
from inferlab.simulation.replay import Served

FEW_USERS = 32
IN_STEP = 0.7  # of all chunks
STRAY_CHUNKS = 1.2  # tokens for each chunk: one that is only a part of a character has none of its own

Stage = Literal[
    "alone",  # prompts of growing lengths, one at a time
    "template",  # two conversations of a few words, which are only counted and leave no load
    "users",  # ever more short requests at once, which end one after another
    "beside",  # prompts that arrive while other requests decode
    "packed",  # the same, in quick succession
    "cache",  # prompts that repeat earlier ones
    "branch",  # a prompt, only its start, and then all of it again
    "context",  # many long requests at once
    "crowded",  # a long prompt, when the KV cache has room for only its start
    "traffic",  # random arrivals and lengths
    "check",  # the same, kept out of the fit
    "recall",  # prompts from all stages again, to see how far back the cache reaches
    "repeated",  # prompts of several lengths again, beside one running answer
    "reserving",  # answers that are asked for and broken off, which leave no load
    "added",  # from a sweep's results
]


@dataclass(frozen=True)
class Reuse:
    """A prompt that repeats earlier tokens. The server's cache has either so few of them, or so many."""

    place: int  # in its load
    fewest: int
    most: int
    age: int = 0  # how many other tokens the server has had since
    age_in_answers: int = 0  # how many of those it generated


@dataclass(frozen=True)
class Load:
    stage: Stage
    served: list[Served]  # in the order in which they were planned
    reuses: list[Reuse] = field(default_factory=list)
    kv_cache_use: list[tuple[float, float]] = field(default_factory=list)  # a time, and the share in use


@dataclass(kw_only=True)
class Observations:
    format: Literal[1] = 1
    identity: dict[str, str]
    tokenizer: str | None = None
    tokens_per_word: float = 1.0
    chat_template: ChatTemplate = field(default_factory=ChatTemplate)
    speculates: bool = False  # by its own account
    counts_cached: bool = False  # whether its answers say how many tokens were cached
    ignores_eos: bool = True
    reserves_answers: bool = False
    refused_tokens: int | None = None
    loads: list[Load] = field(default_factory=list)
    finished_stages: list[Stage] = field(default_factory=list)
    obstacle: str | None = None  # what ended the probe early, and rules out a model

    def of(self, *stages: Stage) -> list[Load]:
        return [load for load in self.loads if load.stage in stages]

    @property
    def queued_contexts(self) -> list[Load]:
        """The loads of long requests in which some had to wait for room."""
        return [load for load in self.of("context") if self.timeline(load).plateau()]

    def with_even_steps(self, load: Load) -> list[Served]:
        """With answers as long as their steps make them on average, so that luck with drafts is no misfit."""
        if (stride := self.tokens_per_step) == 1:
            return load.served
        return [replace(s, output_tokens=1 + int(stride * (len(s.times_s) - 1))) for s in load.served]

    @property
    def groups_tokens(self) -> bool:
        """Whether a chunk holds several steps. With speculation, all streams get theirs at the same time."""
        if self.speculates or self.tokens_per_step == 1:
            return False
        shares = [self.timeline(load).share_in_step() for load in self.of("traffic", "check")]
        return bool(shares) and fmean(shares) < IN_STEP

    def timeline(self, load: Load) -> Timeline:
        return Timeline(load.served, self.tokens_per_step)

    @property
    def tokens_per_step(self) -> float:
        """Over 1 if it speculates. Large bursts are no witness, as a busy server may merge its chunks."""
        light = self.of("alone", "traffic") + [
            load for load in self.of("users") if len(load.served) <= FEW_USERS
        ]
        answers = [each for load in light for each in load.served]
        steps = max(1, sum(len(each.times_s) - 1 for each in answers))
        tokens = sum(each.output_tokens - 1 for each in answers)
        # An answer's end cuts its last step short, by half of what a step adds to one token.
        cut = sum(len(each.times_s) > 1 for each in answers) / 2
        ratio = (tokens - cut) / max(1, steps - cut)
        return max(1.0, ratio) if self.speculates or ratio > STRAY_CHUNKS else 1.0
