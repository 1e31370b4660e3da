"""A request's fields and their limits, checked once for both HTTP and Python."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from inferlab.engine.errors import RequestError
from inferlab.engine.requests.conversation import Conversation
from inferlab.engine.requests.fields import Fields

MAX_WIDTH = 1024
MAX_LOGPROBS = 100
MAX_INLINE_ITEMS = 250_000

# Fields of OpenAI or vLLM that would change the answer and that we lack, with the values that do not.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "repetition_detection": ({}, {"max_pattern_size": 0}),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "stream_interval": (1,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "verbosity": (),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
# Those of transformers' that only an encoder-decoder follows, in the same way.
SEQ2SEQ_ONLY: Mapping[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "early_stopping": (False,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "src_lang": (),
    "tgt_lang": (),
}
_NOT_WITH_BEAMS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
}
_NOT_WITH_A_CATALOG = ("stop", "stop_token_ids", "min_tokens", "detokenize_candidates")
Side = Literal["left", "right"]  # of a prompt, that is cut off
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


F = TypeVar("F", bound=Fields)


def parse(kind: type[F], given: Mapping[str, Any]) -> F:
    """Check `given`, or raise a RequestError that names the first wrong field and its limit."""
    for name in sorted(UNSUPPORTED.keys() & given.keys()):
        if given[name] is not None and given[name] not in UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported. Leave it out.", name)
    try:
        return kind.model_validate(given)
    except ValidationError as errors:
        error = errors.errors()[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), RequestError):
            raise cause from None
        place = ".".join(map(str, error["loc"]))
        raise RequestError(f"{place}: {cause or error['msg']}", str(error["loc"][0])) from None


def names_a_catalog(given: Mapping[str, Any]) -> bool:
    structure = given.get("structured_outputs")
    return given.get("catalog") is not None or (
        isinstance(structure, dict) and structure.get("choice") is not None
    )


def _as_prompts(prompt: object) -> object:
    """All four forms, as a list of prompts."""
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list):
        kinds = set(map(type, prompt))
        if kinds <= {int}:
            return [prompt]
        if all(isinstance(one, str) for one in prompt):
            return prompt
        if kinds == {list} and all(set(map(type, ids)) <= {int} for ids in prompt):
            return prompt
    raise ValueError("must be a string, a list of strings, a list of token ids or a list of such lists")


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


class Text(Fields):
    """A string to tokenize."""

    prompt: str
    add_special_tokens: bool = True


class Tokens(Fields):
    """Ids to detokenize."""

    tokens: list[int] = Field(max_length=2**20, fail_fast=True)


class StructuredOutputs(Fields):
    """Of vLLM's kinds of structure, only a choice among items."""

    model_config = ConfigDict(extra="allow")

    choice: list[Any] | None = None  # its items are checked when it is first seen

    @model_validator(mode="after")
    def _is_a_choice(self) -> Self:
        if others := [name for name, value in (self.model_extra or {}).items() if value is not False]:
            raise ValueError(f"{others[0]!r:.80} is not supported, only 'choice'")
        if len(self.choice or ()) > MAX_INLINE_ITEMS:
            raise ValueError(f"choice may have {MAX_INLINE_ITEMS:,} items. Load more with engine.catalogs")
        return self


class Params(Fields):
    """What completions and chats have in common."""

    beams_follow: ClassVar[tuple[str, ...]] = ()  # of the fields that are otherwise for samples alone
    continues_prompt: ClassVar[bool] = True  # otherwise an answer is a text of its own

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)  # its newer name, which wins
    min_tokens: int = Field(0, ge=0)
    n: Width = 1
    best_of: int = 1

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(strict=False)], float] = Field(
        {}, fail_fast=True
    )  # keys come as text

    use_beam_search: bool = False
    beam_width: Width | None = None
    beam_width_array: list[Width] | None = Field(None, min_length=1, max_length=1024, fail_fast=True)
    length_penalty: float = Field(1.0, ge=-10, le=10)

    catalog: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=64, fail_fast=True),
        BeforeValidator(_as_list),
        AfterValidator(lambda stops: sorted(stops)),  # for a binary search
    ] = Field([])
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    truncate_prompt_tokens: int | None = None
    truncation_side: Side = "left"
    truncation_strategy: Literal["tokens", "turns"] = "tokens"

    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    echo: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    detokenize_candidates: bool = False

    @property
    def output_limit(self) -> int | None:
        """The most tokens that a choice may have. None: as many as there is room for."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        """How many likeliest tokens to report at each place. None: no log-probabilities at all."""
        raise NotImplementedError

    @property
    def widths(self) -> tuple[int, ...]:
        """The beams kept alive after each step, if the request says."""
        return tuple(self.beam_width_array or ([self.beam_width] if self.beam_width else ()))

    @property
    def choices(self) -> list[Any] | None:
        return self.structured_outputs.choice

    @property
    def has_catalog(self) -> bool:
        return self.catalog is not None or self.choices is not None

    @model_validator(mode="before")
    @classmethod
    def _imply(cls, given: Any) -> Any:
        """A width turns beam search on, and a catalog has defaults of its own."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() & {"beam_width", "beam_width_array"}:
            given.setdefault("use_beam_search", True)
        if names_a_catalog(given):
            given.setdefault("skip_special_tokens", False)  # an item's text is all of it
            given.setdefault("length_penalty", 0)  # items rank by their probability
        return given

    @model_validator(mode="after")
    def _widths_agree(self) -> Self:
        name, widest = "beam_width_array" if self.beam_width_array else "beam_width", max(self.widths or [1])
        if self.beam_width not in (None, widest):
            raise RequestError(
                f"beam_width must be the largest of {name}, {widest}. Leave it out.", "beam_width"
            )
        if widest > 1 and not self.use_beam_search:
            raise RequestError(f"{name} is for a beam search, and use_beam_search is false", name)
        if self.widths and self.use_beam_search and self.n > widest:
            raise RequestError(f"n is {self.n}, and may be at most the {widest} of {name}", "n")
        return self

    @model_validator(mode="after")
    def _suits_a_catalog(self) -> Self:
        if self.catalog is not None and self.choices is not None:
            raise RequestError("catalog and structured_outputs cannot be used together. Send one.", "catalog")
        for name in _NOT_WITH_A_CATALOG if self.has_catalog else ():
            if getattr(self, name):
                raise RequestError(f"{name} cannot be used with a catalog. Leave it out.", name)
        return self

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.output_limit == 0 and not self.echo:
            raise RequestError("max_tokens must be at least 1 (or 0 with echo)", "max_tokens")
        if self.best_of not in (1, self.n):
            raise RequestError("best_of is not supported unless it equals n. Leave it out.", "best_of")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need text: set detokenize=true, or use stop_token_ids", "stop")
        if self.truncation_strategy == "turns" and self.truncation_side == "right":
            raise RequestError(
                "truncation_strategy=turns drops the oldest turns, so truncation_side must be left",
                "truncation_side",
            )
        if self.use_beam_search:
            if self.output_limit == 0:
                raise RequestError("max_tokens must be at least 1 in a beam search", "max_tokens")
            for name, neutral in _NOT_WITH_BEAMS.items():
                if getattr(self, name) != neutral and name not in self.beams_follow:
                    raise RequestError(f"{name} cannot be used with use_beam_search. Leave it out.", name)
        return self


class CompletionParams(Params):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]  # each a string or a list of ids
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True
    tools: list[Any] = Field([])
    top_logprobs: int = 0

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _is_no_chat(self) -> Self:
        if self.tools:
            raise RequestError("tools is not supported here, only in chats. Leave it out.", "tools")
        if self.top_logprobs:
            raise RequestError(
                "top_logprobs is for chats only. Here, logprobs is that count.", "top_logprobs"
            )
        if self.truncation_strategy == "turns":
            raise RequestError("truncation_strategy=turns is for chats only", "truncation_strategy")
        return self


class ChatParams(Params, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool = True

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return self

    @model_validator(mode="after")
    def _leaves_calls_to_the_model(self) -> Self:
        if self.tools and not self.parallel_tool_calls:
            raise RequestError(
                "parallel_tool_calls=false is not supported. Leave it out.", "parallel_tool_calls"
            )
        return self
