"""Searches with few simulations: for the fewest replicas, and for the most traffic that they take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from inferlab.measure.trials import Decision

FIRST_STRIDE = 0.15  # of the number of replicas. It doubles with each step that does not cross the answer
MOST_AIMED, LONGEST_LEAP, LEAST_GAIN = 4, 4, 1.1
CLOSE = 2.0  # times a limit, within which a miss may be bad luck
MOSTLY_IDLE = 50  # replicas for each request in flight, past which more of them change nothing
MOST_TIMES = 8.0  # the traffic
TOLERANCE = 1.045


@dataclass(frozen=True)
class Tried:
    decision: Decision
    share: float  # of its limit, that the metric nearest to one may reach

    @property
    def passes(self) -> bool:
        return self.decision.outcome == "sustained"


def fewest_replicas(attempt: Callable[[int], Tried], guess: float, most: int) -> int | None:
    """None if no number up to `most` keeps the limits."""
    tried: dict[int, Tried] = {}
    low, high = 0, None  # the most that are known to miss, and the fewest that are known to pass
    replicas, stride = min(max(1, math.ceil(guess)), most), FIRST_STRIDE
    while high != low + 1:
        tried[replicas] = last = attempt(replicas)
        low, high = (low, replicas) if last.passes else (replicas, high)
        if high is None:
            is_idle = low > MOSTLY_IDLE * max(1, last.decision.in_flight)
            if low == most or is_idle or last.decision.outcome == "invalid":
                return None
            replicas = min(
                max(math.ceil(low * (1 + stride)), min(_aim(tried) or 0, LONGEST_LEAP * low)), most
            )
        else:
            usual = (low + high) // 2 if low else math.floor(high / (1 + stride))
            replicas = max(low + 1, min(_aim(tried) or usual, high - 1))
        stride *= 2
    # Routing may happen to put long requests together on some number of replicas, and not on one fewer.
    if high > 2 and tried[high - 1].share < CLOSE and attempt(high - 2).passes:
        return fewest_replicas(attempt, high - 2, high - 2)
    return high


def _aim(tried: Mapping[int, Tried]) -> int | None:
    """Where a power law through the last two meets the limits. At a knee it misleads, so only at first."""
    if not 2 <= len(tried) <= MOST_AIMED:
        return None
    (few, worse), (many, better) = sorted((replicas, tried[replicas].share) for replicas in list(tried)[-2:])
    if not math.inf > worse > LEAST_GAIN * better > 0:
        return None
    return math.ceil(many * math.pow(better, math.log(many / few) / math.log(worse / better)))


def most_traffic(keeps_limits: Callable[[float], bool], replicas: int) -> float:
    """How many times the traffic they were seen to take. As one fewer missed, that is seldom much more."""
    low, top = 1.0, replicas / (replicas - 1) if replicas > 1 else 2.0
    while True:
        high = top
        while high / low > TOLERANCE:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if keeps_limits(middle) else (low, middle)
        if high < top or not keeps_limits(top):
            return low
        if top == MOST_TIMES:
            return top
        low, top = top, min(top**3, MOST_TIMES)
