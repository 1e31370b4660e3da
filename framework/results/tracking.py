"""Copies a result folder into MLflow: a parent run for the sweep and a child for each point.

Runs are found again by their tags, so logging a folder twice, or after a crash, adds nothing.
"""

import fcntl
import glob
import hashlib
import logging
import math
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from inferlab.config.schema import flatten
from inferlab.results.files import CHARTS, INDEX, KEPT, SUMMARIES, Attempt, Index, Result, replacing
from inferlab.results.measured import PointResults, SweepResults, how_predicted
from inferlab.results.pick import pick_point
from inferlab.results.plans import PlanAnswer
from inferlab.results.table import expected_errors, markdown_text
from inferlab.results.wording import show

SWEEP_TAG, POINT_TAG, LOGGED_TAG = "inferlab.sweep", "inferlab.point", "inferlab.logged"
PREDICTED_TAG = "predicted"
DESCRIPTION = "mlflow.note.content"  # it heads a run's page
SQLITE = "sqlite:///"
ARTIFACTS = "mlflow-artifacts"
MAX_VALUE = 6000
# MLflow's own retries wait for minutes on a server that is not there.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class DeletedExperiment(Exception):
    """MLflow keeps its name, and takes no more runs for it."""


class Tracker:
    """A sweep's runs in MLflow. Making one takes seconds, so it waits until there is a result."""

    def __init__(self, uri: str, folder: Path, index: Index) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        database = _database(uri)
        with _alone_at(database) if database else nullcontext():
            if database:
                _make_if_absent(database)
            self._client = MlflowClient(uri)
            self._experiment_id = self._experiment(index.tracking.experiment or index.experiment, database)
        self._tags = {**index.tracking.tags, SWEEP_TAG: index.id}
        self._runs = self._find_runs(index.id)  # by the point's name, the parent by None
        parent = self._runs.get(None) or self._client.create_run(
            self._experiment_id,
            _milliseconds(index.started),
            self._tags,
            index.tracking.run_name or folder.name,
        )
        self.run_id: str = parent.info.run_id
        self._client.update_run(self.run_id, status="RUNNING")
        self._is_running = True

    def log_point(self, point: PointResults) -> None:
        from mlflow.entities import Param, RunTag

        outcomes: list[Attempt] = [*point.results.values(), *point.failures.values()]
        state = hashlib.sha256(repr(outcomes).encode()).hexdigest()[:16]
        name = point.folder.name
        run = self._runs.get(name)
        if not outcomes or (run and run.data.tags.get(LOGGED_TAG) == state):
            return
        # Results of release 0.1.0 have no times.
        started = min((_milliseconds(each.started) for each in outcomes if each.started), default=None)
        finished = max((_milliseconds(each.finished) for each in outcomes if each.finished), default=None)
        if run and point.results and not run.data.metrics:
            # A failure's params lack what the engine says, such as the model, and cannot be changed.
            self._client.delete_run(run.info.run_id)
            run = None
        if run is None:
            tags = {**self._tags, POINT_TAG: name, "mlflow.parentRunId": self.run_id}
            run_name = _marked(point.label, how_predicted([point]))
            run = self._client.create_run(self._experiment_id, started, tags, run_name)
        run_id = run.info.run_id
        config = flatten(outcomes[0].point_config) | point.swept
        params = {_name(key): show(value)[:MAX_VALUE] for key, value in config.items()}
        causes = [*(failure.cause for failure in point.failures.values()), *map(str, point.reasons)]
        tags = {
            "verdict": point.status,
            "verdict.reasons": "\n".join(causes),
            "verdict.notes": "\n".join(map(str, point.notes)),
            "repeats": str(len(point.results)),
        }
        tags |= {PREDICTED_TAG: "true"} if point.is_predicted else {}
        if isinstance(first := outcomes[0], Result):  # they tell a point's runs on two versions apart
            said = {name: first.environment.get(name, {}) for name in ("engine", "versions")}
            tags |= {_name(key): show(value) for key, value in flatten(said, "environment.").items()}
        self._client.log_batch(  # the client splits a batch that is too large
            run_id,
            metrics=_changed_metrics(point, run, finished),
            params=[Param(key, value) for key, value in params.items() if key not in run.data.params],
            tags=[RunTag(key, value[:MAX_VALUE]) for key, value in tags.items()],
        )
        for file in sorted(point.folder.rglob("*")):
            if file.is_file() and file.parent.name != KEPT:
                inside = "/".join(file.relative_to(point.folder).parts[:-1])
                self._client.log_artifact(run_id, str(file), inside or None)
        self._client.set_terminated(run_id, "FAILED" if point.failures else "FINISHED", finished)
        self._client.set_tag(run_id, LOGGED_TAG, state)
        self._runs[name] = self._client.get_run(run_id)

    def finish(self, sweep: SweepResults) -> None:
        """Log the summaries, and close the parent."""
        for file in filter(Path.is_file, (sweep.folder / name for name in (INDEX, *SUMMARIES))):
            self._client.log_artifact(self.run_id, str(file))
        if (sweep.folder / CHARTS).is_dir():
            self._client.log_artifacts(self.run_id, str(sweep.folder / CHARTS), CHARTS)
        for confirmation in (each for plan in sweep.index.plans for each in plan.confirmations):
            for name in (confirmation.predicted, confirmation.measured):  # they are no points of the sweep
                if (sweep.folder / name).is_dir():
                    self._client.log_artifacts(self.run_id, str(sweep.folder / name), name)
        self._log_plans(sweep.index.plans)
        self._log_conclusion(sweep)
        cut_short = any(len(p.results) + len(p.failures) < sweep.index.repeats for p in sweep.points)
        failed = any(point.failures for point in sweep.points)
        self._end("KILLED" if cut_short else "FAILED" if failed else "FINISHED")

    def abandon(self) -> None:
        if self._is_running:
            self._end("KILLED")

    def _end(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)
        self._is_running = False

    def _log_plans(self, plans: list[PlanAnswer]) -> None:
        """Each plan is a step. As with a point's metrics, a number that no longer holds becomes NaN."""
        client = self._client
        earlier = [key for key in client.get_run(self.run_id).data.metrics if key.startswith("plan.")]
        numbers = [{_name(name): value for name, value in plan.numbers.items()} for plan in plans]
        for key in dict.fromkeys([*earlier, *(key for each in numbers for key in each)]):
            history = sorted(client.get_metric_history(self.run_id, key), key=lambda each: each.timestamp)
            logged = {each.step: each.value for each in history}
            now = {step: each.get(key, math.nan) for step, each in enumerate(numbers)}
            for step, value in (dict.fromkeys(logged, math.nan) | now).items():
                if step not in logged or repr(float(value)) != repr(logged[step]):  # NaN equals no NaN
                    client.log_metric(self.run_id, key, value, step=step)

    def _log_conclusion(self, sweep: SweepResults) -> None:
        client, pick = self._client, pick_point(sweep)
        run, kind = client.get_run(self.run_id), how_predicted(sweep.points)
        logged = run.data
        own_name = re.sub(r"^(partly )?predicted: ", "", run.info.run_name)
        if kind or PREDICTED_TAG in logged.tags:
            client.update_run(self.run_id, name=_marked(own_name, kind))
        invalid = sum(point.status == "invalid" for point in sweep.points)
        if logged.metrics.get("invalid_points") != invalid:
            client.log_metric(self.run_id, "invalid_points", invalid)
        tags = {
            PREDICTED_TAG: {"predicted": "true", "partly predicted": "partly"}.get(kind or ""),
            "pick": pick and pick.sentence,
            "pick.point": pick and pick.point and pick.point.label,
            "pick.tied": pick and "; ".join(point.label for point in pick.tied),
            "plan.status": "; ".join(plan.status for plan in sweep.index.plans),
            "findings": " ".join(sweep.index.findings)[: MAX_VALUE // 2],  # escaped, it must still fit
        }
        described = logged.tags.get("pick") or logged.tags.get("findings", "")
        if logged.tags.get(DESCRIPTION, "") == markdown_text(described):  # not a user's own
            tags[DESCRIPTION] = markdown_text(tags["pick"] or tags["findings"] or "")
        for key, value in tags.items():
            if value:
                client.set_tag(self.run_id, key, value[:MAX_VALUE])
            elif key in logged.tags and key not in self._tags:  # from an earlier command's pick
                client.delete_tag(self.run_id, key)

    def _experiment(self, name: str, database: Path | None) -> str:
        from mlflow import MlflowException

        if not (found := self._client.get_experiment_by_name(name)):
            # Left to itself, MLflow would put the files in ./mlruns, wherever the database is.
            artifacts = (database.parent / ARTIFACTS).as_uri() if database else None
            try:
                return str(self._client.create_experiment(name, artifacts))
            except MlflowException:
                # Another run may have been first.
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        if found.lifecycle_stage == "deleted":
            raise DeletedExperiment(
                f"the experiment '{name}' was deleted. Restore it with `mlflow experiments restore -x "
                f"{found.experiment_id}` and MLFLOW_TRACKING_URI set, or choose another with "
                "tracking.experiment"
            )
        return str(found.experiment_id)

    def _find_runs(self, sweep_id: str) -> dict[str | None, Any]:
        runs: dict[str | None, Any] = {}
        token = None
        while True:
            query = f"tags.`{SWEEP_TAG}` = '{sweep_id}'"
            page = self._client.search_runs([self._experiment_id], query, page_token=token)
            runs |= {run.data.tags.get(POINT_TAG): run for run in page}
            if not (token := page.token):
                return runs


def _changed_metrics(point: PointResults, run: Any, finished_ms: int | None) -> list[Any]:
    """MLflow shows a metric's latest value and can delete none, so one that no longer holds becomes NaN."""
    from mlflow.entities import Metric

    logged, now_ms = run.data.metrics, _milliseconds(datetime.now().isoformat())
    was_invalid = run.data.tags.get("verdict") == "invalid"  # and may have been measured again
    means = {
        key: math.nan for key in logged if was_invalid or key == point.agreement or point.spec(key).outcomes
    }
    means |= {_name(metric): point.mean(metric) or 0 for metric in point.metric_names}
    means |= {_name(name): error for name, error in expected_errors(point).items()}
    return [
        Metric(key, mean, now_ms if key in logged else finished_ms or now_ms, 0)
        for key, mean in means.items()
        if logged.get(key) != mean
    ]


def absolute(uri: str) -> str:
    """The same store, from any working directory."""
    database = _database(uri)
    return f"{SQLITE}{database}{''.join(uri.partition('?')[1:])}" if database else uri


def how_to_open(uri: str) -> str:
    return uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"


def _database(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE).partition("?")[0]).resolve() if uri.startswith(SQLITE) else None


@contextmanager
def _alone_at(database: Path) -> Iterator[None]:
    """Two runs that both make the tables spoil them. SQLite has locks of its own on the file."""
    (database.parent / ARTIFACTS).mkdir(parents=True, exist_ok=True)
    lock = os.open(database.parent / ARTIFACTS, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _make_if_absent(database: Path) -> None:
    """Whole or not at all. MLflow makes its tables in many steps, and cannot go on from the middle."""
    from mlflow import MlflowClient

    if database.exists() and database.stat().st_size:
        database.open("ab").close()  # fails at once where MLflow would retry for minutes
        return
    # What a killed run left. SQLite would play a journal back into the new file.
    name = glob.escape(database.name)
    for pattern in (f".{name}.*.part*", f"{name}-journal", f"{name}-wal"):
        for left in database.parent.glob(pattern):
            left.unlink()
    with replacing(database) as unfinished:
        unfinished.touch()
        MlflowClient(f"{SQLITE}{unfinished}").search_experiments(max_results=1)


def _marked(run_name: str, kind: str | None) -> str:
    """The mark comes first, as MLflow's lists and legends cut a long name short."""
    return (f"{kind}: {run_name}" if kind else run_name)[:250]


def _name(key: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", key)[:250]


def _milliseconds(time: str) -> int:
    return int(datetime.fromisoformat(time).timestamp() * 1000)
