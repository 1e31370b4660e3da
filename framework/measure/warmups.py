"""Requests of the same sizes as the measured ones, shuffled so that they put nothing of those in a cache."""

import random
from dataclasses import replace
from typing import Any, TypeVar

from inferlab.contracts.requests import Chat, Prompt, Request

OPEN_OUTPUT_LEN = 128  # a model may never end its answer to shuffled words

T = TypeVar("T")


def shuffled(request: Request, shuffler: random.Random, head: int | None = None) -> Request:
    """With a `head`, only so many tokens or words from the start. The answer then stays much the same."""
    if request.output_len_is_default:
        request = replace(request, output_len=min(request.output_len, OPEN_OUTPUT_LEN))
    parts = [shuffled(part, shuffler, head) for part in request.parts]
    return replace(request, prompt=_prompt(request.prompt, shuffler, head), parts=parts, turn=0, delay_s=None)


def _prompt(prompt: Prompt, shuffler: random.Random, head: int | None) -> Prompt:
    if isinstance(prompt, str):
        return _words(prompt, shuffler, head)
    if isinstance(prompt, Chat):
        return replace(prompt, messages=[_message(message, shuffler, head) for message in prompt.messages])
    first, *rest = prompt  # the first may be the start token
    return [first, *_mixed(rest, shuffler, head)]


def _message(message: dict[str, Any], shuffler: random.Random, head: int | None) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": _words(content, shuffler, head)} if isinstance(content, str) else message


def _words(text: str, shuffler: random.Random, head: int | None) -> str:
    return f"{shuffler.randrange(1000)} {' '.join(_mixed(text.split(' '), shuffler, head))}"[: len(text)]


def _mixed(items: list[T], shuffler: random.Random, head: int | None) -> list[T]:
    mixed = items[:head]
    shuffler.shuffle(mixed)
    return mixed + items[len(mixed) :]
