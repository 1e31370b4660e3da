"""Works out what a prefix cache without bounds would have held of each prompt."""

from collections.abc import Mapping

from inferlab.contracts.records import Record
from inferlab.load.plan import Outcome
from inferlab.measure.preparing import BLOCK_TOKENS, Blocks, Expected
from inferlab.simulation.prefix_cache import PrefixCache


def shared_blocks(load: Outcome, warmups: list[Expected]) -> dict[int, int]:
    """For each prompt whose tokens are known, by its index: how many blocks it shares with earlier ones."""
    cache = PrefixCache()

    def add(blocks: Blocks) -> int:
        node, known = cache.hold_known(blocks)
        cache.extend(node, blocks[known:])
        return known

    for each in warmups:
        if each.blocks is not None:
            add(each.blocks)
    in_order = [each.index for each in sorted(load.exchanges, key=lambda each: each.sent_s)]
    return {index: add(blocks) for index in in_order if (blocks := load.summaries[index].blocks) is not None}


def repeated_prompts(load: Outcome, warmups: list[Expected]) -> set[int]:
    """The indices of the prompts that equal an earlier one, which is all that an encoder can reuse."""

    def key(prompt: Expected) -> object:
        return prompt.fingerprint if prompt.checksum is None else (prompt.tokens, prompt.checksum)

    seen, repeated = set(map(key, warmups)), set()
    for exchange in sorted(load.exchanges, key=lambda each: each.sent_s):
        if (prompt := key(load.summaries[exchange.index])) in seen:
            repeated.add(exchange.index)
        seen.add(prompt)
    return repeated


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
