"""Turns what a caller sent into the ids that the model sees: templates, special tokens, truncation."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inferlab.engine.errors import RequestError
from inferlab.engine.requests.conversation import Conversation, Message
from inferlab.engine.requests.params import (
    SEQ2SEQ_ONLY,
    ChatParams,
    CompletionParams,
    Params,
    Side,
    Text,
    parse,
)
from inferlab.engine.requests.tokenizer import Tokenizer

# Tokenizing takes some 200 bytes of memory for each byte. No more text than the larger of these is read.
REACH_BYTES, REACH_BYTES_A_TOKEN = 2**20, 12


@dataclass(frozen=True)
class TokenizedPrompt:
    """The ids that the model sees, and the text that they came from, if any."""

    ids: list[int]
    source: str | None
    tokenizer: Tokenizer

    @cached_property
    def text(self) -> str:
        return self.tokenizer.decode(self.ids) if self.source is None else self.source


class Prompter:
    """Reads one model's requests, and builds their prompts."""

    beam_width = 1  # of a request that sets none

    def __init__(self, tokenizer: Tokenizer, context_len: int, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.eos_ids = tokenizer.eos_ids
        self.context_len = context_len
        self.vocab_size = vocab_size

    def field_names(self, kind: type[Params]) -> set[str]:
        return {*kind.model_fields, *SEQ2SEQ_ONLY}

    def parse(
        self, kind: type[CompletionParams | ChatParams], given: Mapping[str, Any]
    ) -> CompletionParams | ChatParams:
        for name in sorted(SEQ2SEQ_ONLY.keys() & given.keys()):
            if given[name] is not None and given[name] not in SEQ2SEQ_ONLY[name]:
                raise RequestError(f"{name} is only for encoder-decoder models. Leave it out.", name)
        return parse(kind, given)

    def prompts(self, params: CompletionParams | ChatParams) -> Iterator[TokenizedPrompt]:
        keep = self._tokens_to_keep(params)
        if isinstance(params, CompletionParams):
            yield from (self._prompt(given, params, keep, "prompt") for given in params.prompt)
            return
        text = self.tokenizer.render(params, params.messages)
        if keep is not None and params.truncation_strategy == "turns":
            yield self._checked(self._latest_turns(params, keep), text, "messages")
        else:
            yield self._prompt(text, params, keep, "messages")

    def tokenize(self, fields: Mapping[str, Any]) -> list[int]:
        """The ids that `prompt` (a string) or `messages` would become."""
        if fields.get("messages") is None:
            text = parse(Text, fields)
            (opening, closing), own = self._frame(text), self._own_ids(text.prompt, "prompt")
        else:
            chat = parse(Conversation, fields)
            rendered = self.tokenizer.render(chat, chat.messages)
            (opening, closing), own = self._frame(chat), self._own_ids(rendered, "messages")
        return opening + own + closing

    def check_ids(self, ids: list[int], param: str) -> None:
        if ids and not (min(ids) >= 0 and max(ids) < self.vocab_size):
            wrong = next(token_id for token_id in ids if not 0 <= token_id < self.vocab_size)
            raise RequestError(f"{param} holds id {wrong}, and ids go from 0 to {self.vocab_size - 1}", param)

    def _tokens_to_keep(self, params: Params) -> int | None:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            return self._prompt_room(params)
        if keep is not None and not 1 <= keep <= self.context_len:
            raise RequestError(
                f"truncate_prompt_tokens must be from 1 to the context length, {self.context_len}, or -1",
                "truncate_prompt_tokens",
            )
        return keep

    def _prompt_room(self, params: Params) -> int:
        return max(1, self.context_len - (1 if params.output_limit is None else params.output_limit))

    def _prompt(
        self, given: str | list[int], params: CompletionParams | ChatParams, keep: int | None, param: str
    ) -> TokenizedPrompt:
        side, (opening, closing) = params.truncation_side, self._frame(params)
        if isinstance(given, list):
            self.check_ids(given, param)
            ids = _cut(given, keep or len(given), side)
        elif keep is None:
            ids = opening + self._own_ids(given, param) + closing
        else:
            own = self.tokenizer.encode(self._within_reach(given, side), param)
            ids = (opening + _cut(own, keep - len(opening) - len(closing), side) + closing)[:keep]
        return self._checked(ids, given if isinstance(given, str) else None, param)

    def _own_ids(self, text: str, param: str) -> list[int]:
        """Text that could never fit the context is refused unread."""
        if len(self._within_reach(text, "right")) < len(text):
            raise RequestError(
                f"{param} has {len(text):,} characters, too many for the context of {self.context_len:,} "
                "tokens. Shorten it, or set truncate_prompt_tokens.",
                param,
            )
        return self.tokenizer.encode(text, param)

    def _checked(self, ids: list[int], source: str | None, param: str) -> TokenizedPrompt:
        if not ids:
            raise RequestError(f"{param} is empty, and the model needs at least one token", param)
        if (highest := max(ids)) >= self.vocab_size:  # a tokenizer may have been given more than its model
            raise RequestError(
                f"{param} holds {self.tokenizer.decode([highest])!r}, the tokenizer's id {highest}, "
                f"and the model's ids go from 0 to {self.vocab_size - 1}",
                param,
            )
        return TokenizedPrompt(ids, source, self.tokenizer)

    def _latest_turns(self, chat: ChatParams, keep: int) -> list[int]:
        """The system prompt, and as much of the end of the conversation as fits in `keep` tokens."""
        opening, closing = self._frame(chat)

        def encode(messages: list[Message]) -> list[int]:
            text = self._within_reach(self.tokenizer.render(chat, messages), "left")
            return opening + self.tokenizer.encode(text, "messages") + closing

        def fitting_ids(messages: list[Message]) -> list[int] | None:
            text = self.tokenizer.render(chat, messages)
            if len(self._within_reach(text, "left")) < len(text):
                return None
            ids = opening + self.tokenizer.encode(text, "messages") + closing
            return ids if len(ids) <= keep else None

        if whole := fitting_ids(chat.messages):
            return whole

        roles = [message.role for message in chat.messages]
        first = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        system = chat.messages[:first]
        starts = [at for at, role in enumerate(roles) if role == "user"] or [first]
        oldest = bisect_left(starts[:-1], True, key=lambda at: bool(fitting_ids(system + chat.messages[at:])))
        *earlier, last = system + chat.messages[starts[oldest] :]

        # Tokens may merge across a cut, so the count is taken again after each.
        content = self._within_reach(last.content, "left")
        while len(ids := encode([*earlier, last.model_copy(update={"content": content})])) > keep:
            excess = len(ids) - keep
            token_starts = self.tokenizer.token_starts(content)
            content = content[max(1, token_starts[excess]) :] if excess < len(token_starts) else ""
            if not content or first == len(roles):
                raise RequestError(
                    f"truncate_prompt_tokens={keep} leaves no room for the last message beside the system "
                    "prompt and the chat template. Raise it, or set truncation_strategy=tokens.",
                    "truncate_prompt_tokens",
                )
        return ids

    def _frame(self, params: CompletionParams | Conversation | Text) -> tuple[list[int], list[int]]:
        """The tokens before a request's text, and those after it."""
        return (self.tokenizer.opening, self.tokenizer.closing) if params.add_special_tokens else ([], [])

    def _within_reach(self, text: str, cut: Side) -> str:
        """As much of a huge text as a truncation could keep, so that the rest is never tokenized."""
        tokens, left = self.context_len + 1, cut == "left"
        if len(text) <= tokens:
            return text
        most_bytes = max(REACH_BYTES, REACH_BYTES_A_TOKEN * tokens)
        length = min(tokens * self.tokenizer.longest_token, most_bytes)
        data = (text[-length:] if left else text[:length]).encode(errors="replace")
        length = len((data[-most_bytes:] if left else data[:most_bytes]).decode(errors="ignore"))
        return text[-length:] if left else text[:length]


def _cut(ids: list[int], keep: int, side: Side) -> list[int]:
    keep = max(keep, 0)
    return ids[max(len(ids) - keep, 0) :] if side == "left" else ids[:keep]
