"""Sends the probe's loads through the ordinary load generator, within its budget of time and tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from inferlab.config.registry import discover
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import EngineError
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.protocols import Client
from inferlab.contracts.records import Record
from inferlab.measure.point import Point, Question
from inferlab.measure.sending import Sent, send_load
from inferlab.measure.verdict.counts import SPARE_TOKENS
from inferlab.measure.verdict.streams import AT_ONCE_S
from inferlab.probe.ledger import WARY_TEMPLATE, Ledger
from inferlab.probe.observations import Load, Observations, Reuse, Stage
from inferlab.probe.prompts import CHUNK_TOKENS, Ask, Prompts
from inferlab.probe.settings import SETTINGS
from inferlab.probe.timeline import Timeline
from inferlab.simulation.replay import Served

SHORTEST_LOAD_S = 1.0
PATIENCE_S = 10.0  # for one token, from a server that may have stopped
STOPPED = "the server stopped answering during the probe"
STRAY_ERRORS = 2  # so many broken answers cost only their own load


@dataclass(frozen=True)
class Allowance:
    seconds: float
    tokens: float

    def __mul__(self, share: float) -> "Allowance":
        return Allowance(self.seconds * share, self.tokens * share)


class Refused(EngineError):
    """The server refused requests, or broke them off."""


class Prober:
    def __init__(
        self,
        point: Point,
        handle: Handle,
        seen: Observations,
        budget: Allowance,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.seen, self.context_len = seen, handle.context_len or math.inf
        self.reserved_s = 0.0  # for later stages. A load that would run into it is broken off
        self.was_too_long = False  # whether the server refused or cut a prompt of the last load
        self.ledger = Ledger()
        self._prompts = Prompts(point)
        asked = point.request
        request = RequestOptions(
            temperature=asked.temperature, ignore_eos=asked.ignore_eos, extra_body=asked.extra_body
        )
        self._point = replace(
            point, dataset=self._prompts, request=request, width_is_set=True, metrics={}, question=Question()
        )
        # Its prompts are new, so the server's cache is left as it is, also from one load to the next.
        self._handle = replace(handle, cache="none", speculates=False)
        self._budget, self._on_progress = budget, on_progress
        self._end_s = handle.clock.now() + budget.seconds

    @property
    def left(self) -> Allowance:
        """Its tokens are planned ones, of which the server may count more."""
        tokens = (self._budget.tokens - self.ledger.sent_tokens) / self.ledger.most_per_planned
        return Allowance(self._end_s - self._handle.clock.now(), tokens)

    def send(self, stage: Stage | None, sessions: list[list[Ask]], within_s: float = math.inf) -> Load | None:
        """Keeps the load under its stage. None if it was over the budget, or was not answered whole."""
        asks, left = [ask for session in sessions for ask in session], self.left
        left = replace(left, seconds=min(left.seconds - self.reserved_s, within_s))
        if left.seconds < SHORTEST_LOAD_S or sum(map(self.ledger.planned_tokens, sessions)) > left.tokens:
            return None
        if self.seen.speculates or self.seen.tokens_per_step > 1:
            self._prompts.suit_speculation()
        sent = self._play(sessions, *_last_send_and_timeout_s(sessions, left.seconds))
        records = list(sent.run.records)
        is_whole = self.ledger.enter(asks, records)
        self._note_how_it_answers(records)
        self._check_errors(stage, records, is_lost=sent.outcome.engine_lost)
        self.was_too_long = not is_whole or any(map(_was_refused, records))
        if stage and not (self.was_too_long or sent.run.completed):
            self._check_it_answers()
        if is_whole and len(sent.run.completed) == len(asks):
            served = _in_order_of_arrival(list(map(self._served, asks, records)), sessions)
        elif stage != "context" or self.was_too_long or not (served := self._first_of_queue(asks, records)):
            return None
        series = [each for each in sent.meters.score(sent.run).series if each.title == SETTINGS.kv_cache_use]
        use = list(zip(series[0].times_s, series[0].values, strict=True)) if series else []
        load = Load(stage or "alone", served, self._reuses(asks, served), use)
        if stage:
            self.seen.loads.append(load)
        return load

    def is_kept_waiting(self, ask: Ask, others: list[Ask], patience_s: float) -> bool:
        """Whether its first token comes only when the others are broken off, after so many seconds."""
        sessions = [[each] for each in (*others, ask)]
        if (
            1.5 * patience_s > self.left.seconds
            or sum(map(self.ledger.planned_tokens, sessions)) > self.left.tokens
        ):
            return False
        records = self._play(sessions, patience_s, patience_s).run.records
        self.ledger.enter([*others, ask], records)
        return not any(map(_was_refused, records)) and records[-1].finished_s >= patience_s

    def counted_as_chats(self, asks: list[Ask]) -> list[int] | None:
        """Their prompts' tokens, if the server takes chats and counts them."""
        for client in discover().find("client", SETTINGS.chat_client)(), self._point.client:
            if len(asks) * (WARY_TEMPLATE + CHUNK_TOKENS) > self.left.tokens:
                break
            records = self._play([asks], PATIENCE_S / 2, PATIENCE_S / 2, client).run.completed
            counts = [record.prompt_tokens or 0 for record in records]
            self.ledger.sent_tokens += sum(counts) + sum(ask.output_tokens for ask in asks)
            if len(counts) == len(asks) and all(counts):
                return counts
        return None

    def _check_it_answers(self) -> None:
        """After a load in which nothing came in time. That may be the probe's own fault."""
        if (seconds := min(self.left.seconds, PATIENCE_S)) >= PATIENCE_S / 2:
            run = self._play([[ask := Ask(CHUNK_TOKENS // 8, 1)]], seconds, seconds).run
            self.ledger.enter([ask], run.records)
            if not run.completed:
                raise EngineError(STOPPED)

    def _play(
        self, sessions: list[list[Ask]], last_send_s: float, timeout_s: float, client: Client | None = None
    ) -> Sent:
        load = LoadOptions(
            len(sessions), warmups=0, duration_s=last_send_s, timeout_s=timeout_s, window="all"
        )
        self._prompts.planned = sessions
        point = replace(self._point, load=load, client=client or self._point.client)
        return send_load(
            point, self._handle, 0, set(), lambda _: None, lambda *_: self._on_progress(), lambda _: None
        )

    def _note_how_it_answers(self, records: Sequence[Record]) -> None:
        counted = (each for each in records if each.output_tokens and each.error is None)
        self.seen.ignores_eos &= not any(
            (each.output_tokens or 0) < each.output_len - SPARE_TOKENS for each in counted
        )
        self.seen.counts_cached |= any(record.cached_tokens for record in records)
        if self._prompts.are_words:
            self.seen.tokens_per_word = self.ledger.tokens_per_planned or 1.0
        elif self._prompts.tokenizer:
            self.seen.tokenizer = self._prompts.tokenizer.name

    def _check_errors(self, stage: Stage | None, records: Sequence[Record], *, is_lost: bool) -> None:
        """Some servers fail requests when their KV cache is full, which only costs that load."""
        errors = list(filter(_was_refused, records))
        if is_lost and errors:
            raise EngineError(STOPPED)
        is_limited = any(each.retry_after_s is not None for each in errors)
        most = 0 if stage is None else math.inf if stage in ("context", "crowded") else STRAY_ERRORS
        if is_limited or len(errors) > most:
            kinds = Counter(each.error_kind or str(each.error).partition(": ")[0] for each in errors)
            kind = kinds.most_common(1)[0][0]
            if stage is None:
                raise Refused(kind)
            cause = "a limit on its rate or its queue" if is_limited else "such failures"
            share = f"{len(errors)} of {len(records)} requests ({len(errors) / len(records):.0%})"
            raise Refused(
                f"it refused {share} in one load, with {kind.partition(' (')[0]}. No model has {cause}"
            )

    def _served(self, ask: Ask, record: Record) -> Served:
        """Where a server sends each token of a speculative step by itself, only the step's first counts."""
        times_s = [t for choice in record.choices[:1] for t in choice.chunk_times_s] or [record.finished_s]
        if self.seen.speculates:
            times_s = [times_s[0], *(later for one, later in pairwise(times_s) if later - one > AT_ONCE_S)]
        prompt_tokens = record.prompt_tokens or ask.prompt_tokens
        return Served(
            round(record.sent_s, 6),
            prompt_tokens,
            record.cached_tokens or 0,
            record.output_tokens or len(times_s),
            [round(time_s, 6) for time_s in times_s],
        )

    def _first_of_queue(self, asks: Sequence[Ask], records: Sequence[Record]) -> list[Served]:
        """Of a burst that was broken off, as it had to wait for room: all until the last whole answer began.

        Later steps also had sequences of which nothing is known.
        """
        answered = {asks[each.index]: each for each in records if each.error is None}
        whole = [self._served(ask, record) for ask, record in answered.items()]
        until_s, stride = max((each.first_s for each in whole), default=0), self.seen.tokens_per_step
        served = []
        for each in _in_order_of_arrival(whole, [[ask] for ask in answered]):
            times_s = [time_s for time_s in each.times_s if time_s <= until_s]
            tokens = each.output_tokens - round(stride * (len(each.times_s) - len(times_s)))
            served.append(replace(each, output_tokens=max(1, tokens), times_s=times_s))
        return served if served and Timeline(served, stride).plateau() else []

    def _reuses(self, asks: Sequence[Ask], served: Sequence[Served]) -> list[Reuse]:
        reuses = []
        for place, ask in enumerate(asks):
            if ask.continues:
                before = served[place - 1]
                reuses.append(Reuse(place, before.prompt_tokens, before.prompt_tokens + before.output_tokens))
            elif ask.repeats:
                shared = served[place].prompt_tokens * ask.shared_tokens // ask.prompt_tokens
                reuses.append(Reuse(place, 0, shared, *self.ledger.since(ask.repeats)))
        return reuses


def _last_send_and_timeout_s(sessions: list[list[Ask]], seconds: float) -> tuple[float, float]:
    """The last request to be sent then times out as the seconds end."""
    last_s = seconds / 2 if any(len(each) > 1 for each in sessions) else 0.0
    last_s = min(max(last_s, *(first.wait_s + 0.1 for first, *_ in sessions)), 0.9 * seconds)
    return last_s, seconds - last_s


def _was_refused(record: Record) -> bool:
    """Or failed in another way than by the probe's own deadline."""
    return record.error is not None and "load.timeout_s" not in record.error


def _in_order_of_arrival(served: list[Served], sessions: list[list[Ask]]) -> list[Served]:
    """Requests that are due together overtake each other on their way. Their first tokens show the order."""
    together, place = defaultdict(list), 0
    for session in sessions:
        together[session[0].wait_s].append(place)
        place += len(session)
    sent_s: dict[int, float] = {}
    for places in together.values():
        arrived = sorted(places, key=lambda place: served[place].first_s)
        sent_s |= dict(zip(arrived, sorted(served[place].sent_s for place in places), strict=True))
    return [replace(each, sent_s=sent_s.get(place, each.sent_s)) for place, each in enumerate(served)]
