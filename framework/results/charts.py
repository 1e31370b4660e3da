"""The report's charts, each as SVG text."""

import io
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from inferlab.results.folder import PointResults, SweepResults, show
from inferlab.results.intervals import margin
from inferlab.results.table import figure, short_names

MAX_POINTS = 10  # in a chart that draws each point apart: as many as there are colours
MAX_BARS = 40
MAX_MARKS = 150  # requests drawn for one point
COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626"]
COLOURS += ["#0891b2", "#a16207", "#db2777", "#65a30d", "#475569"]
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # labels are users' text
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8edf3",
    "xtick.color": "#475569",
    "ytick.color": "#475569",
    "legend.frameon": False,
    "legend.fontsize": 8,
}

T = TypeVar("T")


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    charts: list[Chart]


def draw_sections(sweep: SweepResults) -> list[Section]:
    points = [point for point in sweep.points if point.results]
    layout = _Layout(points, sweep.swept_keys)
    shown = _spread(points, MAX_POINTS)
    times = [_request_times(point) for point in shown]
    some = f" {len(shown)} of the {len(points)} points are shown." if len(shown) < len(points) else ""
    many = len(points) > 1
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        sections = [
            Section(
                "Metrics against the swept keys",
                "Whiskers are 95% intervals over repeats, if any. A cross marks an invalid point.",
                [_against_keys(layout, metric) for metric in sweep.main_metrics if many],
            ),
            Section(
                "Latency distributions",
                f"The share of successful requests that took at most so long, over all repeats.{some}",
                _distributions([layout.name(point) for point in shown], times),
            ),
            Section(
                "Latency by turn",
                f"The mean over all sessions and repeats, with turns counted from 0.{some}",
                _by_turn([layout.name(point) for point in shown], times),
            ),
            Section(
                "Throughput against latency",
                f"A mark for each point{f', joined along {layout.x}' if layout.x else ''}. "
                "Up and to the left is better.",
                _trade_off(layout) if many else [],
            ),
            Section(
                "Requests over time",
                f"A line for each request of the first repeat, or for {MAX_MARKS} spread over it: grey while "
                f"it waited to be sent, orange until its first token, then blue; red if it failed.{some}",
                [
                    _timeline(layout.name(point), own[0])
                    for point, own in zip(shown, times, strict=True)
                    if len(own[0])
                ],
            ),
        ]
    return [section for section in sections if section.charts]


class _Layout:
    """Which swept key runs along the x axis, if a numeric one can, and the series that the others make."""

    def __init__(self, points: list[PointResults], keys: list[str]) -> None:
        self.points = points
        self._names = short_names(keys)
        numeric = [key for key in keys if all(type(p.swept.get(key)) in (int, float) for p in points)]
        self.x = max(numeric, key=lambda key: len({p.swept[key] for p in points}), default=None)
        self.series: dict[str, list[PointResults]] = defaultdict(list)
        for point in sorted(points, key=lambda p: p.swept[self.x] if self.x else 0):
            self.series[self.name(point, without=self.x)].append(point)

    def name(self, point: PointResults, without: str | None = None) -> str:
        parts = (f"{self._names[key]}={show(value)}" for key, value in point.swept.items() if key != without)
        return ", ".join(part if len(part) <= 40 else f"{part[:15]}…{part[-24:]}" for part in parts)


def _against_keys(layout: _Layout, metric: str) -> Chart:
    if layout.x is None:
        return _bars(layout, metric)
    axes = _new_axes()
    for name, points in layout.series.items():
        points = [point for point in points if point.values(metric)]
        xs, ys = [p.swept[layout.x] for p in points], _means(points, metric)
        axes.errorbar(xs, ys, _margins(points, metric), marker="o", ms=4, capsize=3, lw=1.5, label=name)
        _cross_invalid(axes, points, xs, ys)
    values = sorted({point.swept[layout.x] for point in layout.points})
    if values[0] > 0 and values[-1] >= 30 * values[0] and np.median(values) < values[-1] / 4:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    elif len(values) <= 8 and min(np.diff(values), default=np.inf) > np.ptp(values) / 16:
        axes.set_xticks(values)
    axes.set_xlabel(layout.x)
    axes.update_datalim([(values[0], 0)])
    axes.autoscale_view()
    axes.set_ylim(bottom=min(0, *_means(layout.points, metric)))
    return Chart(metric, _svg(axes))


def _bars(layout: _Layout, metric: str) -> Chart:
    measured = [point for point in layout.points if point.values(metric)]
    points = _spread(measured, MAX_BARS)
    axes = _new_axes(height=0.9 + 0.28 * len(points))
    places, means = range(len(points)), _means(points, metric)
    kinds = [show(list(point.swept.values())[-1:]) for point in points]  # the last swept key sets the colour
    colours = [COLOURS[list(dict.fromkeys(kinds)).index(kind) % len(COLOURS)] for kind in kinds]
    bars = axes.barh(places, means, 0.65, color=colours, xerr=_margins(points, metric), ecolor="#0f172a")
    axes.bar_label(bars, [figure(mean) for mean in means], padding=6, fontsize=8)
    _cross_invalid(axes, points, means, places)
    axes.set_yticks(places, [layout.name(point) for point in points], fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlim(left=min(0, *means))
    axes.grid(False, axis="y")
    some = f" ({len(points)} of {len(measured)} points)" if len(points) < len(measured) else ""
    return Chart(metric + some, _svg(axes, numeric_y=False))


def _distributions(names: list[str], times: list[list[np.ndarray]]) -> list[Chart]:
    charts = []
    for title, column in (("End-to-end latency", 3), ("Time to first token", 2)):
        axes = _new_axes()
        for name, repeats, colour in zip(names, times, COLOURS, strict=False):
            rows = np.concatenate(repeats)
            latencies_ms = 1000 * (rows[:, column] - rows[:, 1])[rows[:, 4] == 0]
            if len(ordered := np.sort(latencies_ms[~np.isnan(latencies_ms)])):
                kept = _spread(range(len(ordered)), MAX_MARKS)
                shares = [0, *(100 * (place + 1) / len(ordered) for place in kept)]
                axes.step([ordered[0], *ordered[kept]], shares, where="post", color=colour, label=name)
        if axes.lines:
            axes.set(xlabel="ms", ylabel="% of requests", ylim=(0, 102))
            axes.set_xlim(left=0)
            charts.append(Chart(title, _svg(axes)))
    return charts


def _by_turn(names: list[str], times: list[list[np.ndarray]]) -> list[Chart]:
    charts = []
    for title, column in (("Time to first token, by turn", 2), ("End-to-end latency, by turn", 3)):
        axes = _new_axes()
        for name, repeats, colour in zip(names, times, COLOURS, strict=False):
            rows = np.concatenate(repeats)
            rows = rows[(rows[:, 4] == 0) & ~np.isnan(rows[:, column])]
            if rows[:, 5].any():
                turns = _spread(np.unique(rows[:, 5]).tolist(), MAX_MARKS)
                latencies_ms = 1000 * (rows[:, column] - rows[:, 1])
                means_ms = [latencies_ms[rows[:, 5] == turn].mean() for turn in turns]
                axes.plot(turns, means_ms, marker="o", ms=4, lw=1.5, color=colour, label=name)
        if axes.lines:
            axes.set(xlabel="turn", ylabel="ms", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            charts.append(Chart(title, _svg(axes)))
    return charts


def _trade_off(layout: _Layout) -> list[Chart]:
    charts = []
    for latency in ("mean_e2el_ms", "p99_ttft_ms"):
        axes = _new_axes()
        for name, points in layout.series.items():
            points = [
                point for point in points if point.values(latency) and point.values("output_throughput")
            ]
            xs, ys = _means(points, latency), _means(points, "output_throughput")
            if points:
                axes.plot(xs, ys, marker="o", ms=5, lw=1, label=name)
                _cross_invalid(axes, points, xs, ys)
            for point, x, y in zip(points, xs, ys, strict=True):
                if layout.x and len(layout.points) <= 12:
                    text = show(point.swept[layout.x])
                    axes.annotate(
                        text, (x, y), (4, 5), textcoords="offset points", fontsize=8, color="#475569"
                    )
        if axes.lines:
            axes.set(xlabel=latency, ylabel="output tokens/s")
            axes.update_datalim([(0, 0)])
            axes.margins(0.08)
            axes.set(xlim=(0, None), ylim=(0, None))
            charts.append(Chart(f"output_throughput against {latency}", _svg(axes)))
    return charts


def _timeline(name: str, times: np.ndarray) -> Chart:
    axes = _new_axes(height=2.2)
    places = np.array(_spread(range(len(times)), MAX_MARKS))
    scheduled, sent, first_token, finished, failed, _ = times[places].T
    first_token = np.where(np.isnan(first_token), sent, first_token)
    for start, end, chosen, colour in (
        (scheduled, sent, sent > scheduled, "#cbd5e1"),
        (sent, first_token, failed == 0, COLOURS[1]),
        (first_token, finished, failed == 0, COLOURS[0]),
        (sent, finished, failed == 1, COLOURS[4]),
    ):
        # One path with gaps is a tenth the size of a path for each request.
        gaps = np.full(chosen.sum(), np.nan)
        xs, ys = np.c_[start[chosen], end[chosen], gaps], np.c_[places[chosen], places[chosen], gaps]
        width = min(6, max(0.7, 70 / len(places)))
        axes.plot(xs.ravel(), ys.ravel(), color=colour, lw=width, solid_capstyle="butt")
    axes.set(xlabel="s", ylabel="request")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.margins(y=0.08)
    axes.invert_yaxis()
    return Chart(name or "All requests", _svg(axes))


def _request_times(point: PointResults) -> list[np.ndarray]:
    """For each repeat [requests, 6]: scheduled, sent, first token or NaN, finished, failed, and the turn."""
    keys = ("scheduled_s", "sent_s", "first_token_s", "finished_s")
    return [
        np.array(
            [
                [*(row[key] for key in keys), row["error"] is not None, row.get("turn", 0)]
                for row in point.requests(n)
            ],
            float,
        ).reshape(-1, 6)
        for n in point.results
    ]


def _cross_invalid(axes: Axes, points: list[PointResults], xs: Sequence[float], ys: Sequence[float]) -> None:
    if marks := [(x, y) for point, x, y in zip(points, xs, ys, strict=True) if point.reasons]:
        axes.plot(*np.transpose(marks), "x", ms=9, color="#0f172a", zorder=5)


def _means(points: list[PointResults], metric: str) -> list[float]:
    return [point.mean(metric) or 0 for point in points]


def _margins(points: list[PointResults], metric: str) -> list[float] | None:
    margins = [margin(point.values(metric)) or 0 for point in points]
    return margins if any(margins) else None


def _spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, evenly spaced, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _new_axes(height: float = 3.0) -> Axes:
    return Figure((5.4, height), layout="constrained").subplots()


def _svg(axes: Axes, *, numeric_y: bool = True) -> str:
    for axis in (axes.xaxis, axes.yaxis) if numeric_y else (axes.xaxis,):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    drawing = axes.get_figure(root=True)
    assert drawing is not None
    if 1 < len(labels := axes.get_legend_handles_labels()[1]) <= MAX_POINTS:
        columns = 2 if max(map(len, labels)) <= 36 else 1
        drawing.set_figheight(drawing.get_figheight() + 0.18 * len(labels) / columns)
        drawing.legend(loc="outside lower left", ncols=columns)
    text = io.StringIO()
    drawing.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
