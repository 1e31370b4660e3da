"""What metric plugins sampled during a load, on one time axis with its latencies."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from inferlab.contracts.metrics import MetricSpec, Series
from inferlab.results.charts.drawing import COLOURS, INK, Chart, finish
from inferlab.results.charts.requests import LATENCIES, Requests, median_latencies_ms
from inferlab.results.wording import heading, printable

PANEL_HEIGHT = 0.95
FEWEST_VALUES = 3
GAP = 5  # a line breaks where readings are so many times further apart than usual


def beside_latencies(point: Requests, sampled: list[Series]) -> Chart | None:
    """A panel for each latency and for each title, with a line for each replica."""
    if not any(len(series.values) >= FEWEST_VALUES for series in sampled):
        return None
    panels: dict[str, list[Series]] = {}
    for series in [*_latencies(point), *sampled]:
        panels.setdefault(series.title, []).append(series)
    drawing = Figure((5.2, 0.8 + PANEL_HEIGHT * len(panels)), layout="constrained")
    column = drawing.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    replicas = sorted({series.replica for series in sampled if series.replica is not None})
    for axes, lines in zip(column, panels.values(), strict=True):
        _draw_panel(axes, lines, is_fleet=bool(replicas))
    for replica in replicas:  # one legend for all panels
        column[-1].plot([], [], color=_colour(replica), label=f"replica {replica}")
    column[-1].set(xlabel="Time from the start (s)", xlim=(0, None))
    title = f"The server with {point.name}" if point.name else "The server over time"
    return finish(column[-1], title, [point.results])


def _latencies(point: Requests) -> list[Series]:
    rows, found = point.first_repeat, []
    for title, end in LATENCIES.items():
        for replica in np.unique(rows["replica"]).tolist():
            times_s, medians_ms = median_latencies_ms(rows[rows["replica"] == replica], end)
            if times_s:
                found.append(Series(title, times_s, medians_ms, "ms", None if replica < 0 else replica))
    return found


def _draw_panel(axes: Axes, lines: list[Series], *, is_fleet: bool) -> None:
    for series in lines:
        gaps_s = np.diff(series.times_s)
        has_gaps = series.title not in LATENCIES and len(gaps_s) > 0
        breaks = 1 + np.flatnonzero(gaps_s > GAP * np.median(gaps_s)) if has_gaps else np.empty(0, int)
        xs, ys = (
            np.insert(np.asarray(each, float), breaks, np.nan) for each in (series.times_s, series.values)
        )
        colour = INK if is_fleet and series.replica is None else _colour(series.replica)
        marker = "o" if len(xs) <= 30 or len(breaks) else ""
        axes.plot(xs, ys, lw=1.1, marker=marker, ms=1.8, color=colour, clip_on=False)
    title, unit = heading(lines[0].title), lines[0].unit
    # With `y` set, matplotlib does not work out where the title fits, which is slow.
    axes.set_title(printable(f"{title} ({unit})" if unit else title), loc="left", fontsize=9, y=1, pad=3)
    top = 1 if unit == MetricSpec.SHARE else axes.dataLim.y1
    axes.set_ylim(min(0, axes.dataLim.y0), 1.08 * top if top > 0 else 1)
    is_whole = unit != MetricSpec.SHARE and all(value == round(value) for s in lines for value in s.values)
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10], integer=is_whole))
    axes.yaxis.set_major_formatter("{x:,.7g}")


def _colour(replica: int | None) -> str:
    return COLOURS[(replica or 0) % len(COLOURS)]
