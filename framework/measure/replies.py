"""What came for each request, with its reasoning told from its answer. Nothing of it is checked yet.

A chat template may open the reasoning itself, and an answer then begins inside it with no tag to show that.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferlab.contracts.reasoning import CLOSING, answer_spans, closes_unopened
from inferlab.contracts.records import Choice, Record, count_hidden
from inferlab.load.plan import Exchange, Outcome
from inferlab.measure.preparing import Expected


@dataclass(frozen=True)
class Reply:
    index: int
    given: Record  # by the client
    choices: list[Choice]  # with their reasoning found, and their times counted from the start of the load
    expected: Expected

    @property
    def hidden_tokens(self) -> int:
        return count_hidden(self.choices, self.given.reasoning_tokens)

    @property
    def chunks(self) -> int:
        return sum(len(choice.chunk_times_s) for choice in self.choices)


def replies_of(load: Outcome) -> list[Reply]:
    """Whether reasoning was open is told by each prompt's tokens, or else by the load's other answers."""
    witnesses = count_witnesses(choice for each in load.exchanges for choice in each.record.choices)

    def reply(exchange: Exchange) -> Reply:
        given, expected = exchange.record, load.summaries[exchange.index]
        # A server may have another template than the tokenizer's, but it takes two answers to show that.
        opens = True if witnesses > (expected.opens_reasoning is False) else expected.opens_reasoning
        return Reply(exchange.index, given, read_choices(given, opens, load.start_s), expected)

    return list(map(reply, load.exchanges))


def count_witnesses(choices: Iterable[Choice]) -> int:
    """How many close reasoning that they never opened; 0 unless most of those that could have done so did."""
    closes = [(closes_unopened(choice.text), choice.finish_reason) for choice in choices]
    witnesses = sum(did for did, _ in closes)
    return witnesses if witnesses > sum(not did and ending != "length" for did, ending in closes) else 0


def read_choices(given: Record, opens: bool | None, start_s: float = 0.0) -> list[Choice]:
    """`opens` says whether the prompt left reasoning open, or is None if that is not known."""
    is_taken_out = 0 < (given.reasoning_tokens or 0) < (given.output_tokens or 0)

    def starts_in_reasoning(choice: Choice) -> bool | None:
        if opens is None:
            return choice.starts_in_reasoning
        if not opens or choice.reasoning or choice.item is not None:
            return False
        # An answer that ended by itself with no tag has skipped the reasoning, or the server took it out.
        return bool(CLOSING.search(choice.text)) or (choice.finish_reason == "length" and not is_taken_out)

    return [
        replace(
            choice,
            chunk_times_s=_counted_from(start_s, choice.chunk_times_s),
            starts_in_reasoning=starts,
            reasoning_chunks=_reasoning_chunks(choice, starts),
        )
        for choice, starts in zip(given.choices, map(starts_in_reasoning, given.choices), strict=True)
    ]


def _counted_from(start_s: float, times_s: Sequence[float]) -> Sequence[float]:
    """An array stays one, as a list of millions of times takes four times the memory."""
    if isinstance(times_s, array):
        return array("d", (np.asarray(times_s) - start_s).tobytes())
    return [time_s - start_s for time_s in times_s]


def _reasoning_chunks(choice: Choice, starts_in_reasoning: bool | None) -> int:
    """How many chunks came before the answer proper. If the text cannot tell, the client's count stands."""
    text, spans = choice.text, answer_spans(choice.text, starts_in_reasoning)
    if not choice.reasoning and spans == [(0, len(text))]:
        return choice.reasoning_chunks
    firsts = (end - len(said) for start, end in spans if (said := text[start:end].lstrip()))
    if (first := next(firsts, None)) is None:
        return len(choice.chunk_times_s)
    # Where reasoning is in a field of its own, its chunks add no text.
    return bisect_right(choice.chunk_ends, first) if choice.chunk_ends else choice.reasoning_chunks
