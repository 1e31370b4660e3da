"""What the clients of Anthropic's /v1/messages and OpenAI's /v1/responses have in common.

Both send a conversation in a form of their own, get one answer, and have few of the other routes' fields.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from inferlab import Chat, ConfigError, Handle, Request, Session, Tokenizer
from inferlab.plugins.clients.prompts import as_chat
from inferlab.plugins.clients.refusals import refuse_options
from inferlab.plugins.clients.route import HttpClient, without_nulls
from inferlab.plugins.clients.tokens import explicit_sampling

OPEN_SERVERS = ("vllm", "sglang", "llamacpp")  # as a handle's facts name them
UNSUPPORTED = (
    *("beam_width", "n", "logprobs", "truncate_prompt_tokens", "truncation_side", "truncation_strategy"),
    *("choices_path", "catalog", "detokenize", "detokenize_candidates"),
)
# A row's sampling field asks for nothing with this value.
NEUTRAL = {"min_p": 0, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


@dataclass(frozen=True, kw_only=True)
class ConversationClient(HttpClient):
    name: ClassVar[str]  # of the client and of its route
    ignore_eos_servers: ClassVar[tuple[str, ...]]  # those that can be made to go on past EOS on this route
    converts_tools: ClassVar[bool] = True

    prompt_as: Literal["text", "decoded"] = "text"
    """How a prompt made of ids is sent, as for `client=chat`."""

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        refuse_options(request.options, UNSUPPORTED, self.name, f"/v1/{self.name}")
        return as_chat(request, tokenizer, self.prompt_as)

    def takes_ignore_eos(self, handle: Handle) -> bool:
        return server_of(handle) in self.ignore_eos_servers

    def for_load(
        self, handle: Handle, sessions: Sequence[Session], as_sent: Callable[[Request], Request]
    ) -> "ConversationClient":
        if handle.extensions:
            raise ConfigError(
                f"inferlab's own engine has no /v1/{self.name}. Use client=chat, or an engine that has it, "
                "such as vllm, sglang or llamacpp."
            )
        for session in sessions:
            for request in session.requests():
                self.check_request(handle, request)
        return self

    def check_request(self, handle: Handle, request: Request) -> None:
        """Refuse what this server would refuse or ignore."""
        server = server_of(handle)
        if request.options.ignore_eos and server in OPEN_SERVERS and not self.takes_ignore_eos(handle):
            raise ConfigError(
                f"{server} takes no ignore_eos at /v1/{self.name}. Leave request.ignore_eos unset, or use "
                "client=chat."
            )
        if lacking := sorted(_own_sampling(request).keys() - self.sampling_names(handle).keys()):
            raise ConfigError(
                f"the row with id {request.id} has its own {lacking[0]}, and /v1/{self.name} has no such "
                f"field. Set request.extra_body.{lacking[0]}=null to leave it out, or use client=chat."
            )

    def url(self, handle: Handle, request: Request) -> str:
        return handle.address(f"/{self.name}")

    def body(self, handle: Handle, request: Request) -> dict[str, Any]:
        options, names = request.options, self.sampling_names(handle)
        shared = {
            "model": handle.model,
            "stream": options.streamed or None,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "ignore_eos": options.ignore_eos or None,
        }
        sampling = {names[name]: value for name, value in _own_sampling(request).items()}
        explicit = explicit_sampling(handle, request, has_penalties=False)
        return (
            explicit
            | without_nulls(shared)
            | sampling
            | self.own_fields(handle, request)
            | options.extra_body
        )

    @abstractmethod
    def sampling_names(self, handle: Handle) -> Mapping[str, str]:
        """The sampling fields of a row that this server takes, each with its name on this route."""

    @abstractmethod
    def own_fields(self, handle: Handle, request: Request) -> dict[str, Any]:
        """The conversation, the output length, and what else only this route has."""


def server_of(handle: Handle) -> str | None:
    return handle.facts.get("server")


def chat_of(request: Request) -> Chat:
    assert isinstance(request.prompt, Chat)  # `prepare` has seen to that
    return request.prompt


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A message's content as a list of parts, without empty texts."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [part for part in parts if part.get("type") != "text" or part["text"]]


def _own_sampling(request: Request) -> dict[str, Any]:
    sampling = {name: value for name, value in request.sent_sampling().items() if value != NEUTRAL.get(name)}
    return sampling | ({"stop": [stop]} if isinstance(stop := sampling.get("stop"), str) else {})
