"""A conversation as the places where the assistant speaks, whether one row holds it or several."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from inferlab import Chat
from inferlab.plugins.datasets.messages import ROLES, Message
from inferlab.plugins.datasets.rows import Row
from inferlab.readers.tables import plain

SYSTEM_ROLES = ("system", "developer")
LENGTH_FIELDS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count"),
    *("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens"),
)


@dataclass(frozen=True)
class Exchange:
    """One place where the assistant speaks, or is asked to."""

    row: Row
    said: list[Message]  # since it last spoke
    answer: list[Message] = field(default_factory=list)  # as it was recorded
    own: Row | None = None  # the turn's own fields, where the row has several turns

    @property
    def reference(self) -> str | None:
        return Chat(self.answer).as_text() or None

    def output_len(self) -> int | None:
        return next((source.count(name) for source, name in self._sources_of(*LENGTH_FIELDS)), None)

    def delay_s(self) -> float | None:
        delay_ms = next((source.duration(name) for source, name in self._sources_of("delay")), None)
        return None if delay_ms is None else delay_ms / 1000

    def _sources_of(self, *names: str) -> Iterable[tuple[Row, str]]:
        """Where these fields stand. The turn's own go before the row's."""
        sources = filter(None, (self.own, self.row))
        return ((source, name) for source in sources for name in names if source.get(name) is not None)


@dataclass(frozen=True)
class Conversation:
    exchanges: list[Exchange]
    is_plain: bool = False  # whether its questions are texts, rather than messages
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_tool_results(self) -> bool:
        return any(message["role"] == "tool" for exchange in self.exchanges for message in exchange.said)

    @property
    def holds_history(self) -> bool:
        return not self.is_plain and len(self.exchanges) > 1

    def recorded_prompt(self, place: int) -> str | Chat:
        """All up to where that exchange's answer begins."""
        earlier = (message for each in self.exchanges[:place] for message in (*each.said, *each.answer))
        first, *others = messages = [*earlier, *self.exchanges[place].said]
        is_text = self.is_plain and not others and not self.tools and isinstance(first["content"], str)
        return str(first["content"]) if is_text else Chat(messages, self.tools or ())


def exchanges_in(row: Row, messages: Iterable[tuple[Message, Row]]) -> list[Exchange]:
    """What the assistant says before any question is only context. One that ends unanswered is asked too."""
    exchanges: list[Exchange] = []
    said: list[Message] = []
    own, is_asked = None, False
    for is_answer, run in itertools.groupby(messages, lambda pair: pair[0]["role"] == "assistant"):
        spoken, sources = map(list, zip(*run, strict=True))
        if is_answer and is_asked:
            exchanges.append(Exchange(row, said, spoken, own))
            said = []
        else:
            said, own = said + spoken, sources[-1]
            is_asked = is_asked or any(message["role"] == "user" for message in spoken)
    return [*exchanges, Exchange(row, said, own=own)] if said and is_asked else exchanges


def joined(conversations: list[Conversation]) -> Conversation:
    """Of rows that each hold only what is new."""
    first, *others = conversations
    exchanges = list(first.exchanges)
    for conversation in others:
        for exchange in conversation.exchanges:
            new = [message for message in exchange.said if message["role"] not in SYSTEM_ROLES]
            exchanges.append(replace(exchange, said=new[-1:] if conversation.is_plain else new))
    return replace(first, exchanges=by_role(exchanges))


def by_role(exchanges: list[Exchange]) -> list[Exchange]:
    """Texts were read as questions. One whose `role` is another is an answer, or goes with the next."""
    questions: list[Exchange] = []
    waiting: list[Message] = []
    for exchange in exchanges:
        role = ROLES.get(plain(str((exchange.own or exchange.row).get("role"))), "user")
        message = exchange.said[-1] | {"role": role}
        if role == "user" or role == exchange.said[-1]["role"]:
            questions.append(replace(exchange, said=[*waiting, *exchange.said]))
            waiting = []
        elif role == "assistant" and questions and not waiting:
            questions[-1] = replace(questions[-1], answer=[*questions[-1].answer, message])
        else:
            waiting.append(message)
    return questions
