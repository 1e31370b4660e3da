"""The clients of OpenAI's two routes."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from inferlab import Chat, ConfigError, Handle, Request, Send, Tokenizer
from inferlab.plugins.clients.fitting import fit_text

LimitField = Literal["max_tokens", "max_completion_tokens"]


@dataclass(frozen=True)
class CompletionsClient:
    """Posts to /v1/completions."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    max_tokens_field: LimitField = "max_tokens"

    def __post_init__(self) -> None:
        _check_headers(self.headers)

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        prompt = request.prompt
        if request.options.truncation_strategy == "turns":
            raise ConfigError("request.truncation_strategy=turns needs client=chat")
        if isinstance(prompt, Chat):
            return replace(request, prompt=prompt.as_text())
        if isinstance(prompt, str) or self.prompt_as == "ids":
            return request
        text = tokenizer.decode(prompt)
        if self.prompt_as == "text":
            text = fit_text(text, len(prompt), lambda text: len(tokenizer.encode(text)), tokenizer)
        return replace(request, prompt=text, meant_tokens=len(prompt))

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        def body_of(request: Request) -> dict[str, Any]:
            prompt = request.prompt if isinstance(request.prompt, str) else np.asarray(request.prompt)
            return _body(request, handle, {"prompt": prompt, self.max_tokens_field: request.output_len})

        return _connect(handle, "/completions", body_of, self.headers, connections)


@dataclass(frozen=True)
class ChatClient:
    """Posts to /v1/chat/completions. A prompt that is no conversation becomes a user's message."""

    prompt_as: Literal["text", "decoded"] = "text"
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    max_tokens_field: LimitField = "max_tokens"

    def __post_init__(self) -> None:
        _check_headers(self.headers)

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        prompt = request.prompt
        if isinstance(prompt, Chat):
            return request
        if isinstance(prompt, str):
            return replace(request, prompt=_said(prompt))
        template_options = request.options.extra_body.get("chat_template_kwargs") or {}

        def count(text: str) -> int:
            if not tokenizer.has_chat_template:
                return len(tokenizer.encode(text, add_special_tokens=False))
            return len(tokenizer.encode_chat(_said(text).messages, **template_options))

        ids = list(prompt)
        template_tokens = count("a") - 1
        meant = len(ids) - _added_tokens(ids, tokenizer) + template_tokens
        text = tokenizer.decode(ids)
        if self.prompt_as == "text":
            text = fit_text(text, meant, count, tokenizer)
        return replace(request, prompt=_said(text), meant_tokens=meant)

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        def body_of(request: Request) -> dict[str, Any]:
            assert isinstance(request.prompt, Chat)
            options = request.options
            own: dict[str, Any] = {
                "messages": request.prompt.messages,
                self.max_tokens_field: request.output_len,
            }
            own["tools"] = request.prompt.tools or None
            if options.logprobs is not None:
                own |= {"logprobs": True, "top_logprobs": options.logprobs}
            if options.streamed and handle.facts.get("server") == "sglang":
                own["return_token_ids"] = None  # it refuses them in a streamed chat
            return _body(request, handle, own)

        return _connect(handle, "/chat/completions", body_of, self.headers, connections)


def _body(request: Request, handle: Handle, own: dict[str, Any]) -> dict[str, Any]:
    """The route's `own` fields replace the shared ones, and `extra_body` any. None removes a field."""
    options = request.options
    fields: dict[str, Any] = {"model": handle.model}
    if options.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if not options.detokenize:
        fields["return_token_ids"] = True
    fields |= options.sent_fields() | own | options.extra_body
    return {name: value for name, value in fields.items() if value is not None}


def _connect(
    handle: Handle,
    route: str,
    body_of: Callable[[Request], dict[str, Any]],
    headers: dict[str, str],
    connections: int,
) -> AbstractAsyncContextManager[Send]:
    from inferlab.plugins.clients.transport import connect  # aiohttp is slow to import

    return connect(handle, route, body_of, headers, connections)


def _said(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def _added_tokens(ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """How many of `ids` are the tokenizer's own start and end tokens, which the template replaces."""
    before, after = tokenizer.added_ids
    return len(before) * (ids[: len(before)] == before) + len(after) * (ids[len(ids) - len(after) :] == after)


def _check_headers(headers: dict[str, str]) -> None:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ConfigError(
                f"client.headers: {name!r} must be a plain name with one line of ASCII as its value"
            )
