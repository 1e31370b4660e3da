"""report.html: one file with no script and nothing to fetch."""

from collections import Counter
from importlib.resources import files
from typing import Any

import jinja2

from inferlab.config.options import SWEEP_KEYS
from inferlab.config.schema import flatten
from inferlab.results.charts import draw_sections
from inferlab.results.folder import SweepResults, show
from inferlab.results.table import remarks, summarize


def render_report(sweep: SweepResults) -> str:
    source = files("inferlab.results").joinpath("report.html.jinja").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    results = [result for point in sweep.points for result in point.results.values()]
    configs = [{key: value for key, value in r.config.items() if key not in SWEEP_KEYS} for r in results]
    sections = draw_sections(sweep)  # first, as it finds out which requests cannot be read
    found = remarks(sweep)
    return template.render(
        index=sweep.index,
        statuses=Counter(point.status for point in sweep.points),
        problems=[remark for remark in found if remark.kind != "note"],
        notes=[remark for remark in found if remark.kind == "note"],
        table=summarize(sweep),
        sections=sections,
        settings=_values(configs),
        environment=_values([result.environment for result in results]),
    )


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
