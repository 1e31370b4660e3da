"""What a simulation routed to its busiest replica in its worst window, as a dataset for one server."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.records import Record
from inferlab.contracts.requests import Chat, DatasetContext, Request, Session
from inferlab.measure.affinity import blocks_of
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.simulation.profile import Profile
from inferlab.sweep.plan.prompts import beginning, with_history
from inferlab.sweep.plan.traffic import changed, with_mark, work_s
from inferlab.sweep.plan.windows import Worst

LEAD_SHARE, LEAD_LATENCIES = 0.2, 3  # the lead-in is the longer of these, and at most a window
SLACK_BLOCKS, TEXT_SLACK = 2, 0.1  # how roughly a prompt's cached part is known
MARKS = 10**6
WARMING = "warming"  # the id of a request that only fills the cache

Turn = tuple[int, int]  # the number of a session, and of a turn in it


@dataclass(frozen=True)
class Excerpt:
    """The window's requests, between some that rebuild its queue and some that slow its last answers."""

    start_s: float
    end_s: float
    records: list[Record]  # in the order sent
    in_window: frozenset[int]  # by their indices, which are the ids of the replayed requests
    answer_tokens: Mapping[Turn, int]  # of the whole fleet, as the client counts them

    @classmethod
    def of(cls, fleet: Sequence[Record], window: Worst, profile: Profile) -> "Excerpt":
        works_s: dict[int | None, float] = defaultdict(float)
        for r in window.records:
            works_s[r.replica] += work_s(profile, r.prompt_tokens or 1, r.cached_tokens or 0, r.answer_tokens)
        replica = max(works_s, key=works_s.__getitem__)
        routed = sorted((r for r in fleet if r.replica == replica and not r.error), key=lambda r: r.sent_s)
        inside = [record for record in window.records if record.replica == replica and not record.error]
        window_s, latency_s = window.end_s - window.start_s, fmean(r.finished_s - r.sent_s for r in inside)
        lead_s = min(window_s, max(LEAD_SHARE * window_s, LEAD_LATENCIES * latency_s))
        from_s = max(window.start_s - lead_s, _last_idle_s(routed, min(r.sent_s for r in inside)))
        to_s = min(window.end_s + lead_s, max(record.finished_s for record in inside))
        return cls(
            window.start_s,
            min(window.end_s, max(record.sent_s for record in fleet)),
            [record for record in routed if from_s <= record.sent_s <= to_s],
            frozenset(record.index for record in inside),
            {_turn(r.request): max(1, round(r.answer_tokens / profile.tokens_per_word)) for r in fleet},
        )


@dataclass(frozen=True)
class Replay:
    """One session. Its own turns warm the cache, and then each request is a subagent with its own delay.

    So the cache is emptied or salted once for both, and the verdict knows what it may hold.
    """

    excerpt: Excerpt
    source: Point  # whose traffic was simulated
    handle: Handle
    is_synthetic: bool  # whether the source's prompts change with the salt

    def requests(self, context: DatasetContext) -> list[Session]:
        records, histories = self.excerpt.records, self._histories(context)
        if any(_turn(record.request) not in histories for record in records):
            raise ConfigError("the dataset gives this server other requests than it gave the simulation")
        by_session = defaultdict(list)
        for record in records:
            by_session[record.request.session].append(record)
        # Only the server's own answers are in its cache, so turns that all came here continue each other.
        live = {n: each for n, each in by_session.items() if _follow_each_other(each, histories)}
        warming, timed, seen = [], [], set[int]()
        for record in records:
            chain = live.get(record.request.session, [record])
            if record is not chain[0]:
                continue
            whole = self._whole(histories[_turn(record.request)])
            is_first = record is by_session[record.request.session][0]
            if is_first or not record.request.continues:
                warming += _cached_part(whole, record, seen)
            turns = [_replayed(whole, record, record.sent_s - records[0].sent_s)]
            for before, later in pairwise(chain):
                new = histories[_turn(later.request)][-1]
                turns.append(_replayed(new, later, max(0.0, later.sent_s - before.finished_s)))
            timed.append(Session(turns))
        return [Session([*warming, *timed])]

    def _histories(self, context: DatasetContext) -> dict[Turn, list[Request]]:
        """Made anew, as a server whose cache cannot be emptied must get prompts that it has never had."""
        workload = build_workload(self.source, self.handle, salt=context.salt, tokenizer=context.tokenizer)
        if workload.preparer.tokenizer is not context.tokenizer:
            context.tokenizer.encode("")  # it is missing, and this makes the load take a stand-in too
        wanted = {record.request.session for record in self.excerpt.records}
        sessions = [session for number, session in enumerate(workload.sessions) if number in wanted]
        if context.salt and not self.is_synthetic:
            sessions = [changed(s, lambda r: with_mark(r, context.salt % MARKS, context)) for s in sessions]
        return {_turn(history[-1]): history for session in sessions for history in _histories_of(session)}

    def _whole(self, history: list[Request]) -> Request:
        answers = [self.excerpt.answer_tokens[_turn(request)] for request in history[:-1]]
        prompt = with_history([request.prompt for request in history], answers)
        return replace(history[-1], prompt=prompt, continues=False)


def _histories_of(session: Session) -> Iterator[list[Request]]:
    """Each turn, after those that it continues."""
    history: list[Request] = []
    for turn in session.turns:
        if isinstance(turn, Session):
            yield from _histories_of(turn)
        else:
            yield (history := [*history, turn] if turn.continues else [turn])


def _follow_each_other(records: Sequence[Record], histories: Mapping[Turn, list[Request]]) -> bool:
    last = histories[_turn(records[-1].request)][-len(records) :]
    return [_turn(request) for request in last] == [_turn(record.request) for record in records]


def _cached_part(whole: Request, record: Record, seen: set[int]) -> list[Request]:
    """A request for what the replica held of the prompt, unless the replay itself brings that first."""
    share, blocks = (record.cached_tokens or 0) / (record.prompt_tokens or 1), blocks_of(whole.prompt)
    sure_share = share * (1 - TEXT_SLACK * isinstance(whole.prompt, str | Chat))
    depth = int(sure_share * len(blocks)) - SLACK_BLOCKS
    is_needed = depth > 0 and int(blocks[depth - 1]) not in seen
    seen.update(blocks.tolist())
    if not is_needed:
        return []
    return [
        Request(beginning(whole.prompt, share), 1, prefers_ignore_eos=True, id=WARMING, images=whole.images)
    ]


def _replayed(request: Request, record: Record, delay_s: float) -> Request:
    return replace(
        request,
        id=record.index,
        output_len=max(1, record.answer_tokens),
        output_len_is_default=False,
        prefers_ignore_eos=True,
        delay_s=delay_s,
        arrival_s=None,
        overlaps=0,
        awaits_subagents=False,
    )


def _last_idle_s(routed: Sequence[Record], before_s: float) -> float:
    """When a request last found the replica idle. What came earlier left no queue."""
    idle_s = busy_until_s = 0.0
    for record in (each for each in routed if each.sent_s <= before_s):
        idle_s = record.sent_s if record.sent_s >= busy_until_s else idle_s
        busy_until_s = max(busy_until_s, record.finished_s)
    return idle_s


def _turn(request: Request) -> Turn:
    return request.session, request.turn
