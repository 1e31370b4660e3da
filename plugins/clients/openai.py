"""The clients of OpenAI's two routes."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from inferlab import Chat, ConfigError, Handle, Request, Send, Tokenizer
from inferlab.plugins.clients.answers import read_answer
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.fitting import fit_text
from inferlab.plugins.clients.route import Headers, Route, connect

LimitField = Literal["max_tokens", "max_completion_tokens"]


@dataclass(frozen=True)
class CompletionsClient:
    """Posts to /v1/completions. A conversation goes to the chat route, for the model's template."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    headers: Headers = field(default_factory=dict, repr=False)
    max_tokens_field: LimitField = "max_tokens"

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        prompt = request.prompt
        if isinstance(prompt, Chat):
            return ChatClient().prepare(request, tokenizer)
        inline_catalog(request.options)
        if request.has_images:
            raise ConfigError("images need client=chat")
        if request.options.truncation_strategy == "turns":
            raise ConfigError("request.truncation_strategy=turns needs client=chat")
        if isinstance(prompt, str) or self.prompt_as == "ids":
            return request
        text = tokenizer.decode(prompt)
        if self.prompt_as == "text":
            text = fit_text(text, len(prompt), lambda text: len(tokenizer.encode(text)), tokenizer)
        return replace(request, prompt=text, meant_tokens=len(prompt))

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        return connect(handle, _route(handle, self.max_tokens_field), self.headers, connections)


@dataclass(frozen=True)
class ChatClient:
    """Posts to /v1/chat/completions. A prompt that is no conversation becomes a user's message."""

    prompt_as: Literal["text", "decoded"] = "text"
    headers: Headers = field(default_factory=dict, repr=False)
    max_tokens_field: LimitField = "max_tokens"

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        inline_catalog(request.options)
        request = self._as_chat(request, tokenizer)
        return _with_image_urls(request) if request.has_images else request

    def _as_chat(self, request: Request, tokenizer: Tokenizer) -> Request:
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
        return connect(handle, _route(handle, self.max_tokens_field), self.headers, connections)


def _route(handle: Handle, limit_field: LimitField) -> Route:
    def path_of(request: Request) -> str:
        return "/chat/completions" if isinstance(request.prompt, Chat) else "/completions"

    return Route(path_of, partial(_body, handle, limit_field), read_answer)


def _body(handle: Handle, limit_field: LimitField, request: Request) -> dict[str, Any]:
    """The route's own fields replace the shared ones, and `extra_body` any. None removes a field."""
    options = request.options
    fields: dict[str, Any] = {"model": handle.model, limit_field: request.output_len}
    if options.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if not options.detokenize:
        fields["return_token_ids"] = True
    if catalog := inline_catalog(options):
        fields["structured_outputs"] = catalog.serialized
    fields |= options.sent_fields() | request.sent_sampling()
    fields |= _routes_own_fields(request, handle) | options.extra_body
    return {name: value for name, value in fields.items() if value is not None}


def _routes_own_fields(request: Request, handle: Handle) -> dict[str, Any]:
    prompt, options = request.prompt, request.options
    if not isinstance(prompt, Chat):
        return {"prompt": prompt if isinstance(prompt, str) else np.asarray(prompt)}
    fields: dict[str, Any] = {"messages": prompt.messages, "tools": prompt.tools or None}
    if options.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": options.logprobs}
    if options.streamed and handle.facts.get("server") == "sglang":
        fields["return_token_ids"] = None  # it refuses them in a streamed chat
    return fields


def _with_image_urls(request: Request) -> Request:
    def made(part: dict[str, Any]) -> dict[str, Any]:
        image = part.get("image_url", {})
        return part | {"image_url": image | {"url": image["url"]()}} if callable(image.get("url")) else part

    assert isinstance(request.prompt, Chat)
    *messages, last = request.prompt.messages
    if request.images:
        images = [{"type": "image_url", "image_url": {"url": image}} for image in request.images]
        text = last["content"]
        last = last | {
            "content": [*images, *([{"type": "text", "text": text}] if isinstance(text, str) else text)]
        }
    messages = [
        message | {"content": list(map(made, parts))}
        if isinstance(parts := message.get("content"), list)
        else message
        for message in (*messages, last)
    ]
    return replace(request, prompt=replace(request.prompt, messages=messages), images=(), meant_tokens=None)


def _said(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def _added_tokens(ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """How many of `ids` are the tokenizer's own start and end tokens, which the template replaces."""
    before, after = tokenizer.added_ids
    return len(before) * (ids[: len(before)] == before) + len(after) * (ids[len(ids) - len(after) :] == after)
