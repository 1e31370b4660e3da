"""How many sessions a load needs, where `dataset.num_prompts` leaves that open."""

import math

from inferlab.contracts.run import Run
from inferlab.measure.point import Point
from inferlab.measure.window import session_spans_s

FEWEST = 32
FOR_EACH_USER = 8
OUTSIDE_THE_WINDOW = 3  # for each user, at most: two in the ramp and one in the drain
PAST_A_PERCENTILE = 5  # samples beyond it, so that one slow answer does not leave it without bounds
GROWTH = 4
LONGEST_TO_REPEAT_S = 60.0
MOST = 1_000_000
MOST_LOADS = 4  # of one measurement


def first_size(point: Point) -> int:
    load, users = point.load, point.load.users or 0
    sizes = [FEWEST, FOR_EACH_USER * users, for_percentile(point)]
    if load.rate and load.duration_s:  # with room for arrivals that happen to come early
        expected = load.rate * load.duration_s
        sizes.append(math.ceil(expected + 5 * math.sqrt(expected / load.burstiness)))
    return min(max(sizes), MOST)


def for_percentile(point: Point) -> int:
    """Enough for the most extreme percentile that a limit or the pick names."""
    if point.question.percent is None:
        return 0
    share_past = 1 - point.question.percent / 100
    return round(PAST_A_PERCENTILE / share_past) + OUTSIDE_THE_WINDOW * (point.load.users or 0)


def next_size(point: Point, size: int, run: Run) -> int | None:
    """The size to try after a load was too short. None if more would not help, or would take too long."""
    load = point.load
    if len(session_spans_s(run.records)) < size or size >= MOST:
        return None
    if load.duration_s:  # with room for a server that gets quicker. What is never sent costs little
        return min(math.ceil(2 * size * max(1, load.duration_s / run.duration_s)), MOST)
    if load.users:
        return min(GROWTH * size, MOST) if size == first_size(point) else None
    # A rate that the server cannot serve never settles.
    return min(GROWTH * size, MOST) if GROWTH * run.duration_s < LONGEST_TO_REPEAT_S else None
