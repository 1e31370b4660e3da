"""One sweep, from the command line's overrides to the table."""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from inferlab.config.compose import Composer
from inferlab.config.registry import discover
from inferlab.config.schema import suggestion
from inferlab.config.secrets import Secrets
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.results import files
from inferlab.results.files import Entry, Index
from inferlab.results.folder import read_sweep
from inferlab.results.measured import PointResults, SweepResults
from inferlab.results.plans import PlanAnswer
from inferlab.results.progress import counted
from inferlab.results.publish import Publisher
from inferlab.results.terminal import print_sweep, say
from inferlab.results.tracking import absolute
from inferlab.results.wording import figure, show, with_error
from inferlab.sweep import launchers, sweepers
from inferlab.sweep.assignment import Assignment, make_assignment
from inferlab.sweep.auditing import audit_all, pending_in
from inferlab.sweep.capacity import search_capacity
from inferlab.sweep.foresight import check_question
from inferlab.sweep.output_dir import claim_folder
from inferlab.sweep.point_runner import PointRunner
from inferlab.sweep.resuming import Resumption

STOPPING = "Stopping once the finished points are published. Ctrl-C again skips that."


@dataclass(frozen=True)
class Ending:
    folder: Path
    exit_status: int


def run_sweep(arguments: Sequence[str]) -> Ending:
    """Run what the overrides describe. Whatever ends it early, the finished points are published."""
    composer = Composer(discover(), arguments)
    options = composer.options
    with (
        claim_folder(options.output_dir, composer.experiment) as folder,
        closing(Publisher(options.tracking.uri)) as publisher,
    ):
        sweep = Sweep(composer, folder, publisher)
        try:
            with closing(sweep.runner):
                sweep.run()
        except (ConfigError, EngineError):
            if sweep.has_results:
                sweep.publish()
            raise
        except KeyboardInterrupt:
            try:
                if sweep.has_results:
                    say(STOPPING, stderr=True)
                    sweep.publish()
            finally:
                if sweep.has_results or (options.plan.is_asked and any(folder.iterdir())):
                    say(f"To go on, run the same command with output_dir={folder}", stderr=True)
            raise
        published = sweep.publish()
    bad = {"failed", "not run", "invalid"} if options.strict else {"failed", "not run"}
    has_failed = any(point.status in bad for point in published.points)
    has_failed |= any(result.unscored for result in published.results)
    has_failed |= any(plan.replicas is None for plan in published.index.plans)
    return Ending(folder, 2 if sweep.runner.late_config_error else int(has_failed))


class Sweep:
    """Takes batches of points from a grid or a search, and keeps the folder and MLflow up to date."""

    def __init__(self, composer: Composer, folder: Path, publisher: Publisher) -> None:
        self.runner = PointRunner(interleave=composer.options.interleave)
        self._composer = composer
        self._folder = folder
        self._assignments: dict[str, Assignment] = {}
        self._findings: list[str] = []
        self._plans: list[PlanAnswer] = []
        self._publisher = publisher
        self._index = _first_index(composer, folder)
        self._is_elsewhere = composer.launcher != "basic"
        self._resumption = Resumption(self.runner.handle_of, can_start_engines=not self._is_elsewhere)

    @property
    def has_results(self) -> bool:
        return any(assignment.folder.exists() for assignment in self._assignments.values())

    def run(self) -> None:
        """Only a running server shows that it speculates. What came before is then measured again."""
        self._explore()
        if self._unlike_the_rest():
            self._assignments, self._findings, self._plans = {}, [], []
            self._explore()
        if pending := pending_in(list(self._assignments.values())):
            self.runner.stop_engine()  # an auditor may need its memory
            say(f"Scoring the answers ({len(pending)} to go)", stderr=True)
            audit_all(pending)

    def measure(self, batch: Sequence[Sequence[str]]) -> list[PointResults]:
        """Check every point of the batch, then measure what the folder lacks of them."""
        composer = self._composer
        assignments = [
            make_assignment(composer.point(each), composer.registry, composer.options, self._folder)
            for each in counted(batch, "Checking the points")
        ]
        return self.complete(assignments)

    def complete(self, assignments: Sequence[Assignment]) -> list[PointResults]:
        """Make them points of the sweep, and measure what the folder lacks of them."""
        composer = self._composer
        new: dict[str, Assignment] = {}
        for assignment in assignments:
            if assignment.digest not in self._assignments:
                new.setdefault(assignment.digest, assignment)
        self._keep(new.values())
        check_question(composer.options, list(self._assignments.values()), composer.registry)
        for note in composer.take_notes():
            say(f"note: {note}", stderr=True)
        self._keep(placed := self._with_like_prompts(self._resumption.place(list(new.values()))))
        self._keep(self._resumption.place(list(filter(_had_other_prompts, placed))))
        distinct = [self._assignments[digest] for digest in dict.fromkeys(a.digest for a in assignments)]
        unfinished = [assignment for assignment in distinct if assignment.missing_repeats]
        if done := len(distinct) - len(unfinished):
            say(f"Already measured: {done} of {len(distinct)} points", stderr=True)
        if unfinished:
            self._measure_missing(unfinished)
            if outdated := self._resumption.outdated(distinct):
                self._keep(outdated)
                self._measure_missing(outdated)
        return [self._assignments[assignment.digest].results() for assignment in assignments]

    def withdraw(self, assignments: Iterable[Assignment]) -> None:
        """Their folders stay, but they are no longer points of the sweep."""
        for assignment in assignments:
            del self._assignments[assignment.digest]

    def put_last(self, assignments: Iterable[Assignment]) -> None:
        """In this order, in the table."""
        self._keep([self._assignments.pop(assignment.digest) for assignment in assignments])

    def publish(self) -> SweepResults:
        # In a sweep that was cut short, these show as not run, and so are compared with nothing.
        self._keep(replace(each, folder=each.next_folder()) for each in self._unlike_the_rest())
        self.save_index()
        sweep = read_sweep(self._folder)
        try:
            print_sweep(sweep)
            _note_what_the_table_lacks(sweep)
        finally:  # `run | head` closes the pipe
            self._publisher.finish(sweep)
        return sweep

    def _explore(self) -> None:
        composer = self._composer
        if composer.options.plan.is_asked:
            from inferlab.sweep.plan.planner import make_plans  # the probe's fit is slow to import

            for answer, sentences in make_plans(composer, self._folder, self):
                self._plans.append(answer)
                self._findings += sentences
        elif composer.options.capacity.set_limits:
            for overrides in composer.grid():
                self._findings.append(search_capacity(composer.options.capacity, overrides, self.measure))
        elif composer.sweeper != "basic":
            self._findings += sweepers.run_sweeper(composer, self._folder, self.measure)
        else:
            self.measure(composer.grid())

    def _with_like_prompts(self, assignments: list[Assignment]) -> list[Assignment]:
        """If one server of the sweep speculates, all get the prompts for it."""
        self.runner.met_speculation |= any(assignment.met_speculation() for assignment in assignments)
        return (
            [each.for_speculation() for each in assignments] if self.runner.met_speculation else assignments
        )

    def _unlike_the_rest(self) -> list[Assignment]:
        return list(filter(_had_other_prompts, self._with_like_prompts(list(self._assignments.values()))))

    def _keep(self, assignments: Iterable[Assignment]) -> None:
        self._assignments |= {assignment.digest: assignment for assignment in assignments}

    def _measure_missing(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            for damage in assignment.results().damaged:
                say(f"warning: {damage}. It is measured again.", stderr=True)
            assignment.forget_failures()
        if self._is_elsewhere:
            launchers.run_elsewhere(self._composer, self._folder, assignments)
        else:
            self.runner.run(assignments, self._on_stored)

    def _on_stored(self, assignment: Assignment, repeat: int) -> None:
        """Runs between two measurements, never during one."""
        point = assignment.results()
        turn = f" #{repeat + 1}" if assignment.repeats > 1 else ""
        say(f"  {point.label}{turn}: {_in_brief(point.results.get(repeat))}", stderr=True)
        self.save_index()
        if len(point.results) + len(point.failures) >= assignment.repeats:
            self._publisher.log_point(self._folder, self._index, point)

    def save_index(self) -> Index:
        entries = [
            Entry(assignment.folder.name, assignment.swept) for assignment in self._assignments.values()
        ]
        run_id = self._publisher.run_id or self._index.mlflow_run_id
        findings, plans = list(self._findings), list(self._plans)
        index = replace(self._index, points=entries, findings=findings, plans=plans, mlflow_run_id=run_id)
        if index != self._index:
            files.write(self._folder / files.INDEX, index)
            self._index = index
        return index


def _had_other_prompts(assignment: Assignment) -> bool:
    results = assignment.results().results.values() if assignment.adapted else ()
    return any(map(assignment.had_other_prompts, results))


def _first_index(composer: Composer, folder: Path) -> Index:
    """With no points yet. A folder that holds a sweep keeps that sweep's identity."""
    options = composer.options
    earlier = files.read(folder / files.INDEX, Index) if (folder / files.INDEX).exists() else None
    hide = Secrets().hide
    return Index(
        id=earlier.id if earlier else uuid.uuid4().hex,
        started=earlier.started if earlier else datetime.now().astimezone().isoformat(timespec="seconds"),
        mlflow_run_id=earlier.mlflow_run_id if earlier else None,
        experiment=composer.experiment,
        repeats=options.repeats,
        points=[],
        baseline=options.baseline,
        columns=[*options.columns, *options.capacity.set_limits],
        pick=options.pick,
        tracking=replace(
            options.tracking,
            uri=hide(options.tracking.uri and absolute(options.tracking.uri)),
            tags=hide(options.tracking.tags),
        ),
    )


def _in_brief(result: files.Result | None) -> str:
    if result is None:
        return "failed"
    name = next((name for name in result.headline if name in result.metrics), None)
    if name is None:
        return "done"
    shown = f"{name} {figure(result.metrics[name])}"
    return (
        f"predicted {with_error(shown, result.prediction.errors.get(name))}" if result.prediction else shown
    )


def _note_what_the_table_lacks(sweep: SweepResults) -> None:
    measured = {name for point in sweep.points for name in point.metric_names}
    for name in sweep.index.columns:
        if measured and name not in measured:
            say(f"note: no point has the column {name}.{suggestion(name, measured)}")
    if any(point.agreement for point in sweep.points) and not sweep.scored_metrics:
        say("note: scoring the answers needs references, or a baseline point with the same prompts")
    for key, value in (sweep.index.baseline or {}).items():
        if key in sweep.swept_keys and all(point.swept.get(key) != value for point in sweep.points):
            say(f"note: there is no speed-up, as no point has the baseline's {key}={show(value)}")
