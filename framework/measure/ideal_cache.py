"""Works out what a prefix cache without bounds would have held of each prompt."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferlab.contracts.records import Record
from inferlab.load.plan import Outcome
from inferlab.measure.preparing import BLOCK_TOKENS, Blocks, Expected


def shared_blocks(load: Outcome, warmups: list[Expected]) -> dict[int, int]:
    """For each prompt whose tokens are known, by its index: how many blocks it shares with earlier ones."""
    in_order = [each.index for each in sorted(load.exchanges, key=lambda each: each.sent_s)]
    known = {index: blocks for index in in_order if (blocks := load.summaries[index].blocks) is not None}
    earlier = [each.blocks for each in warmups if each.blocks is not None]
    prompts, depth = [*earlier, *known.values()], 1
    # A block's hash covers all before it. So past a depth at which all prompts differ, none is compared.
    while len(hashes := [each[depth - 1] for each in prompts if len(each) >= depth]) > len(set(hashes)):
        depth *= 4
    return dict(zip(known, _reusable_blocks([each[:depth] for each in prompts])[len(earlier) :], strict=True))


def ideal_cached_tokens(
    expected: Expected, counted: int | None, blocks: int | None, earlier: Mapping[int, Record]
) -> int | None:
    """`counted` is the prompt's length by the server, and `blocks` how many it shares."""
    if blocks is None or expected.tokens is None:
        return None
    length = counted or expected.tokens
    shared = blocks * BLOCK_TOKENS * length // max(1, expected.tokens)  # in the server's own tokens
    # The prompt's last token is always computed, for its logits.
    return max(0, min(max(shared, kept_history(expected, earlier)), length - 1))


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


def _reusable_blocks(prompts: Sequence[Blocks]) -> list[int]:
    """For each prompt, in the order sent: how many of its blocks a cache without bounds would have held."""
    blocks = np.concatenate([np.empty(0, np.uint32), *prompts])
    is_seen = np.ones(len(blocks), bool)
    is_seen[np.unique(blocks, return_index=True)[1]] = False
    ends = np.cumsum([len(prompt) for prompt in prompts])
    return [int(each.sum()) for each in np.split(is_seen, ends[:-1])][: len(prompts)]
