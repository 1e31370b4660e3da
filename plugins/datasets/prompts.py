"""Real prompts, from a file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from inferlab import Chat, ConfigError, DatasetContext, InputFile, Request
from inferlab.plugins.datasets.files import read_rows
from inferlab.plugins.datasets.limits import Count
from inferlab.plugins.datasets.notes import UNKNOWN_CONTEXT, RowNotes
from inferlab.plugins.datasets.questions import FIELDS, HINT, Question, read_question, template_fields
from inferlab.plugins.datasets.rows import Row

USUAL_OUTPUT_LEN = 128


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

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("dataset=prompts needs a file: set dataset.path")
        if self.template is not None and self.column:
            raise ConfigError("dataset.template and dataset.column both say what the prompt is: set only one")
        if self.template is not None and not ((names := template_fields(self.template)) and all(names)):
            raise ConfigError(
                "dataset.template must name fields in braces, such as {question}. {{ is a brace."
            )

    def requests(self, context: DatasetContext) -> list[Request]:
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

    def _requests(self, context: DatasetContext, notes: RowNotes) -> Iterator[Request]:
        names = template_fields(self.template) if self.template else [self.column] if self.column else FIELDS
        bare = None if self.column or (self.template and names != ["prompt"] * len(names)) else "prompt"
        for row in read_rows(str(self.path), names, HINT, bare=bare):
            if question := read_question(row, self.column, self.template, notes):
                request = Request(question.prompt, self._output_len(question, row, context, notes))
                if fitting := self._fit(request, row, context, notes):
                    yield fitting

    def _output_len(self, question: Question, row: Row, context: DatasetContext, notes: RowNotes) -> int:
        if isinstance(self.output_len, int):
            return self.output_len
        if self.output_len == "recorded":
            if question.answer:
                return max(1, len(context.tokenizer.encode(question.answer, add_special_tokens=False)))
            notes.add(
                row, f"no recorded answer, so the row's own length was asked for, or {USUAL_OUTPUT_LEN}"
            )
        return question.output_len() or USUAL_OUTPUT_LEN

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
