"""Works out what a prefix cache without bounds would have held of each prompt."""

from collections.abc import Mapping
from dataclasses import replace

from inferlab.contracts.records import Record
from inferlab.load.plan import Outcome
from inferlab.measure.preparing import Expected
from inferlab.measure.sharing import BLOCK_TOKENS, reusable_blocks


def with_ideal_cache(load: Outcome, warmups: Outcome) -> list[Record]:
    """The load's records, with `ideal_cached_tokens` where the prompt's tokens are known."""
    by_index = {record.index: record for record in load.records}
    known = {index: blocks for index, each in load.summaries.items() if (blocks := each.blocks) is not None}
    in_order = sorted(known, key=lambda index: by_index[index].sent_s)
    earlier = [each.blocks for each in warmups.summaries.values() if each.blocks is not None]
    counts = reusable_blocks([*earlier, *(known[index] for index in in_order)])[len(earlier) :]
    for index, blocks in zip(in_order, counts, strict=True):
        record, expected = by_index[index], load.summaries[index]
        length = record.prompt_tokens or expected.tokens
        shared = blocks * BLOCK_TOKENS * length // max(1, expected.tokens)  # in the server's own tokens
        # The prompt's last token is always computed, for its logits.
        ideal = min(max(shared, kept_history(expected, by_index)), length - 1)
        by_index[index] = replace(record, ideal_cached_tokens=max(0, ideal))
    return list(by_index.values())


def kept_history(expected: Expected, records: Mapping[int, Record]) -> int:
    """How much of the turn before, with its answer, a prompt repeats token for token. In whole blocks."""
    if expected.follows is None or expected.is_rewritten:
        return 0
    before = records[expected.follows]
    if expected.tokens is None and before.request.options.truncate_prompt_tokens:
        return 0  # a cut may have moved all of it
    has_reasoned = before.reasoning_tokens or any(c.reasoning or c.answer != c.text for c in before.choices)
    # Reasoning is not sent back, so what followed it has moved. An answer's last token was never read.
    tokens = (before.prompt_tokens or 0) + (0 if has_reasoned else max(0, before.answer_tokens - 1))
    return tokens // BLOCK_TOKENS * BLOCK_TOKENS
