"""report.html, one file with no script and nothing to fetch, and its charts as files."""

from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from inferlab.config.schema import flatten
from inferlab.contracts.audits import Listing
from inferlab.results.charts.sections import draw_charts
from inferlab.results.files import CHARTS, REPORT, write_text
from inferlab.results.measured import PointResults, SweepResults, how_predicted
from inferlab.results.pick import fastest, pick_point
from inferlab.results.table import remarks, short_names, summarize
from inferlab.results.wording import printable, show, title


def write_report(sweep: SweepResults) -> Path:
    source = files("inferlab.results").joinpath("report.html.jinja").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    results, pick = sweep.results, pick_point(sweep)
    # First, as it finds out which requests cannot be read.
    charts = draw_charts(sweep, pick)
    charts.save(sweep.folder / CHARTS)
    found, table = remarks(sweep), summarize(sweep)
    key_of = {name: key for key, name in short_names(sweep.swept_keys).items() if name == key.split(".")[-1]}
    page = template.render(
        index=sweep.index,
        pick=pick,
        predicted=how_predicted(sweep.points),
        fastest=None if pick or sweep.index.findings else fastest(sweep),
        titles=[title(sweep.spec(key_of.get(name, name))) for name in table.header],
        statuses=Counter(point.status for point in sweep.points),
        problems=[remark for remark in found if remark.kind != "note"],
        notes=[remark for remark in found if remark.kind == "note"],
        table=table,
        charts=charts,
        listings=_listings(sweep),
        settings=_values([result.point_config for result in results]),
        environment=_values([result.environment for result in results]),
    )
    path = sweep.folder / REPORT
    write_text(path, printable(page))
    return path


def _listings(sweep: SweepResults) -> dict[str, list[tuple[PointResults, Listing]]]:
    """By title. A point shows those of one repeat: the first that has a warning, or else the first."""
    found: dict[str, list[tuple[PointResults, Listing]]] = {}
    for point in sweep.points:
        listed = [result for result in point.results.values() if result.listings]
        warned = [each for each in listed if any(note.severity == "warning" for note in each.verdict.notes)]
        for listing in (warned or listed)[0].listings if listed else ():
            found.setdefault(listing.title, []).append((point, listing))
    return found


def _values(nodes: list[dict[str, Any]]) -> dict[str, str]:
    """Each key that is set, with the values that it takes."""
    values: dict[str, dict[str, None]] = {}
    for node in nodes:
        for key, value in flatten(node).items():
            values.setdefault(key, {})[show(value)] = None
    return {
        key: ", ".join(taken) if len(taken) <= 8 else f"{len(taken)} values"
        for key, taken in values.items()
        if taken.keys() - {"null", "{}", "[]"}
    }
