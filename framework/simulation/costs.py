"""How long a step takes."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from inferlab.contracts.options import NonNegative


class Work(NamedTuple):
    """What a step computes. Each member is a number, or an array with one for each of many steps."""

    prefills: Any = 0  # 1 if it has any prompt
    prompts: Any = 0  # that have a chunk in it
    prompt_tokens: Any = 0
    attention_pairs: Any = 0  # of a prompt token and a token before it
    prompt_context_tokens: Any = 0  # of those prompts, that were cached or computed in earlier steps
    decoded_tokens: Any = 0  # one for each sequence that decodes
    context_tokens: Any = 0  # that those sequences attend to

    def with_chunk(self, start: float, tokens: float) -> "Work":
        """With so many more tokens of a prompt, whose first `start` are in the KV cache."""
        return Work(
            1,
            self.prompts + 1,
            self.prompt_tokens + tokens,
            self.attention_pairs + tokens * (start + tokens / 2),
            self.prompt_context_tokens + start,
            self.decoded_tokens,
            self.context_tokens,
        )

    def as_decoded_below(self, tokens: int) -> "Work":
        is_small = self.prompt_tokens + self.decoded_tokens < tokens
        return Work(*(amount * (1 - is_small) for amount in self))._replace(
            decoded_tokens=self.decoded_tokens + is_small * self.prompt_tokens,
            context_tokens=self.context_tokens + is_small * self.attention_pairs,
        )


@dataclass(frozen=True)
class Terms:
    """A fixed part, and the price of each member of `Work`."""

    fixed_ms: NonNegative = 0.0
    prefill_ms: NonNegative = 0.0
    prompt_ms: NonNegative = 0.0
    prompt_token_ms: NonNegative = 0.0
    attention_pair_ms: NonNegative = 0.0
    prompt_context_token_ms: NonNegative = 0.0
    decoded_token_ms: NonNegative = 0.0
    context_token_ms: NonNegative = 0.0

    def ms(self, work: Work) -> Any:
        return (
            self.fixed_ms
            + self.prefill_ms * work.prefills
            + self.prompt_ms * work.prompts
            + self.prompt_token_ms * work.prompt_tokens
            + self.attention_pair_ms * work.attention_pairs
            + self.prompt_context_token_ms * work.prompt_context_tokens
            + self.decoded_token_ms * work.decoded_tokens
            + self.context_token_ms * work.context_tokens
        )

    def scaled(self, prefill: float, decode: float) -> "Terms":
        factors = {each.name: decode if each.name in OF_DECODING else prefill for each in fields(self)}
        return Terms(**{name: factor * getattr(self, name) for name, factor in factors.items()})


OF_DECODING = ("fixed_ms", "decoded_token_ms", "context_token_ms")


@dataclass(frozen=True)
class Costs:
    """A step takes as long as its slowest bottleneck. Two of them stand for compute and memory."""

    step: list[Terms]
    # What a batch of decoding sequences counts as, where the server pads it or has kernels for some sizes.
    # Sizes between those that are listed lie on a line, and those beyond the last gain as much as it does.
    padded_batches: dict[PositiveInt, NonNegative] = field(default_factory=dict)
    # The network, parsing and tokenizing. They delay a request, and hold up no other.
    request_ms: NonNegative = 0.0
    request_token_ms: NonNegative = 0.0
    prompt_multiple: PositiveInt = 1  # to which a step's prompt tokens are padded
    # A step with fewer tokens than this treats all as decoded ones, as a CPU's kernels for few rows do.
    small_step_tokens: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if not any(terms.ms(Work(decoded_tokens=1, context_tokens=1)) for terms in self.step):
            raise ValueError("a step must take some time")

    def step_s(self, work: Work) -> Any:
        if self.small_step_tokens:
            work = work.as_decoded_below(self.small_step_tokens)
        if self.padded_batches:
            work = work._replace(decoded_tokens=self._padded(work.decoded_tokens))
        if self.prompt_multiple > 1:
            work = work._replace(
                prompt_tokens=work.prompt_tokens + -work.prompt_tokens % self.prompt_multiple
            )
        first, *others = (terms.ms(work) for terms in self.step)
        for other in others:
            first = np.maximum(first, other)
        return first / 1000

    def request_s(self, prompt_tokens: Any) -> Any:
        return (self.request_ms + self.request_token_ms * prompt_tokens) / 1000

    def scaled(self, prefill: float, decode: float, request: float = 1.0) -> "Costs":
        """With prompts, the rest of a step, and a request's own delay each so many times as slow."""
        return replace(
            self,
            step=[terms.scaled(prefill, decode) for terms in self.step],
            request_ms=request * self.request_ms,
            request_token_ms=request * self.request_token_ms,
        )

    def _padded(self, batch: Any) -> Any:
        sizes = sorted(self.padded_batches)
        added = [self.padded_batches[size] - size for size in sizes]
        return batch + np.interp(batch, [0, *sizes], [0, *added])
