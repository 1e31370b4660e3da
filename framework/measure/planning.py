"""The first stage: turns a point into sessions and their times, and refuses what could not be measured."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import DEFAULT_CONCURRENCY, LoadOptions, RequestOptions
from inferlab.contracts.requests import DatasetContext, Request, Session
from inferlab.contracts.tokenizer import Tokenizer, TokenizerMissing, load_tokenizer
from inferlab.load.arrivals import random_arrivals_s
from inferlab.load.plan import Plan
from inferlab.measure.answer_room import with_room
from inferlab.measure.point import Point
from inferlab.measure.preparing import Preparer
from inferlab.measure.stand_in import PLANNED_IN_WORDS, StandInTokenizer, has_stand_in_ids
from inferlab.measure.tokenizing import for_simulation
from inferlab.measure.turns import ScriptedSession

DRY_RUN_SESSIONS = 32  # a synthetic dataset has checked its input before it yields its first


@dataclass(frozen=True)
class Workload:
    """The sessions in the order in which they begin, with every `auto` of the options decided."""

    sessions: list[Session]
    due_s: list[float] | None  # None: each begins when a slot comes free
    load: LoadOptions
    preparer: Preparer
    cap_is_set: bool = False  # by the user, rather than by default
    ignore_eos_is_set: bool = False  # likewise
    speculates: bool = False  # whether its server does

    @cached_property
    def requests(self) -> list[Request]:
        """By the index of their records."""
        return [request for session in self.sessions for request in session.requests()]

    @property
    def has_turns(self) -> bool:
        return len(self.requests) > len(self.sessions)

    @property
    def unit(self) -> str:
        """What the load's rate and concurrency count."""
        return "sessions" if self.has_turns else "requests"

    @property
    def options(self) -> RequestOptions:
        return self.requests[0].options

    @property
    def cap(self) -> int | None:
        return self.load.concurrency if isinstance(self.load.concurrency, int) else None

    def plan(self) -> Plan:
        """The same, in the form that the load generator takes."""
        origin_s = self.requests[0].arrival_s if self.load.self_timed else None
        firsts = (index for index, request in enumerate(self.requests) if request.turn == 0)
        sessions = [
            ScriptedSession(session, first, origin_s, self.preparer)
            for session, first in zip(self.sessions, firsts, strict=True)
        ]
        return Plan(self.preparer.client, sessions, self.due_s, self.cap, self.load)


def build_workload(
    point: Point,
    handle: Handle | None,
    size: int | None = None,
    salt: int = 0,
    note: Callable[[str], None] = lambda message: None,
    announce: Callable[[str], None] = lambda message: None,
    cached: Set[tuple[int, int]] = frozenset(),
    tokenizer: Tokenizer | None = None,
) -> Workload:
    """`size` is the sessions of a trial, or of a dataset that sizes itself. A trial avoids `cached` prompts.

    A dry run has no `handle`, and may bring its own `tokenizer`.
    """
    if handle and (decided := point.with_model_width(handle.beam_width)).request != point.request:
        point = decided
        announce(f"request.beam_width is unset, so it is the model's own, {handle.beam_width}")
    tokenizer = tokenizer or _tokenizer_for(point, handle)
    context = DatasetContext(point.seed, tokenizer, salt=salt, note=note, announce=announce)
    try:
        workload = _workload(point, handle, size, cached, context)
    except TokenizerMissing as missing:
        if handle is None or not tokenizer.is_optional:
            raise
        stand_in = StandInTokenizer()
        workload = _workload(point, handle, size, cached, replace(context, tokenizer=stand_in))
        of_each_form = {type(request.prompt): request for request in workload.requests}.values()
        sent = (workload.preparer.as_sent(each).prompt for each in of_each_form)
        if not handle.simulation and any(map(has_stand_in_ids, sent)):
            raise  # the client insists on ids
        planned = f"{PLANNED_IN_WORDS}, and " if stand_in.was_used else ""
        note(f"{planned}the lengths of the prompts are the server's own count, because {missing}")
    if handle and isinstance(tokenizer, StandInTokenizer):
        note("prompts were counted in words, as neither the profile nor tokenizer= names a tokenizer")
    return workload


def _tokenizer_for(point: Point, handle: Handle | None) -> Tokenizer:
    if point.tokenizer:
        return load_tokenizer(point.tokenizer, Path.cwd(), is_optional=False)
    if handle is None:
        return StandInTokenizer()
    if handle.simulation:
        name = handle.simulation.tokenizer
        return load_tokenizer(name, Path.cwd(), is_optional=True) if name else StandInTokenizer()
    # Nobody has the tokenizer of a hosted model, so a server that runs elsewhere is measured without it.
    return load_tokenizer(handle.model, Path.cwd(), is_optional=handle.pid is None)


def _workload(
    point: Point,
    handle: Handle | None,
    size: int | None,
    cached: Set[tuple[int, int]],
    context: DatasetContext,
) -> Workload:
    preparer, is_trial = _preparer(point, handle, context.tokenizer), bool(point.question.limits)
    sessions = with_room(_read_sessions(point, handle, size, preparer, context), point, preparer, handle)
    if combine := point.client_spec.combine:
        sessions = _combined(sessions, combine)
    options = _decided_options(point, sessions, preparer.takes_ignore_eos(handle))
    if is_trial:
        fresh = (s for s in sessions if not cached or _fingerprint(s, preparer, options) not in cached)
        sessions = list(itertools.islice(fresh, size)) or sessions[:size]

    load = _decided_load(point.load, sessions, is_trial)
    if simulation := handle and handle.simulation:
        load = replace(load, workers=1)  # in virtual time no client falls behind
    if load.think_time_s and all(len(session.turns) == 1 for session in sessions):
        context.note("load.think_time_s had no effect, as no session has a second turn")
    if load.self_timed:
        sessions.sort(key=lambda session: _first(session).arrival_s or 0.0)
    think_times_s = _think_times_s(load, point.seed)
    sessions = [_numbered(s, n, itertools.count(), options, think_times_s) for n, s in enumerate(sessions)]
    preparer.expect(preparer.as_sent(_first(sessions[0])))  # a client that cannot send these says so now
    due_s = _due_s(sessions, load, point.seed, is_trial)
    return Workload(
        sessions,
        due_s,
        load,
        for_simulation(preparer, sessions, simulation) if simulation else preparer.for_load(handle, sessions),
        cap_is_set=point.load.concurrency != "auto",
        ignore_eos_is_set=point.request.ignore_eos is not None,
        speculates=handle is not None and handle.speculates,
    )


def _preparer(point: Point, handle: Handle | None, tokenizer: Tokenizer) -> Preparer:
    client = point.client_spec
    if handle is None:
        preparer = Preparer(client, tokenizer, bool(point.tokenizer), is_servers_own=False, context_len=None)
    elif handle.simulation:
        in_words = isinstance(tokenizer, StandInTokenizer)
        preparer = Preparer(
            client,
            tokenizer,
            counts_text=not in_words,
            is_servers_own=not in_words,
            context_len=handle.context_len,
            tokens_per_word=handle.simulation.tokens_per_word if in_words else 1.0,
        )
    else:
        # One that the user names is trusted for open weights, and where no chat template comes into it.
        is_trusted = bool(point.tokenizer) and (handle.has_open_weights or not client.generates)
        preparer = Preparer(
            client,
            tokenizer,
            counts_text=bool(point.tokenizer) or tokenizer.on_disk,
            is_servers_own=is_trusted or tokenizer.name == handle.model,
            context_len=handle.context_len,
            ids_as_text=client.generates and isinstance(tokenizer, StandInTokenizer),
            keeps_tokens=bool(point.auditors),
            encoder_decoder=handle.encoder_decoder,
        )
    if point.request.choices_path and client.generates:
        preparer.as_sent(Request("a", 1, options=point.request))  # the client reads the file, or refuses it
    if preparer.counts_text:
        tokenizer.encode("")  # one that cannot be loaded shows now, and not after the load
    return preparer.with_template_counted(point.request)


def _read_sessions(
    point: Point, handle: Handle | None, size: int | None, preparer: Preparer, context: DatasetContext
) -> list[Session]:
    """The dataset's sessions, if the engine can take them."""
    context = replace(
        context,
        excess=lambda request: preparer.excess(replace(request, options=point.request)),
        encoder_decoder=preparer.encoder_decoder,
    )
    if handle and handle.extensions and preparer.is_servers_own:  # our own engine takes no other template
        context = replace(context, is_servers_template=True)
    if preparer.context_len is not None and point.request.truncate_prompt_tokens is None:
        context = replace(context, context_len=preparer.context_len - preparer.template_tokens)
    given = (point.dataset_of(size) if size else point.dataset).requests(context)
    is_sample = handle is None and point.dataset_spec.synthetic and not point.tokenizer
    sessions = _as_sessions(itertools.islice(given, DRY_RUN_SESSIONS if is_sample else None))
    if not sessions:
        raise ConfigError("the dataset holds no request to send")
    if handle and handle.image_refusal and any(r.has_images for each in sessions for r in each.requests()):
        raise ConfigError(handle.image_refusal)
    if preparer.context_len is not None:
        _check_lengths(list(map(_first, sessions)), point, preparer.context_len, context)
    if (longest := preparer.longest_answer) is not None:
        _check_answers([request for session in sessions for request in session.requests()], longest)
    return sessions


def _check_lengths(requests: list[Request], point: Point, limit: int, context: DatasetContext) -> None:
    """Checks first turns. A later one that is too long only ends its session."""
    if (keep := point.request.truncate_prompt_tokens or 0) > limit:
        raise ConfigError(
            f"request.truncate_prompt_tokens is {keep}, past the model's context of {limit} tokens"
        )
    if too_long := [(index, tokens) for index, tokens in enumerate(map(context.excess, requests)) if tokens]:
        index, tokens = too_long[0]
        output_len = requests[index].output_len * point.client_spec.generates
        lengths = f"{limit + tokens - output_len} and an output of {output_len}"
        raise ConfigError(
            f"{len(too_long)} of {len(requests)} requests do not fit the model's context of {limit} tokens. "
            f"The first is request {index}, with a prompt of "
            f"{limit + tokens if context.encoder_decoder else lengths}. Shorten them, or set "
            "request.truncate_prompt_tokens."
        )


def _check_answers(requests: list[Request], longest: int) -> None:
    """A default length is lowered to what fits, so only one that was set is refused."""
    if too_long := [
        each for each in requests if each.output_len > longest and not each.output_len_is_default
    ]:
        raise ConfigError(
            f"{len(too_long)} of {len(requests)} requests ask for a longer answer than the model's {longest} "
            f"tokens, the first for {too_long[0].output_len}. Set dataset.output_len to {longest} or less."
        )


def _as_sessions(given: Iterable[Request | Session]) -> list[Session]:
    sessions = (each if isinstance(each, Session) else Session([each]) for each in given)
    return [session for session in sessions if any(session.requests())]


def _first(session: Session) -> Request:
    return next(session.requests())


def _fingerprint(session: Session, preparer: Preparer, options: RequestOptions) -> tuple[int, int]:
    sent = preparer.as_sent(replace(_first(session), options=options))
    return preparer.expect(sent, count=False).fingerprint


def _combined(
    sessions: list[Session], combine: Callable[[list[Request]], Iterable[Request]]
) -> list[Session]:
    requests = [request for session in sessions for request in session.requests()]
    if any(request.continues for request in requests):
        raise ConfigError("sessions of several turns need a client that generates text, such as client=chat")
    return _as_sessions(combine(requests))


def _decided_options(point: Point, sessions: list[Session], takes_ignore_eos: bool) -> RequestOptions:
    options, generates = point.request, point.client_spec.generates
    if "request.temperature" in point.overridden and any(r.sampling for s in sessions for r in s.requests()):
        # Even 0, which is the default, then overrules a row's own.
        options = replace(options, extra_body={"temperature": options.temperature} | options.extra_body)
    if options.ignore_eos is None:
        options = replace(options, ignore_eos=takes_ignore_eos and _first(sessions[0]).prefers_ignore_eos)
    return replace(options, stream=options.stream and generates)


def _decided_load(load: LoadOptions, sessions: list[Session], is_trial: bool) -> LoadOptions:
    has_times = all(_first(session).arrival_s is not None for session in sessions)
    if load.self_timed and not has_times:
        raise ConfigError("load.self_timed needs a dataset with arrival times, such as timed_trace")
    self_timed = has_times and load.rate is None if load.self_timed is None else load.self_timed
    concurrency = load.concurrency
    if concurrency == "auto":
        concurrency = None if self_timed or load.rate else DEFAULT_CONCURRENCY
    load = replace(load, self_timed=self_timed, concurrency=concurrency)
    if load.window == "auto":
        load = replace(load, window="steady" if load.users or is_trial else "all")
    return load


def _due_s(sessions: list[Session], load: LoadOptions, seed: int, is_trial: bool) -> list[float] | None:
    if load.self_timed:
        times_s = [_first(session).arrival_s or 0.0 for session in sessions]
        return [time_s - times_s[0] for time_s in times_s]
    if load.rate is None:
        return None
    return random_arrivals_s(len(sessions), load.rate, load.burstiness, seed, exact=is_trial)


def _think_times_s(load: LoadOptions, seed: int) -> Iterator[float]:
    """Yields nothing if the dataset's own delays hold."""
    asked, draw = load.think_time_s, random.Random(seed)
    while asked is not None:
        yield draw.uniform(*asked) if isinstance(asked, Sequence) else asked


def _numbered(
    session: Session,
    number: int,
    turns: Iterator[int],
    options: RequestOptions,
    think_times_s: Iterator[float],
) -> Session:
    """The session, with the fields that the framework sets in each request."""
    steps: list[Request | Session] = []
    # Turns that wait for the same answers share a think time, so that they still overlap.
    after_an_answer, think_s = {0}, None
    for place, step in enumerate(session.turns):
        if isinstance(step, Session):
            steps.append(_numbered(step, number, turns, options, think_times_s))
            after_an_answer.add(place + 1)
            continue
        turn, id_ = next(turns), number if step.id is None else step.id
        if turn and place in after_an_answer:
            think_s = next(think_times_s, None)
        after_an_answer.add(place + 1 + step.overlaps)
        delay_s = (step.delay_s if think_s is None else think_s) if turn else 0.0
        steps.append(replace(step, options=options, id=id_, session=number, turn=turn, delay_s=delay_s))
    return Session(steps)
