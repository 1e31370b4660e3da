"""What all charts share: their look, their names for points, and their way to SVG."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from inferlab.contracts.metrics import CONVENTIONS
from inferlab.results.measured import PointResults, how_predicted
from inferlab.results.table import short_names
from inferlab.results.wording import percent, printable, show

MAX_POINTS = 10  # in a chart that draws each point apart: as many as there are colours
NOTE_LETTERS = 78  # that fit in a line below the title
MARK = "drawn-by-inferlab"  # the id in a chart's SVG that tells it from a user's file
INK, GREY, PREDICTED = "#0f172a", "#475569", "#6b21a8"
COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626"]
COLOURS += ["#0891b2", "#a16207", "#db2777", "#65a30d", "#475569"]
HOLLOW: dict[str, Any] = {"ls": "--", "ms": 5, "mfc": "white", "capsize": 3}  # how predictions are drawn
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # labels are users' text
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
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
    "legend.fontsize": 9,
    "svg.hashsalt": "inferlab",  # the same results give the same file
}

T = TypeVar("T")


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    caption: str = ""


class Layout:
    """Which swept key runs along the x axis, if a numeric one can, and the series that the others make."""

    def __init__(self, points: list[PointResults], keys: list[str]) -> None:
        self.points = points
        self._names = short_names(keys)
        self._is_mixed = len({point.is_predicted for point in points}) > 1
        numeric = [key for key in keys if all(type(p.swept.get(key)) in (int, float) for p in points)]
        counts = {key: len({point.swept[key] for point in points}) for key in numeric}
        self.x = max((key for key in numeric if counts[key] > 1), key=counts.__getitem__, default=None)
        self.series: dict[str, list[PointResults]] = defaultdict(list)
        for point in sorted(points, key=lambda p: p.swept[self.x] if self.x else 0):
            self.series[self.name(point, without=self.x)].append(point)

    def name(self, point: PointResults, without: str | None = None) -> str:
        parts = (
            show(value) if key == "case" else f"{self._names[key].replace('_', ' ')} {show(value)}"
            for key, value in point.swept.items()
            if key != without
        )
        name = ", ".join(part if len(part) <= 40 else f"{part[:15]}…{part[-24:]}" for part in parts)
        name += " (predicted)" * (self._is_mixed and point.is_predicted)
        # matplotlib keeps a label out of the legend if it begins with an underscore.
        return printable(" ".join(name.split())).lstrip("_")


def new_axes(height: float = 3.2, width: float = 5.2) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def finish(
    axes: Axes,
    title: str,
    points: Sequence[PointResults],
    metrics: Sequence[str] = (CONVENTIONS.latency,),
    *,
    numeric_y: bool = True,
    least_in_legend: int = 2,
) -> Chart:
    """With its title in it, so that it also stands alone as a file.

    If any of the points that it draws is predicted, it says so, with the expected error of those metrics.
    """
    for axis in (axes.xaxis, axes.yaxis) if numeric_y else (axes.xaxis,):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    drawing = axes.get_figure(root=True)
    assert drawing is not None
    drawing.set_gid(MARK)
    letters = int(11 * drawing.get_figwidth())
    notes = []
    if kind := how_predicted(points):
        title, notes = f"{title.removesuffix(' (predicted)')} ({kind})", _error_notes(points, metrics)
    lines = textwrap.fill(title, letters) + "\n " * len(notes)  # empty lines make room for the notes
    heading = drawing.suptitle(lines, x=0.01, ha="left", fontsize=11, weight="bold", color=INK)
    if notes:
        drawing.set_figheight(drawing.get_figheight() + 0.18 * len(notes))
        axes.annotate("\n".join(notes), (0, 0), xycoords=heading, size=9, color=PREDICTED, in_layout=False)
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 30))
    if least_in_legend <= len(labels := axes.get_legend_handles_labels()[1]) <= MAX_POINTS + 4:
        for columns in (3, 2, 1):  # as many as fit
            legend = drawing.legend(loc="outside lower left", ncols=columns)
            if columns == 1 or legend.get_window_extent().width < 0.96 * drawing.bbox.width:
                break
            legend.remove()
        drawing.set_figheight(drawing.get_figheight() + 0.2 * math.ceil(len(labels) / columns))
    text = io.StringIO()
    drawing.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Chart(title, "<svg" + text.getvalue().partition("<svg")[2])


def cross_invalid(axes: Axes, points: list[PointResults], xs: Sequence[float], ys: Sequence[float]) -> None:
    if marks := [(x, y) for point, x, y in zip(points, xs, ys, strict=True) if not point.is_valid]:
        axes.plot(*np.transpose(marks), "x", ms=9, color=INK, zorder=5)


def whiskers(points: Sequence[PointResults], metric: str) -> np.ndarray | None:
    """How far they reach below the means, and above."""
    ends = np.reshape([reach(point, metric) for point in points], (-1, 2)).T  # [2, points]
    lengths = np.abs(ends - [point.mean(metric) or 0 for point in points])
    return lengths if lengths.any() else None


def reach(point: PointResults, metric: str) -> tuple[float, float]:
    """The ends of a whisker. They meet where nothing is known."""
    mean = point.mean(metric) or 0
    if point.is_predicted:
        return point.expected_range(metric) or (mean, mean)
    margin = point.margin(metric) or 0
    return mean - margin, mean + margin


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, evenly spaced, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _error_notes(points: Sequence[PointResults], metrics: Sequence[str]) -> list[str]:
    predicted, lines = [point for point in points if point.is_predicted], []
    for metric in metrics:
        errors = [point.expected_error(metric) for point in predicted if point.values(metric)]
        known = {error for error in errors if error is not None}
        size = "unknown" if not known or None in errors else "up to " * (len(known) > 1) + percent(max(known))
        lines.append(printable(f"Expected error of the {predicted[0].spec(metric).title}: {size}"))
    if codes := dict.fromkeys(each.code for point in predicted for each in point.warnings):
        whose = "It has" if len(points) == 1 else "Some predictions have"
        lines.append(printable(f"{whose} a warning: {', '.join(codes)}"))
    return [part for line in lines for part in textwrap.wrap(line, NOTE_LETTERS)]
