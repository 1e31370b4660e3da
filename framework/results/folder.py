"""Reads a sweep's folder, and works out what its files do not hold, such as agreement with the baseline."""

import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferlab.config.registry import discover
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding
from inferlab.contracts.metrics import MetricSpec
from inferlab.measure.metering import specs_of
from inferlab.results.bootstrap import mean_of_repeats
from inferlab.results.files import FAILURE, INDEX, RESULT, Damaged, Failure, Index, Result, read
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.scores import (
    WEIGHTS,
    ByPrompt,
    agreement,
    mean_by_prompt,
    stored_scores,
    why_no_agreement,
)


def read_sweep(folder: Path) -> SweepResults:
    sweep = _read_points(folder)
    return _completed(sweep, sweep.points)


def read_any(path: Path) -> SweepResults:
    """A sweep's folder, a point's or a repeat's. The last two read as a sweep of one point."""
    path = path.resolve()
    is_repeat = (path / RESULT).is_file() and path.name.isdecimal()
    folder = path.parent if is_repeat else path
    if (folder / INDEX).is_file() or not (folder.parent / INDEX).is_file() or not folder.is_dir():
        return read_sweep(folder)
    sweep = _read_points(folder.parent)
    point = read_point(folder, next((each.swept for each in sweep.points if each.folder == folder), {}))
    if is_repeat:
        point = PointResults(folder, point.swept, {int(path.name): read(path / RESULT, Result)}, {})
    return _completed(sweep, [point])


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


def _read_points(folder: Path) -> SweepResults:
    if not (folder / INDEX).is_file():
        raise ConfigError(f"{folder} is no sweep's folder: it has no {INDEX}")
    index = read(folder / INDEX, Index)
    return SweepResults(folder, index, [read_point(folder / each.name, each.swept) for each in index.points])


def _completed(sweep: SweepResults, points: list[PointResults]) -> SweepResults:
    """Those points of the sweep, with what their result files do not hold."""
    if earlier := [result for point in points for result in point.results.values() if not result.specs]:
        _add_specs(earlier)
    for point in points:
        _add_scores(point, sweep)
        _add_corpus_scores(point)
    return replace(sweep, points=points)


def _add_specs(results: list[Result]) -> None:
    """Releases up to 0.3.0 stored none, so the installed plugins say what their metrics are."""
    offers = [offer for offer in discover().offers if offer.kind == "metric"]
    usual = {name: spec for offer in offers for name, spec in specs_of(offer.cls, {}).items()}
    for result in results:
        result.specs.update({name: usual.get(name) or MetricSpec(name) for name in result.metrics})
        for offer in offers:
            if offer.name in (chosen := result.config.get("metric", {})):
                result.specs.update(specs_of(offer.cls, chosen[offer.name]))
        for name in result.better.keys() & result.specs.keys():
            result.specs[name] = replace(result.specs[name], better=result.better[name])


def _add_scores(point: PointResults, sweep: SweepResults) -> None:
    """Each prompt's scores and, if a plugin asks for it, the agreement with the baseline's first repeat."""
    agrees, baseline = point.agreement, sweep.baseline_of(point)
    right = baseline.requests(min(baseline.results)) if agrees and baseline and baseline.results else []
    if baseline and right and _is_unlike_baseline(point, baseline, right, sweep):
        right = []
    repeats: dict[str, list[ByPrompt]] = defaultdict(list)
    for repeat, result in point.results.items():
        rows = point.requests(repeat) if result.scored or right else []
        point.weighted.update(name for row in rows for name in row.get(WEIGHTS, ()))
        for name in result.scored:
            repeats[name].append(stored_scores(rows, name))
        if agrees and (agreed := agreement(rows, right)):
            repeats[agrees].append(agreed)
            point.results[repeat] = replace(
                result,
                metrics=result.metrics | {agrees: statistics.fmean(agreed.values())},
                headline=result.headline if result.scored else [*result.headline, agrees],
            )
    point.scores.update({name: mean_by_prompt(each) for name, each in repeats.items()})


def _add_corpus_scores(point: PointResults) -> None:
    stored = {repeat: point.bootstrap(repeat) for repeat, each in point.results.items() if each.signatures}
    for name in dict.fromkeys(name for result in point.results.values() for name in result.signatures):
        repeats = [stored[n].get(name) for n, result in point.results.items() if name in result.signatures]
        point.corpus_scores[name] = mean_of_repeats(repeats)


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
        note = Finding("unverified", f"there is no {point.agreement}, as {reason}")
        for repeat, result in point.results.items():
            verdict = replace(result.verdict, notes=[*result.verdict.notes, note])
            point.results[repeat] = replace(result, verdict=verdict)
        return True
    if point.folder != baseline.folder:
        return False
    # A baseline that nothing can be held against would win a pick, and fail a gate, by agreeing with itself.
    others = [p for p in sweep.points if p is not baseline and p.results and sweep.baseline_of(p) is baseline]
    return bool(others) and all(map(why, others))
