"""Real prompts, from a file."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from inferlab import Chat, ConfigError, DatasetContext, InputFile, Request, Session
from inferlab.plugins.datasets.cells import read_duration, read_id
from inferlab.plugins.datasets.files import read_rows
from inferlab.plugins.datasets.limits import Count
from inferlab.plugins.datasets.notes import UNKNOWN_CONTEXT, RowNotes
from inferlab.plugins.datasets.questions import (
    FIELDS,
    HINT,
    Conversation,
    Exchange,
    Reading,
    own_output_len,
    read_conversation,
)
from inferlab.plugins.datasets.rows import Row, by_plain_name
from inferlab.plugins.datasets.templates import template_fields

USUAL_OUTPUT_LEN = 128
ID_FIELDS = ("id", "question_id", "custom_id", "session_id", "conversation_id", "uid")


@dataclass(frozen=True)
class PromptsDataset:
    """A file with a prompt a line, or CSV, JSON, JSON Lines or Parquet with prompts or conversations."""

    path: InputFile | None = None
    column: str | None = None
    num_prompts: Count | None = None  # None: every row
    # Unset, a row's own length holds. `recorded`: that of the answer in the row.
    output_len: Count | Literal["recorded"] | None = field(
        default=None, metadata={"unset_means": USUAL_OUTPUT_LEN}
    )
    template: str | None = None  # such as "{instruction}\n\n{input}"
    overflow: Literal["error", "skip", "truncate"] = "error"
    sessions: bool = False  # a request for each turn of a row, and not for one alone
    history: Literal["live", "recorded"] = "live"  # whose answers a session's later turns hold
    system: str | None = None  # for rows that have none

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("dataset=prompts needs a file: set dataset.path")
        if self.template is not None and self.column:
            raise ConfigError("dataset.template and dataset.column both say what the prompt is: set only one")
        if self.template is not None and not ((names := template_fields(self.template)) and all(names)):
            raise ConfigError(
                "dataset.template must name fields in braces, such as {question}. {{ is a brace."
            )

    def requests(self, context: DatasetContext) -> list[Request | Session]:
        notes = RowNotes()
        requests = list(itertools.islice(self._requests(context, notes), self.num_prompts))
        if not requests:
            raise ConfigError(f"{self.path} holds no prompt{' that fits' * (self.overflow == 'skip')}")
        notes.tell(context)
        if len(requests) < (self.num_prompts or 0):
            context.note(
                f"{self.path} holds only {len(requests)} of the {self.num_prompts} prompts asked for"
            )
        return requests

    def _requests(self, context: DatasetContext, notes: RowNotes) -> Iterator[Request | Session]:
        rows = enumerate(self._rows())
        for group in _by_session_id(rows) if self.sessions else ([each] for each in rows):
            place, first_row = group[0]
            turns = [
                Request(
                    prompt,
                    self._output_len(exchange, row, context, notes),
                    id=_id_of(first_row, place),
                    reference=exchange.reference,
                    row=row.given,
                    continues=continues,
                    delay_s=_delay_s(exchange.own or row) if self.sessions else None,
                )
                for row, exchange, prompt, continues in self._turns([row for _, row in group], notes)
            ]
            if turns and (first := self._fit(turns[0], first_row, context, notes)):
                if len(turns) > 1 and context.excess(turns[-1]):
                    notes.add(first_row, "the session ends early, at a turn too long for the model's context")
                yield Session([first, *turns[1:]]) if len(turns) > 1 else first

    def _rows(self) -> Iterator[Row]:
        names = template_fields(self.template) if self.template else [self.column] if self.column else FIELDS
        bare = None if self.column or (self.template and names != ["prompt"] * len(names)) else "prompt"
        for row in read_rows(str(self.path), names, HINT, bare=bare):
            body = row.get("body")  # as in a line of one of OpenAI's batch files
            yield replace(row, fields=row.fields | by_plain_name(body)) if isinstance(body, dict) else row

    def _turns(self, rows: list[Row], notes: RowNotes) -> Iterator[tuple[Row, Exchange, str | Chat, bool]]:
        """Each with its prompt, and whether that only continues the last."""
        reading = Reading(self.column, self.template, self.system, self.sessions)
        read = [(row, each) for row in rows if (each := read_conversation(row, reading, notes))]
        if not read:
            return
        if len(read) > 1 and all(each.is_plain for _, each in read):  # a question in each row
            (row, conversation), *others = read
            later = [
                replace(e, said=e.said[-1:], own=e.own or own) for own, each in others for e in each.exchanges
            ]
            read = [(row, replace(conversation, exchanges=[*conversation.exchanges, *later]))]
        for row, conversation in read:
            exchanges = conversation.exchanges
            if not self.sessions or len(read) > 1:  # such a row of a session holds the whole history
                if conversation.is_plain and len(exchanges) > 1:
                    notes.add(row, "only the first turn was sent. For all, set dataset.sessions=true")
                place = 0 if conversation.is_plain else len(exchanges) - 1
                yield row, exchanges[place], conversation.recorded_prompt(place), False
                continue
            is_live = self._is_live(conversation, row, notes)
            whole = replace(conversation, is_plain=conversation.is_plain and len(exchanges) == 1)
            for place, exchange in enumerate(exchanges):
                continues = is_live and place > 0
                yield (
                    row,
                    exchange,
                    Chat(exchange.said) if continues else whole.recorded_prompt(place),
                    continues,
                )

    def _is_live(self, conversation: Conversation, row: Row, notes: RowNotes) -> bool:
        if self.history == "recorded" and not all(each.answer for each in conversation.exchanges[:-1]):
            notes.add(row, "no answers are recorded, so the server's own went into the history")
            return True
        return self.history == "live" and not conversation.has_tool_results  # those answer its own calls

    def _output_len(self, exchange: Exchange, row: Row, context: DatasetContext, notes: RowNotes) -> int:
        if isinstance(self.output_len, int):
            return self.output_len
        if self.output_len == "recorded":
            if exchange.reference:
                return max(1, len(context.tokenizer.encode(exchange.reference, add_special_tokens=False)))
            notes.add(
                row, f"no recorded answer, so the row's own length was asked for, or {USUAL_OUTPUT_LEN}"
            )
        return own_output_len(exchange, row) or USUAL_OUTPUT_LEN

    def _fit(self, request: Request, row: Row, context: DatasetContext, notes: RowNotes) -> Request | None:
        excess = context.excess(request)
        if excess is None and self.overflow != "error":
            context.note(UNKNOWN_CONTEXT)
        if not excess:
            return request
        if self.overflow == "skip":
            notes.add(row, "left out, as too long for the model's context")
            return None
        if self.overflow == "truncate" and (cut := _cut(request, context)):
            notes.add(row, "cut, as too long for the model's context")
            return cut
        raise ConfigError(
            f"{row.path}, {row.place}: with an output of {request.output_len}, the prompt is {excess} "
            "tokens too long for the model's context. Set dataset.overflow to skip or truncate, or lower "
            "dataset.output_len."
        )


def _by_session_id(rows: Iterator[tuple[int, Row]]) -> Iterator[list[tuple[int, Row]]]:
    """A session's rows may stand anywhere, so from the first that has an id on, all are read ahead."""
    groups: dict[object, list[tuple[int, Row]]] = defaultdict(list)
    for place, row in rows:
        if (session_id := read_id(row, "session_id")) is None and not groups:
            yield [(place, row)]
        else:
            groups[place if session_id is None else str(session_id)].append((place, row))
    yield from groups.values()


def _id_of(row: Row, place: int) -> str | int:
    names = (name for name in ID_FIELDS if type(row.get(name)) in (str, int))
    return next((id_ for name in names if (id_ := read_id(row, name)) is not None), place)


def _delay_s(row: Row) -> float | None:
    delay_ms = read_duration(row, "delay")
    return None if delay_ms is None else delay_ms / 1000


def _cut(request: Request, context: DatasetContext) -> Request | None:
    """Take the end off the longest text until all fits. None if nothing would be left of it."""

    def shortened(text: str, excess: int) -> str:
        ids = context.tokenizer.encode(text, add_special_tokens=False)
        # A cut inside a character decodes to U+FFFD, which may be longer than what was taken.
        return context.tokenizer.decode(ids[: max(len(ids) - excess, len(ids) // 2)]).rstrip("\ufffd")

    while excess := context.excess(request):
        prompt = request.prompt
        if isinstance(prompt, Chat):
            longest = max(prompt.messages, key=lambda message: len(message["content"] or ""))
            text = shortened(longest["content"] or "", excess)
            messages = [m | {"content": text} if m is longest else m for m in prompt.messages]
            request = replace(request, prompt=replace(prompt, messages=messages))
        else:
            request = replace(request, prompt=(text := shortened(str(prompt), excess)))
        if not text:
            return None
    return request
