"""A sweep as a table, a row per point: for the terminal, for a pull request and for a spreadsheet."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferlab.contracts.findings import SIGNATURE
from inferlab.contracts.metrics import CONVENTIONS, MetricSpec
from inferlab.measure.trials import UNDECIDED
from inferlab.results.intervals import Ratio
from inferlab.results.measured import SLOW, PointResults, SweepResults
from inferlab.results.pairs import Pair
from inferlab.results.pick import pick_point
from inferlab.results.wording import (
    ABSENT,
    ERROR_KEY,
    figure,
    gain_text,
    printable,
    ratio_text,
    show,
    with_error,
)

ERROR_SUFFIX = "_expected_error"
# What a trial of a capacity search found.
LIMITS_CELL = dict.fromkeys(UNDECIDED, "undecided") | {
    "sustained": "met",
    "failed": "missed",
    "client": "not tested",
    "erred": "undecided",
    "invalid": "not tested",
}


@dataclass(frozen=True)
class Table:
    """Cells as text, with what must be said below them."""

    header: list[str]
    rows: list[list[str]]
    numeric: range  # the columns that hold numbers
    footnotes: list[str]


@dataclass(frozen=True)
class Remark:
    """Something to say about some points."""

    kind: str  # failed, invalid, warning, slow or note
    text: str


def summarize(sweep: SweepResults) -> Table:
    keys, metrics = sweep.swept_keys, sweep.main_metrics
    columns = [
        (name, [show(p.swept[key]) if key in p.swept else ABSENT for p in sweep.points])
        for key, name in short_names(keys).items()
    ]
    if any(prompt_lengths := [_prompt_length(point) for point in sweep.points]):
        columns.append(("prompt_tokens", [figure(length) for length in prompt_lengths]))
    columns += [(metric, [_mean_cell(sweep, point, metric) for point in sweep.points]) for metric in metrics]
    footnotes = list(_footnotes(sweep))
    if any(gains := speedups(sweep)):
        cells = [_speedup_cell(sweep, point, gain) for point, gain in zip(sweep.points, gains, strict=True)]
        columns.append(("speed-up", cells))
        baseline = " ".join(f"{key}={show(value)}" for key, value in (sweep.index.baseline or {}).items())
        footnotes.append(f"The speed-up is in {CONVENTIONS.latency}, over {baseline}.")
    for metric in sweep.corpus_metrics[:1] if sweep.index.baseline else ():
        columns.append((f"{metric} gain", [_gain_cell(sweep, point, metric) for point in sweep.points]))
        footnotes.append("The gain over the baseline has the 95% interval of a paired bootstrap.")
    if any(limits := [_limits_cell(sweep, point) for point in sweep.points]):
        columns.append(("limits", [cell or ABSENT for cell in limits]))
    if len({point.window for point in sweep.points if point.results}) > 1:
        columns.append(("window", [point.window if point.results else ABSENT for point in sweep.points]))
    pick = pick_point(sweep)
    marks = [f", {mark}" if pick and (mark := pick.mark(point)) else "" for point in sweep.points]
    verdicts = [_verdict_cell(point, sweep.index.repeats) for point in sweep.points]
    columns.append(("verdict", [verdict + mark for verdict, mark in zip(verdicts, marks, strict=True)]))
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return Table([name for name, _ in columns], rows, range(len(keys), len(columns) - 1), footnotes)


def remarks(sweep: SweepResults) -> list[Remark]:
    """Why points failed or are invalid, and their notes. What holds for several points is said once."""
    texts: dict[tuple[str, str], str] = {}
    labels: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for point in sweep.points:
        said = [("failed", failure.cause) for failure in point.failures.values()]
        said += [("invalid", str(reason)) for reason in point.reasons]
        said += [("warning", f"{damage}, and is left out") for damage in point.damaged]
        said += [("warning", str(warning)) for warning in point.warnings]
        said += [(SLOW, point.why_slow)] if point.why_slow else []
        said += [
            ("note", str(note)) for note in point.notes if note.severity != "warning" and note.code != SLOW
        ]
        for kind, text in said:
            # Notes that differ only in a count are one note. A signature's numbers are no counts.
            may_merge = kind == "note" and not text.startswith(SIGNATURE)
            gist = kind, re.sub(r"\d+", "", text) if may_merge else text
            texts.setdefault(gist, text)
            labels[gist][point.folder.name] = point.label

    def whose(first: str, *others: str) -> str:
        if 1 + len(others) == len(sweep.points):
            return " (likewise at every point)" if others else ""
        return f" ({first}, and likewise at {len(others)} more)" if others else f" ({first})"

    found = [Remark(gist[0], text + whose(*labels[gist].values())) for gist, text in texts.items()]
    return sorted(found, key=lambda remark: ("failed", "invalid", "warning", SLOW, "note").index(remark.kind))


def speedups(sweep: SweepResults) -> list[Ratio | None]:
    """For each point, against the point that differs from it only in having the baseline's values."""
    gains = []
    for point in sweep.points:
        base = sweep.baseline_of(point)
        if base and point.values(CONVENTIONS.latency):
            gains.append(Pair(point, base).ratio(CONVENTIONS.latency, 1))
        else:
            gains.append(None)
    return gains


def records(sweep: SweepResults) -> list[dict[str, Any]]:
    """A row of plain values per point: every metric's mean and, where it has them, its margin and error."""
    rows, pick = [], pick_point(sweep)
    for point, gain in zip(sweep.points, speedups(sweep), strict=True):
        row = {"point": point.folder.name} | {key: point.swept.get(key) for key in sweep.swept_keys}
        row |= {"verdict": point.status, "predicted": point.is_predicted, "repeats": len(point.results)}
        causes = [failure.cause for failure in point.failures.values()]
        row["reasons"] = "; ".join(dict.fromkeys([*causes, *(reason.code for reason in point.reasons)]))
        row["warnings"] = "; ".join(warning.code for warning in point.warnings)
        row["picked"] = pick is not None and point is pick.point
        row["tied"] = pick is not None and pick.mark(point) == "tied"
        row["window"] = point.window if point.results else None
        row |= {"limits": _limits_cell(sweep, point)} if point.decision else {}
        if gain:
            row["speedup"] = gain.value
            row |= {f"speedup{ERROR_SUFFIX}": gain.error} if _has_predicted_speedup(sweep, point) else {}
        row |= {metric: point.mean(metric) for metric in point.metric_names}
        spread = point.metric_names if len(point.results) > 1 else point.scored_metrics
        row |= {f"{metric}_ci95": point.margin(metric) for metric in spread}
        rows.append(row | expected_errors(point))
    return rows


def expected_errors(point: PointResults) -> dict[str, float]:
    """Those that are known, by the names that they have in summary.csv and in MLflow."""
    errors = {f"{metric}{ERROR_SUFFIX}": point.expected_error(metric) for metric in point.metric_names}
    return {name: error for name, error in errors.items() if error is not None}


def mean_text(point: PointResults, metric: str) -> str:
    """With its margin and its expected error, where it has them."""
    mean, spread = point.mean(metric), point.margin(metric)
    if point.is_predicted and not spread:  # a simulation may well repeat itself exactly
        spread = None
    is_share = metric in point.scores and point.spec(metric).unit in ("", MetricSpec.SHARE)
    like = 0.1 if is_share and (mean or 0) <= 1 else mean  # shares all get three places
    text = figure(mean) if spread is None else f"{figure(mean, like)} ±{figure(spread, like)}"
    return with_error(text, point.expected_error(metric)) if point.is_predicted and mean is not None else text


def write_csv(sweep: SweepResults, path: Path) -> None:
    rows = records(sweep)
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[list[Any]] = [header, *([row.get(name) for name in header] for row in rows)]
    # Excel takes a file for UTF-8 only by its mark, which some other readers take for a part of the header.
    with path.open("w", newline="", encoding="utf-8" if str(lines).isascii() else "utf-8-sig") as file:
        csv.writer(file).writerows([_csv_cell(value) for value in line] for line in lines)


def markdown(sweep: SweepResults) -> str:
    table, pick = summarize(sweep), pick_point(sweep)
    below = [*table.footnotes, *(f"{r.kind}: {r.text}" for r in remarks(sweep))]
    answers = [markdown_text(text) for text in (*([pick.sentence] if pick else []), *sweep.index.findings)]
    opening = "".join(f"{text}\n\n" if n else f"**{text}**\n\n" for n, text in enumerate(answers))
    return f"{opening}{markdown_table(table)}\n\n{markdown_list(below)}".rstrip() + "\n"


def markdown_table(table: Table) -> str:
    rule = ["--:" if column in table.numeric else "---" for column in range(len(table.header))]
    cells = [[markdown_text(cell) for cell in row] for row in [table.header, *table.rows]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], rule, *cells[1:]])


def markdown_list(texts: list[str]) -> str:
    return "\n".join(f"- {markdown_text(text)}" for text in texts)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~@$]|\b_|_\b", r"\\\g<0>", printable(" ".join(text.split())))


def short_names(keys: list[str]) -> dict[str, str]:
    """Each key by its last part, where that tells it from the others."""
    last = [key.rpartition(".")[2] for key in keys]
    return {key: name if last.count(name) == 1 else key for key, name in zip(keys, last, strict=True)}


def _footnotes(sweep: SweepResults) -> Iterator[str]:
    metrics = sweep.main_metrics
    windows = {point.window for point in sweep.points if point.results}
    if sweep.has_predictions:
        predicted = [point for point in sweep.points if point.is_predicted]
        is_unknown = any(p.values(m) and p.expected_error(m) is None for p in predicted for m in metrics)
        unknown = " With ~? it is not known." * is_unknown
        yield f"Predicted points were simulated, not measured. {ERROR_KEY}{unknown}"
    if any(point.is_in_doubt for point in sweep.points):
        yield 'Where the limits say "perhaps", the expected error could turn the outcome.'
    if "steady" in windows:
        where = "Where the window is steady, times" if "all" in windows else "Times"
        yield f"{where} and throughputs are of the steady state, without the load's ramp and drain."
    scored = [name for name in metrics if name in sweep.scored_metrics and name not in sweep.corpus_metrics]
    repeated = [point for point in sweep.points if len(point.results) > 1]
    overs = ["over repeats"] * any(not p.is_predicted or any(map(p.margin, metrics)) for p in repeated)
    overs += [f"over prompts for {', '.join(scored)}"] * bool(scored)
    if overs:
        yield f"± is the 95% confidence interval of the mean {', and '.join(overs)}."
    if of_corpus := [name for name in metrics if name in sweep.corpus_metrics]:
        yield f"For {', '.join(of_corpus)}, ± is the 95% confidence interval by a bootstrap over prompts."
    if sweep.has_several_answers and any(sweep.spec(name).per_request for name in metrics):
        yield "Output tokens count every beam or sample, so compare by requests."


def _prompt_length(point: PointResults) -> float | None:
    tokens, completed = point.mean(CONVENTIONS.input_tokens), point.mean(CONVENTIONS.completed_requests)
    return round(tokens / completed) if tokens and completed else None


def _mean_cell(sweep: SweepResults, point: PointResults, metric: str) -> str:
    if metric == point.agreement and point.mean(metric) == 1 and sweep.baseline_of(point) is point:
        return "baseline"
    return point.outcome(metric) if metric in point.judgements else mean_text(point, metric)


def _gain_cell(sweep: SweepResults, point: PointResults, metric: str) -> str:
    if (base := sweep.baseline_of(point)) is point:
        return "baseline"
    gain = base and Pair(base, point).corpus_gain(metric, 1)
    return gain_text(gain) if gain else ABSENT


def _limits_cell(sweep: SweepResults, point: PointResults) -> str | None:
    if not point.decision:
        return None
    if sweep.index.plans and point.decision.outcome == "invalid" and point.is_valid:
        return LIMITS_CELL["failed"]  # as any number of replicas would
    cell = LIMITS_CELL[point.decision.outcome]
    return f"perhaps {cell}" if point.is_in_doubt else cell


def _has_predicted_speedup(sweep: SweepResults, point: PointResults) -> bool:
    """A measured point has one too, if its baseline was predicted."""
    base = sweep.baseline_of(point)
    return base is not None and base is not point and Pair(point, base).has_prediction


def _speedup_cell(sweep: SweepResults, point: PointResults, gain: Ratio | None) -> str:
    if gain is None:
        return ABSENT
    if _has_predicted_speedup(sweep, point):
        return with_error(f"{gain.value:.2f}x", gain.error)
    return "baseline" if sweep.baseline_of(point) is point else ratio_text(gain)


def _verdict_cell(point: PointResults, repeats: int) -> str:
    codes = f": {', '.join(reason.code for reason in point.reasons)}" if point.reasons else ""
    partial = f" ({len(point.results)} of {repeats})" if 0 < len(point.results) < repeats else ""
    warnings = f", but {', '.join(warning.code for warning in point.warnings)}" if point.warnings else ""
    status = f"{point.status} prediction" if point.is_predicted and not point.is_valid else point.status
    return status + (codes or warnings) + partial


def _csv_cell(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = show(value)
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
