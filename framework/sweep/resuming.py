"""Decides which stored measurements still stand, and gives a point whose own do not a new folder."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import chain

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import describe
from inferlab.contracts.findings import REPLICA_LOST
from inferlab.results.files import Result
from inferlab.results.terminal import say
from inferlab.sweep.assignment import Assignment
from inferlab.sweep.same_load import load_changes
from inferlab.sweep.subject import Facts, Subject

TRANSIENT = ("errors", "client_lag", REPLICA_LOST)  # invalid verdicts that another try may well not get


class Resumption:
    """Places a command's points in the sweep's folder. An engine is asked what it serves at most once."""

    def __init__(self, start: Callable[[Assignment], Handle], *, can_start_engines: bool) -> None:
        self._start = start
        self._can_start_engines = can_start_engines
        self._answers: list[tuple[Assignment, Facts | None]] = []  # None if the engine could not be asked
        self._unchanged: list[tuple[Assignment, Facts]] = []  # those that were as their results say

    def place(self, assignments: Sequence[Assignment]) -> list[Assignment]:
        """Each in the folder whose results stand for it, without the repeats that are to be tried again."""
        placed, reachable = [], []
        for group in _by_engine(assignments):
            stored = _last_served(each for assignment in group for each in assignment.in_each_folder())
            answer = self._answer(group[0], stored) if stored else {}
            placed += (found := _placed(group, stored | (answer or {})))
            reachable += found if answer is not None else []
        for assignment in reachable:
            _set_transient_faults_aside(assignment)
        return placed

    def outdated(self, assignments: Sequence[Assignment]) -> list[Assignment]:
        """In new folders, those whose engine turned out to have changed only when it was measured again."""
        placed = []
        for group in _by_engine(assignments):
            served = _last_served(group)
            placed += _placed([a for a in group if _first_objection(a, a.subject(served))], served)
        return placed

    def _answer(self, assignment: Assignment, stored: Facts) -> Facts | None:
        """What the engine serves now. A start may take minutes, so it is avoided where it tells nothing."""
        engine = assignment.point.engine_spec
        if engine.version_packages or not (engine.attaches or self._can_start_engines):
            return {}
        for asked, answer in self._answers:
            if asked.engine_settings == assignment.engine_settings:
                return answer
        for asked, served in self._unchanged:
            if _differ_only_in_flags(asked, assignment):
                return {"version": served["version"]}
        answer = self._ask(assignment)
        self._answers.append((assignment, answer))
        if answer and stored.items() <= answer.items():
            self._unchanged.append((assignment, answer))
        return answer

    def _ask(self, assignment: Assignment) -> Facts | None:
        try:
            return asdict(assignment.as_stored(self._start(assignment)).identity)
        except Exception as error:  # an engine is a plugin
            cause = assignment.secrets.scrub(describe(error))
            note = f"note: the engine could not say what it serves, so its results are kept: {cause}"
            say(note, stderr=True)
            return None


def _placed(assignments: Sequence[Assignment], served: Facts) -> list[Assignment]:
    """The assignments share an engine, which serves `served`."""
    placed, outdated = [], defaultdict(list)
    for assignment in assignments:
        now = assignment.subject(served)
        candidates = [(each, _first_objection(each, now)) for each in assignment.in_each_folder()]
        if standing := [each for each, objection in candidates if objection is None]:
            placed.append(max(standing, key=lambda each: len(each.results().results)))
        else:
            last, objection = candidates[-1]
            outdated[objection].append(last)
            placed.append(replace(assignment, folder=assignment.next_folder()))
    for objection, old in outdated.items():
        others = f" and {len(old) - 1} more" * (len(old) > 1)
        say(f"Measuring again, as {objection}. The old results stay in {old[0].folder}{others}", stderr=True)
    return placed


def _first_objection(assignment: Assignment, now: Subject) -> str | None:
    """Why its stored results are not of the point as it would be measured now. The words follow "as"."""
    stored = assignment.results()
    for repeat, result in stored.results.items():
        if assignment.had_other_prompts(result):
            return assignment.why_adapted
        changes = chain(Subject.of(result).changes_to(now), load_changes(stored, repeat, assignment.point))
        if change := next(changes, None):
            return change
    return None


def _set_transient_faults_aside(assignment: Assignment) -> None:
    point = assignment.results()
    # An engine that is started anew has an empty cache.
    transient = TRANSIENT if assignment.attaches else (*TRANSIENT, "cache_contamination")
    for repeat, result in point.results.items():
        codes = [reason.code for reason in result.verdict.reasons if reason.code in transient]
        if codes and repeat < assignment.repeats:
            place = assignment.set_aside(repeat)
            say(
                f"Measuring {point.label} again, as it was invalid ({', '.join(codes)}). "
                f"The old result stays in {place}",
                stderr=True,
            )


def _last_served(assignments: Iterable[Assignment]) -> Facts:
    """What their engine served at its latest measurement, if it has had one."""
    results = [result for assignment in assignments for result in assignment.results().results.values()]
    return Subject.of(max(results, key=Result.finished_s)).served if results else {}


def _by_engine(assignments: Sequence[Assignment]) -> list[list[Assignment]]:
    groups: list[list[Assignment]] = []  # an engine's settings need not be hashable
    for assignment in assignments:
        if group := next((g for g in groups if g[0].engine_settings == assignment.engine_settings), None):
            group.append(assignment)
        else:
            groups.append([assignment])
    return groups


def _differ_only_in_flags(one: Assignment, other: Assignment) -> bool:
    """Then they start the same program."""
    engines = [each.config["engine"] | {"flags": None} for each in (one, other)]
    return not one.attaches and engines[0] == engines[1] and one.point.model == other.point.model
