"""What a load truly gives on the batching scheduler. It is computed, and shares no code with inferlab."""

import heapq
import math
import random
from dataclasses import dataclass

import numpy as np

from support.batching import WAKE_S, Scheduler, Sequence

SETTLING_CYCLES = 4
SERVED = np.dtype([(name, float) for name in ("sent_s", "first_s", "finished_s", "tokens")])


@dataclass(frozen=True)
class Lengths:
    input_len: int
    output_len: int
    range_ratio: float = 0.0

    def draw(self, chance):
        low, high = 1 - self.range_ratio, 1 + self.range_ratio
        means = self.input_len, self.output_len
        return Sequence(*(chance.randint(math.floor(low * mean), math.ceil(high * mean)) for mean in means))


def closed_loop(settings, users, lengths, *, seeds=20, cycles=60):
    """The figures of a long run whose users begin at independent, uniformly random points of a cycle.

    They are averaged over seeds, as with fixed lengths a closed loop never forgets how it began.
    """

    def steady(cycle_s, seed):
        chance = random.Random(seed)
        starts_s = [cycle_s * chance.random() for _ in range(users)]
        served = serve(settings, starts_s, lengths, chance, asks_again=users * (SETTLING_CYCLES + cycles))
        served = served[users * SETTLING_CYCLES : -2 * users]
        done = served["tokens"].sum() / (served["finished_s"] - served["sent_s"]).sum()
        return figures(served) | {"output_throughput": users * done}

    cycle_s = steady(0, seed=0)["mean_e2el_ms"] / 1000
    runs = [steady(cycle_s, seed) for seed in range(seeds)]
    return {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}


def capacity(settings, lengths, limits, *, requests=100_000, low=0.25, high=256):
    """The highest rate at which so many requests, arriving at random, meet the limits. To within 1%."""

    def meets(rate):
        times_s = np.random.default_rng(0).exponential(1 / rate, requests).cumsum().tolist()
        found = figures(serve(settings, times_s, lengths, random.Random(0)))
        return all(found[name] <= limit for name, limit in limits.items())

    while high / low > 1.01:
        rate = math.sqrt(low * high)
        low, high = (rate, high) if meets(rate) else (low, rate)
    return low


def serve(settings, times_s, lengths, chance, asks_again=0):
    """The requests in the order sent. The first `asks_again` answers each bring a new request at once."""
    scheduler, due_s, now_s = Scheduler(settings), sorted(times_s), 0.0
    rows, row_of = [], {}
    while due_s or not scheduler.is_idle:
        if scheduler.is_idle:
            now_s = max(now_s, due_s[0]) + WAKE_S
        while due_s and due_s[0] < now_s:  # one that is sent as a step begins is too late for it
            scheduler.add(sequence := lengths.draw(chance))
            rows.append(row_of.setdefault(sequence, [heapq.heappop(due_s)]))
        step = scheduler.step()
        now_s += step.cost_s
        for sequence in step.emitted:
            if sequence.generated == 1:
                row_of[sequence].append(now_s)
            if sequence.generated == sequence.output_len:
                row_of.pop(sequence).extend([now_s, sequence.output_len])
                if (asks_again := asks_again - 1) >= 0:
                    heapq.heappush(due_s, now_s)
    return np.array(list(map(tuple, rows)), SERVED)


def figures(served):
    seconds = {
        "ttft": served["first_s"] - served["sent_s"],
        "e2el": served["finished_s"] - served["sent_s"],
        "tpot": (served["finished_s"] - served["first_s"]) / np.maximum(served["tokens"] - 1, 1),
    }
    found = {f"mean_{name}_ms": 1000 * each.mean() for name, each in seconds.items()}
    for percent in (90, 99):
        found |= {
            f"p{percent}_{name}_ms": 1000 * np.percentile(each, percent) for name, each in seconds.items()
        }
    return found
