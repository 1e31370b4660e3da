"""A request's fields and their limits, checked once for both HTTP and Python."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from inferlab.engine.errors import RequestError

MAX_WIDTH = 1024
MAX_LOGPROBS = 100
MAX_ARGUMENTS_CHARACTERS = 2**21  # of all tool calls in a chat: they are JSON inside the JSON

# Fields of OpenAI or vLLM that would change the answer and that we lack, with the values that do not.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "web_search_options": (),
}
_NOT_WITH_BEAMS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
}


class Fields(BaseModel):
    """A JSON object in which null means the default, and 3.0 is 3."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None
        }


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


def _as_text(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", None):
            raise ValueError(f"parts of type {kind!r:.40} are not supported, only 'text'")
        if kind is None or not isinstance(part.get("text"), str):
            raise ValueError('each part must be {"type": "text", "text": a string}')
    return "\n".join(part["text"] for part in content)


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


class Message(Fields):
    """Further keys, such as `name`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)]
    tool_calls: list[dict[str, Any]] = Field([], max_length=1024, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("tool_calls") and given.get("content") is None:
            return given | {"content": ""}
        return given

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether `tool_calls` is there at all, and take a call's arguments as an object."""
        fields = {name: value for name, value in self if name != "tool_calls"}
        return fields | {"tool_calls": list(map(_parsed, self.tool_calls))} if self.tool_calls else fields


def _arguments_text(call: dict[str, Any]) -> str | None:
    function = call.get("function")
    arguments = function.get("arguments") if isinstance(function, dict) else None
    return arguments if isinstance(arguments, str) else None


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
    if (text := _arguments_text(call)) is None:
        return call
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(text or "{}")}}
    except (ValueError, RecursionError):  # a model may have written anything, and that is history now
        return call


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tool.get("function"), dict):
        raise ValueError('a tool that is not {"type": "function", "function": {...}} is not supported')
    return tool


class Conversation(Fields):
    """What a chat template renders."""

    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    tools: list[Annotated[dict[str, Any], AfterValidator(_check_tool)]] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them

    @model_validator(mode="after")
    def _arguments_are_bounded(self) -> Self:
        calls = (call for message in self.messages for call in message.tool_calls)
        if sum(len(_arguments_text(call) or "") for call in calls) > MAX_ARGUMENTS_CHARACTERS:
            limit = f"{MAX_ARGUMENTS_CHARACTERS:,} characters"
            raise RequestError(f"messages: the tool calls' arguments may have {limit} in all", "messages")
        return self


class Text(Fields):
    """A string to tokenize."""

    prompt: str
    add_special_tokens: bool = True


class Tokens(Fields):
    """Ids to detokenize."""

    tokens: list[int] = Field(max_length=2**20, fail_fast=True)


class Params(Fields):
    """What completions and chats have in common."""

    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_WIDTH)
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
    length_penalty: float = Field(1.0, ge=-10, le=10)

    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=64, fail_fast=True),
        BeforeValidator(_as_list),
        AfterValidator(lambda stops: sorted(stops)),  # for a binary search
    ] = []
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    truncation_strategy: Literal["tokens", "turns"] = "tokens"

    echo: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    detokenize_candidates: bool = False

    @property
    def output_limit(self) -> int | None:
        """The most tokens that a choice may have. None: as many as there is room for."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to report at each place. None: no log-probabilities at all."""
        raise NotImplementedError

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
                if getattr(self, name) != neutral:
                    raise RequestError(f"{name} cannot be used with use_beam_search. Leave it out.", name)
        return self


class CompletionParams(Params):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]  # each a string or a list of ids
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True
    tools: list[Any] = []

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _is_no_chat(self) -> Self:
        if self.tools:
            raise RequestError("tools is not supported here, only in chats. Leave it out.", "tools")
        if self.truncation_strategy == "turns":
            raise RequestError("truncation_strategy=turns is for chats only", "truncation_strategy")
        return self


class ChatParams(Params, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return self
