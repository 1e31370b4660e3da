"""Completes the records that the client gave."""

from collections.abc import Callable
from dataclasses import replace

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record
from inferlab.load.plan import Outcome
from inferlab.measure.ideal_cache import with_ideal_cache
from inferlab.measure.planning import Workload
from inferlab.measure.reasoning import with_opened_reasoning
from inferlab.measure.verdict.counts import check_counts
from inferlab.measure.verdict.streams import check_streams


def completed_records(
    outcome: Outcome, warmups: Outcome, workload: Workload, handle: Handle, found: Callable[[Finding], None]
) -> list[Record]:
    """The records, each with its request, and without the counts and times that cannot be true."""
    records = []
    for record in outcome.records:
        request, expected = workload.requests[record.index], outcome.summaries[record.index]
        records.append(
            replace(
                record, request=request, output_len=request.output_len, expected_prompt_tokens=expected.tokens
            )
        )
    if workload.preparer.generates:
        records = with_opened_reasoning(records, outcome.summaries)
        records = check_counts(records, workload, handle, found)
    outcome.records = check_streams(records, found) if workload.options.streamed else records
    return with_ideal_cache(outcome, warmups)
