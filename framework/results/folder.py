"""The files that a sweep leaves. They are the record of truth: everything else is made from them."""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from inferlab.config.options import TrackingOptions
from inferlab.errors import ConfigError
from inferlab.verdict import Finding, Verdict

INDEX, RESULT, FAILURE, REQUESTS, LOG = (
    "sweep.json",
    "result.json",
    "failure.json",
    "requests.jsonl",
    "engine.log",
)

T = TypeVar("T")
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True, kw_only=True)
class Result:
    """result.json: one finished measurement."""

    format: Literal[1] = 1
    config: dict[str, Any]
    environment: dict[str, Any]
    metrics: dict[str, float]
    verdict: Verdict
    headline: list[str] = field(default_factory=list)  # the metrics that tables show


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
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results.values() for name in result.metrics))

    def values(self, metric: str) -> list[float]:
        return [result.metrics[metric] for result in self.results.values() if metric in result.metrics]

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values) if values else None

    def requests(self, repeat: int) -> Iterator[dict[str, Any]]:
        path = self.folder / str(repeat) / REQUESTS
        try:
            with path.open("rb") as lines:
                yield from map(orjson.loads, lines)
        except (OSError, orjson.JSONDecodeError) as error:
            raise ConfigError(f"{path} cannot be read: {error}") from error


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
        return replace(sweep, points=[replace(point, results={repeat: point.results[repeat]}, failures={})])
    if (path / INDEX).is_file() or not (path.parent / INDEX).is_file() or not path.is_dir():
        return read_sweep(path)
    index = read(path.parent / INDEX, Index)
    swept = next((entry.swept for entry in index.points if entry.name == path.name), {})
    return SweepResults(path.parent, index, [read_point(path, swept)])


def read_point(folder: Path, swept: dict[str, Any]) -> PointResults:
    repeats = sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())
    results = {n: read(path, Result) for n in repeats if (path := folder / str(n) / RESULT).is_file()}
    failed = [n for n in repeats if n not in results]
    failures = {n: read(path, Failure) for n in failed if (path := folder / str(n) / FAILURE).is_file()}
    return PointResults(folder, swept, results, failures)


def read(path: Path, form: type[T]) -> T:
    try:
        record: T = _adapter(form).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(f"{path} is damaged, or from a later inferlab ({place}: {first['msg']})") from None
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


def _one_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    return list({finding.code: finding for finding in findings}.values())
