"""Which charts a sweep gets, and their files."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import matplotlib

from inferlab.results.charts.drawing import COLOURS, MARK, MAX_POINTS, STYLE, Chart, Layout, spread
from inferlab.results.charts.fleet_size import against_replicas
from inferlab.results.charts.metrics import against_keys
from inferlab.results.charts.requests import MAX_MARKS, Requests, by_turn, distributions, over_time, timeline
from inferlab.results.charts.series import beside_latencies
from inferlab.results.charts.trade_off import trade_off
from inferlab.results.files import write_text
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.pick import Pick
from inferlab.results.plans import worst


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    charts: list[Chart]


@dataclass(frozen=True)
class Charts:
    trade_off: Chart | None
    sections: list[Section]
    of_plans: Sequence[Chart] = ()  # they open the report, in place of the trade-off

    def save(self, folder: Path) -> None:
        """In place of those that an earlier report left there."""
        named = {"trade-off": self.trade_off} if self.trade_off else {}
        for chart in (*self.of_plans, *(chart for section in self.sections for chart in section.charts)):
            name = "-".join(re.findall(r"[a-z0-9]+", chart.title.lower()))[:80]
            named[f"{name}-{len(named)}" if name in named else name] = chart
        for name, chart in named.items():
            folder.mkdir(exist_ok=True)
            write_text(folder / f"{name}.svg", chart.svg)
        for file in folder.glob("*.svg"):
            if file.stem not in named and MARK.encode() in file.read_bytes():
                file.unlink()


def draw_charts(sweep: SweepResults, pick: Pick | None) -> Charts:
    points = [point for point in sweep.points if point.results]
    layout = Layout(points, sweep.swept_keys)
    shown = spread(points, MAX_POINTS)
    if pick and pick.point and not any(point is pick.point for point in shown):
        shown[-2] = pick.point
    requests = [Requests.of(p, layout.name(p), colour) for p, colour in zip(shown, COLOURS, strict=False)]
    some = f" {len(shown)} of the {len(points)} points are shown." if len(shown) < len(points) else ""
    limited = {worst(metric) for plan in sweep.index.plans for metric in plan.limits}
    errors = " Those of a prediction are its expected error." * sweep.has_predictions
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        sections = [
            _section(
                "Each figure against what was swept",
                f"Whiskers are 95% intervals, where there are any.{errors} "
                "A cross marks a point that is not valid.",
                (
                    against_keys(layout, sweep.spec(metric))
                    for metric in sweep.main_metrics
                    if metric not in limited and not sweep.spec(metric).outcomes
                ),
            ),
            _section(
                "Over time",
                f"The first repeat. Level lines show a steady state.{some}",
                over_time(requests),
            ),
            _section(
                "The server over time",
                "The first repeat. Latencies are medians of a few requests, at the time when they were sent. "
                f"The panels below them were sampled during the load.{some}",
                map(_sampled, shown, requests),
            ),
            _section(
                "Latency distributions",
                f"The share of the window's requests that took at most so long, over all repeats.{some}",
                distributions(requests),
            ),
            _section("Latency by turn", f"The mean over all sessions and repeats.{some}", by_turn(requests)),
            _section(
                "Each request",
                f"A line for each request of the first repeat, or for {MAX_MARKS} spread over it: grey while "
                f"it waited to be sent, orange until its first token, then blue; red if it failed.{some}",
                map(timeline, requests),
            ),
        ]
        lead = None if sweep.index.plans else trade_off(sweep, layout, pick)
        return Charts(lead, [each for each in sections if each.charts], list(against_replicas(sweep)))


def _sampled(point: PointResults, requests: Requests) -> Chart | None:
    chart = beside_latencies(requests, point.series(next(iter(point.results))))
    return replace(chart, caption=f"Slow: {point.why_slow}.") if chart and point.why_slow else chart


def _section(title: str, caption: str, charts: Iterable[Chart | None]) -> Section:
    return Section(title, caption, list(filter(None, charts)))
