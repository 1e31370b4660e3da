"""Lets metrics score the answers that they kept, and adds what they find to the stored results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from inferlab.contracts.audits import Audit, Auditor
from inferlab.contracts.errors import describe
from inferlab.contracts.findings import Verdict
from inferlab.contracts.metrics import MetricPlugin
from inferlab.contracts.specs import spec_of
from inferlab.results import files
from inferlab.results.progress import display
from inferlab.results.scores import SCORES, WEIGHTS
from inferlab.results.terminal import say
from inferlab.sweep.assignment import NOT_SCORED_BY, Assignment, not_scored


@dataclass(frozen=True)
class Pending:
    """A measurement whose answers a metric has yet to score."""

    assignment: Assignment
    repeat: int
    metric: str

    @property
    def folder(self) -> Path:
        return self.assignment.folder / str(self.repeat)

    @property
    def plugin(self) -> object:
        return self.assignment.point.metrics[self.metric]


def pending_in(assignments: Sequence[Assignment]) -> list[Pending]:
    """Those of one plugin and one model come together, as they can share what it loads."""
    pending = [
        Pending(assignment, repeat, metric)
        for assignment in assignments
        for repeat, result in assignment.results().results.items()
        for metric in result.unscored
    ]
    return sorted(pending, key=lambda each: (repr(each.plugin), each.assignment.point.requested_model))


def audit_all(pending: Sequence[Pending]) -> None:
    """Each result is stored as it comes. One that fails stays pending, and keeps its other metrics."""
    for plugin, group in groupby(pending, lambda each: each.plugin):
        auditor = spec_of(plugin, MetricPlugin).auditor
        assert auditor is not None
        with auditor() as audit:
            for each in group:
                _audit(each, audit)


def _audit(pending: Pending, auditor: Auditor) -> None:
    assignment = pending.assignment
    label = assignment.results().label + f" #{pending.repeat + 1}" * (assignment.repeats > 1)
    try:
        with display(label) as show:

            def progress(share: float, words: str) -> None:
                if share:
                    show(share, words)
                else:  # it may be long before the next call
                    say(f"  {label}: {words}", stderr=True)

            audit = auditor(files.kept_file(pending.folder, pending.metric).read_bytes(), progress)
        if lost := [name for name, value in audit.metrics.items() if not math.isfinite(value)]:
            raise ValueError(f"{lost[0]} is no finite number")
    except Exception as error:  # a metric is a plugin
        _store(pending, Audit({}, findings=[not_scored(pending.metric, describe(error))]), is_done=False)
        say(f"  {label}: not scored", stderr=True)
        return
    _store_scores(pending, audit)
    _store(pending, audit, is_done=True)
    say(f"  {label}: scored", stderr=True)


def _store_scores(pending: Pending, audit: Audit) -> None:
    rows = pending.assignment.results().requests(pending.repeat)
    for row in rows:
        if scores := audit.scores.get(row["index"]):
            row.setdefault(SCORES, {}).update(scores)
            row.setdefault(WEIGHTS, {}).update(dict.fromkeys(scores, audit.weights.get(row["index"], 1)))
    if rows:  # a damaged file stays as it is
        files.write_rows(pending.folder, rows)


def _store(pending: Pending, audit: Audit, *, is_done: bool) -> None:
    secrets, path = pending.assignment.secrets, pending.folder / files.RESULT
    result, opening = files.read(path, files.Result), NOT_SCORED_BY.format(pending.metric)
    findings = [finding for finding in result.verdict.findings if not finding.message.startswith(opening)]
    findings += (replace(finding, message=secrets.scrub(finding.message)) for finding in audit.findings)
    listings = (
        replace(each, rows=secrets.scrub_credentials([list(row) for row in each.rows]))
        for each in audit.listings
    )
    scored = [name for scores in audit.scores.values() for name in scores]
    audited = replace(
        result,
        metrics=result.metrics | {name: float(value) for name, value in audit.metrics.items()},
        verdict=Verdict.of(findings),
        scored=list(dict.fromkeys([*result.scored, *scored])),
        listings=[*result.listings, *listings],
        unscored=[name for name in result.unscored if not (is_done and name == pending.metric)],
    )
    files.write(path, audited)
