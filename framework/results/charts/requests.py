"""Charts of single requests: their latencies, and how the load went over time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from inferlab.contracts.metrics import CONVENTIONS
from inferlab.results.charts.drawing import COLOURS, Chart, finish, new_axes, spread
from inferlab.results.measured import PointResults
from inferlab.results.scores import Row

MAX_MARKS = 150  # requests drawn for one point
MAX_SPANS, REQUESTS_IN_SPAN = 30, 8
LATENCIES = {"Latency": "finished_s", "Time to first token": "first_token_s"}
TIMES = ("scheduled_s", "sent_s", "first_token_s", "finished_s")
FIELDS = [*((name, float) for name in TIMES), ("failed", bool), ("turn", int), ("replica", int)]


@dataclass(frozen=True)
class Requests:
    """One point's."""

    results: PointResults
    name: str
    colour: str
    first_repeat: np.ndarray  # of FIELDS. A first token that was not seen is NaN, and no replica is -1
    in_window: np.ndarray  # the same, of all repeats

    @classmethod
    def of(cls, point: PointResults, name: str, colour: str) -> "Requests":
        repeats = list(map(point.requests, point.results))
        in_window = [row for rows in repeats for row in rows if row.get("in_window", True)]
        return cls(point, name, colour, _array(repeats[0]), _array(in_window))


def over_time(points: list[Requests]) -> Iterator[Chart]:
    latency, throughput = new_axes(), new_axes()
    for point in points:
        rows, latencies_ms = _latencies_ms(point.first_repeat, "finished_s")
        if len(rows) < 2 or not (end_s := rows["finished_s"].max()) > 0:
            continue
        edges_s = np.linspace(0, end_s, 1 + np.clip(len(rows) // REQUESTS_IN_SPAN, 2, MAX_SPANS))
        # A request counts towards each span by its share of time in it, or a batch's end would be a spike.
        lengths_s = np.maximum(latencies_ms / 1000, 1e-9)
        done = [np.clip((edge_s - rows["sent_s"]) / lengths_s, 0, 1).sum() for edge_s in edges_s]
        rates = np.diff(done) / np.diff(edges_s)
        throughput.stairs(rates, edges_s, baseline=None, lw=1.5, color=point.colour, label=point.name)
        xs, ys = median_latencies_ms(rows, "finished_s")
        latency.plot(xs, ys, marker="o", ms=2.5, lw=1.2, color=point.colour, label=point.name)
    if latency.lines:
        latency.set(xlabel="Sent, from the start (s)", ylabel="Median latency (ms)")
        throughput.set(xlabel="Time from the start (s)", ylabel="Throughput (requests/s)")
        for axes, title, metric in (
            (latency, "Latency over time", CONVENTIONS.latency),
            (throughput, "Throughput over time", CONVENTIONS.request_rate),
        ):
            axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
            yield finish(axes, title, _results(points), [metric])


def distributions(points: list[Requests]) -> Iterator[Chart]:
    for title, end in LATENCIES.items():
        axes = new_axes()
        for point in points:
            if len(ordered := np.sort(_latencies_ms(point.in_window, end)[1])) > 1:
                kept = spread(range(len(ordered)), MAX_MARKS)
                shares = [0, *(100 * (place + 1) / len(ordered) for place in kept)]
                axes.step(
                    [ordered[0], *ordered[kept]], shares, where="post", color=point.colour, label=point.name
                )
        if axes.lines:
            axes.set(xlabel=f"{title} (ms)", ylabel="Requests within it (%)", xlim=(0, None), ylim=(0, 102))
            yield finish(axes, f"{title}, distribution", _results(points), _statistics(points[0], title))


def by_turn(points: list[Requests]) -> Iterator[Chart]:
    for title, end in reversed(LATENCIES.items()):
        axes = new_axes()
        for point in points:
            rows, latencies_ms = _latencies_ms(point.in_window, end)
            if rows["turn"].any():
                turns = spread(np.unique(rows["turn"]).tolist(), MAX_MARKS)
                means_ms = [latencies_ms[rows["turn"] == turn].mean() for turn in turns]
                axes.plot(turns, means_ms, marker="o", ms=4, lw=1.5, color=point.colour, label=point.name)
        if axes.lines:
            axes.set(xlabel="Turn, from 0", ylabel=f"Mean {title.lower()} (ms)", ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            yield finish(axes, f"{title}, by turn", _results(points), _statistics(points[0], title))


def timeline(point: Requests) -> Chart | None:
    if len(rows := point.first_repeat) < 2:
        return None
    axes = new_axes(height=2.4)
    places = np.array(spread(range(len(rows)), MAX_MARKS))
    scheduled, sent, first_token, finished, failed = (rows[name][places] for name in (*TIMES, "failed"))
    first_token = np.where(np.isnan(first_token), sent, first_token)
    for start, end, chosen, colour in (
        (scheduled, sent, sent > scheduled, "#cbd5e1"),
        (sent, first_token, ~failed, COLOURS[1]),
        (first_token, finished, ~failed, COLOURS[0]),
        (sent, finished, failed, COLOURS[4]),
    ):
        # One path with gaps is a tenth the size of a path for each request.
        gaps = np.full(chosen.sum(), np.nan)
        xs, ys = np.c_[start[chosen], end[chosen], gaps], np.c_[places[chosen], places[chosen], gaps]
        width = min(6, max(0.7, 70 / len(places)))
        axes.plot(xs.ravel(), ys.ravel(), color=colour, lw=width, solid_capstyle="butt")
    axes.set(xlabel="Time from the start (s)", ylabel="Request")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.margins(y=0.08)
    axes.invert_yaxis()
    return finish(axes, f"Requests with {point.name}" if point.name else "Requests", [point.results])


def median_latencies_ms(rows: np.ndarray, end: str) -> tuple[list[float], list[float]]:
    """For groups of requests that were sent one after another: when, and how long they took to that time."""
    rows, latencies_ms = _latencies_ms(rows, end)
    groups = np.array_split(np.argsort(rows["sent_s"]), np.clip(len(rows) // 4, 2, MAX_SPANS))
    times_s, medians_ms = (
        [float(np.median(values[group])) for group in groups if len(group)]
        for values in (rows["sent_s"], latencies_ms)
    )
    return times_s, medians_ms


def _results(points: list[Requests]) -> list[PointResults]:
    return [point.results for point in points]


def _statistics(point: Requests, title: str) -> list[str]:
    """The mean and the tail of the latency with that title, whose expected errors a chart of it states."""
    usual = (*CONVENTIONS.gated, *CONVENTIONS.tails)
    return [name for name in usual if point.results.spec(name).title.endswith(title.lower())]


def _array(rows: list[Row]) -> np.ndarray:
    values = [
        (*(row[key] for key in TIMES), row["error"] is not None, row.get("turn", 0), row.get("replica", -1))
        for row in rows
    ]
    return np.array(values, FIELDS)


def _latencies_ms(rows: np.ndarray, end: str) -> tuple[np.ndarray, np.ndarray]:
    """The successful requests that have that time, and how long each took to it."""
    rows = rows[~rows["failed"] & ~np.isnan(rows[end])]
    return rows, 1000 * (rows[end] - rows["sent_s"])
