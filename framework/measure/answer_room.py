"""Gives an answer that is scored all the room there is, where nobody has set its length."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.metrics import MetricPlugin
from inferlab.contracts.protocols import Metric
from inferlab.contracts.reasoning import leaves_reasoning_open
from inferlab.contracts.records import Choice, Record
from inferlab.contracts.requests import Request, Session
from inferlab.contracts.run import Run
from inferlab.contracts.specs import spec_of
from inferlab.measure.point import Point
from inferlab.measure.preparing import Preparer

# Every request names a limit, as /v1/completions would otherwise take 16.
MOST_TOKENS = 32_768  # a model that never ends would otherwise fill a context of a million
MOST_IN_UNKNOWN_CONTEXT = 8192  # hosted models refuse a limit above their own
MOST_FOR_TEXT_ON_A_CPU = 1024  # with no template a model may never end, and a CPU would take hours
MOST_FOR_AN_ITEM = 1025  # of a catalog, with its EOS
TEMPLATE_TOKENS = 256  # kept free where the server's own count of a prompt is not known
BEAM_PAGE_TOKENS = 32  # each beam leaves part of a page of the cache empty
LOOP_SHARE = 3  # an answer is in a loop if its last third only repeats what came before


def is_scored(point: Point) -> bool:
    return any(map(is_judge, point.metrics.values()))


def is_judge(metric: Metric) -> bool:
    with suppress(Exception):  # a plugin that is broken scores nothing, and fails no run
        plugin = spec_of(metric, MetricPlugin)
        return bool(plugin.score_request or plugin.score_corpus)
    return False


def with_room(
    sessions: list[Session], point: Point, preparer: Preparer, handle: Handle | None
) -> list[Session]:
    """Raises each default output length. Afterwards only scored requests have `output_len_is_default`."""
    scored = is_scored(point) and preparer.generates
    is_on_cpu = handle is not None and handle.facts.get("device") == "cpu"
    most = preparer.longest_answer or sys.maxsize

    def widened(session: Session) -> Session:
        turns: list[Request | Session] = []
        for run in _runs(session):
            if isinstance(run, Session):
                turns.append(widened(run))
                continue
            is_open = scored and any(turn.output_len_is_default for turn in run)
            room = _room(run, point, preparer) if is_open else 0
            if room and is_on_cpu and _is_plain_text(run[0], point, preparer):
                room = min(room, MOST_FOR_TEXT_ON_A_CPU)
            turns += (
                replace(turn, output_len=min(max(turn.output_len, room), most), output_len_is_default=scored)
                if turn.output_len_is_default
                else turn
                for turn in run
            )
        return Session(turns)

    return list(map(widened, sessions))


def cut_answers(run: Run) -> Iterator[Finding]:
    """Finds scored answers that were cut off. If the context was full or the model looped, no limit helps."""
    context_len, cut, endless = run.handle.context_len, list[Record](), list[Record]()
    for record in filter(_is_cut, run.completed):
        before = 1 if run.handle.encoder_decoder else record.prompt_tokens or 0  # a decoder's start token
        is_full = context_len and before + _length(record) >= context_len
        (endless if is_full or _loops(record.choices[0]) else cut).append(record)
    if cut:
        yield Finding(
            "cut_answers",
            f"{len(cut)} of {len(run.completed)} answers were cut off at a length that nobody had "
            f"set, so their scores are not the model's: the first, of id {cut[0].request.id}, by "
            f"{_length(cut[0])} tokens. Set dataset.output_len to the most that an answer may take",
        )
    if endless:
        yield Finding(
            "endless_answers",
            f"{len(endless)} of {len(run.completed)} answers filled the model's context or went round in a "
            f"loop, and were scored as they stood: the first is of id {endless[0].request.id}. To spend less "
            "time on them, set dataset.output_len",
        )


def _length(record: Record) -> int:
    return (record.output_tokens or 0) // len(record.choices) or record.output_len


def _loops(choice: Choice) -> bool:
    text = choice.reasoning + choice.text
    return bool(text) and text[-len(text) // LOOP_SHARE :] in text[:-1]


def _is_plain_text(request: Request, point: Point, preparer: Preparer) -> bool:
    prompt = preparer.as_sent(replace(request, options=point.request)).prompt
    return isinstance(prompt, str) and not leaves_reasoning_open(prompt)


def _is_cut(record: Record) -> bool:
    """Looks only at the first choice, as that is the one that is scored."""
    first = next(iter(record.choices), None)
    has_run_out = first is not None and first.finish_reason == "length" and first.item is None
    return has_run_out and record.request.output_len_is_default


def _runs(session: Session) -> list[list[Request] | Session]:
    """Each turn with those that continue it, as they share one context."""
    runs: list[list[Request] | Session] = []
    for turn in session.turns:
        if isinstance(turn, Request) and turn.continues and runs and isinstance(runs[-1], list):
            runs[-1].append(turn)
        else:
            runs.append([turn] if isinstance(turn, Request) else turn)
    return runs


def _room(turns: list[Request], point: Point, preparer: Preparer) -> int:
    """The output length for each of these turns that has none of its own."""
    options, context_len = point.request, preparer.context_len
    ignores_eos = turns[0].prefers_ignore_eos if options.ignore_eos is None else options.ignore_eos
    if ignores_eos and not options.has_catalog:
        return 0  # the answer would only end at the limit
    beams = options.beam_width if not options.has_catalog else 1
    if context_len is None:
        room = MOST_IN_UNKNOWN_CONTEXT // beams
    elif preparer.longest_answer:
        room = preparer.longest_answer
    else:
        # An engine's cache may hold no more than one context, which the beams then share.
        room = context_len // beams - BEAM_PAGE_TOKENS * (beams > 1)
        room -= _prompt_tokens(turns[0], point, preparer) + sum(map(_most_tokens, turns[1:]))
        room -= sum(turn.output_len for turn in turns if not turn.output_len_is_default)
        room //= sum(turn.output_len_is_default for turn in turns)
    return min(room, MOST_FOR_AN_ITEM if options.has_catalog else MOST_TOKENS // beams)


def _prompt_tokens(request: Request, point: Point, preparer: Preparer) -> int:
    """As the server will count them, or more."""
    assert preparer.context_len is not None
    if request.has_images:
        return preparer.context_len // 2 + _most_tokens(request)
    options = replace(point.request, truncate_prompt_tokens=None)
    expected = preparer.expect(preparer.as_sent(replace(request, options=options)))
    if expected.tokens is None:
        tokens = _most_tokens(request)
    else:
        tokens = 2 * expected.tokens + TEMPLATE_TOKENS if expected.is_estimate else expected.tokens
    keep = point.request.truncate_prompt_tokens or 0
    return min(tokens, keep) if keep > 0 else tokens


def _most_tokens(request: Request) -> int:
    return len(str(request.prompt).encode()) + TEMPLATE_TOKENS  # a token is at least a byte
