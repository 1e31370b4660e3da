"""Real prompts, from a file."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from inferlab import Chat, ConfigError, DatasetContext, InputFile, Request, Session
from inferlab.plugins.datasets.conversations import Conversation, Exchange, joined
from inferlab.plugins.datasets.files import read_rows
from inferlab.plugins.datasets.options import USUAL_SESSION_LABEL, Count, Overflow
from inferlab.plugins.datasets.overflow import fit_turns
from inferlab.plugins.datasets.questions import (
    FIELDS,
    HINT,
    opened,
    read_conversation,
    read_sampling,
    template_fields,
)
from inferlab.plugins.datasets.rows import Row, RowNotes, shown, unpacked, whole_if_possible

USUAL_OUTPUT_LEN = 128
ID_FIELDS = ("id", "question_id", "custom_id", "session_id", "conversation_id", "uid")


class Question(NamedTuple):
    exchange: Exchange
    prompt: str | Chat
    continues: bool = False  # whether the prompt is only what follows the server's last answer


class Found(NamedTuple):
    asked: Request | Session
    place: int  # of its first row
    session_id: str | int | None


@dataclass(frozen=True)
class PromptsDataset:
    """A file with a prompt a line, or CSV, JSON, JSON Lines or Parquet with prompts or conversations."""

    path: InputFile | None = None
    """The file with the prompts. It must be set."""
    column: str | None = None
    """The field with the prompts; dots lead into objects and lists. Null looks for the usual names."""
    num_prompts: Count | None = None
    """How many rows to send, or sessions with `sessions=true`. Null sends all, and none is ever repeated."""
    output_len: Count | Literal["recorded"] | None = field(
        default=None, metadata={"unset_means": USUAL_OUTPUT_LEN}
    )
    """The number of tokens to ask for, or `recorded` for the length of the row's answer. Null takes the
    row's own length, or else 128, or all the room in the context if answers are scored."""
    template: str | None = None
    r"""Makes each prompt from the row's fields, as in `{instruction}\n\n{input}`. Null sends one field."""
    overflow: Overflow = "error"
    """Whether a prompt that is too long for the model is an `error`, is left out (`skip`), or loses the end
    of its longest message (`truncate`)."""
    sessions: bool = False
    """Whether to send every turn of a conversation, in place of one request for each row."""
    history: Literal["live", "recorded"] = "live"
    """Whose answers the later turns of a session hold: the server's (`live`) or the file's (`recorded`)."""
    system: str | None = None
    """A system prompt for the rows that have none. Null adds none."""
    reference_column: str | None = None
    """The field with a row's right answer, or a list of them. Null takes the answer that the row recorded."""
    shuffle: bool = False
    """Whether to read the whole file and draw the rows by `seed`, in place of sending the first ones."""
    label_session_id: str | None = USUAL_SESSION_LABEL
    """Rows that share this field are a session, and are sent one after another. Null sends each by itself."""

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
        if self.sessions and not any(isinstance(each.asked, Session) for each in requests):
            context.note(
                "no row has a second turn, or shares a `session_id` or `conversation_id` with another"
            )
        if len(requests) < (self.num_prompts or 0):
            context.note(
                f"{self.path} holds only {len(requests)} of the {self.num_prompts} prompts asked for"
            )
        return [each.asked for each in requests] if self.sessions else _in_turns(requests, context)

    def _requests(self, context: DatasetContext, notes: RowNotes) -> Iterator[Found]:
        rows = enumerate(self._rows())
        groups: Iterable[list[tuple[int, Row]]] = (
            _by_session_id(rows, self.label_session_id) if self.sessions else ([each] for each in rows)
        )
        if self.shuffle:
            random.Random(context.seed).shuffle(groups := list(groups))
        for group in groups:
            place, first_row = group[0]
            if self.reference_column and first_row.get("is_impossible") is True:
                notes.add(first_row, "left out, as the question has no answer")  # in SQuAD 2.0
                continue
            session_id = first_row.id(self.label_session_id)
            rows_of_group, may_wait = [row for _, row in group], self.sessions or session_id is not None
            questions = list(self._questions(rows_of_group, may_wait, notes))
            turns = []
            for question, references in zip(questions, self._references(questions), strict=True):
                exchange = question.exchange
                output_len = self._output_len(exchange, references, context, notes)
                request = Request(
                    question.prompt,
                    output_len or USUAL_OUTPUT_LEN,
                    output_len_is_default=output_len is None,
                    sampling=read_sampling(exchange.row),
                    id=_id_of(first_row, place),
                    reference=references[0] if references else None,
                    references=references,
                    row=exchange.row.given,
                    continues=question.continues,
                    delay_s=exchange.delay_s() if may_wait else None,
                )
                turns.append(request)
            if turns and (turns := fit_turns(turns, first_row, self.overflow, context, notes)):
                yield Found(Session(turns) if len(turns) > 1 else turns[0], place, session_id)

    def _rows(self) -> Iterator[Row]:
        names = template_fields(self.template) if self.template else [self.column] if self.column else FIELDS
        bare = None if self.column or (self.template and names != ["prompt"] * len(names)) else "prompt"
        kept = [*ID_FIELDS, *filter(None, (self.column, self.reference_column))]
        for row in read_rows(str(self.path), names, HINT, bare=bare):
            yield opened(row, self.column, kept)

    def _questions(self, rows: list[Row], may_wait: bool, notes: RowNotes) -> Iterator[Question]:
        """What the rows of one session ask, turn by turn."""
        read = partial(read_conversation, column=self.column, template=self.template, system=self.system)
        conversations = [each for row in rows if (each := read(row, notes, may_wait=may_wait))]
        if not self.sessions or any(each.holds_history for each in conversations[1:]):
            yield from (_one_turn(conversation, notes) for conversation in conversations)
        elif conversations:
            yield from self._every_turn(joined(conversations), notes)

    def _every_turn(self, conversation: Conversation, notes: RowNotes) -> Iterator[Question]:
        exchanges = conversation.exchanges
        is_live = self.history == "live" and not conversation.has_tool_results  # those answer its own calls
        unanswered = [each for each in exchanges[:-1] if not each.answer]
        if self.history == "recorded" and unanswered:
            notes.add(unanswered[0].row, "no answers are recorded, so the server's own went into the history")
            is_live = True
        conversation = replace(conversation, is_plain=conversation.is_plain and len(exchanges) == 1)
        for place, exchange in enumerate(exchanges):
            if is_live and place > 0:
                yield Question(exchange, Chat(exchange.said), continues=True)
            else:
                yield Question(exchange, conversation.recorded_prompt(place))

    def _references(self, turns: list[Question]) -> Iterator[list[str]]:
        """The right answers of each turn. A row's column is for the last turn that the row gives."""
        for turn, following in itertools.zip_longest(turns, turns[1:]):
            row, recorded = turn.exchange.row, turn.exchange.reference
            if not self.reference_column:
                yield [] if recorded is None else [recorded]
            elif following and following.exchange.row is row:
                yield []
            else:
                yield _references_in(row, self.reference_column)

    def _output_len(
        self, exchange: Exchange, references: list[str], context: DatasetContext, notes: RowNotes
    ) -> int | None:
        """None if neither the options nor the row say."""
        if isinstance(self.output_len, int):
            return self.output_len
        if self.output_len == "recorded":
            if answer := references[0] if references else exchange.reference:
                return max(1, len(context.tokenizer.encode(answer, add_special_tokens=False)))
            notes.add(
                exchange.row,
                f"no recorded answer, so the row's own length was asked for, or {USUAL_OUTPUT_LEN}",
            )
        return exchange.output_len()  # read only now, so that a file with a wrong one can still be used


def _in_turns(found: list[Found], context: DatasetContext) -> list[Request | Session]:
    """Rows with one session id wait for each other, and each is sent as it stands, as aiperf sends them."""
    groups: dict[object, list[Found]] = defaultdict(list)
    for each in found:
        groups[each.place if each.session_id is None else str(each.session_id)].append(each)
    if len(groups) < len(found):
        context.note(
            f"{len(found)} rows are {len(groups)} sessions, as those that share a session id wait for each "
            "other. dataset.sessions=true adds the history to each; dataset.label_session_id=null parts them"
        )
    in_order = (
        [each.asked for each in sorted(group, key=lambda each: each.place)] for group in groups.values()
    )
    return [Session(turns) if len(turns) > 1 else turns[0] for turns in in_order]


def _by_session_id(rows: Iterator[tuple[int, Row]], label: str | None) -> Iterator[list[tuple[int, Row]]]:
    """A session's rows may stand anywhere, so from the first that has an id on, all are read ahead."""
    groups: dict[object, list[tuple[int, Row]]] = defaultdict(list)
    for place, row in rows:
        name = "conversation_id" if label == USUAL_SESSION_LABEL and row.get(label) is None else label
        if (session_id := row.id(name)) is None and not groups:
            yield [(place, row)]
        else:
            groups[place if session_id is None else str(session_id)].append((place, row))
    for group in groups.values():
        if all(str(row.get("turn")).strip().isdecimal() for _, row in group):
            group.sort(key=lambda each: int(each[1].get("turn")))
        yield group


def _id_of(row: Row, place: int) -> str | int:
    names = (name for name in ID_FIELDS if type(row.get(name)) in (str, int, float))
    return next((id_ for name in names if (id_ := row.id(name)) is not None), place)


def _one_turn(conversation: Conversation, notes: RowNotes) -> Question:
    """The first of several texts, or else the last question with all before it."""
    exchanges = conversation.exchanges
    if conversation.is_plain and len(exchanges) > 1:
        notes.add(exchanges[0].row, "only the first turn was sent. For all, set dataset.sessions=true")
    place = 0 if conversation.is_plain else len(exchanges) - 1
    return Question(exchanges[place], conversation.recorded_prompt(place))


def _references_in(row: Row, name: str) -> list[str]:
    value = row.get(name)
    if row.separator and isinstance(inner := unpacked(value), list | dict):
        value = inner if isinstance(inner, list) or "text" in inner else value
    given = _texts_of(value)
    if not all(isinstance(each, str | int | float | None) for each in given):
        raise row.error(
            name,
            f"it must be a text, a number or a list of them, not {shown(value)}. Dots lead into objects.",
        )
    texts = (str(whole_if_possible(each)) for each in given if each is not None and each == each)  # not NaN
    if references := [text for text in texts if text.strip() not in ("", "[]")]:
        return list(dict.fromkeys(references))
    fault = "it is empty" if row.has(name) else f"the row has only {', '.join(row.fields)}"
    raise row.error(name, f"dataset.reference_column names it, and {fault}. Each row needs a reference.")


def _texts_of(value: Any) -> list[Any]:
    """SQuAD has its answers as objects with a `text` or, on the Hub, as one object with a list of them."""
    if isinstance(value, dict) and "text" in value:
        return _texts_of(value["text"])
    given = value if isinstance(value, list) else [value]
    return [each.get("text", each) if isinstance(each, dict) else each for each in given]
