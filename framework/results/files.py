"""The files that a sweep leaves. They are the record of truth: everything else is made from them."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from inferlab.config.options import PickOptions, TrackingOptions
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Verdict
from inferlab.contracts.protocols import Direction

INDEX, RESULT, FAILURE, REQUESTS, LOG = (
    "sweep.json",
    "result.json",
    "failure.json",
    "requests.jsonl",
    "engine.log",
)
CHARTS = "charts"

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
    scored: list[str] = field(default_factory=list, repr=False)  # the metrics that are means over prompts
    started: str | None = field(default=None, repr=False)
    finished: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """failure.json: a measurement that gave no figures."""

    format: Literal[1] = 1
    config: dict[str, Any]
    cause: str
    started: str | None = field(default=None, repr=False)
    finished: str | None = field(default=None, repr=False)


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


def write(path: Path, record: Result | Failure | Index) -> None:
    """Whole or not at all, whenever the process is killed."""
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(asdict(record), indent=2) + "\n", encoding="utf-8")
    unfinished.replace(path)
