"""Requests of the same sizes as the measured ones, shuffled so that they put nothing of those in a cache."""

import random
from dataclasses import replace
from typing import Any

from inferlab.contracts.requests import Chat, Prompt, Request


def shuffled(request: Request, shuffler: random.Random) -> Request:
    parts = [shuffled(part, shuffler) for part in request.parts]
    return replace(request, prompt=_prompt(request.prompt, shuffler), parts=parts, turn=0, delay_s=None)


def _prompt(prompt: Prompt, shuffler: random.Random) -> Prompt:
    if isinstance(prompt, str):
        return _words(prompt, shuffler)
    if isinstance(prompt, Chat):
        return replace(prompt, messages=[_message(message, shuffler) for message in prompt.messages])
    first, *rest = prompt  # the first may be the start token
    shuffler.shuffle(rest)
    return [first, *rest]


def _message(message: dict[str, Any], shuffler: random.Random) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": _words(content, shuffler)} if isinstance(content, str) else message


def _words(text: str, shuffler: random.Random) -> str:
    words = text.split(" ")
    shuffler.shuffle(words)
    return f"{shuffler.randrange(1000)} {' '.join(words)}"[: len(text)]
