"""A checked point with its place in the sweep's folder, and how its measurements are stored there."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from inferlab.config.catalog import Catalog
from inferlab.config.compose import Composed
from inferlab.config.options import SweepOptions
from inferlab.config.points import build_point, config_of
from inferlab.config.schema import meanings_of_unset, plain
from inferlab.config.secrets import Secrets
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import Finding, Verdict
from inferlab.contracts.protocols import ClientOfAnotherKind
from inferlab.measure.measurement import Measurement, check
from inferlab.measure.point import Point
from inferlab.results import files
from inferlab.results.folder import PointResults, read_point, show
from inferlab.results.scores import SCORES
from inferlab.results.table import short_names
from inferlab.sweep.environment import describe_environment
from inferlab.sweep.identity import dataset_digest, point_digest


@dataclass(frozen=True)
class Assignment:
    """What is to be measured, how often, and where the results go."""

    composed: Composed
    point: Point
    folder: Path
    repeats: int
    swept: dict[str, Any]  # this and `config` hold no secret
    config: dict[str, Any]
    secrets: Secrets
    expected_metrics: set[str] | None  # None if that cannot be known ahead

    @property
    def digest(self) -> str:
        """The same for the same config and input data."""
        return self.folder.name.rpartition("-")[2]

    @property
    def missing_repeats(self) -> list[int]:
        measured = self.results().results
        return [n for n in range(self.repeats) if n not in measured]

    def results(self) -> PointResults:
        return read_point(self.folder, self.swept)

    def store(self, repeat: int, measurement: Measurement, handle: Handle, log: str) -> None:
        """Write a measurement's files, last the one that marks it as finished."""
        folder = self._folder_with_log(repeat, log)
        secrets, client = self.secrets, self.point.client
        with (folder / files.REQUESTS).open("wb") as lines:
            for record in measurement.records:
                row = replace(record, error=record.error and secrets.scrub(record.error)).row()
                row |= client.row(record) if isinstance(client, ClientOfAnotherKind) else {}
                row |= {key: secrets.scrub_credentials(row[key]) for key in ("outputs", "reasoning")}
                row |= {SCORES: scores} if (scores := measurement.scores.get(record.index)) else {}
                lines.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY))
        if measurement.failure:
            self.store_failure(repeat, measurement.failure, log, measurement.started)
            return
        resolved = {"model": handle.model, "request": measurement.request, "load": measurement.load}
        if "output_len" in meanings_of_unset(type(self.point.dataset)):
            shown = self.config["dataset"]["output_len"]
            if isinstance(shown, int) and any(r.output_len not in (0, shown) for r in measurement.records):
                resolved["dataset"] = self.config["dataset"] | {"output_len": None}  # the rows had their own
        findings = (*measurement.verdict.reasons, *measurement.verdict.notes)
        environment = describe_environment(handle, dataset_digest(self.point, self.config), measurement.cores)
        result = files.Result(
            config=self.config | secrets.scrub_credentials(secrets.hide(plain(resolved))),
            environment=secrets.scrub_credentials(environment),
            metrics=measurement.metrics,
            verdict=Verdict.of(Finding(f.code, secrets.scrub(f.message)) for f in findings),
            headline=measurement.headline,
            better=measurement.better,
            scored=list(dict.fromkeys(name for scores in measurement.scores.values() for name in scores)),
            started=measurement.started.isoformat(),
            finished=measurement.finished.isoformat(),
        )
        files.write(folder / files.RESULT, result)

    def store_failure(self, repeat: int, cause: str, log: str, started: datetime | None = None) -> None:
        now = datetime.now().astimezone()
        failure = files.Failure(
            config=self.config,
            cause=self.secrets.scrub(cause),
            started=(started or now).isoformat(),
            finished=now.isoformat(),
        )
        folder = self._folder_with_log(repeat, log)
        (folder / files.RESULT).unlink(missing_ok=True)  # a damaged one, which this was to replace
        files.write(folder / files.FAILURE, failure)

    def forget_failures(self) -> None:
        for failure in self.folder.glob(f"*/{files.FAILURE}"):
            failure.unlink()

    def _folder_with_log(self, repeat: int, log: str) -> Path:
        folder = self.folder / str(repeat)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / files.LOG).write_text(self.secrets.scrub(log), encoding="utf-8")
        return folder


def make_assignment(
    composed: Composed, catalog: Catalog, options: SweepOptions, sweep_folder: Path
) -> Assignment:
    """Build and check a point, as far as that can be done with no engine."""
    point = build_point(composed.config, catalog)
    expected_metrics = check(point)
    for key in set(point.secret_keys) & composed.swept.keys():
        raise ConfigError(f"{key} is never shown, so it cannot be swept. Use cases, or quote its commas.")
    secrets = Secrets(point.secret_keys)
    config = config_of(point, composed.config)
    swept = secrets.hide(composed.swept)
    folder = _point_folder(sweep_folder, swept, point_digest(point, config, swept.get("case")))
    config = secrets.hide(config | plain(replace(options, cases={}, output_dir=str(sweep_folder))))
    return Assignment(composed, point, folder, options.repeats, swept, config, secrets, expected_metrics)


def _point_folder(sweep_folder: Path, swept: dict[str, Any], digest: str) -> Path:
    """The digest finds a point's results again, whatever was swept then; the rest is for people."""
    names = short_names(list(swept))
    label = "+".join(f"{names[key]}={Path(show(value)).name}" for key, value in swept.items())
    readable = re.sub(r"[^\w.=+-]+", "_", label, flags=re.ASCII)[:120] or "point"
    return next(sweep_folder.glob(f"*-{digest}"), sweep_folder / f"{readable}-{digest}")
