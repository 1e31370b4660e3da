"""A chart of one metric against the swept keys."""

import textwrap

import numpy as np
from matplotlib.ticker import NullLocator

from inferlab.contracts.metrics import MetricSpec
from inferlab.results.charts.drawing import (
    COLOURS,
    HOLLOW,
    INK,
    MAX_POINTS,
    Chart,
    Layout,
    cross_invalid,
    finish,
    new_axes,
    spread,
    whiskers,
)
from inferlab.results.measured import PointResults
from inferlab.results.wording import figure, heading, show, title

MAX_BARS = 40


def against_keys(layout: Layout, metric: MetricSpec) -> Chart | None:
    measured = [point for point in layout.points if point.values(metric.name)]
    if len(measured) < 2:
        return None
    return _lines(layout, measured, layout.x, metric) if layout.x else _bars(layout, measured, metric)


def _lines(layout: Layout, measured: list[PointResults], key: str, metric: MetricSpec) -> Chart:
    axes = new_axes()
    for name, points in layout.series.items():
        points = [point for point in points if point.values(metric.name)]
        xs, ys = [p.swept[key] for p in points], _means(points, metric)
        label = name if len(layout.series) <= MAX_POINTS else None
        look = HOLLOW if any(point.is_predicted for point in points) else {"ms": 4}
        axes.errorbar(
            xs, ys, whiskers(points, metric.name), marker="o", elinewidth=1, lw=1.5, label=label, **look
        )
        cross_invalid(axes, points, xs, ys)
    values = sorted({point.swept[key] for point in layout.points})
    if values[0] > 0 and values[-1] >= 30 * values[0] and np.median(values) < values[-1] / 4:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        if len(values) <= 8:
            axes.set_xticks(values)
    elif len(values) <= 8 and min(np.diff(values), default=np.inf) > np.ptp(values) / 24:
        axes.set_xticks(values)
    axes.set(xlabel=title(MetricSpec(key)), ylabel=title(metric))
    axes.update_datalim([(values[0], 0)])
    axes.autoscale_view()
    axes.set_ylim(bottom=min(0, *_means(layout.points, metric)))
    return finish(axes, heading(f"{metric.title} by {MetricSpec(key).title}"), measured, [metric.name])


def _bars(layout: Layout, measured: list[PointResults], metric: MetricSpec) -> Chart:
    points = spread(measured, MAX_BARS)
    axes = new_axes(height=1.3 + 0.28 * len(points))
    places, means = range(len(points)), _means(points, metric)
    kinds = [show(list(point.swept.values())[-1:]) for point in points]  # the last swept key sets the colour
    colours = [COLOURS[list(dict.fromkeys(kinds)).index(kind) % len(COLOURS)] for kind in kinds]
    bars = axes.barh(places, means, 0.65, color=colours, xerr=whiskers(points, metric.name), ecolor=INK)
    for bar, point, colour in zip(bars, points, colours, strict=True):
        if point.is_predicted:
            bar.set(facecolor="white", edgecolor=colour, hatch="///")
    axes.bar_label(bars, [figure(mean) for mean in means], padding=6, fontsize=9)
    cross_invalid(axes, points, means, places)
    axes.set_yticks(places, [textwrap.fill(layout.name(point), 36) for point in points], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set(xlim=(min(0, *means), None), xlabel=title(metric))
    axes.grid(False, axis="y")
    some = f" ({len(points)} of {len(measured)} points)" if len(points) < len(measured) else ""
    return finish(axes, heading(metric.title + some), points, [metric.name], numeric_y=False)


def _means(points: list[PointResults], metric: MetricSpec) -> list[float]:
    return [point.mean(metric.name) or 0 for point in points]
