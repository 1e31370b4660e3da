"""The one chart that shows what each point buys for what it costs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from inferlab.contracts.metrics import CONVENTIONS, MetricSpec
from inferlab.results.charts.drawing import (
    COLOURS,
    GREY,
    Chart,
    Layout,
    cross_invalid,
    finish,
    new_axes,
    reach,
)
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.pick import Pick, limit_text
from inferlab.results.wording import heading, show, title

MAX_NAMED = 12  # points with a label and whiskers
LONGEST_NAME = 24
FRONT, OTHER, PICK, LIMIT = COLOURS[0], "#94a3b8", COLOURS[1], COLOURS[4]


@dataclass(frozen=True)
class Dimension:
    """A metric along an axis."""

    metric: str
    label: MetricSpec
    sign: int  # 1 if more is better, -1 if less is, 0 if that is not known
    per_second: bool = False  # shown as a rate, where the metric is the milliseconds that one token takes

    def place(self, value: float) -> float:
        return 1000 / value if self.per_second else value

    def of(self, point: PointResults) -> float | None:
        mean = point.mean(self.metric)
        return None if mean is None or (self.per_second and mean <= 0) else self.place(mean)

    def whisker(self, point: PointResults) -> tuple[float, float]:
        """How far it reaches below the point, and above."""
        ends, middle = reach(point, self.metric), self.of(point) or 0
        if self.per_second and not (point.is_predicted and ends[0] > 0):
            return 0, 0
        low, high = sorted(map(self.place, ends))
        return abs(middle - low), abs(high - middle)


def trade_off(sweep: SweepResults, layout: Layout, pick: Pick | None) -> Chart | None:
    for x, y in _candidates(sweep):
        points = [point for point in layout.points if None not in (x.of(point), y.of(point))]
        if x.metric != y.metric and len(points) > 1:
            return _draw(sweep, layout, points, x, y, pick)
    return None


def pareto_front(gains: np.ndarray) -> np.ndarray:
    """Which of [points, 2], where more is better, no other matches in both and beats in one."""
    others, own = gains[None], gains[:, None]
    beats = np.all(others >= own, axis=2) & np.any(others > own, axis=2)
    return np.asarray(~np.any(beats, axis=1))


def _candidates(sweep: SweepResults) -> Iterator[tuple[Dimension, Dimension]]:
    """Pairs of axes, the most telling first: quality against cost, the pick's own, then speed."""
    pick = sweep.index.pick
    signs = {limit.metric: 1 if limit.is_least else -1 for limit in pick.limits}
    signs |= {pick.objective: -1 if pick.lowest else 1} if pick.objective else {}

    def along(metric: str) -> Dimension:
        return Dimension(metric, sweep.spec(metric), signs.get(metric) or sweep.spec(metric).sign)

    scored = sweep.scored_metrics
    quality = [name for name in (*pick.metrics, *_most_varied(sweep, scored)) if name in scored]
    others = [name for name in pick.metrics if name not in scored and not sweep.spec(name).outcomes]
    for cost in (*others, CONVENTIONS.request_cost, CONVENTIONS.latency) if quality else ():
        yield along(cost), along(quality[0])
    if len(others) > 1:
        yield along(others[1]), along(others[0])
    if not sweep.has_several_answers:
        per_user = Dimension(CONVENTIONS.token_time, MetricSpec("tokens_per_s_per_user"), 1, per_second=True)
        yield per_user, along(CONVENTIONS.token_rate)
    yield along(CONVENTIONS.latency), along(CONVENTIONS.request_rate)
    yield along(CONVENTIONS.latency), along(CONVENTIONS.token_rate)


def _most_varied(sweep: SweepResults, scored: set[str]) -> list[str]:
    """The table's metrics of quality, first the one that the sweep moves most."""

    def variation(metric: str) -> float:
        means = [mean for point in sweep.points if (mean := point.mean(metric)) is not None]
        return (max(means) - min(means)) / (max(means) or 1)

    return sorted((name for name in sweep.main_metrics if name in scored), key=variation, reverse=True)


def _draw(
    sweep: SweepResults,
    layout: Layout,
    points: list[PointResults],
    x: Dimension,
    y: Dimension,
    pick: Pick | None,
) -> Chart:
    axes = new_axes(height=3.7, width=5.8)
    places = np.array([(x.of(point), y.of(point)) for point in points], float)  # [points, 2]
    is_valid = np.array([point.is_valid for point in points])
    is_predicted = np.array([point.is_predicted for point in points])
    is_picked = np.array([bool(pick and pick.mark(point)) for point in points])
    on_front = np.zeros(len(points), bool)
    if x.sign and y.sign:
        # As in the pick, a prediction never displaces a measurement.
        counts = is_valid if is_predicted.all() else is_valid & ~is_predicted
        on_front[counts] = pareto_front(places[counts] * (x.sign, y.sign))

    if len(points) <= MAX_NAMED:
        xerr, yerr = (np.transpose([d.whisker(point) for point in points]) for d in (x, y))
        axes.errorbar(places[:, 0], places[:, 1], yerr, xerr, fmt="none", ecolor="#cbd5e1", elinewidth=1.2)
    if on_front.any():
        front = np.array(sorted(places[on_front].tolist()))
        axes.plot(*front.T, "o-", color=FRONT, ms=6, lw=1.5, zorder=3, label="Pareto front")
    if not on_front.all():
        axes.plot(
            *places[~on_front].T, "o", color=OTHER, ms=5, label="other points" if on_front.any() else None
        )
    if is_predicted.any():  # white dots make them hollow
        axes.plot(*places[is_predicted].T, "o", color="white", ms=3.2, mew=0, zorder=4)
        axes.plot([], [], "o", color=OTHER, mfc="white", ms=5, label="predicted")
    cross_invalid(axes, points, *places.T)
    if is_picked.any():
        label = "tied for the pick" if pick and pick.tied else "the pick"
        axes.plot(*places[is_picked].T, "*", color=PICK, ms=17, mec="white", zorder=6, label=label)
    lines = []
    for limit in sweep.index.pick.limits:
        for dimension, line in ((x, axes.axvline), (y, axes.axhline)):
            if limit.metric == dimension.metric and (limit.value or not dimension.per_second):
                where = dimension.place(limit.value)
                label = limit_text(limit, sweep.spec(limit.metric))
                lines.append(line(where, color=LIMIT, ls="--", lw=1, label=label))
    axes.update_datalim([(0, 0)])
    axes.margins(0.1)
    axes.autoscale_view()
    least_x, least_y = np.minimum(0, places.min(0) - 0.06 * np.abs(places).max(0))  # room for a dot at 0
    axes.set(xlabel=title(x.label), ylabel=title(y.label), xlim=(least_x, None), ylim=(least_y, None))

    order = sorted(range(len(points)), key=lambda n: (not is_picked[n], not on_front[n]))
    named = order if len(points) <= MAX_NAMED else [n for n in order if is_picked[n] or on_front[n]]
    names = [layout.name(point) for point in points]
    if max(map(len, names)) > LONGEST_NAME:  # the keys would cover the chart, so the legend has them
        names = [", ".join(show(value)[-20:] for value in point.swept.values()) for point in points]
        axes.plot(
            [], [], " ", label=f"labels: {', '.join(MetricSpec(key).title for key in sweep.swept_keys)}"[:70]
        )
    _label(axes, [(names[n], places[n]) for n in named[:MAX_NAMED]], places, lines)
    name = heading(f"{y.label.title} against {x.label.title}")
    return finish(axes, name, points, [y.metric, x.metric], least_in_legend=1)


def _label(axes: Axes, labels: list[tuple[str, np.ndarray]], places: np.ndarray, lines: list[Line2D]) -> None:
    """Each at the first side of its point where it covers nothing and no other is nearer, if there is one."""
    dots = axes.transData.transform(places)
    taken = [Bbox([dot - 4, dot + 4]) for dot in dots]
    taken += [line.get_window_extent().padded(2) for line in lines]
    room = axes.get_window_extent()
    sides = [(8, -9), (-8, 9), (8, 9), (-8, -9), (0, 14), (0, -14), (8, -21), (-8, 21), (8, 21), (-8, -21)]
    for name, place in labels:
        for right, up in sides:
            text = axes.annotate(
                name,
                tuple(place),
                (right, up),
                textcoords="offset points",
                ha="left" if right > 0 else "right" if right else "center",
                va="center",
                fontsize=9,
                color=GREY,
                in_layout=False,
            )
            box = text.get_window_extent()
            fits = room.padded(20, 0).contains(*box.max) and room.contains(*box.min)
            is_nearest = _distances(box, axes.transData.transform([place]))[0] <= _distances(box, dots).min()
            if fits and is_nearest and not box.count_overlaps(taken):
                taken.append(box)
                break
            text.remove()


def _distances(box: Bbox, dots: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(dots - np.clip(dots, box.min, box.max), axis=1))
