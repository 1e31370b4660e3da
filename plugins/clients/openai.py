"""The clients of OpenAI's two routes."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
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
    """Posts to /v1/completions."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    headers: Headers = field(default_factory=dict, repr=False)
    max_tokens_field: LimitField = "max_tokens"

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        prompt = request.prompt
        inline_catalog(request.options)
        if request.has_images:
            raise ConfigError("images need client=chat")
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

        return connect(handle, Route("/completions", body_of, read_answer), self.headers, connections)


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

        return connect(handle, Route("/chat/completions", body_of, read_answer), self.headers, connections)


def _body(request: Request, handle: Handle, own: dict[str, Any]) -> dict[str, Any]:
    """The route's `own` fields replace the shared ones, and `extra_body` any. None removes a field."""
    options = request.options
    fields: dict[str, Any] = {"model": handle.model}
    if options.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if not options.detokenize:
        fields["return_token_ids"] = True
    if catalog := inline_catalog(options):
        fields["structured_outputs"] = catalog.serialized
    fields |= options.sent_fields() | own | options.extra_body
    return {name: value for name, value in fields.items() if value is not None}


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
