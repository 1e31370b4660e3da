"""The files that a sweep leaves. They are the record of truth: everything else is made from them."""

import json
import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import orjson
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from inferlab.config.options import TrackingOptions
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import WARNINGS, Finding, Verdict
from inferlab.contracts.protocols import Direction

INDEX, RESULT, FAILURE, REQUESTS, LOG = (
    "sweep.json",
    "result.json",
    "failure.json",
    "requests.jsonl",
    "engine.log",
)

ROW_TIMES = ("scheduled_s", "sent_s", "finished_s")

T = TypeVar("T")
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Damaged(ConfigError):
    """A file is not as inferlab wrote it."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """result.json: one finished measurement."""

    format: Literal[1] = 1
    config: dict[str, Any]
    environment: dict[str, Any]
    metrics: dict[str, FiniteFloat]
    verdict: Verdict
    headline: list[str] = field(default_factory=list)  # the metrics that tables show
    better: dict[str, Direction] = field(default_factory=dict, repr=False)  # where a metric declared it


@dataclass(frozen=True, kw_only=True)
class Failure:
    """failure.json: a measurement that gave no figures."""

    format: Literal[1] = 1
    config: dict[str, Any]
    cause: str


@dataclass(frozen=True)
class Entry:
    """A point, as sweep.json lists it."""

    name: str  # of its folder
    swept: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Index:
    """sweep.json."""

    format: Literal[1] = 1
    id: str
    experiment: str
    started: str
    repeats: int
    points: list[Entry]
    baseline: dict[str, Any] | None = None
    columns: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # what a search found
    tracking: TrackingOptions = field(default_factory=TrackingOptions)
    mlflow_run_id: str | None = None


@dataclass(frozen=True)
class PointResults:
    """All that has been measured of one point."""

    folder: Path
    swept: dict[str, Any]
    results: dict[int, Result]  # by repeat
    failures: dict[int, Failure]
    damaged: list[str] = field(default_factory=list)  # what was left out, as it cannot be read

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
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results.values() for name in result.metrics))

    def values(self, metric: str) -> list[float]:
        return [result.metrics[metric] for result in self.results.values() if metric in result.metrics]

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values) if values else None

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
    def main_metrics(self) -> list[str]:
        """The headline of each metric plugin, then the columns that the experiment asks for."""
        results = [result for point in self.points for result in point.results.values()]
        measured = {name for result in results for name in result.metrics}
        wanted = [*(name for result in results for name in result.headline), *self.index.columns]
        return [name for name in dict.fromkeys(wanted) if name in measured]


def read_sweep(folder: Path) -> SweepResults:
    if not (folder / INDEX).is_file():
        raise ConfigError(f"{folder} is no sweep's folder: it has no {INDEX}")
    index = read(folder / INDEX, Index)
    points = [read_point(folder / entry.name, entry.swept) for entry in index.points]
    return SweepResults(folder, index, points)


def read_any(path: Path) -> SweepResults:
    """A sweep's folder, a point's or a repeat's. The last two read as a sweep of one point."""
    path = path.resolve()
    if (path / RESULT).is_file():
        sweep = read_any(path.parent)
        point, repeat = sweep.points[0], int(path.name)
        results = {repeat: read(path / RESULT, Result)}
        return replace(sweep, points=[PointResults(point.folder, point.swept, results, {})])
    if (path / INDEX).is_file() or not (path.parent / INDEX).is_file() or not path.is_dir():
        return read_sweep(path)
    index = read(path.parent / INDEX, Index)
    swept = next((entry.swept for entry in index.points if entry.name == path.name), {})
    return SweepResults(path.parent, index, [read_point(path, swept)])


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


def read(path: Path, form: type[T]) -> T:
    try:
        record: T = _adapter(form).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):  # not to be measured again, and so overwritten
            raise ConfigError(f"{path} is damaged, or from a later inferlab. Upgrade to read it.") from None
        place = ".".join(map(str, first["loc"])) or "the file"
        raise Damaged(f"{path} is damaged ({place}: {first['msg']})") from None
    return record


def write(path: Path, record: Result | Failure | Index) -> None:
    """Whole or not at all, whenever the process is killed."""
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(asdict(record), indent=2) + "\n", encoding="utf-8")
    unfinished.replace(path)


def show(value: Any) -> str:
    """A config's value as it is typed."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and row.keys() >= {"index", "first_token_s", "outputs", "error"}
        and all(isinstance(row.get(key), int | float) for key in ROW_TIMES)
    )


def _one_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    return list({finding.code: finding for finding in findings}.values())
