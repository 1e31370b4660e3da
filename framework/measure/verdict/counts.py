"""Holds the server's counts of tokens against the chunks and text that came, before any metric sees them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Choice
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.planning import Workload
from inferlab.measure.replies import Reply

SPARE_TOKENS = 2  # of a choice: an EOS or a stop string is counted and not sent
LONGEST_STEP = 65  # tokens of one speculative step: the longest usual draft, and the model's own
FAR_OFF = 1.5  # a text seldom encodes to this many times more or fewer tokens than it was made of


class Counts(NamedTuple):
    prompt_tokens: int | None
    output_tokens: int | None


def check_counts(
    replies: list[Reply], workload: Workload, found: Callable[[Finding], None]
) -> dict[int, Counts]:
    """By index. A count that is missing or cannot be true is counted anew, or else left out."""
    counts = counts_given(replies)
    preparer, options = workload.preparer, workload.options
    if not preparer.generates:
        return counts
    tokenizer = preparer.tokenizer if preparer.counts_text or preparer.tokenizer.on_disk else None
    completed = [reply for reply in replies if reply.given.error is None]
    how = "were counted by the tokenizer" if tokenizer else "could not be counted unless each had a chunk"
    how += "" if tokenizer else ". Set tokenizer= to count them"

    if missing := sum(not r.given.prompt_tokens or _lacks_output_count(r) for r in completed):
        message = (
            f"the server's usage was missing or zero in {missing} of {len(completed)} answers, so lengths "
            f"and truncation were not checked, and tokens {how}"
        )
        found(Finding("unverified", message))
    # Special tokens have no text. A stream still shows them, but a whole answer may hold any number.
    may_hide = bool(options.ignore_eos) and not options.streamed
    examined = [r for r in completed if options.detokenize or all(c.token_ids for c in r.choices)]
    witness = tokenizer if preparer.is_servers_own else None  # another may make thrice the tokens of a text
    wrong = [r for r in examined if not _lacks_output_count(r) and _cannot_be_true(r, witness)]
    if workload.speculates:
        wrong = [r for r in wrong if not _ran_to_its_length(r, workload.requests[r.index].output_len)]
    if wrong:
        first, letters = wrong[0], sum(len(_text(choice)) for choice in wrong[0].choices)
        outcome = "That is true only if they were special tokens" if may_hide else f"Their tokens {how}"
        message = (
            f"the server's usage does not fit what came in {len(wrong)} of {len(completed)} answers: the "
            f"first claims {first.given.output_tokens} tokens for {letters} characters in "
            f"{first.chunks or 1} chunks. {outcome}"
        )
        found(Finding("usage_mismatch", message))
    untrue = set() if may_hide else {reply.index for reply in wrong}
    for reply in completed:
        prompt_tokens, output_tokens = counts[reply.index]
        if reply.index in untrue or _lacks_output_count(reply):
            output_tokens = _count_anew(reply, workload.requests[reply.index].output_len, tokenizer)
        expected = None if preparer.ids_as_text else reply.expected.tokens  # a count of words is no figure
        counts[reply.index] = Counts(prompt_tokens or expected, output_tokens)
    return counts


def counts_given(replies: list[Reply]) -> dict[int, Counts]:
    return {reply.index: Counts(reply.given.prompt_tokens, reply.given.output_tokens) for reply in replies}


def most_tokens(choices: Sequence[Choice]) -> int:
    """The most that can have come, with no tokenizer: a token is a byte at least, or an empty chunk."""
    return sum(
        len(c.token_ids) or len(_text(c).encode(errors="replace")) + len(c.chunk_times_s) for c in choices
    )


def _lacks_output_count(reply: Reply) -> bool:
    return (tokens := reply.given.output_tokens) is None or tokens <= 0 < most_tokens(reply.choices)


def _cannot_be_true(reply: Reply, tokenizer: Tokenizer | None) -> bool:
    claimed, chunks = (reply.given.output_tokens or 0) - reply.hidden_tokens, reply.chunks
    spare = SPARE_TOKENS * len(reply.choices)
    if chunks and abs(claimed - chunks) <= spare:
        return False
    if any(choice.calls or choice.finish_reason == "tool_calls" for choice in reply.choices):
        return False  # the markup of a call is counted and not sent
    if any(choice.hides_reasoning for choice in reply.choices):
        return False  # a summary of reasoning is sent and not counted
    if tokenizer or all(choice.token_ids for choice in reply.choices):
        encoded = sum(_encoded(choice, tokenizer) for choice in reply.choices)
        # A token that is only a part of a character comes as U+FFFD, which may encode to three.
        fewest = encoded - 2 * sum(c.text.count("\ufffd") for c in reply.choices if not c.token_ids)
        least, most = min(fewest, chunks or fewest), FAR_OFF * max(encoded, chunks)
    else:
        # A chunk is a token at least, unless a gateway deals the text out letter by letter.
        letters = sum(len(_text(choice)) for choice in reply.choices)
        least, most = min(chunks, letters // 2), most_tokens(reply.choices)
    return not least / FAR_OFF - spare <= claimed <= most + spare


def _ran_to_its_length(reply: Reply, output_len: int) -> bool:
    """Where a chunk is a whole step, neither chunks nor text show special tokens, or runs of white space."""
    asked = output_len * len(reply.choices)
    is_full = reply.given.output_tokens == asked and all(c.finish_reason == "length" for c in reply.choices)
    return is_full and reply.chunks <= asked <= LONGEST_STEP * reply.chunks


def _count_anew(reply: Reply, output_len: int, tokenizer: Tokenizer | None) -> int | None:
    total = reply.hidden_tokens
    for choice in reply.choices:
        chunks, is_full = len(choice.chunk_times_s), choice.finish_reason == "length"
        if not (tokenizer or choice.token_ids or (is_full and chunks == output_len)):
            return None
        encoded = _encoded(choice, tokenizer)
        tokens = max(encoded, chunks)
        # Encoding a text again gives only about as many tokens. A full answer's are known.
        is_near = encoded != chunks and output_len / FAR_OFF < tokens < output_len * FAR_OFF
        total += output_len if is_full and is_near and not choice.token_ids else tokens
    return total


def _encoded(choice: Choice, tokenizer: Tokenizer | None) -> int:
    if choice.token_ids or tokenizer is None:
        return len(choice.token_ids)
    return len(tokenizer.encode(_text(choice), add_special_tokens=False))


def _text(choice: Choice) -> str:
    return choice.reasoning + choice.text
