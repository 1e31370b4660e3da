"""Checks that a stream's times are those of its tokens, before any metric sees them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record

AT_ONCE_S = 0.00025  # no model makes a stream's tokens faster than this
FEW_TOKENS = 3  # one step of speculative decoding may make as many
NOTABLE_SHARE = 0.05
CLUMPED = 1.5  # chunks for each read; the client's own short delays stay below it


def check_streams(records: list[Record], found: Callable[[Finding], None]) -> list[Record]:
    """The records of a streamed load, without the times that tell only when a buffer was emptied."""
    completed = [record for record in records if record.error is None]
    if silent := [record for record in completed if record.first_token_s is None]:
        is_all = len(silent) == len(completed)
        found(
            Finding(
                "no_token" if not is_all and len(silent) > NOTABLE_SHARE * len(completed) else "unverified",
                f"{len(silent)} of {len(completed)} answers streamed no token, so they have no ttft, itl or "
                "tpot. If hidden reasoning took all of their tokens, raise dataset.output_len",
            )
        )
    several = [r for r in completed if r.first_token_s is not None and _shown_tokens(r) > len(r.choices)]
    at_once = {record.index: record for record in several if _came_at_once(record)}
    if len(at_once) <= NOTABLE_SHARE * len(several):
        if clumps := _clumps(several):
            found(clumps)
        return records

    long = [record for record in at_once.values() if _shown_tokens(record) > FEW_TOKENS * len(record.choices)]
    whose = "all answers'" if long and 2 * len(at_once) > len(several) else "their"
    found(
        Finding(
            "buffered",
            f"{len(at_once)} of {len(several)} streams came in one piece, so {whose} "
            f"{'ttft, itl and tpot' if long else 'itl and tpot'} are left out. If a proxy stands before the "
            "server, turn off its buffering. A client that lags reads streams like this too",
        )
    )

    def untimed(record: Record) -> Record:
        if whose == "their" and record.index not in at_once:
            return record
        choices = [replace(c, chunk_times_s=() if long else c.chunk_times_s[-1:]) for c in record.choices]
        return replace(record, choices=[replace(choice, reasoning_chunks=0) for choice in choices])

    return list(map(untimed, records))


def _came_at_once(record: Record) -> bool:
    last_s = max(choice.chunk_times_s[-1] for choice in record.choices if choice.chunk_times_s)
    steps = _shown_tokens(record) / len(record.choices) - 1
    return last_s - (record.first_token_s or 0.0) < steps * AT_ONCE_S


def _clumps(records: list[Record]) -> Finding | None:
    """Where chunks are not tokens, the first may have waited for others, and nothing bears the count out."""
    streams = [c.chunk_times_s for record in records for c in record.choices if c.chunk_times_s]
    tokens, chunks = sum(map(_shown_tokens, records)), sum(map(len, streams))
    reads = sum(1 + sum(b - a > AT_ONCE_S for a, b in pairwise(times_s)) for times_s in streams)
    if abs(tokens - chunks) <= NOTABLE_SHARE * chunks:
        if chunks <= CLUMPED * reads:
            return None
        seen = f"{chunks} chunks came in {reads} bursts"
    else:
        seen = f"what the server counts as {tokens} tokens came in {chunks} chunks"
    return Finding(
        "coarse_stream",
        f"{seen}. So itl is not the time between tokens, and ttft and tpot may be off by the time that one "
        "of them takes. Longer answers make that matter less",
    )


def _shown_tokens(record: Record) -> int:
    chunks = sum(len(choice.chunk_times_s) for choice in record.choices)
    if record.output_tokens is None:
        return chunks
    summary_chunks = sum(choice.reasoning_chunks for choice in record.choices) if record.hidden_tokens else 0
    tokens = record.output_tokens - record.hidden_tokens + summary_chunks
    ends = sum(choice.finish_reason != "length" for choice in record.choices)  # counted, and perhaps not sent
    return max(tokens - ends, min(tokens, chunks))
