"""What a probe has learnt of a server, and the file that holds it."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

import yaml
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import NonNegative, Positive
from inferlab.contracts.simulations import ChatTemplate
from inferlab.simulation.costs import Costs

PROFILE = "profile.yaml"
HEADING = "# A model of one server, fitted by `inferlab probe`. The manual's page probe.md explains it.\n"
DIGITS = 4
URL_SECRETS = re.compile(r"(//)[^/]*@|\?.*")

# What must fit the KV cache for a request to be admitted: its next chunk, its prompt, or its answer too.
# None is one of the first two. It is simulated as "prompt", and a prediction's error allows for "chunk".
Reserves = Literal["chunk", "prompt", "answer"] | None


@dataclass(frozen=True)
class Limits:
    """The scheduler's limits and policy. A limit is None if the probe never met it."""

    max_num_seqs: PositiveInt | None = None
    max_num_batched_tokens: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    chunked_prefill: bool = True  # false: a prompt is never split, and a long one has a step to itself
    prefill_first: bool = False  # true: no sequence decodes while a prompt can be computed
    max_num_prefills: PositiveInt | None = None  # the prompts in one step
    reserves: Reserves = "prompt"
    keeps_order: bool = False  # false: a short prompt is read sooner, and overtakes a long one on its way in
    lookahead_steps: NonNegativeInt = 0  # that are already scheduled when a request reaches a busy server
    prefix_caching: bool = True
    prefix_cache_tokens: PositiveInt | None = None  # if that is not the size of the KV cache
    caches_answers: bool = True  # whether a later turn finds the last answer in the cache too
    caches_in_slots: bool = False  # true: a prompt that shares the start of a cached one overwrites its rest


@dataclass(frozen=True)
class Coverage:
    """The most that the measured loads asked of the server."""

    sequence_tokens: NonNegativeInt = 0  # of one prompt and its answer
    sequences: NonNegativeInt = 0  # in one step
    step_tokens: NonNegativeInt = 0  # of prompts, in one step
    kv_cache_tokens: NonNegativeInt = 0  # of the running sequences together
    prefix_cache_tokens: NonNegativeInt = 0  # that were cached between two uses of a prefix
    requests_a_minute: NonNegativeInt = 0


@dataclass(frozen=True, kw_only=True)
class Profile:
    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    format: Literal[1] = 1
    identity: dict[str, str]  # those facts of the engine's Identity that it stated
    tokenizer: str | None = None  # that the probe's prompts were made with; None if they were common words
    tokens_per_word: Positive = 1.0  # by the server's count, if they were
    chat_template: ChatTemplate = field(default_factory=ChatTemplate)  # likewise
    costs: Costs
    limits: Limits = field(default_factory=Limits)
    accept_length: Annotated[Positive, Field(ge=1)] | None = None  # the tokens of a step, if it speculates
    ignores_eos: bool = True  # when asked to. If not, its answers may be shorter than a load says
    refused_tokens: PositiveInt | None = None  # a prompt that was too long, where it states no context length
    covered: Coverage = field(default_factory=Coverage)
    # These two are shares. The first is how far a step's cost may be off, and the second how far each
    # metric was off on the loads that were kept out of the fit.
    step_error: NonNegative = 0.0
    errors: dict[str, NonNegative] = field(default_factory=dict)
    unpredictable: str | None = None  # why, with the measured error, if the model does not fit the server

    def __post_init__(self) -> None:
        if "model" not in self.identity:
            raise ValueError("identity must name the model")

    @property
    def model(self) -> str:
        return self.identity["model"]

    @property
    def context_len(self) -> int | None:
        return int(stated) if (stated := self.identity.get("context_len", "")).isdigit() else None

    def at_its_slowest(self) -> "Profile":
        """With every cost higher by its error. Where that is open, it also begins prompts that lack room."""
        limits = replace(self.limits, reserves=self.limits.reserves or "chunk")
        return replace(self, costs=self.costs.scaled(*[1 + self.step_error] * 3), limits=limits)

    def by_chance(self, chance: Random) -> "Profile":
        """With the costs of prompts, and those of decoding, anywhere within their error."""
        return replace(self, costs=self.costs.scaled(self.slowdown_by(chance), self.slowdown_by(chance)))

    def slowdown_by(self, chance: Random) -> float:
        return float((1 + self.step_error) ** chance.uniform(-1, 1))

    def check_is_of(self, now: dict[str, str], what: str) -> None:
        """Refuses another model or version. `now` is the identity of `what`, such as "the server"."""
        for name, value in self.identity.items():
            if now.get(name, value) != value:
                raise ConfigError(
                    f"the profile is of the {name.replace('_', ' ')} '{value}', and {what} has "
                    f"'{now[name]}'. Make a profile of it with `inferlab probe`."
                )


def identity_of(handle: Handle) -> dict[str, str]:
    """Weights may be named by a URL, whose password and query are not kept."""
    stated = {name: value for name, value in asdict(handle.identity).items() if value is not None}
    return {
        name: URL_SECRETS.sub(r"\1", value) if "://" in value else value for name, value in stated.items()
    }


def read_profile(place: str | Path) -> Profile:
    """`place` is a probe's folder, or the file in it."""
    path = Path(place).expanduser()
    path = path / PROFILE if path.is_dir() else path
    if not path.is_file():
        raise ConfigError(f"there is no profile at {path}. Make one with `inferlab probe URL --out DIR`.")
    try:
        return TypeAdapter(Profile).validate_python(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is no profile: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",) and isinstance(first["input"], int):
            raise ConfigError(
                f"{path} has the format version {first['input']!r}, and this inferlab reads version 1. "
                "Upgrade it, or probe again."
            ) from None
        key = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(f"{path} is no profile ({key}: {first['msg']}). Mend it, or probe again.") from None


def profile_text(profile: Profile) -> str:
    return HEADING + yaml.safe_dump(_rounded(asdict(profile)), sort_keys=False, allow_unicode=True, width=110)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
