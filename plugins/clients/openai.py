"""The clients of OpenAI's two routes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from inferlab import Chat, Handle, Record, Request, RequestOptions, Tokenizer
from inferlab.plugins.clients.answers import read_answer
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.http_response import Response
from inferlab.plugins.clients.prompts import as_chat, as_plain
from inferlab.plugins.clients.route import HttpClient
from inferlab.plugins.clients.tokens import explicit_sampling


@dataclass(frozen=True, kw_only=True)
class _OpenAiClient(HttpClient):
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The field of the request that holds the output length. Some hosted models take only the second."""

    def url(self, handle: Handle, request: Request) -> str:
        return handle.address("/chat/completions" if isinstance(request.prompt, Chat) else "/completions")

    def body(self, handle: Handle, request: Request) -> dict[str, Any]:
        options = request.options
        fields: dict[str, Any] = {"model": handle.model, self.max_tokens_field: request.output_len}
        if options.streamed:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        is_streamed_chat = options.streamed and isinstance(request.prompt, Chat)
        refuses_ids = is_streamed_chat and handle.facts.get("server") == "sglang"
        if (request.keeps_tokens or not options.detokenize) and not refuses_ids:
            fields["return_token_ids"] = True
        if catalog := inline_catalog(options):
            fields["structured_outputs"] = catalog.serialized
        has_unscored_beams = options.beam_width > 1 and handle.facts.get("server") == "vllm"
        if request.keeps_tokens and has_unscored_beams and options.logprobs is None:
            request = replace(request, options=replace(options, logprobs=0))  # their sum is a beam's score
        fields |= explicit_width(handle.extensions, options) | explicit_sampling(handle, request)
        return fields | generation_fields(request, ids_as=np.asarray)

    def read(self, response: Response, request: Request) -> Record:
        return read_answer(response, request)


@dataclass(frozen=True)
class CompletionsClient(_OpenAiClient):
    """Posts to /v1/completions. A conversation goes to the chat route, for the model's template."""

    prompt_as: Literal["ids", "text", "decoded"] = "ids"
    """How a prompt made of ids is sent: as `ids`, as `text` that is cut or padded until it encodes to the
    same length, or plainly `decoded`, which shows the drift. Text from a file is always sent as it is."""

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        inline_catalog(request.options)
        return (as_chat if isinstance(request.prompt, Chat) else as_plain)(request, tokenizer, self.prompt_as)


@dataclass(frozen=True)
class ChatClient(_OpenAiClient):
    """Posts to /v1/chat/completions. A prompt that is no conversation becomes a user's message."""

    prompt_as: Literal["text", "decoded"] = "text"
    """How a prompt made of ids is sent: as `text` that is cut or padded until it encodes to the same length,
    or plainly `decoded`, which shows the drift. The chat template's tokens come on top."""

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        inline_catalog(request.options)
        return as_chat(request, tokenizer, self.prompt_as)


def explicit_width(extensions: Collection[str], options: RequestOptions) -> dict[str, Any]:
    """A server that takes a width would otherwise search as widely as the model's checkpoint says."""
    if options.beam_width > 1 or options.has_own_search or "beam_width" not in extensions:
        return {}
    return {"beam_width": 1, "use_beam_search": False}


def generation_fields(request: Request, ids_as: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
    """The prompt and how to sample, in OpenAI's words. `request.extra_body` overrules any of them."""
    prompt, options = request.prompt, request.options
    fields = options.sent_fields() | request.sent_sampling()
    if isinstance(prompt, Chat):
        fields |= {"messages": prompt.messages, "tools": list(prompt.tools) or None}
        if options.logprobs is not None:
            fields |= {"logprobs": True, "top_logprobs": options.logprobs}
    else:
        fields["prompt"] = prompt if isinstance(prompt, str) else ids_as(prompt)
    return fields | options.extra_body
