"""A sweep's folder as it is read: its points, and what their repeats say together."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson

from inferlab.config.schema import flatten
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import WARNINGS, Finding
from inferlab.measure.probing import GRAVITY, Decision
from inferlab.results.files import FAILURE, INDEX, REQUESTS, RESULT, Damaged, Failure, Index, Result, read
from inferlab.results.intervals import margin, margin_over_prompts
from inferlab.results.scores import (
    AGREEMENT,
    FINGERPRINT,
    SCORES,
    ByPrompt,
    agreement,
    mean_by_prompt,
    stored_scores,
    why_no_agreement,
)

# With several answers to a request, tokens count them all. Each such figure has a fairer one, by requests.
BY_REQUESTS = {
    "output_throughput": "request_throughput",
    "usd_per_million_output_tokens": "usd_per_1k_requests",
}
ROW_TIMES = ("scheduled_s", "sent_s", "finished_s")


@dataclass(frozen=True)
class PointResults:
    """All that has been measured of one point."""

    folder: Path
    swept: dict[str, Any]
    results: dict[int, Result]  # by repeat
    failures: dict[int, Failure]
    damaged: list[str] = field(default_factory=list)  # what was left out, as it cannot be read
    scores: dict[str, ByPrompt] = field(default_factory=dict)  # of the metrics that are means over prompts

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show(value)}" for key, value in self.swept.items()) or self.folder.name

    @property
    def status(self) -> str:
        if self.failures:
            return "failed"
        if not self.results:
            return "not run"
        return "invalid" if self.reasons else "valid"

    @property
    def reasons(self) -> list[Finding]:
        return _one_of_each_code(f for result in self.results.values() for f in result.verdict.reasons)

    @property
    def notes(self) -> list[Finding]:
        return list(dict.fromkeys(f for result in self.results.values() for f in result.verdict.notes))

    @property
    def warnings(self) -> list[Finding]:
        """The notes without which the figures would mislead."""
        return _one_of_each_code(note for note in self.notes if note.code in WARNINGS)

    @property
    def window(self) -> str:
        """`steady` only if every repeat had a steady state."""
        return "steady" if {result.window for result in self.results.values()} == {"steady"} else "all"

    @property
    def decision(self) -> Decision | None:
        """Of a probe of a capacity search: the gravest among its repeats."""
        decisions = (result.decision for result in self.results.values() if result.decision)
        return min(decisions, key=lambda decision: GRAVITY.index(decision.outcome), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        """Its config, by dotted keys."""
        return next((flatten(result.config) for result in self.results.values()), {})

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results.values() for name in result.metrics))

    def values(self, metric: str) -> list[float]:
        return [result.metrics[metric] for result in self.results.values() if metric in result.metrics]

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values) if values else None

    def margin(self, metric: str) -> float | None:
        """Half the width of the mean's 95% interval."""
        if metric in self.scores:
            return margin_over_prompts(list(self.scores[metric].values()))
        return margin(self.values(metric))

    def requests(self, repeat: int) -> list[dict[str, Any]]:
        """The lines of requests.jsonl. None of them if it is damaged, which is then added to `damaged`."""
        path = self.folder / str(repeat) / REQUESTS
        try:
            with path.open("rb") as lines:
                rows = list(map(orjson.loads, lines))
            cause = next(
                (f"line {n} is no request" for n, row in enumerate(rows, 1) if not _is_row(row)), None
            )
        except (OSError, orjson.JSONDecodeError) as error:
            cause = str(error)
        if cause is None:
            return rows
        if (damage := f"{path} is damaged ({cause})") not in self.damaged:
            self.damaged.append(damage)
        return []


@dataclass(frozen=True)
class SweepResults:
    """A sweep's folder, or a part of it."""

    folder: Path
    index: Index
    points: list[PointResults]

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for point in self.points for key in point.swept))

    @property
    def results(self) -> list[Result]:
        return [result for point in self.points for result in point.results.values()]

    @property
    def scored_metrics(self) -> set[str]:
        """Those that are means over prompts."""
        return {name for point in self.points for name in point.scores}

    @property
    def has_several_answers(self) -> bool:
        """Whether any point's requests had beams, or samples."""
        requests = (result.config.get("request", {}) for result in self.results)
        return any(max(request.get("beam_width", 1), request.get("n", 1)) > 1 for request in requests)

    @property
    def main_metrics(self) -> list[str]:
        """What the pick names, the headline of each metric plugin, and the experiment's columns."""
        measured = {name for result in self.results for name in result.metrics}
        headline = [name for result in self.results for name in result.headline]
        if self.has_several_answers:
            headline = [each for name in headline for each in (BY_REQUESTS.get(name, name), name)]
        else:  # there is nothing to rank
            headline = [name for name in headline if not name.startswith("recall_at_")]
        scored, named = self.scored_metrics, self.index.pick.metrics
        if scored & set(named):  # the pick says which measure of quality counts
            headline = [name for name in headline if name not in scored]
        wanted = [*named, *headline, *self.index.columns]
        return [name for name in dict.fromkeys(wanted) if name in measured]

    def baseline_of(self, point: PointResults) -> PointResults | None:
        """The point that differs from this one only in having the baseline's values."""
        baseline = self.index.baseline
        if not baseline:
            return None
        wanted = point.swept | baseline
        # A point lacks a swept key that its plugin has no option for.
        matches = (
            p for p in self.points if baseline.keys() <= p.swept.keys() and p.swept.items() <= wanted.items()
        )
        return next(matches, None)


def read_sweep(folder: Path) -> SweepResults:
    if not (folder / INDEX).is_file():
        raise ConfigError(f"{folder} is no sweep's folder: it has no {INDEX}")
    index = read(folder / INDEX, Index)
    sweep = SweepResults(folder, index, [read_point(folder / each.name, each.swept) for each in index.points])
    for point in sweep.points:
        _add_scores(point, sweep)
    return sweep


def read_any(path: Path) -> SweepResults:
    """A sweep's folder, a point's or a repeat's. The last two read as a sweep of one point."""
    path = path.resolve()
    is_repeat = (path / RESULT).is_file() and path.name.isdecimal()
    folder = path.parent if is_repeat else path
    if (folder / INDEX).is_file() or not (folder.parent / INDEX).is_file() or not folder.is_dir():
        return read_sweep(folder)
    index = read(folder.parent / INDEX, Index)
    points = [read_point(folder.parent / entry.name, entry.swept) for entry in index.points]
    point = read_point(folder, next((each.swept for each in points if each.folder == folder), {}))
    if is_repeat:
        point = PointResults(folder, point.swept, {int(path.name): read(path / RESULT, Result)}, {})
    sweep = SweepResults(folder.parent, index, points)
    _add_scores(point, sweep)
    return replace(sweep, points=[point])


def read_point(folder: Path, swept: dict[str, Any]) -> PointResults:
    point = PointResults(folder, swept, {}, {})
    for repeat in sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal()):
        try:
            if (path := folder / str(repeat) / RESULT).is_file():
                point.results[repeat] = read(path, Result)
            elif (path := folder / str(repeat) / FAILURE).is_file():
                point.failures[repeat] = read(path, Failure)
        except Damaged as error:
            point.damaged.append(str(error))
    return point


def show(value: Any) -> str:
    """A config's value as it is typed."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _add_scores(point: PointResults, sweep: SweepResults) -> None:
    """Each prompt's scores and, where quality is measured, the agreement with the baseline's first repeat."""
    agrees = any("quality" in result.config.get("metric", ()) for result in point.results.values())
    baseline = sweep.baseline_of(point)
    right = baseline.requests(min(baseline.results)) if agrees and baseline and baseline.results else []
    if baseline and right and _is_unlike_baseline(point, baseline, right, sweep):
        right = []
    repeats: dict[str, list[ByPrompt]] = defaultdict(list)
    for repeat, result in point.results.items():
        rows = point.requests(repeat) if result.scored or right else []
        for name in result.scored:
            repeats[name].append(stored_scores(rows, name))
        if agreed := agreement(rows, right):
            repeats[AGREEMENT].append(agreed)
            point.results[repeat] = replace(
                result,
                metrics=result.metrics | {AGREEMENT: statistics.fmean(agreed.values())},
                headline=result.headline if result.scored else [*result.headline, AGREEMENT],
                better=result.better | {AGREEMENT: "higher"},
            )
    point.scores.update({name: mean_by_prompt(each) for name, each in repeats.items()})


def _is_unlike_baseline(
    point: PointResults, baseline: PointResults, right: list[dict[str, Any]], sweep: SweepResults
) -> bool:
    """Whether the point had other prompts, which a note on its results then says."""

    def why(other: PointResults) -> str | None:
        first = baseline.results[min(baseline.results)]
        reasons = (
            why_no_agreement(each, other.requests(n), first, right) for n, each in other.results.items()
        )
        return next(filter(None, reasons), None)

    if reason := why(point):
        note = Finding("unverified", f"there is no {AGREEMENT}, as {reason}")
        for repeat, result in point.results.items():
            verdict = replace(result.verdict, notes=[*result.verdict.notes, note])
            point.results[repeat] = replace(result, verdict=verdict)
        return True
    if point.folder != baseline.folder:
        return False
    # A baseline that nothing can be held against would win a pick, and fail a gate, by agreeing with itself.
    others = [p for p in sweep.points if p is not baseline and p.results and sweep.baseline_of(p) is baseline]
    return bool(others) and all(map(why, others))


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and row.keys() >= {"index", "first_token_s", "outputs", "error"}
        and all(isinstance(row.get(key), int | float) for key in ROW_TIMES)
        and isinstance(fingerprint := row.get(FINGERPRINT, []), list)
        and all(isinstance(part, int) for part in fingerprint)
        and isinstance(scores := row.get(SCORES, {}), dict)
        and all(isinstance(score, int | float) for score in scores.values())
    )


def _one_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    return list({finding.code: finding for finding in findings}.values())
