"""Says whether a measurement can be trusted, and if not, why."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from inferlab.load import Outcome
from inferlab.options import RequestOptions
from inferlab.records import Handle, Record
from inferlab.sharing import BLOCK_TOKENS, shared_blocks

EXTENSIONS = ("truncation_strategy", "detokenize", "detokenize_candidates")
LAG_FLOOR_S = 0.020
LAG_SHARE = 0.1
NOTE_CODES = ("few_samples", "unverified")


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True)
class Verdict:
    valid: bool
    reasons: list[Finding]  # why it is invalid
    notes: list[Finding]


@dataclass(frozen=True)
class Evidence:
    """What a verdict is drawn from."""

    load: Outcome
    warmups: Outcome
    planned: int
    options: RequestOptions
    handle: Handle
    metric_names: Iterable[str]

    @property
    def completed(self) -> list[Record]:
        return [record for record in self.load.records if record.error is None]


def judge(evidence: Evidence, notes: Iterable[Finding]) -> Verdict:
    checks = [_errors]
    if evidence.completed:
        checks += [_prompt_drift, _short_output, _ignored_setting, _client_lag, _cache, _few_samples]
    findings = [finding for check in checks for finding in check(evidence)]
    reasons = [finding for finding in findings if finding.code not in NOTE_CODES]
    return Verdict(not reasons, reasons, [*(f for f in findings if f.code in NOTE_CODES), *notes])


def _errors(evidence: Evidence) -> Iterator[Finding]:
    records = evidence.load.records
    if causes := Counter(record.error for record in records if record.error is not None):
        [(cause, _)] = causes.most_common(1)
        message = f"{causes.total()} of {len(records)} requests failed, most often with: {cause}"
        if evidence.load.engine_lost:
            message += f" (the engine stopped answering, so {evidence.planned - len(records)} were not sent)"
        yield Finding("errors", message)


def _prompt_drift(evidence: Evidence) -> Iterator[Finding]:
    completed = evidence.completed
    counted = [record for record in completed if record.prompt_tokens is not None]
    known = [record for record in counted if record.expected_prompt_tokens is not None]
    drifted = [
        record
        for record in known
        if record.prompt_tokens != record.expected_prompt_tokens and not _uncut(record, evidence.options)
    ]
    if drifted:
        examples = ", ".join(f"{r.prompt_tokens} for {r.expected_prompt_tokens}" for r in drifted[:4])
        yield Finding(
            "prompt_drift",
            f"the server counted other lengths than were meant in {len(drifted)} of {len(known)} prompts: "
            f"{examples}",
        )
    if len(counted) < len(completed):
        yield Finding("unverified", "the server sent no usage, so lengths and truncation were not checked")
    elif len(known) < len(completed):
        yield Finding(
            "unverified",
            f"the lengths of {len(completed) - len(known)} prompts are the server's own count: "
            "no tokenizer was at hand (set tokenizer=), or the server chose where to cut them",
        )


def _short_output(evidence: Evidence) -> Iterator[Finding]:
    short = [
        record
        for record in evidence.completed
        if record.output_tokens is not None and record.output_tokens < _tokens_asked(record)
    ]
    if short and evidence.options.ignore_eos:
        yield Finding(
            "short_output",
            f"{len(short)} of {len(evidence.completed)} answers were short although ignore_eos was set: "
            f"the first has {short[0].output_tokens} tokens of {_tokens_asked(short[0])}",
        )


def _ignored_setting(evidence: Evidence) -> Iterator[Finding]:
    options, completed = evidence.options, evidence.completed
    fields = options.sent_fields()
    foreign_beams = options.beam_width > 1 and not evidence.handle.extensions
    asked = f"beam_width={options.beam_width}" if options.beam_width > 1 else f"n={options.n}"
    signs: dict[str, Callable[[Record], bool]] = {
        f"had fewer choices than request.{asked}": lambda r: len(r.choices) < options.choices,
        "had beams that were all the same": lambda r: foreign_beams and _all_alike(r),
        f"had a prompt not cut to {options.truncate_prompt_tokens} tokens": lambda r: _uncut(r, options),
        "had more tokens than the output length": lambda r: (r.output_tokens or 0) > _tokens_asked(r),
    }
    for sign, shows in signs.items():
        if count := sum(map(shows, completed)):
            yield Finding("ignored_setting", f"{count} of {len(completed)} answers {sign}")
    for name in EXTENSIONS:
        if name in fields and name not in evidence.handle.extensions:
            yield Finding("ignored_setting", f"request.{name} is set, and this server does not list it")
    if foreign_beams:
        yield Finding("unverified", "the server does not say whether its choices came from a beam search")
    if options.streamed and all(record.first_token_s is None for record in completed):
        yield Finding("unverified", "no chunk with a token was streamed, so there is no ttft, itl or tpot")


def _client_lag(evidence: Evidence) -> Iterator[Finding]:
    load = evidence.load
    typical_s = np.median([(r.first_token_s or r.finished_s) - r.sent_s for r in evidence.completed])
    delays = {"requests were sent": load.late_s, "the client's event loop ran": load.loop_lag_s or [0.0]}
    delay_s, what = max((np.percentile(samples, 99), what) for what, samples in delays.items())
    if delay_s > max(LAG_FLOOR_S, LAG_SHARE * typical_s):
        yield Finding(
            "client_lag",
            f"{what} {delay_s * 1000:.0f} ms late at the 99th percentile, against a median latency of "
            f"{typical_s * 1000:.0f} ms. Set more load.workers, or give the client cores of its own",
        )


def _cache(evidence: Evidence) -> Iterator[Finding]:
    cached = [record.cached_tokens or 0 for record in evidence.completed]
    reused = sum(tokens // BLOCK_TOKENS for tokens in cached)
    if not reused:
        return
    prompts = [blocks for blocks in evidence.load.blocks if blocks is not None]
    if len(prompts) < len(evidence.load.blocks):
        yield Finding("unverified", "cached tokens were not checked, as the prompts' tokens are not known")
        return
    shared = shared_blocks(prompts, [blocks for blocks in evidence.warmups.blocks if blocks is not None])
    if reused > shared:
        yield Finding(
            "cache_contamination",
            f"the server reused {sum(cached)} prompt tokens, but the prompts share only about "
            f"{shared * BLOCK_TOKENS}: its cache held earlier traffic. Restart it, or use other prompts",
        )


def _few_samples(evidence: Evidence) -> Iterator[Finding]:
    shown = {match[1] for name in evidence.metric_names if (match := re.match(r"p(\d\d?(?:\.\d+)?)_", name))}
    count = len(evidence.completed)
    needs = {percent: round(100 / (100 - float(percent))) for percent in sorted(shown, key=float)}
    if thin := [f"p{percent} needs {needed}" for percent, needed in needs.items() if count < needed]:
        yield Finding("few_samples", f"{count} requests are too few for a percentile: {', '.join(thin)}")


def _uncut(record: Record, options: RequestOptions) -> bool:
    return 0 < (options.truncate_prompt_tokens or 0) < (record.prompt_tokens or 0)


def _tokens_asked(record: Record) -> int:
    return record.output_len * max(1, len(record.choices))


def _all_alike(record: Record) -> bool:
    return len(record.choices) > 1 and len({(c.text, tuple(c.token_ids)) for c in record.choices}) == 1
