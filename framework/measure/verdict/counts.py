"""Holds the server's counts of tokens against the chunks and text that came, before any metric sees them."""

from collections.abc import Callable
from dataclasses import replace

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Choice, Record
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.planning import Workload

SPARE_TOKENS = 2  # of a choice: an end token, or a stop string, is counted and not sent
FAR_OFF = 1.5  # a text seldom encodes to this many times more or fewer tokens than it was made of


def check_counts(
    records: list[Record], workload: Workload, handle: Handle, found: Callable[[Finding], None]
) -> list[Record]:
    """The records, with each count that is missing or cannot be true counted anew, or else left out."""
    preparer, options = workload.preparer, workload.options
    tokenizer = preparer.tokenizer if preparer.counts_text or preparer.tokenizer.on_disk else None
    completed = [record for record in records if record.error is None]
    how = "were counted by the tokenizer" if tokenizer else "could not be counted unless each had a chunk"
    how += "" if tokenizer else ". Set tokenizer= to count them"

    missing = {r.index for r in completed if not r.prompt_tokens or _lacks_output_count(r)}
    if missing:
        found(
            Finding(
                "unverified",
                f"the server's usage was missing or zero in {len(missing)} of {len(completed)} answers, so "
                f"lengths and truncation were not checked, and tokens {how}",
            )
        )
    # Special tokens have no text. A stream still shows them, but a whole answer may hold any number.
    may_hide = bool(options.ignore_eos) and not options.streamed
    examined = [r for r in completed if options.detokenize or all(c.token_ids for c in r.choices)]
    witness = tokenizer if preparer.is_servers_own else None  # another may make thrice the tokens of a text
    wrong = [r for r in examined if not _lacks_output_count(r) and _cannot_be_true(r, witness)]
    if wrong:
        first = wrong[0]
        chunks = sum(len(choice.chunk_times_s) for choice in first.choices)
        outcome = "That is true only if they were special tokens" if may_hide else f"Their tokens {how}"
        found(
            Finding(
                "usage_mismatch",
                f"the server's usage does not fit what came in {len(wrong)} of {len(completed)} answers: the "
                f"first claims {first.output_tokens} tokens for {sum(len(_text(c)) for c in first.choices)} "
                f"characters in {chunks or 1} chunks. {outcome}",
            )
        )
    untrue = set() if may_hide else {record.index for record in wrong}

    def checked(record: Record) -> Record:
        if record.index in missing and not record.prompt_tokens:
            record = replace(record, prompt_tokens=record.expected_prompt_tokens)
        if record.index in untrue or (record.index in missing and _lacks_output_count(record)):
            record = replace(record, output_tokens=_count_anew(record, tokenizer))
        return record

    return list(map(checked, records))


def most_tokens(record: Record) -> int:
    """The most that can have come, with no tokenizer: a token is a byte at least, or an empty chunk."""
    return sum(
        len(choice.token_ids) or len(_text(choice).encode(errors="replace")) + len(choice.chunk_times_s)
        for choice in record.choices
    )


def _lacks_output_count(record: Record) -> bool:
    return record.output_tokens is None or (record.output_tokens <= 0 < most_tokens(record))


def _cannot_be_true(record: Record, tokenizer: Tokenizer | None) -> bool:
    claimed = (record.output_tokens or 0) - record.hidden_tokens
    chunks = sum(len(choice.chunk_times_s) for choice in record.choices)
    spare = SPARE_TOKENS * len(record.choices)
    if chunks and abs(claimed - chunks) <= spare:
        return False
    if any(choice.calls or choice.finish_reason == "tool_calls" for choice in record.choices):
        return False  # the markup of a call is counted and not sent
    if tokenizer or all(choice.token_ids for choice in record.choices):
        encoded = sum(_encoded(choice, tokenizer) for choice in record.choices)
        # A token that is only a part of a character comes as U+FFFD, which may encode to three.
        fewest = encoded - 2 * sum(c.text.count("\ufffd") for c in record.choices if not c.token_ids)
        least, most = min(fewest, chunks or fewest), FAR_OFF * max(encoded, chunks)
    else:
        # A chunk is a token at least, unless a gateway deals the text out letter by letter.
        letters = sum(len(_text(choice)) for choice in record.choices)
        least, most = min(chunks, letters // 2), most_tokens(record)
    return not least / FAR_OFF - spare <= claimed <= most + spare


def _count_anew(record: Record, tokenizer: Tokenizer | None) -> int | None:
    total = record.hidden_tokens
    for choice in record.choices:
        chunks, is_full = len(choice.chunk_times_s), choice.finish_reason == "length"
        if not (tokenizer or choice.token_ids or (is_full and chunks == record.output_len)):
            return None
        encoded = _encoded(choice, tokenizer)
        tokens = max(encoded, chunks)
        # Encoding a text again gives only about as many tokens. A full answer's are known.
        is_near = encoded != chunks and record.output_len / FAR_OFF < tokens < record.output_len * FAR_OFF
        total += record.output_len if is_full and is_near and not choice.token_ids else tokens
    return total


def _encoded(choice: Choice, tokenizer: Tokenizer | None) -> int:
    if choice.token_ids or tokenizer is None:
        return len(choice.token_ids)
    return len(tokenizer.encode(_text(choice), add_special_tokens=False))


def _text(choice: Choice) -> str:
    return choice.reasoning + choice.text
