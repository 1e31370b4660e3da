"""Decides whether one load of a capacity search keeps within the limits, or must be sent again for longer.

A trial begins with a few requests, and each further look sends several times as many. Every look is another
chance to err, so only the last decides at the usual risk. An earlier one decides only what is plain.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from inferlab.contracts.findings import REPLICA_LOST, Verdict
from inferlab.measure.bounds import (
    RISK,
    Bounds,
    Samples,
    bounds_of,
    percent_of,
    samples_needed,
    samples_of,
    slope_bounds,
)
from inferlab.measure.point import Point
from inferlab.measure.sizing import for_percentile
from inferlab.measure.verdict.evidence import Evidence
from inferlab.measure.window import FEWEST_FOR_EACH_USER, session_spans_s

EARLY_RISK = 0.0001
FIRST_LOOK = 8  # sessions
GROWTH, FASTEST_GROWTH = 4, 16
SHORTEST_S = 10.0  # a server may hold any load for a moment
# The budget: the last look ends with the first of these, but not before it can bound the percentile.
LONGEST_S, MOST_PAST_THE_PERCENTILE, MOST_SESSIONS = 600.0, 500, 20_000
# Seconds of latency gained in each second of the load. At 1, half of what is offered is served.
LEVEL, RISING, SOARING = 0.02, 0.05, 1.0
RARE_ERRORS = 0.01
FILLING_LATENCIES = 20  # for so long, latency may rise only because a batch is filling

Outcome = Literal[
    "invalid",  # no other load would do better
    "failed",
    "client",  # the client could not keep up, so the server was not tested
    "erred",  # a few requests failed, which says little of the load
    "over",  # undecided, with a metric over its limit
    "near",  # undecided, with every metric within its limit
    "starved",  # undecided, as load.duration_s holds too few requests at this load
    "sustained",
]
GRAVITY = get_args(Outcome)  # the gravest comes first
UNDECIDED = ("near", "over", "starved")
ONLY_BRIEF: tuple[Outcome, str] = "near", "the load was too brief"


@dataclass(frozen=True)
class Misses:
    """The samples that were over a limit."""

    count: int
    out_of: int
    mean_excess: float


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reason: str = ""
    in_flight: float = 0.0  # the mean number of requests
    misses: dict[str, Misses] = field(default_factory=dict)  # by metric; only where no queue grew


def first_look(point: Point) -> int:
    return max(FIRST_LOOK, (FEWEST_FOR_EACH_USER + 1) * (point.load.users or 0))


@dataclass(frozen=True)
class Look:
    """One load of a trial."""

    point: Point
    size: int  # the sessions that were asked for
    evidence: Evidence
    verdict: Verdict

    def decision(self) -> Decision:
        outcome, reason = self._objection() or self._doubt() or ("sustained", "")
        window = self.evidence.run.window
        in_flight = sum(record.finished_s - record.sent_s for record in window.completed) / window.duration_s
        is_settled = self.evidence.run.steady is not None and self._growth(RISK)[1] <= RISING
        return Decision(outcome, reason, in_flight, self._misses() if is_settled else {})

    def next_size(self) -> int | None:
        """For another look, or None if the budget has ended."""
        if self._spent_key:
            return None
        percent, run, doubt = self.point.question.percent, self.evidence.run, self._doubt()
        to_bound = samples_needed(percent, EARLY_RISK) / len(run.window.completed) if percent else 0
        factor = max(1 if doubt == ONLY_BRIEF else GROWTH, 1.2 * to_bound, 1.2 * SHORTEST_S / run.duration_s)
        if doubt and doubt[0] == "over":  # it may fail with far fewer requests than it would need to pass
            factor = GROWTH
        size = math.ceil(self.size * min(factor, FASTEST_GROWTH))
        return size if 2 * size <= self._budget else self._budget  # a look just short of it would be wasted

    def _objection(self) -> tuple[Outcome, str] | None:
        """What is sure to be wrong."""
        codes = {finding.code for finding in self.verdict.findings}
        run = self.evidence.run
        if REPLICA_LOST in codes:  # its errors say nothing of what the whole fleet can take
            return "invalid", next(each.message for each in self.verdict.reasons if each.code == REPLICA_LOST)
        specs = (spec for name, spec in self.evidence.scored.specs.items() if name in self._limits)
        if "errors" in codes and not any("errors" in spec.shown_with for spec in specs):  # no limit on them
            failed = f"{len(run.records) - len(run.completed)} of {len(run.records)} requests failed"
            if len(run.completed) > (1 - RARE_ERRORS) * len(run.records):
                return "erred", f"{failed}, as they might at any load: set load.max_error_share to allow it"
            return "failed", failed
        if "client_lag" in codes:
            return "client", f"the client could not keep up, with load.workers={self.point.load.workers}"
        if others := [reason.code for reason in self.verdict.reasons if reason.code != "errors"]:
            return "invalid", f"the point is invalid ({', '.join(others)})"
        if lacking := self._limits.keys() - self._metrics.keys():
            return "invalid", f"there is no {', '.join(sorted(lacking))}"
        # Users who were measured whole began in a burst, whose misses are not the server's.
        if self.evidence.workload.due_s is not None or not self._lacks_steady_state:
            for metric, limit in self._limits.items():
                if (low := self._bounds(metric).low) is not None and low > limit:
                    return "failed", f"{self._stated(metric)}, over the limit of {limit:g}"
        if "slot_wait" in codes:
            return "failed", "requests waited for a slot (load.concurrency), which the limits do not see"
        least, quickest_s = self._growth(self._risk)[0], self._latencies_s.min()
        has_filled = self.evidence.run.duration_s > FILLING_LATENCIES * quickest_s
        # A bunch of arrivals gives this much even to a server that keeps up.
        by_chance = 1 / math.sqrt(len(self._latencies_s))
        if least > max(by_chance, SOARING if not has_filled else LEVEL if self._spent_key else RISING):
            return "failed", f"the queue grew, by at least {least:.2g} s of latency each second"
        return None

    def _doubt(self) -> tuple[Outcome, str] | None:
        """What keeps a load from passing, though it may be within the limits."""
        remedy = f"raise {self._spent_key} to decide"
        percent, sent = self.point.question.percent, len(self.evidence.run.records)
        if percent and self._spent_key == "dataset.num_prompts" and sent < samples_needed(percent):
            return "invalid", f"{sent} requests are too few to bound p{percent:g}: {remedy}"
        for metric, limit in self._limits.items():
            if self._metrics[metric] > limit:
                return "over", f"{self._stated(metric)}, and may be over the limit of {limit:g}: {remedy}"
        if self._lacks_steady_state:
            return "near", f"the load was too short to have a steady state: {remedy}"
        for metric, limit in self._limits.items():
            if (high := self._bounds(metric).high) is None:
                count = len(self.evidence.run.window.completed)
                outcome: Outcome = "starved" if self._spent_key == "load.duration_s" else "near"
                return outcome, f"{count} requests are too few to bound {metric}: {remedy}"
            if high > limit:
                return "near", f"{self._stated(metric)}, and may be over the limit of {limit:g}: {remedy}"
        if self._growth(RISK if self._spent_key else RISK / 5)[1] > LEVEL:
            return "near", f"the queue may have been growing: {remedy}"
        if self.evidence.run.duration_s < SHORTEST_S and not self._spent_key:
            return ONLY_BRIEF
        return None

    def _bounds(self, metric: str) -> Bounds:
        """A metric with no samples of its own is taken at its word, once the load has been long enough."""
        if bounds := bounds_of([metric], self.evidence.scored.distributions, self._risk).get(metric):
            return bounds
        is_long = self._spent_key or self.evidence.run.duration_s >= SHORTEST_S
        return Bounds(self._metrics[metric], self._metrics[metric]) if is_long else Bounds()

    def _growth(self, risk: float) -> tuple[float, float]:
        """The bounds on how fast latency rises. Users wait for their answers, so their queue cannot grow."""
        if self.evidence.workload.due_s is None:
            return 0.0, 0.0
        due_s = np.array([record.scheduled_s for record in self.evidence.run.window.completed])
        order = np.argsort(due_s)
        return slope_bounds(due_s[order], self._latencies_s[order], risk)

    def _misses(self) -> dict[str, Misses]:
        misses = {}
        for metric, limit in self._limits.items():
            samples = samples_of(metric, self.evidence.scored.distributions)
            if samples is not None and len(over := samples[samples > limit]):
                allowed = 1 - (percent_of(metric) or 50) / 100
                if len(over) > allowed * len(samples) / 2:
                    misses[metric] = Misses(len(over), len(samples), float(over.mean() - limit))
        return misses

    def _stated(self, metric: str) -> str:
        return f"{metric} is {self._metrics[metric]:,.4g}"

    @cached_property
    def _metrics(self) -> Mapping[str, float]:
        return self.evidence.scored.metrics

    @property
    def _limits(self) -> Mapping[str, float]:
        return self.point.question.limits

    @property
    def _risk(self) -> float:
        return RISK if self._spent_key else EARLY_RISK

    @property
    def _lacks_steady_state(self) -> bool:
        return self.evidence.run.steady is None and self.point.load.window != "all"

    @cached_property
    def _latencies_s(self) -> Samples:
        return np.array([r.finished_s - r.scheduled_s for r in self.evidence.run.window.completed])

    @cached_property
    def _spent_key(self) -> str | None:
        """If this is the last look that the budget allows, the key that would allow more."""
        given, begun = len(self.evidence.workload.sessions), len(session_spans_s(self.evidence.run.records))
        if given < self.size:
            return "dataset.num_prompts"
        return "load.duration_s" if begun < given or 1.5 * self.size > self._budget else None

    @cached_property
    def _budget(self) -> int:
        """In sessions."""
        load, run = self.point.load, self.evidence.run
        per_s = load.rate or len(run.window.records) / run.window.duration_s * self.size / len(run.records)
        if load.duration_s:
            return math.ceil(per_s * load.duration_s * (1 if load.rate else 2))
        percent = self.point.question.percent or 90
        most = min(MOST_PAST_THE_PERCENTILE * 100 / (100 - max(percent, 90)), MOST_SESSIONS)
        fewest = max(for_percentile(self.point), first_look(self.point))
        return max(math.ceil(min(per_s * LONGEST_S, most)), fewest)
