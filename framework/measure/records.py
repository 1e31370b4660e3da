"""Builds the records that metrics see. Each check only decides, and what they decide is put together here."""

from collections.abc import Callable
from dataclasses import replace

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Chat, Request
from inferlab.load.plan import Outcome
from inferlab.measure.ideal_cache import ideal_cached_tokens, repeated_prompts, shared_blocks
from inferlab.measure.planning import Workload
from inferlab.measure.preparing import Expected
from inferlab.measure.replies import replies_of
from inferlab.measure.verdict.counts import check_counts, counts_given
from inferlab.measure.verdict.streams import check_streams


def completed_records(
    outcome: Outcome,
    warmups: list[Expected],
    workload: Workload,
    found: Callable[[Finding], None],
    *,
    is_simulated: bool = False,
) -> list[Record]:
    """The records, each with its request, and without the counts and times that cannot be true."""
    replies = replies_of(outcome)
    counts = counts_given(replies) if is_simulated else check_counts(replies, workload, found)
    has_streams, speculates = workload.options.streamed and not is_simulated, workload.speculates
    untimed = check_streams(replies, counts, found, speculates=speculates) if has_streams else {}
    reuses_prefixes = not workload.preparer.encoder_decoder
    shared = shared_blocks(outcome, warmups) if reuses_prefixes else {}
    repeated = set() if reuses_prefixes else repeated_prompts(outcome, warmups)
    records: dict[int, Record] = {}
    for exchange, reply in zip(outcome.exchanges, replies, strict=True):
        index, expected = reply.index, reply.expected
        request, (prompt_tokens, output_tokens) = workload.requests[index], counts[index]
        if expected.follows is not None:
            request = _with_tools_of(records[expected.follows].request, request)
        if reuses_prefixes:
            ideal = ideal_cached_tokens(expected, prompt_tokens, shared.get(index), records)
        else:
            ideal = prompt_tokens if index in repeated else 0
        records[index] = replace(
            reply.given,
            index=index,
            request=request,
            scheduled_s=exchange.scheduled_s,
            sent_s=exchange.sent_s,
            finished_s=exchange.finished_s,
            retries=exchange.retries,
            choices=untimed.get(index, reply.choices),
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            output_len=request.output_len,
            expected_prompt_tokens=expected.tokens,
            ideal_cached_tokens=ideal,
            replica=outcome.replicas.get((request.session, request.turn)),
        )
    return list(records.values())


def _with_tools_of(earlier: Request, request: Request) -> Request:
    """A turn that continues another was sent with that one's tools."""
    if isinstance(earlier.prompt, Chat) and earlier.prompt.tools and isinstance(request.prompt, Chat):
        return replace(request, prompt=replace(request.prompt, tools=earlier.prompt.tools))
    return request
