"""What all traces share: a request as its lengths and hashes, from which a synthetic prompt is made."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from inferlab import InputFile, Request
from inferlab.plugins.datasets.options import Count, Factor, Overflow, Shrinking
from inferlab.plugins.datasets.rows import Row
from inferlab.plugins.datasets.synthetic import ChunkLen, TokenSource, key_of
from inferlab.plugins.datasets.text import SyntheticText
from inferlab.readers.tables import plain

FAILED = "left out, as a request with 0 tokens is one that failed"


@dataclass(frozen=True)
class SessionTrace(SyntheticText):
    """The base of the datasets that replay recorded sessions. Stored digests depend on its options' order."""

    path: InputFile | None = None
    """The file with the trace, or a folder of such files. It must be set."""
    num_prompts: Count | None = None
    """How many of the first sessions to send. Null sends all."""
    overflow: Overflow = "error"
    """Whether a request too long for the model is an `error`, is left out (`skip`) or is cut (`truncate`)."""
    output_len: Count | None = None
    """The number of tokens to ask for in every answer. Null keeps the lengths of the trace."""
    length_scale: Shrinking = 1.0
    """Shrinks prompts, outputs and shared prefixes together, so that the trace fits a small model."""
    time_scale: Factor = 1.0
    """Multiplies every time and delay of the trace, so 0.1 replays it ten times as fast."""
    max_delay_s: Factor | None = 60.0
    """The longest pause, before `time_scale`. Null keeps each as it was recorded."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A request, checked and scaled."""

    row: Row  # without its hashes, which take too much memory as a list
    input_len: int
    output_len: int
    keys: Sequence[int]  # one for each chunk of its tokens
    id: str | int
    delay_s: float | None = None
    arrival_s: float | None = None
    continues: bool = False
    awaits_subagents: bool = False

    def request(self, source: TokenSource, chunk_len: ChunkLen) -> Request:
        return Request(
            source.prompt(self.keys, chunk_len, self.input_len),
            self.output_len,
            self.arrival_s,
            prefers_ignore_eos=True,
            id=self.id,
            row=self.row.given,
            delay_s=self.delay_s,
            continues=self.continues,
            awaits_subagents=self.awaits_subagents,
        )


def scaled(length: int, scale: float) -> int:
    return max(1, round(length * scale))


def without(row: Row, name: str | None) -> Row:
    fields, given = (
        {key: value for key, value in each.items() if plain(key) != plain(name or "")}
        for each in (row.fields, row.given)
    )
    return replace(row, fields=fields, given=given)


def read_hashes(row: Row, name: str | None) -> "array[int]":
    hashes = row.get(name) if name else None
    if isinstance(hashes, str):  # a list in a CSV cell
        hashes = re.findall(r"[^\s,;|\[\]\"']+", hashes)
    if name is None or hashes is None:
        return array("Q")
    if not isinstance(hashes, list) or not all(map(_is_hash, hashes)):
        raise row.error(name, f"it must be a list of whole numbers, not {str(hashes)[:60]}")
    return array("Q", map(_key, hashes))


def _is_hash(value: Any) -> bool:
    """A float past 2**53 has lost digits, so two hashes might have become one."""
    return type(value) in (int, str) or (type(value) is float and value.is_integer() and abs(value) < 2**53)


def _key(hash_id: Any) -> int:
    try:
        number = int(hash_id)
    except ValueError:
        return key_of(hash_id)
    return number % 2**64 if abs(number) < 2**64 else key_of(str(number))
