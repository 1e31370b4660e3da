"""A plan's charts: each limited metric, in its worst window, against the number of replicas."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from inferlab.contracts.metrics import MetricSpec
from inferlab.results.charts.drawing import COLOURS, HOLLOW, Chart, cross_invalid, finish, new_axes, whiskers
from inferlab.results.counterparts import REPLICAS
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.plans import PlanAnswer, worst
from inferlab.results.wording import heading, printable, show, title, with_unit

LINE, NEEDED, LIMIT = COLOURS[0], COLOURS[1], COLOURS[4]
WIDE = 10  # values that span more than this factor get a logarithmic axis


def against_replicas(sweep: SweepResults) -> Iterator[Chart]:
    for plan in sweep.index.plans:
        own = [p for p in sweep.points if REPLICAS in p.swept and plan.swept.items() <= p.swept.items()]
        own.sort(key=lambda point: point.swept[REPLICAS])
        for metric in plan.limits:
            if points := [point for point in own if point.values(worst(metric))]:
                yield _draw(plan, points, sweep.spec(metric))


def _draw(plan: PlanAnswer, points: list[PointResults], spec: MetricSpec) -> Chart:
    axes, metric, limit = new_axes(height=3.5), worst(spec.name), plan.limits[spec.name]
    xs, ys = [point.swept[REPLICAS] for point in points], [point.mean(metric) or 0 for point in points]
    label = f"in the worst {plan.window_s:g} s"
    axes.errorbar(xs, ys, whiskers(points, metric), marker="o", color=LINE, label=label, **HOLLOW)
    cross_invalid(axes, points, xs, ys)
    axes.axhline(limit, color=LIMIT, lw=1.2, label=f"limit of {with_unit(f'{limit:,.12g}', spec)}")
    if plan.needed and plan.needed in xs:
        at = ys[xs.index(plan.needed)]
        axes.plot(
            plan.needed, at, "*", color=NEEDED, ms=15, mec="white", zorder=6, label=f"{plan.needed} needed"
        )
    if (levels := np.array([*ys, limit])).min() > 0 and levels.max() > WIDE * levels.min():
        axes.set_yscale("log")
        is_narrow = levels.max() < WIDE**3 * levels.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(0, 1.1 * max(axes.dataLim.y1, limit) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    room = 0.5 + 0.03 * (xs[-1] - xs[0])
    axes.set(xlabel="Replicas", ylabel=title(spec), xlim=(xs[0] - room, xs[-1] + room))
    whose = "".join(f", {key}={show(value)}" for key, value in plan.swept.items())
    return finish(axes, printable(heading(f"{spec.title} against replicas{whose}")), points, [metric])
