"""A checked point with its place in the sweep's folder, and how its measurements are stored there."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from inferlab.config.catalog import Catalog
from inferlab.config.compose import Composed
from inferlab.config.options import SweepOptions
from inferlab.config.points import build_point, config_of
from inferlab.config.schema import flatten, plain
from inferlab.config.secrets import Secrets, names_a_credential
from inferlab.measurement import Measurement, check
from inferlab.point import Point
from inferlab.records import Handle
from inferlab.results import folder as files
from inferlab.results.table import short_names
from inferlab.sweep.environment import describe_environment
from inferlab.verdict import Finding


@dataclass(frozen=True)
class Job:
    """What is to be measured, how often, and where the results go."""

    composed: Composed
    point: Point
    folder: Path
    repeats: int
    swept: dict[str, Any]  # this and `config` hold no secret
    config: dict[str, Any]
    secrets: Secrets

    @property
    def digest(self) -> str:
        """The same for the same config and input data."""
        return self.folder.name.rpartition("-")[2]

    @property
    def missing_repeats(self) -> list[int]:
        return [n for n in range(self.repeats) if not (self.folder / str(n) / files.RESULT).exists()]

    def results(self) -> files.PointResults:
        return files.read_point(self.folder, self.swept)

    def store(self, repeat: int, measurement: Measurement, handle: Handle, log: str) -> None:
        """Write a measurement's files, last the one that marks it as finished."""
        folder = self._folder_with_log(repeat, log)
        scrub = self.secrets.scrub
        with (folder / files.REQUESTS).open("wb") as lines:
            for record in measurement.records:
                row = replace(record, error=record.error and scrub(record.error)).row()
                row["outputs"] = [scrub(out) if isinstance(out, str) else out for out in row["outputs"]]
                lines.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY))
        if measurement.failure:
            self.store_failure(repeat, measurement.failure, log)
            return
        resolved = {"model": handle.model, "request": measurement.request, "load": measurement.load}
        verdict = measurement.verdict
        reasons, notes = (
            [Finding(f.code, scrub(f.message)) for f in found] for found in (verdict.reasons, verdict.notes)
        )
        result = files.Result(
            config=self.config | self.secrets.hide(plain(resolved)),
            environment=describe_environment(handle, measurement.dataset_digest),
            metrics={name: value for name, value in measurement.metrics.items() if math.isfinite(value)},
            verdict=replace(verdict, reasons=reasons, notes=notes),
            headline=[
                name
                for plugin, numbers in measurement.metrics_by_plugin.items()
                for name in getattr(self.point.metrics[plugin], "headline", list(numbers)[:1])
            ],
        )
        files.write(folder / files.RESULT, result)

    def store_failure(self, repeat: int, cause: str, log: str) -> None:
        failure = files.Failure(config=self.config, cause=self.secrets.scrub(cause))
        files.write(self._folder_with_log(repeat, log) / files.FAILURE, failure)

    def forget_failures(self) -> None:
        for failure in self.folder.glob(f"*/{files.FAILURE}"):
            failure.unlink()

    def _folder_with_log(self, repeat: int, log: str) -> Path:
        folder = self.folder / str(repeat)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / files.LOG).write_text(self.secrets.scrub(log), encoding="utf-8")
        return folder


def make_job(composed: Composed, catalog: Catalog, options: SweepOptions, sweep_folder: Path) -> Job:
    """Build and check a point, as far as that can be done with no engine."""
    point = build_point(composed.config, catalog)
    check(point)
    secrets = Secrets()
    config = config_of(point, composed.config)
    swept = secrets.hide(composed.swept)
    # A key that has been renewed since is no reason to measure again.
    settings = {key: value for key, value in flatten(config).items() if not names_a_credential(key)}
    identity = json.dumps([settings, point.dataset_digest(), swept.get("case")], sort_keys=True)
    folder = _point_folder(sweep_folder, swept, hashlib.sha256(identity.encode()).hexdigest()[:10])
    config = secrets.hide(config | plain(replace(options, cases={}, output_dir=str(sweep_folder))))
    return Job(composed, point, folder, options.repeats, swept, config, secrets)


def _point_folder(sweep_folder: Path, swept: dict[str, Any], digest: str) -> Path:
    """The digest finds a point's results again, whatever was swept then; the rest is for people."""
    names = short_names(list(swept))
    label = "+".join(f"{names[key]}={Path(files.show(value)).name}" for key, value in swept.items())
    readable = re.sub(r"[^\w.=+-]+", "_", label, flags=re.ASCII)[:120] or "point"
    return next(sweep_folder.glob(f"*-{digest}"), sweep_folder / f"{readable}-{digest}")
