"""The files that a sweep leaves. They are the record of truth: everything else is made from them."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import orjson
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from inferlab.config.options import SWEEP_KEYS, PickOptions, TrackingOptions
from inferlab.contracts.audits import Listing
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Verdict
from inferlab.contracts.metrics import CorpusScore, Direction, MetricSpec, Series
from inferlab.contracts.predictions import Prediction
from inferlab.measure.bounds import Bounds
from inferlab.measure.trials import Decision
from inferlab.results.plans import PlanAnswer

INDEX, RESULT, FAILURE, REQUESTS, LOG = (
    "sweep.json",
    "result.json",
    "failure.json",
    "requests.jsonl",
    "engine.log",
)
CHARTS, SERIES, BOOTSTRAP = "charts", "series.json", "bootstrap.json"
KEPT = "kept"  # a folder of what auditors need. It may hold prompts, so it never goes to MLflow
SUMMARIES = REPORT, SUMMARY_CSV, SUMMARY_MD = "report.html", "summary.csv", "summary.md"

T = TypeVar("T")
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Damaged(ConfigError):
    """A file is not as inferlab wrote it."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What is stored of any measurement. MLflow's runs know it by its repr, so later fields stay out."""

    format: Literal[1] = 1
    config: dict[str, Any]
    started: str | None = field(default=None, repr=False)
    finished: str | None = field(default=None, repr=False)

    @property
    def point_config(self) -> dict[str, Any]:
        """Without the keys that hold for the whole sweep."""
        return {key: value for key, value in self.config.items() if key not in SWEEP_KEYS}


@dataclass(frozen=True, kw_only=True)
class Result(Attempt):
    """result.json: one finished measurement."""

    environment: dict[str, Any]
    metrics: dict[str, FiniteFloat]
    verdict: Verdict
    headline: list[str] = field(default_factory=list)  # the metrics that tables show
    specs: dict[str, MetricSpec] = field(default_factory=dict, repr=False)  # empty up to release 0.3.0
    better: dict[str, Direction] = field(default_factory=dict, repr=False)  # where a name does not say it
    scored: list[str] = field(default_factory=list, repr=False)  # the metrics that are means over prompts
    # Of the metrics that score all answers together, whose resamples are in bootstrap.json.
    signatures: dict[str, str] = field(default_factory=dict, repr=False)
    bounds: dict[str, Bounds] = field(default_factory=dict, repr=False)  # of the metrics that have samples
    decision: Decision | None = field(default=None, repr=False)  # if it is a trial of a capacity search
    prediction: Prediction | None = field(default=None, repr=False)  # if a simulation gave it
    unscored: list[str] = field(default_factory=list, repr=False)  # the auditors that have yet to score it
    listings: list[Listing] = field(default_factory=list, repr=False)  # of those that have
    # The model's revision and the digests of input files, by the keys that name them. None before 0.3.0.
    inputs: dict[str, str | None] | None = field(default=None, repr=False)

    @property
    def window(self) -> str:
        """Releases before 0.3.0 measured every load whole."""
        return str(self.config.get("load", {}).get("window", "all"))

    def finished_s(self) -> float:
        """Since the epoch. Release 0.1.0 stored no times, and came before all others."""
        return datetime.fromisoformat(self.finished).timestamp() if self.finished else 0.0


@dataclass(frozen=True, kw_only=True)
class Failure(Attempt):
    """failure.json: a measurement that gave no metrics."""

    cause: str


@dataclass(frozen=True)
class Sampled:
    """series.json: what metric plugins saw over the time of a load. It is absent if they saw nothing."""

    series: list[Series]

    def __post_init__(self) -> None:
        for each in self.series:
            if not 0 < len(each.times_s) == len(each.values) or not math.isfinite(
                sum(each.values) + sum(each.times_s)
            ):
                raise ValueError(f"{each.title} lacks a number for each time")


@dataclass(frozen=True)
class Bootstrap:
    """bootstrap.json: the resamples of the metrics that score a whole corpus. It is absent without any."""

    scores: dict[str, CorpusScore]

    def __post_init__(self) -> None:
        for name, score in self.scores.items():
            if len(score.resamples) < 2 or not math.isfinite(sum(score.resamples)):
                raise ValueError(f"{name} lacks a number for each resample")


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
    pick: PickOptions = field(default_factory=PickOptions)
    findings: list[str] = field(default_factory=list)  # what a search found
    plans: list[PlanAnswer] = field(default_factory=list)  # the findings say the same in words
    tracking: TrackingOptions = field(default_factory=TrackingOptions)
    mlflow_run_id: str | None = None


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


def write(path: Path, record: Attempt | Index) -> None:
    content = asdict(record)
    if isinstance(record, Result):
        # Most members of most specs are at their defaults.
        content["specs"] = _adapter(dict[str, MetricSpec]).dump_python(record.specs, exclude_defaults=True)
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_rows(folder: Path, rows: Iterable[dict[str, Any]]) -> None:
    with replacing(folder / REQUESTS) as unfinished, unfinished.open("wb") as lines:
        for row in rows:
            lines.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY))


def kept_file(folder: Path, metric: str) -> Path:
    return folder / KEPT / metric


def write_kept(folder: Path, kept: dict[str, bytes]) -> None:
    for metric, content in kept.items():
        (folder / KEPT).mkdir(exist_ok=True)
        with replacing(kept_file(folder, metric)) as unfinished:
            unfinished.write_bytes(content)


def write_series(folder: Path, series: list[Series]) -> None:
    """In place of those that an unfinished measurement left in the folder."""
    (folder / SERIES).unlink(missing_ok=True)
    if series:
        write_text(folder / SERIES, json.dumps(asdict(Sampled(series))) + "\n")


def write_bootstrap(folder: Path, scores: dict[str, CorpusScore]) -> None:
    """In place of one that an unfinished measurement left in the folder."""
    (folder / BOOTSTRAP).unlink(missing_ok=True)
    if scores:
        write_text(
            folder / BOOTSTRAP, json.dumps({"scores": {k: asdict(v) for k, v in scores.items()}}) + "\n"
        )


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write. Whatever ends the writing early, `path` is as it was, and an error names it."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield unfinished
        unfinished.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        unfinished.unlink(missing_ok=True)
