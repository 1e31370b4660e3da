"""Works out which answers began inside reasoning that the chat template had opened, and so show no tag."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from inferlab.contracts.reasoning import CLOSING, closes_unopened
from inferlab.contracts.records import Choice, Record
from inferlab.measure.preparing import Expected


def with_opened_reasoning(records: list[Record], prompts: Mapping[int, Expected]) -> list[Record]:
    """By each prompt where its tokens are known, and otherwise by the load's other answers."""
    witnesses = count_witnesses(choice for record in records for choice in record.choices)

    def settled(record: Record) -> Record:
        opens = prompts[record.index].opens_reasoning
        # A server may have been given another template than the tokenizer's, but one answer does not show it.
        opens = True if witnesses > (opens is False) else opens
        return record if opens is None else as_opened(record, opens)

    return list(map(settled, records))


def count_witnesses(choices: Iterable[Choice]) -> int:
    """How many close reasoning that they never opened; 0 unless most of those that could have done so did."""
    closes = [(closes_unopened(choice.text), choice.finish_reason) for choice in choices]
    witnesses = sum(did for did, _ in closes)
    return witnesses if witnesses > sum(not did and ending != "length" for did, ending in closes) else 0


def as_opened(record: Record, opens: bool) -> Record:
    is_taken_out = 0 < (record.reasoning_tokens or 0) < (record.output_tokens or 0)

    def starts_in_reasoning(choice: Choice) -> bool:
        if not opens or choice.reasoning or choice.item is not None:
            return False
        # An answer that ended by itself with no tag has skipped the reasoning, or the server took it out.
        return bool(CLOSING.search(choice.text)) or (choice.finish_reason == "length" and not is_taken_out)

    return replace(record, choices=[c.with_reasoning(starts_in_reasoning(c)) for c in record.choices])
