"""Puts a prompt into the form that a route takes: ids, text or a conversation, of the right length."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from inferlab import Chat, ConfigError, Request, Tokenizer

FITTING_ATTEMPTS = 12
FILLER = " a"  # one token in any vocabulary


def as_plain(request: Request, tokenizer: Tokenizer, prompt_as: str) -> Request:
    """For a route that takes text or ids. A conversation is left for the caller to flatten."""
    prompt = request.prompt
    if request.has_images:
        raise ConfigError("images need client=chat, messages or responses")
    if request.options.truncation_strategy == "turns":
        raise ConfigError("request.truncation_strategy=turns needs client=chat")
    if isinstance(prompt, str | Chat) or prompt_as == "ids":
        return request
    text = tokenizer.decode(prompt)
    if prompt_as == "text":
        text = fit_text(text, len(prompt), lambda text: len(tokenizer.encode(text)), tokenizer)
    return replace(request, prompt=text, meant_tokens=len(prompt))


def as_chat(request: Request, tokenizer: Tokenizer, prompt_as: str) -> Request:
    """A prompt that is no conversation becomes a user's message."""
    prompt, meant = request.prompt, request.meant_tokens
    template_options = request.options.extra_body.get("chat_template_kwargs") or {}

    def count(text: str) -> int:
        if not tokenizer.has_chat_template:
            return len(tokenizer.encode(text, add_special_tokens=False))
        return len(tokenizer.encode_chat(_said(text).messages, **template_options))

    if not isinstance(prompt, str | Chat):
        ids, template_tokens = list(prompt), count("a") - 1
        prompt, meant = tokenizer.decode(ids), len(ids) - _added_tokens(ids, tokenizer) + template_tokens
        if prompt_as == "text":
            prompt = fit_text(prompt, meant, count, tokenizer)
    chat = prompt if isinstance(prompt, Chat) else _said(prompt)
    if request.has_images:
        return replace(request, prompt=_with_images(chat, request), images=(), meant_tokens=None)
    return replace(request, prompt=chat, meant_tokens=meant)


def fit_text(text: str, tokens: int, count: Callable[[str], int], tokenizer: Tokenizer) -> str:
    """Cut or pad `text` until `count` gives `tokens`, as decoded ids seldom encode to as many again.

    Only its end changes, so shared prefixes survive.
    """
    for attempt in range(FITTING_ATTEMPTS):
        excess = count(text) - tokens
        if excess == 0:
            break
        if excess < 0:
            text += FILLER * -excess
        else:
            # A cut inside a character encodes longer again, so later cuts go deeper and are then padded.
            ids = tokenizer.encode(text, add_special_tokens=False)
            text = tokenizer.decode(ids[: max(0, len(ids) - excess - attempt)])
    return text


def _with_images(chat: Chat, request: Request) -> Chat:
    """With the request's images at the start of its last message, and a URL for every image."""

    def made(part: dict[str, Any]) -> dict[str, Any]:
        image = part.get("image_url", {})
        return part | {"image_url": image | {"url": image["url"]()}} if callable(image.get("url")) else part

    *messages, last = chat.messages
    if request.images:
        images = [{"type": "image_url", "image_url": {"url": image}} for image in request.images]
        parts = [{"type": "text", "text": text}] if isinstance(text := last["content"], str) else text
        last = last | {"content": [*images, *parts]}
    messages = [
        each | {"content": list(map(made, parts))} if isinstance(parts := each.get("content"), list) else each
        for each in (*messages, last)
    ]
    return replace(chat, messages=messages)


def _said(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def _added_tokens(ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """How many of `ids` are the tokenizer's own BOS and EOS, which the template replaces."""
    before, after = tokenizer.added_ids
    return len(before) * (ids[: len(before)] == before) + len(after) * (ids[len(ids) - len(after) :] == after)
