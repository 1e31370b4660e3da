"""Searches with few simulations: for the fewest replicas, and for the most traffic that they take."""

import math
from collections.abc import Callable
from functools import cache

from inferlab.measure.trials import Decision

FIRST_STRIDE = 0.15  # of the number of replicas. It doubles with each step that does not cross the answer
MOSTLY_IDLE = 50  # replicas for each request in flight, past which more of them change nothing
MOST_TIMES = 8.0  # the traffic
TOLERANCE = 1.045


def fewest_replicas(
    decide: Callable[[int], Decision], is_close: Callable[[int], bool], guess: float, most: int
) -> int | None:
    """None if no number up to `most` keeps the limits. `is_close` tells whether a miss may be bad luck."""
    decide = cache(decide)

    def passes(replicas: int) -> bool:
        return decide(replicas).outcome == "sustained"

    low, high = 0, None  # the most that are known to miss, and the fewest that are known to pass
    replicas, stride = min(max(1, math.ceil(guess)), most), FIRST_STRIDE
    while high != low + 1:
        if passes(replicas):
            high = replicas
        else:
            low, decision = replicas, decide(replicas)
            is_last = replicas == most or replicas > MOSTLY_IDLE * max(1, decision.in_flight)
            if high is None and (is_last or decision.outcome == "invalid"):
                return None
        if high is None:
            replicas = min(math.ceil(low * (1 + stride)), most)
        else:
            replicas = (low + high) // 2 if low else max(1, math.floor(high / (1 + stride)))
        stride *= 2
    # Routing may happen to put long requests together on some number of replicas, and not on one fewer.
    while high > 2 and is_close(high - 1) and passes(high - 2):
        high -= 2
        while high > 1 and passes(high - 1):
            high -= 1
    return high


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
