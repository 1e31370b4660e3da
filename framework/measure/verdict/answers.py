"""Checks that the server did what each request asked."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from inferlab.contracts.findings import Finding
from inferlab.contracts.options import RequestOptions
from inferlab.contracts.records import Choice, Record
from inferlab.measure.verdict.counts import most_tokens
from inferlab.measure.verdict.evidence import Evidence

EXTENSIONS = ("truncation_strategy", "detokenize", "detokenize_candidates")
# Two tokenizers seldom differ by more than this, nor two templates by more tokens.
LEAST_SHARE_OF_ESTIMATE, TEMPLATE_TOKENS = 0.55, 64
NEARLY_ALL = 0.95  # of the output tokens


def errors(evidence: Evidence) -> Iterator[Finding]:
    records, allowed = evidence.run.records, evidence.workload.load.max_error_share
    if causes := Counter(_kind_of_error(record) for record in records if record.error is not None):
        [(cause, _)] = causes.most_common(1)
        message = f"{causes.total()} of {len(records)} requests failed, most often with: {cause}"
        if evidence.load.engine_lost:
            unsent = len(evidence.workload.requests) - len(records)
            message += f" (the engine stopped answering, so {unsent} were not sent)"
        message += ". requests.jsonl has each error in full"
        tolerable = evidence.completed and not evidence.load.engine_lost
        within = tolerable and causes.total() / len(records) <= allowed
        yield Finding("some_errors" if within else "errors", message)
    if retried := sum(record.retries > 0 for record in records):
        yield Finding(
            "retried",
            f"{retried} of {len(records)} requests were refused at first, and their times count from the "
            "first try. Lower the load to measure without those waits",
        )


def prompt_drift(evidence: Evidence) -> Iterator[Finding]:
    completed, options = evidence.completed, evidence.workload.options
    counted = [record for record in completed if record.prompt_tokens is not None]
    known = [record for record in counted if record.expected_prompt_tokens is not None]

    def drifts(record: Record) -> bool:
        tokens, meant = record.prompt_tokens or 0, record.expected_prompt_tokens or 0
        if evidence.lengths_are_estimates:
            return tokens < LEAST_SHARE_OF_ESTIMATE * meant - TEMPLATE_TOKENS
        return tokens != meant and not _uncut(record, options)

    if drifted := list(filter(drifts, known)):
        yield Finding(
            "prompt_drift",
            f"the server counted other lengths than were meant in {len(drifted)} of {len(known)} prompts: "
            f"{_lengths(drifted)}. Check tokenizer= and client.prompt_as, and that the server cuts no prompt",
        )
    elif evidence.lengths_are_estimates:
        yield Finding(
            "unverified",
            f"the lengths of the prompts are the server's own count ({_lengths(known)}), as it has another "
            f"tokenizer or template than {evidence.workload.preparer.tokenizer.name}",
        )
    if len(known) < len(counted):
        yield Finding(
            "unverified",
            f"the lengths of {len(counted) - len(known)} prompts are the server's own count: "
            "no tokenizer was at hand (set tokenizer=), the server chose where to cut them, or they hold "
            "images or continue a text",
        )


def short_output(evidence: Evidence) -> Iterator[Finding]:
    def tokens(record: Record) -> int:
        return most_tokens(record.choices) if record.output_tokens is None else record.output_tokens

    short = [record for record in evidence.completed if tokens(record) < _tokens_asked(record)]
    workload, options = evidence.workload, evidence.workload.options
    if not short or options.has_catalog:  # an item of a catalog may be short
        return
    protocol_lacks_it = workload.preparer.client.takes_ignore_eos is not None
    if options.ignore_eos and (workload.ignore_eos_is_set or not protocol_lacks_it):
        yield Finding(
            "short_output",
            f"{len(short)} of {len(evidence.completed)} answers were short although ignore_eos was set: "
            f"the first has {'at most ' * (short[0].output_tokens is None)}{tokens(short[0])} tokens of "
            f"{_tokens_asked(short[0])}. For a server that lacks it, set request.ignore_eos=false",
        )
    elif protocol_lacks_it and short[0].request.prefers_ignore_eos:
        if not options.ignore_eos and workload.preparer.takes_ignore_eos(evidence.run.handle):
            return  # the user has turned it off
        came, asked = (sum(map(count, evidence.completed)) for count in (tokens, _tokens_asked))
        yield Finding(
            "short_answers",
            f"{len(short)} of {len(evidence.completed)} answers ended early, as this server has no "
            f"ignore_eos on this route: {came:,} tokens came of the {asked:,} that were asked for. The "
            "metrics are those of the shorter answers, so compare them only with answers of that length",
            "warning" if came < NEARLY_ALL * asked else "note",
        )


def ignored_setting(evidence: Evidence) -> Iterator[Finding]:
    options, completed = evidence.workload.options, evidence.completed
    fields = options.sent_fields()
    beams, extensions = options.beam_width > 1, evidence.run.handle.extensions
    foreign_beams = beams and not extensions
    count_key = "n" if not beams else "beams_returned" if options.beams_returned else "beam_width"
    fewest = 1 if beams and options.has_catalog else options.choices
    signs: dict[str, Callable[[Record], bool]] = {
        f"had fewer choices than request.{count_key}={options.choices}": lambda r: len(r.choices) < fewest,
        f"had more choices than request.beams_returned={options.choices}": lambda r: (
            len(r.choices) > (options.beams_returned or math.inf) and beams
        ),
        "had beams that were all the same": lambda r: foreign_beams and _all_alike(r),
        f"had a prompt not cut to {options.truncate_prompt_tokens} tokens": lambda r: _uncut(r, options),
        "had more tokens than the output length (see client.max_tokens_field)": _too_long,
    }
    for sign, shows in signs.items():
        if count := sum(map(shows, completed)):
            yield Finding("ignored_setting", f"{count} of {len(completed)} answers {sign}")
    for name in EXTENSIONS:
        if fields.get(name) is not None and name not in extensions:
            yield Finding("ignored_setting", f"request.{name} is set, and this server does not list it")
    # A server that scores its choices did run a beam search, and takes a width apart from `n`.
    if foreign_beams and any(choice.score is None for record in completed for choice in record.choices):
        if options.choices < options.beam_width:
            yield Finding(
                "ignored_setting",
                "request.beams_returned is set, and this server neither lists `beam_width` nor scores its "
                f"beams, so its search was probably only {options.choices} wide",
            )
        yield Finding("unverified", "the server does not say whether its choices came from a beam search")


def outside_catalog(evidence: Evidence) -> Iterator[Finding]:
    options, completed = evidence.workload.options, evidence.completed
    if not options.has_catalog:
        return
    key = "request.catalog" if options.catalog else "request.choices_path"
    if outside := [record for record in completed if any(choice.item is None for choice in record.choices)]:
        first = next(choice for choice in outside[0].choices if choice.item is None)
        advice = (
            "It ran into dataset.output_len: either that is too low, or the server ignores the catalog"
            if first.finish_reason == "length"
            else "The server may ignore the catalog"
        )
        yield Finding(
            "outside_catalog",
            f"{len(outside)} of {len(completed)} answers had a choice that is no item of {key}: the first "
            f"is that of id {outside[0].request.id}. {advice}",
        )
    elif options.beam_width > 1 and (
        twice := sum(len({choice.item for choice in r.choices}) < len(r.choices) for r in completed)
    ):
        yield Finding("outside_catalog", f"{twice} of {len(completed)} searches gave an item of {key} twice")


def unanswered_calls(evidence: Evidence) -> Iterator[Finding]:
    if calls := sum(c.finish_reason == "tool_calls" or bool(c.calls) for c in _sent_back(evidence)):
        yield Finding(
            "dataset",
            f"{calls} answers were tool calls that the file has no results for, so later turns hold their "
            "names and arguments as plain text. Set dataset.history=recorded to send the file's answers",
        )


def unanswered_turns(evidence: Evidence) -> Iterator[Finding]:
    has_text = evidence.workload.options.detokenize
    if cut := sum(has_text and c.finish_reason == "length" and not c.answer for c in _sent_back(evidence)):
        yield Finding(
            "dataset",
            f"{cut} turns ended while reasoning, so their sessions went on with no answer to them. Raise "
            "dataset.output_len",
        )


def outgrown(evidence: Evidence) -> Iterator[Finding]:
    if declined := sorted(evidence.load.declined):
        first = evidence.workload.requests[declined[0]]
        yield Finding(
            "outgrown",
            f"{len(declined)} sessions ended at a turn too long for the context of "
            f"{evidence.run.handle.context_len} tokens, the first at turn {first.turn} of id {first.id}. "
            "To go on, set request.truncate_prompt_tokens=-1",
        )


def _kind_of_error(record: Record) -> str:
    """Without the server's words, which may quote the prompt and would go wherever the summary goes."""
    kind = record.error_kind or str(record.error).partition(": ")[0]
    return "".join(filter(str.isprintable, kind))


def _sent_back(evidence: Evidence) -> list[Choice]:
    followed = {prompt.follows for prompt in evidence.prompts.values()}
    return [record.choices[0] for record in evidence.completed if record.index in followed and record.choices]


def _lengths(records: list[Record]) -> str:
    return ", ".join(f"{r.prompt_tokens} for {r.expected_prompt_tokens}" for r in records[:4])


def _uncut(record: Record, options: RequestOptions) -> bool:
    return 0 < (options.truncate_prompt_tokens or 0) < (record.prompt_tokens or 0)


def _too_long(record: Record) -> bool:
    """Some servers do not hold reasoning to the limit."""
    return (record.output_tokens or 0) - (record.reasoning_tokens or 0) > _tokens_asked(record)


def _tokens_asked(record: Record) -> int:
    return record.output_len * max(1, len(record.choices))


def _all_alike(record: Record) -> bool:
    return len(record.choices) > 1 and len({(c.text, tuple(c.token_ids)) for c in record.choices}) == 1
