"""Production traffic, from a trace of its times, lengths and shared prefixes."""

import itertools
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from inferlab import ConfigError, DatasetContext, InputFile, Request
from inferlab.plugins.datasets.cells import read_count, read_times
from inferlab.plugins.datasets.files import read_rows
from inferlab.plugins.datasets.limits import Count, Factor, Shrinking
from inferlab.plugins.datasets.made_up import MadeUpIds, TokenSource, key_of
from inferlab.plugins.datasets.notes import UNKNOWN_CONTEXT, RowNotes
from inferlab.plugins.datasets.rows import Row, plain

HINT = "Set dataset.label_timestamp, label_input_length and label_output_length to the trace's own names."
MILLISECOND = 0.001
UNITS = {1e-9: "nanoseconds", 1e-6: "microseconds", MILLISECOND: "milliseconds", 1: "seconds", 60: "minutes"}


@dataclass(frozen=True, slots=True)
class _Entry:
    """A row, checked and scaled."""

    time: Row  # holds the timestamp alone, since a date is read beside all the others
    input_len: int
    output_len: int
    hashes: "array[int]"


@dataclass(frozen=True)
class TimedTraceDataset:
    """A trace in JSON Lines, CSV or Parquet. Rows with the same hashes get the same tokens."""

    path: InputFile | None = None
    num_prompts: Count | None = None  # the file's first rows; None: all
    label_timestamp: str = "timestamp"
    label_input_length: str = "input_length"
    label_output_length: str = "output_length"
    label_hash_ids: str | None = "hash_ids"
    chunk_hash_size: Count = 512  # tokens that one hash stands for
    sec_multiplier: Factor = MILLISECOND  # seconds per unit of a numeric timestamp
    overflow: Literal["error", "skip", "truncate"] = "error"
    output_len: Count | None = None  # replaces every row's
    length_scale: Shrinking = 1.0
    time_scale: Factor = 1.0  # 0.1 replays ten times as fast, dates too

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("a trace needs a file: set dataset.path")

    def requests(self, context: DatasetContext) -> list[Request]:
        notes = RowNotes()
        entries = list(itertools.islice(self._entries(notes), self.num_prompts))
        if not entries:
            raise ConfigError(f"{self.path} holds no row with tokens")
        notes.tell(context)
        if len(entries) < (self.num_prompts or 0):
            context.note(f"{self.path} holds only {len(entries)} of the {self.num_prompts} rows asked for")
        entries = self._fit(entries, context)
        times_s = self._times_s(entries, context)
        source = TokenSource.of(context)
        return [
            Request(self._prompt(entry, index, source), entry.output_len, time_s, prefers_ignore_eos=True)
            for index, (entry, time_s) in enumerate(zip(entries, times_s, strict=True))
        ]

    def _entries(self, notes: RowNotes) -> Iterator[_Entry]:
        for row in read_rows(str(self.path), [self.label_input_length], HINT):
            for label in (self.label_timestamp, self.label_input_length):
                if not row.has(label):
                    raise row.error(label, f"the row has only {', '.join(row.fields)}. {HINT}")
            input_len = read_count(row, self.label_input_length, least=0)
            output_len = self.output_len or read_count(row, self.label_output_length, least=0)
            if not (input_len and output_len):
                notes.add(row, "left out, as a request with 0 tokens is one that failed")
                continue
            time = replace(row, fields={plain(self.label_timestamp): row.get(self.label_timestamp)})
            output_len = self.output_len or self._scaled(output_len)
            yield _Entry(time, self._scaled(input_len), output_len, self._hashes(row, input_len))

    def _times_s(self, entries: list[_Entry], context: DatasetContext) -> list[float]:
        """From the earliest row. A wrong unit gives a load that looks right, so the span is always shown."""
        times, are_dates = read_times([entry.time for entry in entries], self.label_timestamp)
        earliest, unit_s = min(times), 1 if are_dates else self.sec_multiplier
        span = max(times) - earliest
        unit = "dates" if are_dates else UNITS.get(unit_s, f"units of {unit_s:g} s")
        scaled = f", or {span * unit_s * self.time_scale:,.6g} s as scaled" if self.time_scale != 1 else ""
        context.announce(
            f"The trace's {len(times):,} rows span {span * unit_s:,.6g} s{scaled}. Its times are read as "
            f"{unit}."
        )
        if unit_s == MILLISECOND and any(time % 1 for time in times):
            context.note(
                f"times with a fraction were read as milliseconds, so the trace spans {span * unit_s:,.6g} "
                "s. If they are seconds, set dataset.sec_multiplier=1"
            )
        return [(time - earliest) * unit_s * self.time_scale for time in times]

    def _hashes(self, row: Row, input_len: int) -> "array[int]":
        label = self.label_hash_ids
        hashes = row.get(label) if label else None
        if isinstance(hashes, str):  # a list in a CSV cell
            hashes = re.findall(r"[^\s,;|\[\]\"']+", hashes)
        if label is None or hashes is None or hashes == []:
            return array("Q")
        if not isinstance(hashes, list) or not all(map(_is_hash, hashes)):
            raise row.error(label, f"it must be a list of whole numbers, not {str(hashes)[:60]}")
        if len(hashes) != (needed := math.ceil(input_len / self.chunk_hash_size)):
            raise row.error(
                label,
                f"it has {len(hashes)} hashes, but {input_len} tokens need {needed} at "
                f"dataset.chunk_hash_size={self.chunk_hash_size}. Set that to the trace's block size.",
            )
        return array("Q", map(_key, hashes))

    def _fit(self, entries: list[_Entry], context: DatasetContext) -> list[_Entry]:
        if context.context_len is None and self.overflow != "error":
            context.note(UNKNOWN_CONTEXT)
        limit = context.context_len or math.inf
        long = [entry for entry in entries if entry.input_len + entry.output_len > limit]
        if not long:
            return entries
        problem = f"{len(long)} of {len(entries)} rows do not fit the model's context of {limit} tokens"
        if self.overflow == "error" or (self.overflow == "skip" and len(long) == len(entries)):
            raise long[0].time.error(
                self.label_input_length,
                f"{problem}, this one first. Set dataset.overflow to skip or truncate, or lower "
                "dataset.length_scale.",
            )
        if self.overflow == "skip":
            context.note(f"{problem}, and were left out")
            return [entry for entry in entries if entry.input_len + entry.output_len <= limit]
        context.note(f"{problem}, and were cut")
        return [_cut(entry, int(limit)) for entry in entries]

    def _prompt(self, entry: _Entry, index: int, source: TokenSource) -> MadeUpIds:
        keys = entry.hashes or [key_of(f"row {index}")]
        return MadeUpIds(source, keys, self.chunk_hash_size * self.length_scale, entry.input_len)

    def _scaled(self, length: int) -> int:
        return max(1, round(length * self.length_scale))


def _cut(entry: _Entry, limit: int) -> _Entry:
    """Keep the prompt's start, where its shared part is. An output gives way only past half the context."""
    input_len = min(entry.input_len, max(limit - entry.output_len, limit // 2))
    return replace(entry, input_len=input_len, output_len=min(entry.output_len, limit - input_len))


def _is_hash(value: Any) -> bool:
    """A float past 2**53 has lost digits, so two hashes might have become one."""
    return type(value) in (int, str) or (type(value) is float and value.is_integer() and abs(value) < 2**53)


def _key(hash_id: Any) -> int:
    try:
        number = int(hash_id)
    except ValueError:
        return key_of(hash_id)
    return number % 2**64 if abs(number) < 2**64 else key_of(str(number))
