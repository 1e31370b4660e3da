"""Turns a point into the sessions to send and their times, and refuses what could not be measured."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import DEFAULT_CONCURRENCY, LoadOptions, RequestOptions
from inferlab.contracts.requests import Chat, DatasetContext, Request, Session
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.contracts.tokenizer import Tokenizer, TokenizerMissing
from inferlab.load.arrivals import random_arrivals_s
from inferlab.load.plan import Plan, Ramp
from inferlab.measure.answer_room import with_room
from inferlab.measure.point import Point
from inferlab.measure.preparing import Preparer
from inferlab.measure.turns import ScriptedSession
from inferlab.measure.warmups import shuffled

TRIAL_HEAD = 8  # tokens or words


@dataclass(frozen=True)
class Workload:
    """The sessions in the order in which they begin, with every `auto` of the options decided."""

    sessions: list[Session]
    due_s: list[float] | None  # None: each begins when a slot comes free
    load: LoadOptions
    preparer: Preparer
    cap_is_set: bool = False  # by the user, rather than by default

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

    def plan(self, ramp: Ramp | None = None) -> Plan:
        origin_s = self.requests[0].arrival_s if self.load.self_timed else None
        firsts = (index for index, request in enumerate(self.requests) if request.turn == 0)
        sessions = [
            ScriptedSession(session, first, origin_s, self.preparer)
            for session, first in zip(self.sessions, firsts, strict=True)
        ]
        return Plan(self.preparer.client, sessions, self.due_s, self.cap, self.load, ramp)

    def salted(self, salt: int) -> "Workload":
        """With a `cache_salt`, under which a server finds nothing that it cached under another."""
        return replace(self, preparer=replace(self.preparer, extra_body={"cache_salt": f"{salt:x}"}))

    def warmups(self, salt: int) -> "Workload":
        shuffler = random.Random(salt)
        models = itertools.islice(itertools.cycle(map(_first, self.sessions)), self.load.warmups)
        return self._off_the_record([shuffled(request, shuffler) for request in models])

    def trial_round(self, salt: int) -> "Workload":
        """A warm-up for each user. All are changed alike, so they share prefixes as the real prompts do."""
        models = map(_first, self.sessions[: self.cap])
        return self._off_the_record([shuffled(each, random.Random(salt + 1), TRIAL_HEAD) for each in models])

    def _off_the_record(self, requests: list[Request]) -> "Workload":
        load = LoadOptions(
            self.cap or DEFAULT_CONCURRENCY, timeout_s=self.load.timeout_s, retries=self.load.retries
        )
        return Workload([Session([request]) for request in requests], None, load, self.preparer)


def build_workload(
    point: Point,
    handle: Handle | None,
    size: int | None = None,
    salt: int = 0,
    note: Callable[[str], None] = lambda message: None,
    announce: Callable[[str], None] = lambda message: None,
    cached: Set[tuple[int, int]] = frozenset(),
) -> Workload:
    """`size` is the sessions of a probe, or of a dataset that sizes itself. A probe avoids `cached` prompts.

    With no handle yet, this raises TokenizerUnknown where the model's tokenizer is first needed.
    """
    tokenizer = _tokenizer(point.tokenizer or (handle.model if handle else None), Path.cwd())
    context = DatasetContext(point.seed, tokenizer, salt=salt, note=note, announce=announce)
    try:
        return _build(point, handle, size, cached, context)
    except TokenizerMissing:
        if point.tokenizer or handle is None or handle.pid is not None:
            raise
        # Nobody has a hosted model's tokenizer. Any other makes text of about the right length, but no ids.
        workload = _build(
            point, handle, size, cached, replace(context, tokenizer=_tokenizer(SMALL_MODEL, Path.cwd()))
        )
        if not isinstance(workload.preparer.as_sent(workload.requests[0]).prompt, str | Chat):
            raise
        return workload


def _build(
    point: Point,
    handle: Handle | None,
    size: int | None,
    cached: Set[tuple[int, int]],
    context: DatasetContext,
) -> Workload:
    preparer, options = _preparer(point, handle, context.tokenizer), point.request
    if point.tokenizer and not preparer.generates:
        context.tokenizer.encode("")  # fetches it, as such a client counts only with one that is at hand
    if options.choices_path and preparer.generates:
        preparer.as_sent(Request("a", 1, options=options))  # the client reads the file, with no engine yet
    template_tokens = preparer.template_tokens(options)

    def excess(request: Request) -> int | None:
        return preparer.excess(replace(request, options=options), template_tokens)

    if preparer.context_len is not None and options.truncate_prompt_tokens is None:
        context = replace(context, context_len=preparer.context_len - template_tokens)
    dataset = point.dataset_of(size) if size else point.dataset
    sessions = _as_sessions(dataset.requests(replace(context, excess=excess)))
    if not sessions:
        raise ConfigError("the dataset holds no request to send")
    if handle and handle.extensions and any(r.has_images for each in sessions for r in each.requests()):
        raise ConfigError("inferlab's own engine takes no images. Use engine=remote, or another that does.")
    _check_lengths([_first(session) for session in sessions], excess, preparer, options)
    sessions = with_room(sessions, point, preparer, handle)
    if combine := point.client_spec.combine:
        sessions, options = _combined(sessions, combine), replace(options, stream=False)
    if "request.temperature" in point.overridden and any(r.sampling for s in sessions for r in s.requests()):
        # Even 0, which is the default, then overrules a row's own.
        options = replace(options, extra_body={"temperature": options.temperature} | options.extra_body)
    if options.ignore_eos is None:
        options = replace(options, ignore_eos=preparer.generates and _first(sessions[0]).prefers_ignore_eos)

    is_probe = bool(point.question.limits)
    if is_probe:
        fresh = (
            each for each in sessions if not cached or _fingerprint(each, preparer, options) not in cached
        )
        sessions = list(itertools.islice(fresh, size)) or sessions[:size]
    load = _decide(point.load, sessions, is_probe)
    if load.think_time_s and all(len(session.turns) == 1 for session in sessions):
        context.note("load.think_time_s had no effect, as no session has a second turn")
    if load.self_timed:
        sessions.sort(key=lambda session: _first(session).arrival_s or 0.0)
    think_times_s = _think_times_s(load, point.seed)
    sessions = [
        _numbered(each, number, itertools.count(), options, think_times_s)
        for number, each in enumerate(sessions)
    ]
    preparer.expect(preparer.as_sent(_first(sessions[0])))  # a client that cannot send these says so now
    return Workload(
        sessions,
        _due_s(sessions, load, point.seed, is_probe),
        load,
        preparer,
        point.load.concurrency != "auto",
    )


def _preparer(point: Point, handle: Handle | None, tokenizer: Tokenizer) -> Preparer:
    # One that the user names is taken at its word for open weights, and where no template comes into it.
    facts = handle.facts.keys() - {"version", "root"} if handle else set()  # any gateway may state those two
    has_open_weights = handle is not None and (handle.pid is not None or bool(facts))
    is_trusted = bool(point.tokenizer) and (has_open_weights or not point.client_spec.generates)
    return Preparer(
        point.client_spec,
        tokenizer,
        counts_text=point.tokenizer is not None or (handle is not None and tokenizer.on_disk),
        is_servers_own=handle is not None and (is_trusted or tokenizer.name == handle.model),
        context_len=handle.context_len if handle else None,
    )


@lru_cache(maxsize=4)  # loading one takes longer than checking a point
def _tokenizer(name: str | None, working_dir: Path) -> Tokenizer:
    return Tokenizer(name)


def _as_sessions(given: Iterable[Request | Session]) -> list[Session]:
    sessions = (each if isinstance(each, Session) else Session([each]) for each in given)
    return [session for session in sessions if any(session.requests())]


def _first(session: Session) -> Request:
    return next(session.requests())


def _fingerprint(session: Session, preparer: Preparer, options: RequestOptions) -> tuple[int, int]:
    return preparer.expect(
        preparer.as_sent(replace(_first(session), options=options)), count=False
    ).fingerprint


def _combined(
    sessions: list[Session], combine: Callable[[list[Request]], Iterable[Request]]
) -> list[Session]:
    requests = [request for session in sessions for request in session.requests()]
    if any(request.continues for request in requests):
        raise ConfigError("sessions of several turns need a client that generates text, such as client=chat")
    return _as_sessions(combine(requests))


def _decide(load: LoadOptions, sessions: list[Session], is_probe: bool) -> LoadOptions:
    has_times = all(_first(session).arrival_s is not None for session in sessions)
    if load.self_timed and not has_times:
        raise ConfigError("load.self_timed needs a dataset with arrival times, such as timed_trace")
    self_timed = has_times and load.rate is None if load.self_timed is None else load.self_timed
    concurrency = load.concurrency
    if concurrency == "auto":
        concurrency = None if self_timed or load.rate else DEFAULT_CONCURRENCY
    load = replace(load, self_timed=self_timed, concurrency=concurrency)
    if load.window == "auto":
        load = replace(load, window="steady" if load.users or is_probe else "all")
    return load


def _due_s(sessions: list[Session], load: LoadOptions, seed: int, is_probe: bool) -> list[float] | None:
    if load.self_timed:
        times_s = [_first(session).arrival_s or 0.0 for session in sessions]
        return [time_s - times_s[0] for time_s in times_s]
    if load.rate is None:
        return None
    return random_arrivals_s(len(sessions), load.rate, load.burstiness, seed, exact=is_probe)


def _think_times_s(load: LoadOptions, seed: int) -> Iterator[float]:
    """None of them if the dataset's own delays hold."""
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
    """With what the framework sets in each request."""
    steps: list[Request | Session] = []
    for step in session.turns:
        if isinstance(step, Session):
            steps.append(_numbered(step, number, turns, options, think_times_s))
            continue
        turn, id_ = next(turns), number if step.id is None else step.id
        delay_s = next(think_times_s, step.delay_s) if turn else 0.0
        steps.append(replace(step, options=options, id=id_, session=number, turn=turn, delay_s=delay_s))
    return Session(steps)


def _check_lengths(
    requests: list[Request],
    excess: Callable[[Request], int | None],
    preparer: Preparer,
    options: RequestOptions,
) -> None:
    """Of first turns. A later one that is too long only ends its session."""
    limit = preparer.context_len
    if limit is None:
        return
    if (keep := options.truncate_prompt_tokens or 0) > limit:
        raise ConfigError(
            f"request.truncate_prompt_tokens is {keep}, past the model's context of {limit} tokens"
        )
    if too_long := [(index, tokens) for index, tokens in enumerate(map(excess, requests)) if tokens]:
        index, tokens = too_long[0]
        output_len = requests[index].output_len * preparer.generates
        raise ConfigError(
            f"{len(too_long)} of {len(requests)} requests do not fit the model's context of {limit} tokens. "
            f"The first is request {index}, with a prompt of {limit + tokens - output_len} and an output of "
            f"{output_len}. Shorten them, or set request.truncate_prompt_tokens."
        )
