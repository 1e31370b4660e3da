"""The traffic that a plan is for: how long it is simulated, about how much work it is, and more of it."""

import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from inferlab.contracts.errors import ConfigError
from inferlab.contracts.requests import DatasetContext, Request, Session
from inferlab.contracts.specs import DatasetSpec
from inferlab.measure.planning import Workload, build_workload
from inferlab.measure.point import Point
from inferlab.measure.sizing import first_size
from inferlab.simulation.costs import Work
from inferlab.simulation.profile import Profile
from inferlab.sweep.plan.names import NAMES
from inferlab.sweep.plan.prompts import marked, rough_tokens

WINDOWS = 3  # that steady traffic is simulated for
FEWEST_SESSIONS = 500  # at a low rate, a few windows would show no two requests that meet
MOST_REQUESTS = 25_000  # of one simulation, where the plan chooses its length
SETTLING_SESSIONS = 4  # a session's lengths, as it takes alone, until the load has filled the fleet
SPARE_SESSIONS = 1.25  # times what users are expected to get through
USUAL_BATCH = 64
USUAL_LOAD = 0.8  # of a replica's capacity, at which limits tend to be met
SAMPLE = 256  # sessions, of a dataset that makes any number

Arrivals = Literal["trace", "rate", "users"]


@dataclass(frozen=True)
class Traffic:
    """A trace has its own length. A rate, or a number of users, goes on for as long as a plan needs."""

    arrivals: Arrivals
    duration_s: float | None = None
    sessions: int | None = None  # that fill this time
    is_repeated: bool = False  # whether the dataset has fewer than that

    @classmethod
    def of(cls, point: Point, workload: Workload, profile: Profile, window_s: float) -> "Traffic":
        """`workload` is the point's own, or its start if the dataset makes any number of prompts."""
        load, given = workload.load, len(workload.sessions)
        if load.self_timed:
            return cls("trace", load.duration_s)
        arrivals: Arrivals = "rate" if load.rate else "users"
        session_s = fmean(_alone_s(session, profile) for session in workload.sessions)
        per_s, settling_s = load.rate or (load.users or 1) / session_s, SETTLING_SESSIONS * session_s
        if not (point.sizes_itself or load.duration_s) and given >= per_s * (window_s + settling_s):
            return cls(arrivals)
        wanted_s = max(WINDOWS * window_s, FEWEST_SESSIONS / per_s)
        affordable_s = MOST_REQUESTS * given / len(workload.requests) / per_s
        duration_s = load.duration_s or math.ceil(settling_s + min(wanted_s, max(affordable_s, settling_s)))
        expected = per_s * duration_s
        by_chance = 5 * math.sqrt(expected / load.burstiness)
        sessions = math.ceil(
            expected + by_chance if load.rate else SPARE_SESSIONS * expected + 2 * (load.users or 0)
        )
        sessions = max(sessions, first_size(point))
        return cls(arrivals, duration_s, sessions, is_repeated=not point.sizes_itself and given < sessions)

    def applied(self, point: Point, times: float = 1.0) -> Point:
        """The point with this traffic, or with so many times the rate, the users or the trace's sessions."""
        load = replace(point.load, duration_s=self.duration_s)
        if self.arrivals == "trace":
            dataset = point.dataset if times == 1 else Thickened(point.dataset_spec, times)
            return replace(point, dataset=dataset, load=load)
        if load.rate:
            load = replace(load, rate=times * load.rate)
        else:
            load = replace(load, concurrency=math.ceil(times * (load.users or 1)))
        if self.sessions is None:
            return replace(point, load=load)
        sessions = math.ceil(times * self.sessions)
        dataset = point.dataset_of(sessions) if point.sizes_itself else Repeated(point.dataset_spec, sessions)
        return replace(point, dataset=dataset, load=load)


@dataclass(frozen=True)
class Repeated:
    """So many sessions, from as many copies of a dataset as that takes."""

    dataset: DatasetSpec
    sessions: int

    def requests(self, context: DatasetContext) -> Iterator[Session]:
        copies = itertools.takewhile(bool, _copies(self.dataset, context))
        return itertools.islice(itertools.chain.from_iterable(copies), self.sessions)


@dataclass(frozen=True)
class Thickened:
    """A trace with more sessions at the same times. Playing it faster would leave its bursts as small."""

    dataset: DatasetSpec
    times: float

    def requests(self, context: DatasetContext) -> Iterator[Session]:
        copies, draw = _copies(self.dataset, context), random.Random(context.seed)
        yield from next(copies)
        for number, copy in zip(range(1, math.ceil(self.times)), copies, strict=False):
            for session, following in itertools.pairwise(sorted(copy, key=_begins_s)):
                later_s = draw.random() * (_begins_s(following) - _begins_s(session))
                if draw.random() < self.times - number:
                    yield changed(session, partial(_delayed, by_s=later_s))


def survey(point: Point, profile: Profile, window_s: float) -> tuple[Traffic, float]:
    """The traffic of a point whose engine is simulated, and a first guess at the replicas that it needs."""
    with point.engine.start(point.launch(Path(os.devnull))) as handle:
        workload = build_workload(point, handle, SAMPLE)
    check_traffic(point, workload)
    return Traffic.of(point, workload, profile, window_s), _busy_replicas(
        workload, profile, window_s
    ) / USUAL_LOAD


def check_traffic(point: Point, workload: Workload) -> None:
    is_timed, has_users = workload.due_s is not None, isinstance(point.load.concurrency, int)
    if not (is_timed or has_users):
        raise ConfigError(
            f"a plan needs the traffic. Give a trace ({NAMES.example_trace}), a rate and lengths "
            "(load.rate=40 dataset.input_len=1000 dataset.output_len=200), or users (load.concurrency=200 "
            "dataset.turns=5 load.think_time_s=20)."
        )
    if is_timed and has_users:
        raise ConfigError(
            "load.concurrency would hold the queue in the client, where the limits do not see it. Set it to "
            "null, or for so many users set load.rate=null and load.self_timed=false."
        )


def _busy_replicas(workload: Workload, profile: Profile, window_s: float) -> float:
    """Roughly how many would be busy all through the busiest window."""
    sessions = workload.sessions
    works_s = [sum(work_s(profile, *lengths) for lengths in _lengths(session)) for session in sessions]
    if workload.load.self_timed and workload.due_s:
        windows = (np.array(workload.due_s) // window_s).astype(int)
        return float(np.bincount(windows, works_s).max()) / min(window_s, max(1.0, workload.due_s[-1]))
    session_s = fmean(_alone_s(session, profile) for session in sessions)
    return fmean(works_s) * (workload.load.rate or (workload.load.users or 1) / session_s)


def work_s(profile: Profile, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> float:
    """A request's share of the time of a replica whose batches are full."""
    limits, length = profile.limits, prompt_tokens + output_tokens // 2
    batch = max(1, min(limits.max_num_seqs or USUAL_BATCH, (limits.kv_cache_tokens or math.inf) // length))
    return _service_s(profile, prompt_tokens, cached_tokens, output_tokens, batch)


def changed(session: Session, change: Callable[[Request], Request]) -> Session:
    return Session([changed(t, change) if isinstance(t, Session) else change(t) for t in session.turns])


def with_mark(request: Request, mark: int, context: DatasetContext) -> Request:
    if request.continues:
        return request
    return replace(request, prompt=marked(request.prompt, mark, context.tokenizer))


def _copies(dataset: DatasetSpec, context: DatasetContext) -> Iterator[list[Session]]:
    """The dataset's sessions, and then ever more copies, none of which finds another's prompts in a cache."""
    yield (first := _sessions(dataset, context))
    for number in itertools.count(1):
        if (
            dataset.synthetic and len(first) > FEWEST_SESSIONS
        ):  # its prompts take no memory until they are read
            quiet = replace(context, note=lambda message: None, announce=lambda message: None)
            yield _sessions(dataset, replace(quiet, salt=context.salt + number))
        else:
            yield [changed(session, partial(with_mark, mark=number, context=context)) for session in first]


def _sessions(dataset: DatasetSpec, context: DatasetContext) -> list[Session]:
    sessions = (each if isinstance(each, Session) else Session([each]) for each in dataset.requests(context))
    return [session for session in sessions if any(session.requests())]


def _begins_s(session: Session) -> float:
    return next(session.requests()).arrival_s or 0.0


def _delayed(request: Request, by_s: float) -> Request:
    return request if request.arrival_s is None else replace(request, arrival_s=request.arrival_s + by_s)


def _lengths(session: Session) -> Iterator[tuple[int, int, int]]:
    """Of each turn: its whole prompt, the history in it, and its answer."""
    history = 0
    for request in session.requests():
        history *= request.continues
        prompt_tokens = history + rough_tokens(request.prompt)
        yield prompt_tokens, history, request.output_len
        history = prompt_tokens + request.output_len


def _alone_s(session: Session, profile: Profile) -> float:
    thinking_s = sum(request.delay_s or 0.0 for request in session.requests())
    return thinking_s + sum(_service_s(profile, *lengths, batch=1) for lengths in _lengths(session))


def _service_s(profile: Profile, prompt: int, cached: int, output: int, batch: float) -> float:
    step_s, steps = profile.costs.step_s, output / (profile.accept_length or 1)
    decoding = Work(decoded_tokens=batch, context_tokens=batch * (prompt + output / 2))
    prefill_s = step_s(decoding.with_chunk(cached, prompt - cached)) - step_s(decoding)
    return float(prefill_s + steps * step_s(decoding) / batch)
