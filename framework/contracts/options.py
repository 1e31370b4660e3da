"""The `request.` and `load.` keys of the config."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from inferlab.contracts.declarations import InputFile
from inferlab.contracts.errors import ConfigError

Width = Annotated[int, Field(ge=1, le=1024)]
Positive = Annotated[FiniteFloat, Field(gt=0)]
NonNegative = Annotated[FiniteFloat, Field(ge=0)]
DEFAULT_CONCURRENCY = 4
SEARCH_FIELDS = ("use_beam_search", "beam_width", "beam_width_array")


@dataclass(frozen=True)
class RequestOptions:
    """What every request asks of the engine. None leaves the choice to the engine."""

    beam_width: Width = 1
    """How many beams a beam search keeps. 1 means no beam search. Unset or null, it is the checkpoint's
    `num_beams` for an encoder-decoder on our engine, unless the load samples, and otherwise 1."""
    length_penalty: FiniteFloat | None = None
    """How much a beam search favours long answers. With null, our engine takes 1, or 0 with a catalog."""
    n: Width = 1
    """How many answers to sample for each prompt."""
    temperature: NonNegative | None = 0.0
    """The sampling temperature. 0 is greedy, and null leaves the choice to the engine."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Samples only from the likeliest tokens that add up to this probability. Null sets no limit."""
    logprobs: NonNegativeInt | None = None
    """How many top logprobs to report for each token. Null asks for none."""
    ignore_eos: bool | None = None
    """Whether to go on past EOS to the full output length. Null means true for synthetic loads and traces."""
    stream: bool = True
    """Whether answers are streamed. A beam search is never streamed."""
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = None
    """How many tokens of a prompt the server keeps. -1 keeps what fits the context, and null cuts nothing."""
    truncation_side: Literal["left", "right"] | None = None
    """Which end of a prompt is cut off. Null leaves the choice to the engine."""
    truncation_strategy: Literal["tokens", "turns"] = "tokens"
    """How a chat is cut: by `tokens`, or by `turns`, which drops whole turns and keeps the system prompt."""
    detokenize: bool = True
    """Whether answers come as text. False asks for their token ids alone."""
    detokenize_candidates: bool = False
    """Whether the engine turns every beam candidate into text, to show what that costs."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    """More fields for the body of each request. A field that is set to null is removed from the body."""
    beams_returned: Width | None = None
    """How many of the best beams come back. It is sent as `n`, beside `beam_width`. Null returns all."""
    choices_path: InputFile | None = None
    """A catalog file of the allowed answers, which each request carries as `structured_outputs.choice`."""
    catalog: str | None = None
    """The name of a catalog of allowed answers that the server has already loaded."""

    def __post_init__(self) -> None:
        if self.beam_width > 1 and self.n > 1:
            raise ConfigError("request.n cannot be set with request.beam_width: each beam is one answer")
        if (self.beams_returned or 1) > self.beam_width:
            raise ConfigError(
                f"request.beams_returned is {self.beams_returned}, above request.beam_width={self.beam_width}"
                ". Set a width that is at least as high"
            )
        if self.choices_path and self.catalog:
            raise ConfigError("request.choices_path and request.catalog both give the catalog: set only one")

    @property
    def choices(self) -> int:
        """How many answers one request should get. A search of a catalog may find fewer."""
        return max(self.beams_returned or self.beam_width, self.n)

    @property
    def has_catalog(self) -> bool:
        return bool(self.choices_path or self.catalog)

    @property
    def samples(self) -> bool:
        """Whether it asks for answers that are drawn at random, or for several that are no beams."""
        fields = {"temperature": self.temperature, "n": self.n} | self.extra_body
        return fields["temperature"] not in (None, 0) or fields["n"] not in (None, 1)

    @property
    def has_own_search(self) -> bool:
        """Whether `extra_body` sets or removes the fields of a beam search, which are then left to it."""
        return any(name in self.extra_body for name in SEARCH_FIELDS)

    @property
    def streamed(self) -> bool:
        return self.stream and self.beam_width == 1

    def sent_fields(self) -> dict[str, Any]:
        """The options as fields of a completions request, leaving out what is every server's default.

        A None is from `extra_body`, and removes the field of that name. The client adds the items of
        `choices_path`.
        """
        beams = self.beam_width > 1
        fields = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "logprobs": self.logprobs,
            "n": self.choices if self.choices > 1 else None,
            "use_beam_search": beams or None,
            "beam_width": self.beam_width if beams and self.beams_returned else None,
            "catalog": self.catalog or None,
            "length_penalty": self.length_penalty if beams else None,
            "ignore_eos": self.ignore_eos or None,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "truncation_side": self.truncation_side,
            "truncation_strategy": "turns" if self.truncation_strategy == "turns" else None,
            "detokenize": None if self.detokenize else False,
            "detokenize_candidates": self.detokenize_candidates or None,
        }
        return {name: value for name, value in fields.items() if value is not None} | self.extra_body


@dataclass(frozen=True)
class LoadOptions:
    """When sessions begin, and their turns are sent."""

    concurrency: PositiveInt | Literal["auto"] | None = "auto"
    """The most requests or sessions under way. Null is no cap; auto is 4, or no cap for timed arrivals."""
    rate: Positive | None = None
    """How many requests or sessions begin each second. With null, each begins when a slot comes free."""
    burstiness: Positive = 1.0
    """The shape of the gamma distribution of the gaps between arrivals. 1 is Poisson; less is burstier."""
    self_timed: bool | None = None
    """Whether each row is sent at its own time. Null means true if the rows have times and no rate is set."""
    warmups: NonNegativeInt = 1
    """How many requests are sent before the load and left out of the results."""
    duration_s: Positive | None = None
    """Stops sending after this many seconds; in a capacity search, the most for one load. Null sends all."""
    timeout_s: Positive = 1200.0
    """How many seconds one request may take before it counts as failed."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """How many processes send the requests."""
    retries: Annotated[int, Field(ge=0, le=100)] = 0
    """How many more times a request is tried when the server is too busy for it."""
    max_error_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of requests that may fail in a valid point."""
    think_time_s: NonNegative | tuple[NonNegative, NonNegative] | None = None
    """Seconds from an answer to the next turn: a number or `[low,high]`. Null takes the file's, or else 0."""
    window: Literal["auto", "steady", "all"] = "auto"
    """Whether times and rates cover the `steady` state or `all` the load. Auto is `steady` for a closed loop
    or a capacity search, and otherwise `all`."""
    routing: Literal["round_robin", "least_busy", "sticky"] = "round_robin"
    """Which replica gets a request: each in turn, the one with the fewest in flight, or with `sticky` the
    one that has its conversation or a long prefix of it."""

    def __post_init__(self) -> None:
        if isinstance(self.think_time_s, tuple) and self.think_time_s[0] > self.think_time_s[1]:
            raise ConfigError("load.think_time_s must be a number, or [low,high] with the lower first")
        if self.self_timed and self.rate is not None:
            raise ConfigError("load.rate and load.self_timed both say when to send: set only one")

    @property
    def users(self) -> int | None:
        """The users of a closed loop, who each ask again once they have an answer. None for other loads."""
        if self.rate or self.self_timed:
            return None
        return DEFAULT_CONCURRENCY if self.concurrency == "auto" else self.concurrency
