"""Checks that a stream's times are those of its tokens, before any metric sees them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Choice, hides_uncounted
from inferlab.measure.replies import Reply
from inferlab.measure.verdict.counts import LONGEST_STEP, Counts

AT_ONCE_S = 0.00025  # no model makes a stream's tokens faster than this
SHORTEST_STEP_S = 0.001  # nor does one check a draft faster than this
FEW_TOKENS = 3  # one step of speculative decoding may make as many
ONE_STEP = 15  # and as many, at a server that is known to speculate
NOTABLE_SHARE = 0.05
CLUMPED = 1.5  # chunks for each read; the client's own short delays stay below it


def check_streams(
    replies: list[Reply], counts: Mapping[int, Counts], found: Callable[[Finding], None], *, speculates: bool
) -> dict[int, list[Choice]]:
    """By index, the choices of buffered streams, without the times at which a buffer was emptied."""
    completed = [reply for reply in replies if reply.given.error is None]
    if silent := sum(not reply.chunks for reply in completed):
        message = (
            f"{silent} of {len(completed)} answers streamed no token, so they have no time to the first "
            "token or between tokens. If hidden reasoning took all of their tokens, raise dataset.output_len"
        )
        is_notable = NOTABLE_SHARE * len(completed) < silent < len(completed)
        found(Finding("no_token" if is_notable else "unverified", message))
    shown = {reply.index: _shown_tokens(reply, counts[reply.index].output_tokens) for reply in completed}
    several = [reply for reply in completed if reply.chunks and shown[reply.index] > len(reply.choices)]
    at_once = [reply for reply in several if _came_at_once(reply, shown[reply.index], speculates)]
    if speculates and all(shown[reply.index] <= ONE_STEP * len(reply.choices) for reply in at_once):
        if len(at_once) > NOTABLE_SHARE * len(several):
            found(_in_one_step(len(at_once), len(several)))
        at_once = []
    if len(at_once) <= NOTABLE_SHARE * len(several):
        if clumps := _clumps(several, sum(shown[reply.index] for reply in several), speculates):
            found(clumps)
        return {}

    # The time of a short answer's first token is still about true.
    are_long = any(shown[reply.index] > FEW_TOKENS * len(reply.choices) for reply in at_once)
    spoils_all = are_long and 2 * len(at_once) > len(several)
    whose = "all answers'" if spoils_all else "their"
    message = (
        f"{len(at_once)} of {len(several)} streams came in one piece, so {whose} times "
        f"{'to the first token and ' * are_long}between tokens are left out. If a proxy stands before the "
        "server, turn off its buffering. A client that lags reads streams like this too"
    )
    found(Finding("buffered", message))

    def untimed(choice: Choice) -> Choice:
        return replace(
            choice, chunk_times_s=() if are_long else choice.chunk_times_s[-1:], reasoning_chunks=0
        )

    return {reply.index: list(map(untimed, reply.choices)) for reply in (replies if spoils_all else at_once)}


def _came_at_once(reply: Reply, tokens: int, speculates: bool) -> bool:
    streams = [choice.chunk_times_s for choice in reply.choices if choice.chunk_times_s]
    took_s = max(times_s[-1] for times_s in streams) - min(times_s[0] for times_s in streams)
    later_tokens = tokens / len(reply.choices) - 1
    if speculates or tokens >= FEW_TOKENS * reply.chunks:  # its tokens may come fast, but its steps cannot
        steps = max(sum(b - a > SHORTEST_STEP_S for a, b in pairwise(times_s)) for times_s in streams)
        if steps * LONGEST_STEP >= later_tokens:
            return False
    return took_s < later_tokens * AT_ONCE_S


def _in_one_step(count: int, streams: int) -> Finding:
    message = (
        f"{count} of {streams} streams came in one piece, as one speculative step can make so short an "
        "answer. A proxy that buffers would look the same. To tell them apart, raise dataset.output_len"
    )
    return Finding("unverified", message)


def _clumps(replies: list[Reply], tokens: int, speculates: bool) -> Finding | None:
    """Where chunks are not tokens, the first may have waited for others, and nothing bears the count out."""
    streams = [c.chunk_times_s for reply in replies for c in reply.choices if c.chunk_times_s]
    chunks = sum(map(len, streams))
    reads = sum(1 + sum(b - a > AT_ONCE_S for a, b in pairwise(times_s)) for times_s in streams)
    if abs(tokens - chunks) > NOTABLE_SHARE * chunks:
        seen = f"what the server counts as {tokens} tokens came in {chunks} chunks"
    elif chunks > CLUMPED * reads:
        seen = f"{chunks} chunks came in {reads} bursts"
    else:
        return None
    if speculates:
        meaning = ", as the server speculates. So the gaps between chunks are not the time per token"
    else:
        meaning = (
            ". So the gaps between chunks are not those between tokens, and the times to the first token "
            "and per token may be off by one such gap. Longer answers make that matter less"
        )
    return Finding("coarse_stream", seen + meaning)


def _shown_tokens(reply: Reply, output_tokens: int | None) -> int:
    if output_tokens is None or hides_uncounted(reply.choices, reply.given.reasoning_tokens):
        return reply.chunks
    summary_chunks = sum(choice.reasoning_chunks for choice in reply.choices) if reply.hidden_tokens else 0
    tokens = output_tokens - reply.hidden_tokens + summary_chunks
    eos = sum(choice.finish_reason != "length" for choice in reply.choices)  # counted, and perhaps not sent
    return max(tokens - eos, min(tokens, reply.chunks))
