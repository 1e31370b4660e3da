"""A checked point with its place in the sweep's folder, and how its measurements are stored there."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from inferlab.config.compose import Composed
from inferlab.config.options import SweepOptions
from inferlab.config.points import build_point, config_of
from inferlab.config.registry import Registry
from inferlab.config.schema import as_shown, meanings_of_unset, plain
from inferlab.config.secrets import Secrets
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.findings import NOT_SCORED, Finding, Verdict
from inferlab.contracts.metrics import MetricSpec
from inferlab.measure.dry_run import check
from inferlab.measure.measurement import Measurement, measure
from inferlab.measure.point import Point
from inferlab.results import files
from inferlab.results.folder import read_point
from inferlab.results.measured import PointResults
from inferlab.results.scores import FINGERPRINT, QUESTION, SCORES, Row, question_digest
from inferlab.results.table import short_names
from inferlab.results.wording import show
from inferlab.sweep.environment import describe_environment, installed_versions
from inferlab.sweep.identity import dataset_digest, point_digest, short_digest
from inferlab.sweep.subject import Facts, Subject, input_files, model_files

TRIED = "tried"  # in a point's folder: TRIED/N/REPEAT holds an invalid measurement that was made again
NOT_SCORED_BY = "the metric {} has not scored the answers"  # a later run finds the warning by these words


@dataclass(frozen=True)
class Method:
    """How a point is measured. A search may bring its own, which is called as `measure` is."""

    measure: Callable[..., Measurement] = measure
    settings: object = None  # all that its results depend on beside the point's config, as JSON's types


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
    digest: str  # the same for the same config and prompts
    dataset_digest: str
    inputs: Facts  # as the files were before any engine read them
    method: Method
    adapted: dict[str, Any] = field(default_factory=dict)  # the dataset's options that speculation decided

    @cached_property
    def engine_settings(self) -> object:
        """Equal for points that can share a running engine."""
        return self.point.engine, self.point.launch(Path())

    @property
    def attaches(self) -> bool:
        """Whether its engine is a server that runs before and after the command."""
        return self.point.engine_spec.attaches

    @property
    def missing_repeats(self) -> list[int]:
        measured = self.results().results
        return [n for n in range(self.repeats) if n not in measured]

    def results(self) -> PointResults:
        return read_point(self.folder, self.swept)

    def for_speculation(self) -> "Assignment":
        """With prompts for a server that speculates. Its digest stays that of the user's config."""
        if (point := self.point.for_speculation()) is self.point:
            return self
        own, suited = (self.secrets.hide(as_shown(each.dataset)) for each in (self.point, point))
        adapted = {name: value for name, value in suited.items() if value != own[name]}
        config = self.config | {"dataset": self.config["dataset"] | adapted}
        digest = dataset_digest(point, config)
        return replace(self, point=point, config=config, dataset_digest=digest, adapted=adapted)

    @property
    def why_adapted(self) -> str:
        settings = (f"dataset.{name}={show(value)}" for name, value in self.adapted.items())
        return f"a server of this run speculates, so its points have {' '.join(settings)}"

    def had_other_prompts(self, result: files.Result) -> bool:
        """Whether a result is from before the sweep knew that one of its servers speculates."""
        return any(result.config["dataset"].get(name) != value for name, value in self.adapted.items())

    def met_speculation(self) -> bool:
        """Whether its results are of a server that speculates, or of the prompts for one."""
        suited = self.for_speculation()
        return any(
            Subject.of(result).served.get("speculation")
            or (suited.adapted and not suited.had_other_prompts(result))
            for result in self.results().results.values()
        )

    def in_each_folder(self) -> list["Assignment"]:
        """A point gets another folder whenever what it measures has changed. The oldest comes first."""
        folders = _point_folders(self.folder.parent, self.swept, self.digest)
        return [replace(self, folder=folder) for folder in folders]

    def next_folder(self) -> Path:
        last = self.in_each_folder()[-1].folder
        return last.with_name(f"{last.name.rpartition(self.digest)[0]}{self.digest}.{_number(last) + 1}")

    def subject(self, served: Facts) -> Subject:
        """What a measurement would be of now, if the engine serves `served`."""
        packages = self.point.engine_spec.version_packages
        versions: Facts = {
            name: each for name, each in installed_versions(packages).items() if name in packages
        }
        models = model_files(self.point, served, None if self.attaches else self.composed.config["engine"])
        return Subject(served, versions, models | self.inputs)

    def as_stored(self, handle: Handle) -> Handle:
        """With no secret in what the server says of itself."""
        model, facts = (
            self.secrets.scrub_credentials(self.secrets.hide(each))
            for each in (handle.model, {**handle.facts})
        )
        if "root" in facts and not self.attaches:  # it repeats an argument, which may be a variable's value
            facts["root"] = self.secrets.scrub(facts["root"])
        return replace(handle, model=model, facts=facts)

    def store(self, repeat: int, measurement: Measurement, handle: Handle, log: str) -> None:
        """Write a measurement's files, last the one that marks it as finished."""
        folder = self._folder_with_log(repeat, log)
        files.write_rows(folder, self._rows(measurement))
        files.write_kept(folder, measurement.kept)
        files.write_series(folder, measurement.series)
        files.write_bootstrap(folder, measurement.corpus_scores)
        if measurement.failure:
            self.store_failure(repeat, measurement.failure, log, measurement.started)
        else:
            files.write(folder / files.RESULT, self._result(measurement, self.as_stored(handle)))

    def _rows(self, measurement: Measurement) -> Iterator[Row]:
        secrets, client, column = self.secrets, self.point.client_spec, self.config["dataset"].get("column")
        has_agreement = any(spec.is_agreement for spec in measurement.specs.values())
        for record in measurement.records:
            row = record.row() | {"error": record.error and secrets.scrub(record.error)}
            row |= client.row(record) if client.row and not client.generates else {}
            row |= {key: secrets.scrub_credentials(row[key]) for key in ("outputs", "reasoning")}
            row |= {SCORES: scores} if (scores := measurement.scores.get(record.index)) else {}
            row["in_window"] = record.index in measurement.in_window
            row |= {"predicted": True} if measurement.prediction else {}
            row[FINGERPRINT] = measurement.fingerprints[record.index]
            yield row | ({QUESTION: question_digest(record.request, column)} if has_agreement else {})

    def _result(self, measurement: Measurement, handle: Handle) -> files.Result:
        secrets, findings = self.secrets, measurement.verdict.findings
        findings += [Finding("dataset", self.why_adapted)] if self.adapted else []
        findings += map(not_scored, measurement.kept)
        resolved = {"model": handle.model, "request": measurement.request, "load": measurement.load}
        dataset = self.config["dataset"] | (
            {"num_prompts": self.point.prompts_for(measurement.size)} if self.point.sizes_itself else {}
        )
        if "output_len" in meanings_of_unset(type(self.point.dataset)):
            shown = self.config["dataset"]["output_len"]
            if isinstance(shown, int) and any(r.output_len not in (0, shown) for r in measurement.records):
                dataset["output_len"] = None  # the rows had their own
        return files.Result(
            config=self.config
            | {"dataset": dataset}
            | secrets.scrub_credentials(secrets.hide(plain(resolved))),
            environment=describe_environment(
                handle, self.dataset_digest, measurement.cores, self.point.engine_spec.version_packages
            ),
            metrics=measurement.metrics,
            verdict=Verdict.of(replace(f, message=secrets.scrub(f.message)) for f in findings),
            headline=measurement.headline,
            specs=measurement.specs,
            better={
                name: "higher" if spec.sign > 0 else "lower"
                for name, spec in measurement.specs.items()
                if spec.sign not in (0, MetricSpec(name).sign)
            },
            scored=list(dict.fromkeys(name for scores in measurement.scores.values() for name in scores)),
            signatures={name: score.signature for name, score in measurement.corpus_scores.items()},
            unscored=list(measurement.kept),
            bounds=measurement.bounds,
            decision=measurement.decision,
            prediction=measurement.prediction,
            started=measurement.started.isoformat(),
            finished=measurement.finished.isoformat(),
            inputs=self.subject(asdict(handle.identity)).inputs,
        )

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

    def set_aside(self, repeat: int) -> Path:
        """Makes room for another try, and returns where the files of this one now are."""
        places = (self.folder / TRIED / str(number) / str(repeat) for number in itertools.count(1))
        place = next(each for each in places if not each.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        return (self.folder / str(repeat)).rename(place)

    def _folder_with_log(self, repeat: int, log: str) -> Path:
        folder = self.folder / str(repeat)
        folder.mkdir(parents=True, exist_ok=True)
        files.write_text(folder / files.LOG, self.secrets.scrub(log))
        return folder


def not_scored(metric: str, cause: str = "the run stopped first") -> Finding:
    return Finding(
        NOT_SCORED,
        f"{NOT_SCORED_BY.format(metric)}, as {cause.rstrip('.')}. The same command with this output_dir "
        "scores them, and sends no load again",
    )


def make_assignment(
    composed: Composed,
    registry: Registry,
    options: SweepOptions,
    sweep_folder: Path,
    method: Method | None = None,
) -> Assignment:
    """Build and check a point, as far as that can be done with no engine."""
    point = replace(build_point(composed.config, registry, options.question), overridden=composed.overridden)
    expected_metrics = check(point)
    for key in set(point.secret_keys) & composed.swept.keys():
        raise ConfigError(f"{key} is never shown, so it cannot be swept. Use cases, or quote its commas.")
    secrets = Secrets(point.secret_keys, composed.unresolved)
    config = config_of(point, composed.config)
    swept = secrets.hide(composed.swept)
    digest, released = (point_digest(point, config, swept, as_released=b) for b in (False, True))
    if released != digest and any(sweep_folder.glob(f"*-{released}")):
        digest = released
    if method:
        digest = short_digest([digest, method.settings])
    config = secrets.hide(config | plain(replace(options, cases={}, output_dir=str(sweep_folder))))
    return Assignment(
        composed=composed,
        point=point,
        folder=_point_folders(sweep_folder, swept, digest)[-1],
        repeats=options.repeats,
        swept=swept,
        config=config,
        secrets=secrets,
        expected_metrics=expected_metrics,
        digest=digest,
        dataset_digest=dataset_digest(point, config),
        inputs=input_files(point),
        method=method or Method(),
    )


def _point_folders(sweep_folder: Path, swept: dict[str, Any], digest: str) -> list[Path]:
    """The digest finds a point's results again, whatever was swept then; the rest is for people."""
    names = short_names(list(swept))
    label = "+".join(f"{names[key]}={Path(show(value)).name}" for key, value in swept.items())
    readable = re.sub(r"[^\w.=+-]+", "_", label, flags=re.ASCII)[:120] or "point"
    found = [
        path for path in sweep_folder.glob(f"*-{digest}*") if re.search(rf"{digest}(\.\d+)?$", path.name)
    ]
    return sorted(found, key=_number) or [sweep_folder / f"{readable}-{digest}"]


def _number(folder: Path) -> int:
    """A point's second folder ends in .2, and so on."""
    return int(folder.name.rpartition("-")[2].partition(".")[2] or 1)
