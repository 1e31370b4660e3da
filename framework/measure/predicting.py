"""What a measurement does differently where the engine is simulated: what it leaves out, and its errors."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding
from inferlab.contracts.predictions import Prediction
from inferlab.contracts.simulations import Simulation
from inferlab.load.plan import Tally
from inferlab.measure.answer_room import is_judge
from inferlab.measure.point import Point
from inferlab.measure.sending import Sent, send_again

ROUNDING = 1e-6  # a metric that is 0 in truth, such as a wait, may be this far off by the floats of its times
# Chance evens out in a long load, so the plays by chance end at so many, or at so many requests in all.
MOST_CHANCES, REQUESTS_BY_CHANCE = 8, 2000


def without_judges(point: Point) -> tuple[Point, list[Finding]]:
    """Leaves out the metrics that score answers, and says so."""
    offered = {**point.automatic_metrics, **point.metrics}
    judges = [name for name, metric in offered.items() if is_judge(metric) or name in point.auditors]
    metrics, automatic = (
        {name: metric for name, metric in each.items() if name not in judges}
        for each in (point.metrics, point.automatic_metrics)
    )
    notes = [
        Finding("unverified", f"the metric {name} gives no figures, as a simulation has no answers to judge")
        for name in judges
        if name in point.metrics
    ]
    return replace(point, metrics=metrics, automatic_metrics=automatic), notes


def prediction_of(
    metrics: Mapping[str, float], sent: Sent, point: Point, progress: Callable[[Tally, int], None]
) -> Prediction:
    """A metric's error has two parts: the model's own, and how far it moves in other plays of the load.

    Near capacity, and in a load of a few bursts, the second is by far the larger.
    """
    simulation, plays = sent.run.handle.simulation, [metrics]
    assert simulation is not None
    for handle in _other_engines(simulation, len(sent.run.records)):
        again = send_again(sent, point, handle, progress)
        plays.append(again.meters.score(again.run).metrics)
    errors = {}
    for name, value in metrics.items():
        own, change = simulation.own_error(name), max(abs(play.get(name, math.inf) - value) for play in plays)
        is_same = change < ROUNDING
        if own is not None and math.isfinite(change) and (is_same or abs(value) > ROUNDING):
            errors[name] = round(math.hypot(own, 0 if is_same else change / value), 4)
    return Prediction(errors)


def _other_engines(simulation: Simulation, requests: int) -> Iterator[Handle]:
    """Those that the real server may as well be like."""
    if simulation.at_its_slowest:
        yield simulation.at_its_slowest()
    if simulation.by_chance:
        yield from map(simulation.by_chance, range(min(MOST_CHANCES, REQUESTS_BY_CHANCE // requests)))
