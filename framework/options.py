"""The `request.` and `load.` keys of the config."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from inferlab.errors import ConfigError

MAX_WIDTH = 1024
MAX_WORKERS = 256
MAX_RETRIES = 100


@dataclass(frozen=True)
class RequestOptions:
    """What every request asks of the engine. None leaves the choice to the engine."""

    beam_width: int = 1  # 1: no beam search
    length_penalty: float | None = None
    n: int = 1
    temperature: float | None = 0.0
    top_p: float | None = None
    logprobs: int | None = None
    ignore_eos: bool | None = None  # None: as the dataset prefers
    stream: bool = True  # a beam search is never streamed
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncation_strategy: Literal["tokens", "turns"] = "tokens"
    detokenize: bool = True
    detokenize_candidates: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        keep, penalty = self.truncate_prompt_tokens, self.length_penalty
        _require(
            self,
            "request",
            beam_width=(1 <= self.beam_width <= MAX_WIDTH, f"from 1 to {MAX_WIDTH}"),
            n=(1 <= self.n <= MAX_WIDTH, f"from 1 to {MAX_WIDTH}"),
            length_penalty=(penalty is None or math.isfinite(penalty), "a finite number"),
            temperature=(self.temperature is None or 0 <= self.temperature < math.inf, "0 or more"),
            top_p=(self.top_p is None or 0 < self.top_p <= 1, "above 0 and at most 1"),
            logprobs=(self.logprobs is None or self.logprobs >= 0, "0 or more"),
            truncate_prompt_tokens=(keep is None or keep == -1 or keep >= 1, "1 or more, or -1"),
        )
        if self.beam_width > 1 and self.n > 1:
            raise ConfigError("request.n cannot be set with request.beam_width: each beam is one answer")

    @property
    def choices(self) -> int:
        """How many answers one request should get."""
        return max(self.beam_width, self.n)

    @property
    def streamed(self) -> bool:
        return self.stream and self.beam_width == 1

    def sent_fields(self) -> dict[str, Any]:
        """The options as fields of a completions request, leaving out what is every server's default.

        A None is from `extra_body`, and removes the field of that name.
        """
        beams = self.beam_width > 1
        fields = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "logprobs": self.logprobs,
            "n": self.choices if self.choices > 1 else None,
            "use_beam_search": beams or None,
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
    """When requests are sent."""

    concurrency: int | Literal["auto"] | None = "auto"  # auto: 4, or no cap when arrivals are timed
    rate: float | None = None  # requests per second
    burstiness: float = 1.0
    self_timed: bool | None = None  # None: if the dataset has arrival times and no rate is set
    warmups: int = 1
    duration_s: float | None = None
    timeout_s: float = 1200.0  # for one request
    workers: int = 1
    retries: int = 0  # of a request that the server is too busy for
    max_error_share: float = 0.0  # of requests that may fail in a valid point

    def __post_init__(self) -> None:
        cap = self.concurrency if isinstance(self.concurrency, int) else math.inf
        _require(
            self,
            "load",
            concurrency=(cap >= 1, "1 or more, or null for no cap"),
            rate=(self.rate is None or 0 < self.rate < math.inf, "a positive number, or null"),
            burstiness=(0 < self.burstiness < math.inf, "a positive number"),
            warmups=(self.warmups >= 0, "0 or more"),
            duration_s=(self.duration_s is None or 0 < self.duration_s < math.inf, "a positive number"),
            timeout_s=(0 < self.timeout_s < math.inf, "a positive number"),
            workers=(1 <= self.workers <= MAX_WORKERS, f"from 1 to {MAX_WORKERS}"),
            retries=(0 <= self.retries <= MAX_RETRIES, f"from 0 to {MAX_RETRIES}"),
            max_error_share=(0 <= self.max_error_share <= 1, "from 0 to 1"),
        )
        if self.self_timed and self.rate is not None:
            raise ConfigError("load.rate and load.self_timed both say when to send: set only one")


def _require(options: object, group: str, **rules: tuple[bool, str]) -> None:
    for name, (holds, rule) in rules.items():
        if not holds:
            raise ConfigError(f"{group}.{name} must be {rule}, not {getattr(options, name)}")
