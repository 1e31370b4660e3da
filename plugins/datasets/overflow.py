"""Does what `dataset.overflow` says with the requests that are too long for the model's context."""

import math
from bisect import bisect_left
from dataclasses import replace

from inferlab import Chat, ConfigError, DatasetContext, Request
from inferlab.plugins.datasets.options import Overflow
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.plugins.datasets.traces import Entry

CUT = "cut, as too long for the model's context"
UNKNOWN_CONTEXT = (
    "dataset.overflow had no effect on some rows: it needs the model's context (engine.max_model_len) and, "
    "for text, a tokenizer, and it leaves the cutting to request.truncate_prompt_tokens where that is set"
)


def fit_turns(
    turns: list[Request], row: Row, overflow: Overflow, context: DatasetContext, notes: RowNotes
) -> list[Request]:
    """Only a session's first turn is cut. If that is left out, all are."""
    first, *later = turns
    excess = _excess(first, row, context)
    if excess is None and overflow != "error":
        context.note(UNKNOWN_CONTEXT)
    if excess and overflow == "skip":
        notes.add(row, "left out, as too long for the model's context")
        return []
    if excess:
        if overflow == "error" or not (cut := _cut_text(first, context)):
            beside, remedy = f"with an output of {first.output_len}, ", ", or lower dataset.output_len"
            if context.encoder_decoder:
                beside = remedy = ""
            raise ConfigError(
                f"{row.path}, {row.place}: {beside}the prompt is {excess} tokens too long for the model's "
                f"context. Set dataset.overflow to skip or truncate{remedy}."
            )
        notes.add(row, CUT)
        first = cut
    if later and _excess(later[-1], row, context):
        notes.add(row, "the session ends early, at a turn too long for the model's context")
    return [first, *later]


def fit_call(
    request: Request, row: Row, overflow: Overflow, context: DatasetContext, notes: RowNotes
) -> Request | None:
    """A recorded call. It is cut as a trace's lengths are, so a conversation loses its last turns first."""
    if overflow == "truncate" and context.context_len and context.encoder_decoder:
        if request.output_len >= context.context_len:
            request = replace(request, output_len=context.context_len - 1)
            notes.add(row, CUT)
    elif overflow == "truncate" and context.context_len and _excess(request, row, context):
        request = replace(request, output_len=min(request.output_len, context.context_len // 2))
        request = _first_turns(request, row, context)
        if not _excess(request, row, context):
            notes.add(row, CUT)
    return next(iter(fit_turns([request], row, overflow, context, notes)), None)


def fit_trace(
    entries: list[Entry], overflow: Overflow, context: DatasetContext, name: str
) -> list[Entry | None]:
    """None in place of each that is left out. `name` is the field with the input's length."""
    if context.context_len is None and overflow != "error":
        context.note(UNKNOWN_CONTEXT)
    limit = context.context_len or math.inf

    def fits(entry: Entry) -> bool:
        if context.encoder_decoder:
            return entry.input_len <= limit and entry.output_len < limit
        return entry.input_len + entry.output_len <= limit

    long = [entry for entry in entries if not fits(entry)]
    if not long:
        return list(entries)
    problem = f"{len(long)} of {len(entries)} rows do not fit the model's context of {limit} tokens"
    if overflow == "error" or (overflow == "skip" and len(long) == len(entries)):
        raise long[0].row.error(
            name,
            f"{problem}, this one first. Set dataset.overflow to skip or truncate, or lower "
            "dataset.length_scale.",
        )
    if overflow == "skip":
        context.note(f"{problem}, and were left out")
        return [entry if fits(entry) else None for entry in entries]
    context.note(f"{problem}, and were cut")
    return [_cut_lengths(entry, int(limit), context.encoder_decoder) for entry in entries]


def _excess(request: Request, row: Row, context: DatasetContext) -> int | None:
    try:
        return context.excess(request)
    except ConfigError as error:
        raise ConfigError(f"{row.path}, {row.place}: {error}") from error


def _first_turns(request: Request, row: Row, context: DatasetContext) -> Request:
    """As many as fit, and one at least. Each ends where the assistant is to speak."""
    if not isinstance(chat := request.prompt, Chat):
        return request

    def up_to(end: int) -> Request:
        return replace(request, prompt=replace(chat, messages=chat.messages[:end]))

    roles = [message["role"] for message in chat.messages] + ["assistant"]
    asked = roles.index("user") if "user" in roles else len(chat.messages)
    ends = [place for place in range(asked, len(roles)) if roles[place] == "assistant"]
    fitting = bisect_left(ends, True, key=lambda end: bool(_excess(up_to(end), row, context)))
    return up_to(ends[max(0, fitting - 1)])


def _cut_text(request: Request, context: DatasetContext) -> Request | None:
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


def _cut_lengths(entry: Entry, limit: int, encoder_decoder: bool) -> Entry:
    """Keep the prompt's start, where its shared part is. An output gives way only past half the context."""
    if encoder_decoder:
        return replace(
            entry, input_len=min(entry.input_len, limit), output_len=min(entry.output_len, limit - 1)
        )
    input_len = min(entry.input_len, max(limit - entry.output_len, limit // 2))
    return replace(entry, input_len=input_len, output_len=min(entry.output_len, limit - input_len))
