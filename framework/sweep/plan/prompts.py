"""What a plan does to prompts, each of which is ids, a text or a conversation."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inferlab.contracts.requests import Chat, Prompt
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.stand_in import WORDS

CHARACTERS_IN_A_TOKEN = 4


def rough_tokens(prompt: Prompt) -> int:
    text = prompt.as_text() if isinstance(prompt, Chat) else prompt
    return 1 + len(text) // CHARACTERS_IN_A_TOKEN if isinstance(text, str) else len(text)


def marked(prompt: Prompt, mark: int, tokenizer: Tokenizer) -> Prompt:
    """With another start, so that it shares a prefix only with prompts that have the same mark."""
    if isinstance(prompt, str):
        return _marked_text(prompt, mark)
    if isinstance(prompt, Chat):
        messages = list(prompt.messages)
        for place, message in enumerate(messages):
            if isinstance(content := message.get("content"), str):
                messages[place] = message | {"content": _marked_text(content, mark)}
                break
        return replace(prompt, messages=messages)
    ids, ordinary = array("i", prompt), tokenizer.ordinary_ids
    for place in range(1, min(3, len(ids))):  # the first may be the start token
        mark, digit = divmod(mark, len(ordinary))
        ids[place] = ordinary[digit]
    return ids


def beginning(prompt: Prompt, share: float) -> Prompt:
    """A conversation keeps a stub of each later message, as a template may insist on their order."""
    if not isinstance(prompt, Chat):
        return prompt[: max(1, round(share * len(prompt)))]
    whole = len(prompt.as_text())
    left, messages = round(share * whole) - len(replace(prompt, messages=[]).as_text()), []
    for message in prompt.messages:
        content = message.get("content")
        messages.append(
            message | {"content": content[: max(1, left)]} if isinstance(content, str) else message
        )
        left -= len(Chat([message]).as_text())
    return replace(prompt, messages=messages)


def with_history(turns: Sequence[Prompt], answers_tokens: Sequence[int]) -> Prompt:
    """The whole prompt of the last turn, with a synthetic answer of the given length after each other."""
    first, *later = turns
    parts = [first]
    for before, tokens, turn in zip(turns, answers_tokens, later, strict=False):
        parts += [_answer(before, tokens), turn]
    if not later:
        return first
    if isinstance(first, Chat):
        return replace(first, messages=[m for part in parts if isinstance(part, Chat) for m in part.messages])
    if isinstance(first, str):
        return "".join(map(str, parts))
    return array("i", np.concatenate([np.asarray(part, np.int32) for part in parts]).tobytes())


def _answer(prompt: Prompt, tokens: int) -> Prompt:
    if not isinstance(prompt, str | Chat):
        return array("i", np.resize(np.asarray(prompt, np.int32)[::-1], tokens).tobytes())
    text = "".join(itertools.islice(itertools.cycle(WORDS), tokens))
    return f"{text}\n\n" if isinstance(prompt, str) else Chat([{"role": "assistant", "content": text}])


def _marked_text(text: str, mark: int) -> str:
    return f"{mark}. {text[len(str(mark)) + 2 :]}"
