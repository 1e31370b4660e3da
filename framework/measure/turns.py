"""A session's turns, ready for the load. One that continues another is built from the answer that came.

To keep that cheap, the whole prompt is only counted after the load, or sooner if it may not fit the context.
"""

import asyncio
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from inferlab.contracts.errors import ConfigError
from inferlab.contracts.records import Choice, Record
from inferlab.contracts.requests import Chat, Prompt, Request, Session
from inferlab.load.plan import Script
from inferlab.measure.preparing import Expected, Preparer, with_fields
from inferlab.measure.replies import count_witnesses, read_choices

BETWEEN_MESSAGES = 64  # tokens that a template adds for a turn, at most
IMAGE_SIZE = 20_000  # an image takes about as much memory and work as this many tokens
# Strict servers refuse an empty message, and strict templates refuse two user messages in a row.
NO_ANSWER = "..."


@dataclass(frozen=True)
class ScriptedSession:
    """A session in a workload."""

    session: Session
    first_index: int  # of its records
    origin_s: float | None  # the arrival time at which the load starts, if it keeps the dataset's times
    preparer: Preparer

    @property
    def size(self) -> int:
        """Roughly, in tokens."""
        return sum(_size(part) for request in self.session.requests() for part in request.parts or [request])

    @property
    def overlaps(self) -> int:
        return max(request.overlaps for request in self.session.requests())

    def script(self) -> Script:
        return self._script(self.session)

    def _script(self, session: Session) -> Script:
        script: Script = []
        last = None
        for step in session.turns:
            if isinstance(step, Session):
                script.append(self._script(step))
                continue
            turn = ScriptedTurn(self.first_index + step.turn, self.preparer, self.preparer.as_sent(step))
            turn.think_s = step.delay_s or 0.0
            turn.joins, turn.overlaps = step.awaits_subagents, step.overlaps
            if step.delay_s is None and step.arrival_s is not None and self.origin_s is not None:
                turn.not_before_s = step.arrival_s - self.origin_s
            if last and step.continues:
                turn.follow(last)
            else:
                turn.count()
            script.append(last := turn)
        return script


@dataclass
class ScriptedTurn:
    """One request of a session, as the load generator plays it."""

    index: int
    preparer: Preparer
    request: Request  # as it is sent; if it continues another, only what is new
    think_s: float = 0.0
    not_before_s: float = 0.0
    joins: bool = False
    overlaps: int = 0
    expected: Expected | None = None
    _previous: "ScriptedTurn | None" = None
    _history: list[Prompt] = field(default_factory=list)  # prompts and answers, shared by a run of turns
    _history_len: int = 1  # how many of them this one sends
    _opens_reasoning: bool | None = None  # as far as the session's first prompt and its answers show

    def follow(self, previous: "ScriptedTurn") -> None:
        if previous.overlaps:
            raise ConfigError("a turn that another continues must have overlaps=0, as its answer is needed")
        form = _form(self.request.prompt)
        if form is not _form(previous.request.prompt):
            raise ConfigError("a session's turns must be all text, all conversations or all ids")
        if form is array:  # encoding the answer's text again would break the prefix
            previous.request = with_fields(previous.request, {"return_token_ids": True})
            for turn in (previous, self):  # synthetic ids are made anew each time that they are read
                turn.request = replace(turn.request, prompt=_packed(turn.request.prompt))
        previous._history = previous._history or [previous.request.prompt]
        self._previous, self._history = previous, previous._history
        self._history_len = previous._history_len + 2

    def count(self) -> None:
        """Count a prompt that continues no other. A first turn that cannot be counted is bad input."""
        expect = self._expect if self.request.turn else self.preparer.expect
        try:
            self.expected = expect(self.request)
        except ConfigError as error:
            raise ConfigError(f"the row with id {self.request.id}: {error}") from error

    async def request_after(self, last: Record | None) -> Request | None:
        if self._previous is None or last is None:
            # Thousands of long prompts would hold gigabytes until the load's end.
            request, self.request = self.request, replace(self.request, prompt="", parts=())
            tokens = self.expected.tokens if self.expected else None
            return request if last is None or self._fits(tokens) else None
        before = self._previous
        self._opens_reasoning = (
            before.expected.opens_reasoning if before.expected else before._opens_reasoning
        )
        if self._opens_reasoning is None and count_witnesses(last.choices):
            self._opens_reasoning = True
        choices = read_choices(last, self._opens_reasoning)
        request = self.answered(choices)
        return request if await self._has_room(request, last, choices) else None

    def answered(self, choices: Sequence[Choice]) -> Request:
        """The whole request, once the turn that this one continues has got these choices."""
        self._history += [self._as_prompt(choices[0] if choices else Choice()), self.request.prompt]
        return self._whole()

    def summary(self) -> Expected:
        if self._previous is not None:
            request = self._whole()
            # A text that grows can be counted only by encoding all of it again.
            counted = self._expect(request, self._previous.expected, count=_form(request.prompt) is not str)
            self.expected = replace(counted, follows=self._previous.index)
        assert self.expected is not None
        return self.expected

    def _expect(self, request: Request, before: Expected | None = None, *, count: bool = True) -> Expected:
        """If the template refuses a later turn, the server decides, and fails that session alone."""
        try:
            return self.preparer.expect(request, before, count=count)
        except ConfigError:
            return self.preparer.expect(request, count=False)

    def _as_prompt(self, choice: Choice) -> Prompt:
        form, tokenizer = _form(self.request.prompt), self.preparer.tokenizer
        if form is array:
            return _packed(choice.token_ids or tokenizer.encode(choice.text, add_special_tokens=False))
        if not self.request.options.detokenize and not choice.text:
            choice = Choice(tokenizer.decode(choice.token_ids))
        if form is str:
            return f"{choice.answer}\n\n"
        return Chat([{"role": "assistant", "content": choice.answer if choice.answer.strip() else NO_ANSWER}])

    def _whole(self) -> Request:
        first, *_ = parts = self._history[: self._history_len]
        prompt: Prompt
        if isinstance(first, Chat):
            prompt = replace(
                first, messages=[m for part in parts if isinstance(part, Chat) for m in part.messages]
            )
        elif isinstance(first, str):
            prompt = "".join(map(str, parts))
        else:
            prompt = _packed(np.concatenate([np.asarray(part) for part in parts]))
        return replace(self.request, prompt=prompt, meant_tokens=None)

    async def _has_room(self, whole: Request, last: Record, choices: list[Choice]) -> bool:
        if isinstance(whole.prompt, array):
            return self._fits(round(len(whole.prompt) * self.preparer.tokens_per_word))
        most_added = len(ascii(self._history[-2:])) + BETWEEN_MESSAGES  # a token is at least a byte
        if self._fits(last.prompt_tokens + most_added if last.prompt_tokens else len(ascii(whole.prompt))):
            return True
        counted = await asyncio.to_thread(self._expect, whole)
        answer_tokens = replace(last, choices=choices).answer_tokens  # reasoning is not sent back
        return self._fits(counted.tokens or (last.prompt_tokens or 0) + answer_tokens)

    def _fits(self, prompt_tokens: int | None) -> bool:
        return prompt_tokens is None or not self.preparer.overflow(self.request, prompt_tokens)


def sent_request(
    preparer: Preparer, prompts: Mapping[int, Expected], records: Mapping[int, Record], record: Record
) -> Request | None:
    """A load keeps no prompts, so one is built again from the answers before it. Its fingerprint must fit."""
    chain = [record]
    while (earlier := prompts[chain[0].index].follows) is not None:
        chain.insert(0, records[earlier])
    turns = [ScriptedTurn(each.index, preparer, preparer.as_sent(each.request)) for each in chain]
    request = turns[0].request
    for before, previous, turn in zip(chain, turns, turns[1:], strict=False):
        turn.follow(previous)
        request = turn.answered(before.choices)
    is_same = preparer.expect(request, count=False).fingerprint == prompts[record.index].fingerprint
    return request if is_same else None


def _form(prompt: Prompt) -> type:
    return Chat if isinstance(prompt, Chat) else str if isinstance(prompt, str) else array


def _packed(ids: object) -> "array[int]":
    return array("i", np.asarray(ids, np.int32).tobytes())


def _size(request: Request) -> int:
    prompt = request.prompt
    tokens = len(str(prompt)) // 4 if isinstance(prompt, str | Chat) else len(prompt)
    return tokens + IMAGE_SIZE * (len(request.images) or request.has_images)
