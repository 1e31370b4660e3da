"""Cuts loads into spans of time whose steps are known: a few that only decode, or those of one prompt."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferlab.probe.timeline import Floats, Timeline
from inferlab.simulation.costs import Costs, Work
from inferlab.simulation.profile import Limits
from inferlab.simulation.replay import Served

SHORTEST_SPAN, LONGEST_SPAN = 3, 12  # steps that only decode; a token that is read late then spoils fewer
MOST_WEIGHT = 8  # steps; past this a span's error is the model's, and no longer noise


class Span(NamedTuple):
    seconds: float
    steps: list[Work]
    load: int
    lone_prompt_tokens: int = 0  # if it runs from a request's sending to its first token


@dataclass(frozen=True)
class Spans:
    """Many spans, as arrays."""

    seconds: Floats
    loads: NDArray[np.int64]
    lone_prompt_tokens: Floats
    work: Work  # of all their steps
    span_of_step: NDArray[np.int64]

    @classmethod
    def of(cls, timelines: Iterable[Timeline], limits: Limits) -> "Spans":
        spans = [
            span
            for number, timeline in enumerate(timelines)
            for span in (*_decoding(timeline, number), *_prefilling(timeline, number, limits))
            if span.seconds > 0
        ]
        seconds, steps, loads, lone = zip(*spans, strict=True)
        work = Work(*np.array([step for each in steps for step in each], float).T)
        work = work._replace(prompts=0 * work.prompts)  # here it equals `prefills`, which stands for both
        span_of_step = np.repeat(np.arange(len(spans)), list(map(len, steps)))
        return cls(np.array(seconds), np.array(loads), np.array(lone, float), work, span_of_step)

    @property
    def weights(self) -> Floats:
        return np.sqrt(np.minimum(np.bincount(self.span_of_step), MOST_WEIGHT))

    @property
    def has_prompt(self) -> NDArray[np.bool_]:
        return np.bincount(self.span_of_step, self.work.prefills) > 0

    def modelled_s(self, costs: Costs) -> Floats:
        outside_s = (self.lone_prompt_tokens > 0) * costs.request_s(self.lone_prompt_tokens)
        return np.asarray(np.bincount(self.span_of_step, costs.step_s(self.work)) + outside_s)


def lone_wait_s(request: Served, costs: Costs, limits: Limits) -> float:
    """What the model takes for its first token, on an idle server."""
    steps = _with_prompt([], request, limits)
    return float(costs.request_s(request.prompt_tokens) + sum(map(costs.step_s, steps)))


def _decoding(timeline: Timeline, load: int) -> Iterator[Span]:
    """A span has a few steps, and more for as long as the batch stays the same."""
    steps_s, batches, part = timeline.ends_s - timeline.begins_s, timeline.batches, list[int]()
    for place in np.flatnonzero(timeline.only_decode).tolist():
        most = LONGEST_SPAN if part and batches[place] == batches[part[0]] else SHORTEST_SPAN
        if part and (len(part) >= most or place != part[-1] + 1):
            yield Span(float(steps_s[part].sum()), _decodes(timeline, part), load)
            part = []
        part.append(place)
    if part:
        yield Span(float(steps_s[part].sum()), _decodes(timeline, part), load)


def _prefilling(timeline: Timeline, load: int, limits: Limits) -> Iterator[Span]:
    """Of each request whose prompt had no other beside it."""
    for request in timeline.served:
        during = timeline.steps_during(request)
        begins_s, ends_s = timeline.begins_s[during], timeline.ends_s[during]
        if not len(ends_s):
            if timeline.waiting_between(request.sent_s, request.first_s) == 1:
                steps = _with_prompt([], request, limits)
                yield Span(request.first_s - request.sent_s, steps, load, request.prompt_tokens)
            continue
        seconds = float((ends_s - begins_s).sum())
        is_watched = begins_s[0] <= request.sent_s and ends_s[-1] >= request.first_s
        is_unbroken = math.isclose(seconds, ends_s[-1] - begins_s[0], rel_tol=0.05)
        if is_watched and is_unbroken and timeline.waiting_between(begins_s[0], ends_s[-1]) == 1:
            decodes = _decodes(timeline, range(during.start, during.stop))
            last = int(np.abs(ends_s - request.first_s).argmin()) + 1
            yield Span(seconds, _with_prompt(decodes[:last], request, limits) + decodes[last:], load)


def _decodes(timeline: Timeline, places: Iterable[int]) -> list[Work]:
    return [Work(decoded_tokens=timeline.batches[n], context_tokens=timeline.contexts[n]) for n in places]


def _with_prompt(decodes: list[Work], request: Served, limits: Limits) -> list[Work]:
    """These steps with the request's prompt, which shares the last of them unless prefill comes first."""
    sharing = [] if limits.prefill_first else decodes
    budget = limits.max_num_batched_tokens if limits.chunked_prefill else None
    size = (
        max(1, int(budget - (sharing[-1].decoded_tokens if sharing else 0)))
        if budget
        else request.prompt_tokens
    )
    starts = range(min(request.cached_tokens, request.prompt_tokens - 1), request.prompt_tokens, size)
    shared = min(len(sharing), len(starts))
    hosts = [Work()] * (len(starts) - shared) + decodes[len(decodes) - shared :]
    chunks = [
        host.with_chunk(start, min(size, request.prompt_tokens - start))
        for host, start in zip(hosts, starts, strict=True)
    ]
    return decodes[: len(decodes) - shared] + chunks
