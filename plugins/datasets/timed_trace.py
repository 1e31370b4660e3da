"""Production traffic, from a trace of its times, lengths and shared prefixes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from inferlab import ConfigError, DatasetContext, InputFile, Request, Session
from inferlab.plugins.datasets.files import read_rows
from inferlab.plugins.datasets.options import USUAL_SESSION_LABEL, Count, Factor, Overflow, Shrinking
from inferlab.plugins.datasets.overflow import fit_trace
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.plugins.datasets.synthetic import TokenSource, key_of
from inferlab.plugins.datasets.text import SyntheticText
from inferlab.plugins.datasets.times import read_times
from inferlab.plugins.datasets.traces import FAILED, Entry, read_hashes, scaled, without
from inferlab.readers.tables import plain

HINT = "Set dataset.label_timestamp, label_input_length and label_output_length to the trace's own names."
MILLISECOND = 0.001
UNITS = {1e-9: "nanoseconds", 1e-6: "microseconds", MILLISECOND: "milliseconds", 1: "seconds", 60: "minutes"}


@dataclass(frozen=True)
class TimedTraceDataset(SyntheticText):
    """A trace in JSON Lines, CSV or Parquet. Rows share a prefix as far as their hashes do."""

    path: InputFile | None = None
    """The file with the trace. It must be set."""
    num_prompts: Count | None = None
    """How many of the file's first rows to send. Null sends all."""
    label_timestamp: str = "timestamp"
    """The field with a request's time, as a number, a date or a time of day."""
    label_input_length: str = "input_length"
    """The field with the number of tokens in a request's prompt."""
    label_output_length: str = "output_length"
    """The field with the number of tokens in a request's answer."""
    label_hash_ids: str | None = "hash_ids"
    """The field with a hash for each chunk of the prompt. With null, prompts share no prefix."""
    chunk_hash_size: Count = 512
    """The number of tokens that one hash stands for."""
    sec_multiplier: Factor = MILLISECOND
    """The seconds in one unit of a numeric timestamp: 0.001 for milliseconds, and 1 for seconds."""
    overflow: Overflow = "error"
    """Whether a request too long for the model is an `error`, is left out (`skip`) or is cut (`truncate`)."""
    output_len: Count | None = None
    """The number of tokens to ask for in every answer. Null keeps the lengths of the trace."""
    length_scale: Shrinking = 1.0
    """Shrinks prompts, outputs and shared prefixes together, so that the trace fits a small model."""
    time_scale: Factor = 1.0
    """Multiplies every time and delay of the trace, so 0.1 replays it ten times as fast."""
    label_session_id: str | None = USUAL_SESSION_LABEL
    """Rows that share this field are the turns of a session. Null sends each by itself."""
    history: Literal["auto", "live", "recorded"] = "auto"
    """Whether a later turn's input length counts only what it adds (`live`) or its whole prompt (`recorded`).
    With `auto`, it is `recorded` if most sessions repeat their first hash or every row has a time."""

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("a trace needs a file: set dataset.path")

    def requests(self, context: DatasetContext) -> list[Request | Session]:
        notes = RowNotes()
        entries = list(itertools.islice(self._kept(self._entries(notes), notes), self.num_prompts))
        if not entries:
            raise ConfigError(f"{self.path} holds no row with tokens")
        if len(entries) < (self.num_prompts or 0):
            context.note(f"{self.path} holds only {len(entries)} of the {self.num_prompts} rows asked for")
        fitted = fit_trace(entries, self.overflow, context, self.label_input_length)
        entries = list(self._kept(zip((entry.row for entry in entries), fitted, strict=True), notes))
        notes.tell(context)
        if not entries:
            raise ConfigError(f"{self.path} holds no session whose first row fits the model's context")
        sessions = self._sessions(entries, context)
        is_live, source = self._is_live(sessions, context), self.source(context)
        return [self._session(turns, is_live, source) for turns in sessions]

    def _entries(self, notes: RowNotes) -> Iterator[tuple[Row, Entry | None]]:
        rows = read_rows(str(self.path), [self.label_input_length], HINT)
        for place, row in enumerate(_linked(rows)):
            session_id = row.id(self.label_session_id)
            times = [self.label_timestamp] if session_id is None else []  # a turn may have a delay instead
            for label in (*times, self.label_input_length):
                if not row.has(label):
                    raise row.lacks(label, HINT)
            input_len = row.count(self.label_input_length, least=0)
            is_needed = not self.output_len or str(row.get(self.label_output_length)).strip() == "0"
            output_len = row.count(self.label_output_length, least=0) if is_needed else 1
            if not (input_len and output_len):
                notes.add(row, FAILED)
                yield row, None
                continue
            delay_ms = None if session_id is None else row.duration("delay")
            entry = Entry(
                without(row, self.label_hash_ids),
                scaled(input_len, self.length_scale),
                self.output_len or scaled(output_len, self.length_scale),
                self._hashes(row, input_len) or [key_of(f"row {place}")],
                place if session_id is None else session_id,
                None if delay_ms is None else delay_ms * MILLISECOND * self.time_scale,
            )
            yield row, entry

    def _kept(self, rows: Iterable[tuple[Row, Entry | None]], notes: RowNotes) -> Iterator[Entry]:
        """A row that is left out takes with it the later turns that have no time of their own."""
        broken = set()
        for row, entry in rows:
            if entry is None:
                broken.add(str(row.id(self.label_session_id)))
            elif str(entry.id) in broken and row.get(self.label_timestamp) is None:
                notes.add(row, "left out, as an earlier turn of its session was")
            else:
                yield entry

    def _sessions(self, entries: list[Entry], context: DatasetContext) -> list[list[Entry]]:
        label = self.label_session_id
        if label and label != USUAL_SESSION_LABEL and not any(entry.row.has(label) for entry in entries):
            raise entries[0].row.error(label, "no row has it. Check dataset.label_session_id")
        sessions: dict[object, list[Entry]] = defaultdict(list)
        for place, entry in enumerate(self._timed(entries, context)):
            sessions[place if entry.row.id(label) is None else str(entry.id)].append(entry)
        untimed = [first.row for first, *_ in sessions.values() if first.arrival_s is None]
        if 0 < len(untimed) < len(sessions):
            raise untimed[0].error(self.label_timestamp, "a session's first row needs it, as others have one")
        for turns in filter(_are_timed, sessions.values()):
            turns.sort(key=lambda turn: turn.arrival_s or 0)
        return list(sessions.values())

    def _is_live(self, sessions: list[list[Entry]], context: DatasetContext) -> bool:
        """aiperf's later rows hold only what is new. But a server's log has each request whole."""
        several = [turns for turns in sessions if len(turns) > 1]
        if self.history != "auto" or not several:
            return self.history == "live"
        repeating = sum(first.keys[0] == second.keys[0] for first, second, *_ in several)
        is_log = 2 * repeating > len(several) or all(map(_are_timed, several))
        meaning, other = ("its whole prompt", "live") if is_log else ("what it adds", "recorded")
        context.note(
            f"a later turn's length was taken for that of {meaning}. If not, set dataset.history={other}"
        )
        return not is_log

    def _session(self, turns: list[Entry], is_live: bool, source: TokenSource) -> Request | Session:
        chunk_len = self.chunk_hash_size * self.length_scale
        turns = [turns[0], *(replace(turn, continues=is_live) for turn in turns[1:])]
        requests = [turn.request(source, chunk_len) for turn in turns]
        return Session(requests) if len(requests) > 1 else requests[0]

    def _timed(self, entries: list[Entry], context: DatasetContext) -> list[Entry]:
        """Counts from the earliest row. A wrong unit gives a load that looks right, so the span is shown."""
        label = self.label_timestamp
        rows = {
            place: entry.row
            for place, entry in enumerate(entries)
            if entry.row.get(label) is not None or entry.row.id(self.label_session_id) is None
        }
        if not rows:
            context.note(
                f"no row has a '{label}', so sessions begin as the load's keys say. If the trace has times, "
                "name them in dataset.label_timestamp"
            )
            return entries
        times, are_dates = read_times(list(rows.values()), label, self.sec_multiplier)
        earliest, unit_s = min(times), 1 if are_dates else self.sec_multiplier
        span = max(times) - earliest
        unit = "dates or clock times" if are_dates else UNITS.get(unit_s, f"units of {unit_s:g} s")
        as_scaled = f", or {span * unit_s * self.time_scale:,.6g} s as scaled" if self.time_scale != 1 else ""
        context.announce(
            f"The trace's {len(times):,} rows span {span * unit_s:,.6g} s{as_scaled}. Its times are read as "
            f"{unit}."
        )
        if unit_s == MILLISECOND and any(time % 1 for time in times):
            context.note(
                f"times with a fraction were read as milliseconds, so the trace spans {span * unit_s:,.6g} "
                "s. If they are seconds, set dataset.sec_multiplier=1"
            )
        times_s = {n: (t - earliest) * unit_s * self.time_scale for n, t in zip(rows, times, strict=True)}
        return [replace(entry, arrival_s=times_s.get(place)) for place, entry in enumerate(entries)]

    def _hashes(self, row: Row, input_len: int) -> Sequence[int]:
        hashes, needed = read_hashes(row, self.label_hash_ids), math.ceil(input_len / self.chunk_hash_size)
        if hashes and len(hashes) != needed:
            raise row.error(
                str(self.label_hash_ids),
                f"it has {len(hashes)} hashes, but {input_len} tokens need {needed} at "
                f"dataset.chunk_hash_size={self.chunk_hash_size}. Set that to the trace's block size.",
            )
        return hashes


def _linked(rows: Iterator[Row]) -> Iterator[Row]:
    """Bailian's rows name the turn before them. The id of the first then stands for their session."""
    firsts: dict[object, object] = {}
    for row in rows:
        if row.has("parent_chat_id") and not row.has(USUAL_SESSION_LABEL):
            own, parent = (row.id(name) for name in ("chat_id", "parent_chat_id"))
            firsts[own] = firsts.get(parent, own)
            yield replace(row, fields=row.fields | {plain(USUAL_SESSION_LABEL): firsts[own]})
        else:
            yield row


def _are_timed(turns: list[Entry]) -> bool:
    return all(turn.arrival_s is not None for turn in turns)
