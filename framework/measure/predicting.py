"""What a measurement does differently where the engine is simulated: what it leaves out, and its errors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from inferlab.contracts.findings import Finding
from inferlab.contracts.predictions import Prediction
from inferlab.load.plan import Tally
from inferlab.measure.answer_room import is_judge
from inferlab.measure.point import Point
from inferlab.measure.sending import Sent, send_again

ROUNDING = 1e-6  # a metric that is 0 in truth, such as a wait, may be this far off by the floats of its times


def without_judges(point: Point) -> tuple[Point, list[Finding]]:
    """Leaves out the metrics that score answers, and says so."""
    judges = [
        name for name, metric in {**point.automatic_metrics, **point.metrics}.items() if is_judge(metric)
    ]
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
    """A metric's error has two parts: the model's own, and what the doubt about the costs does to this load.

    The second is found by playing the load again with higher costs. Near capacity it is by far the larger.
    """
    simulation, slower = sent.run.handle.simulation, metrics
    assert simulation is not None
    if simulation.at_its_slowest:
        again = send_again(sent, point, simulation.at_its_slowest(), progress)
        slower = again.meters.score(again.run).metrics
    errors = {}
    for name, value in metrics.items():
        own, change = simulation.own_error(name), abs(slower.get(name, math.inf) - value)
        is_same = change < ROUNDING
        if own is not None and math.isfinite(change) and (is_same or abs(value) > ROUNDING):
            errors[name] = round(math.hypot(own, 0 if is_same else change / value), 4)
    return Prediction(errors)
