"""What has been measured of a point and of a sweep, and what their repeats say together."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from inferlab.config.schema import flatten
from inferlab.contracts.findings import Finding
from inferlab.contracts.metrics import CorpusScore, MetricSpec, Series
from inferlab.measure.trials import GRAVITY, Decision
from inferlab.results import bootstrap
from inferlab.results.files import (
    BOOTSTRAP,
    REQUESTS,
    SERIES,
    Bootstrap,
    Damaged,
    Failure,
    Index,
    Result,
    Sampled,
    read,
)
from inferlab.results.intervals import margin, margin_over_prompts
from inferlab.results.scores import FINGERPRINT, SCORES, WEIGHTS, ByPrompt
from inferlab.results.wording import show

ROW_TIMES = ("scheduled_s", "sent_s", "finished_s")
SLOW = "slow"  # the code of a note that explains a point's times, and so stands apart from the others


@dataclass(frozen=True)
class PointResults:
    """All that has been measured of one point."""

    folder: Path
    swept: dict[str, Any]
    results: dict[int, Result]  # by repeat
    failures: dict[int, Failure]
    damaged: list[str] = field(default_factory=list)  # what was left out, as it cannot be read
    scores: dict[str, ByPrompt] = field(default_factory=dict)  # of the metrics that are means over prompts
    weighted: set[str] = field(default_factory=set)  # those of them whose prompts count unequally
    # Of the metrics that score all answers together. None where the repeats give no one bootstrap.
    corpus_scores: dict[str, CorpusScore | None] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show(value)}" for key, value in self.swept.items()) or self.folder.name

    @property
    def status(self) -> str:
        if self.failures:
            return "failed"
        if not self.results:
            return "not run"
        return "invalid" if self.reasons else "predicted" if self.is_predicted else "valid"

    @property
    def is_valid(self) -> bool:
        """Whether it was measured or predicted."""
        return self.status in ("valid", "predicted")

    @property
    def is_predicted(self) -> bool:
        """Whether a simulation gave its metrics, valid or not."""
        return any(result.prediction for result in self.results.values())

    @property
    def reasons(self) -> list[Finding]:
        return _one_of_each_code(f for result in self.results.values() for f in result.verdict.reasons)

    @property
    def notes(self) -> list[Finding]:
        return list(dict.fromkeys(f for result in self.results.values() for f in result.verdict.notes))

    @property
    def warnings(self) -> list[Finding]:
        """The notes without which the metrics would mislead."""
        return _one_of_each_code(note for note in self.notes if note.severity == "warning")

    @property
    def why_slow(self) -> str | None:
        """What a metric plugin found to have slowed it, in the first repeat that was slow."""
        return next((note.message for note in self.notes if note.code == SLOW), None)

    @property
    def window(self) -> str:
        """`steady` only if every repeat had a steady state."""
        return "steady" if {result.window for result in self.results.values()} == {"steady"} else "all"

    @property
    def decision(self) -> Decision | None:
        """Of a trial of a capacity search: the gravest among its repeats."""
        decisions = (result.decision for result in self.results.values() if result.decision)
        return min(decisions, key=lambda decision: GRAVITY.index(decision.outcome), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        """Its config, by dotted keys."""
        return next((flatten(result.config) for result in self.results.values()), {})

    @property
    def metric_names(self) -> list[str]:
        names = dict.fromkeys(name for result in self.results.values() for name in result.metrics)
        return list(filter(self.values, names))

    @property
    def agreement(self) -> str | None:
        """The name of the metric that holds its answers against the baseline's, if a plugin asks for one."""
        specs = (spec for result in self.results.values() for spec in result.specs.values())
        return next((spec.name for spec in specs if spec.is_agreement), None)

    @property
    def scored_metrics(self) -> list[str]:
        """Those whose intervals are over prompts."""
        return [*self.scores, *self.corpus_scores]

    def spec(self, metric: str) -> MetricSpec:
        return spec_among([self], metric)

    def values(self, metric: str) -> list[float]:
        """Of each repeat. A judgement has one: 0 if any repeat's is, and 1 only if every repeat's is."""
        values = [result.metrics[metric] for result in self.results.values() if metric in result.metrics]
        if values and metric in self.judgements:
            return [min(values)] if 0 in values or len(values) == len(self.results) else []
        return values

    @cached_property
    def judgements(self) -> list[str]:
        """The metrics that are judgements, decided or not."""
        specs = (spec for result in self.results.values() for spec in result.specs.values())
        return list(dict.fromkeys(spec.name for spec in specs if spec.outcomes))

    def outcome(self, judgement: str) -> str:
        value = self.mean(judgement)
        return "undecided" if value is None else self.spec(judgement).outcomes[bool(value)]

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values) if values else None

    def margin(self, metric: str) -> float | None:
        """Half the width of the mean's 95% interval."""
        if metric in self.corpus_scores:
            return None if (score := self.corpus_scores[metric]) is None else bootstrap.margin(score)
        if metric in self.scores:
            scores = list(self.scores[metric].values())
            return margin(scores) if metric in self.weighted else margin_over_prompts(scores)
        return margin(self.values(metric))

    def expected_error(self, metric: str) -> float | None:
        """As a share of the predicted mean: the largest of its repeats'. None if it has no known one."""
        errors = [
            result.prediction.errors.get(metric) if result.prediction else None
            for result in self.results.values()
            if metric in result.metrics
        ]
        return None if None in errors else max((error or 0.0 for error in errors), default=None)

    def expected_range(self, metric: str) -> tuple[float, float] | None:
        """Where the true mean should lie, by the margin and any expected error. None if that is unknown."""
        mean, error = self.mean(metric), self.expected_error(metric) if self.is_predicted else 0.0
        if mean is None or error is None:
            return None
        reach = error * abs(mean) + (self.margin(metric) or 0)
        return max(mean - reach, 0.0) if mean >= 0 else mean - reach, mean + reach

    @property
    def is_in_doubt(self) -> bool:
        """Whether a predicted trial could have gone the other way, within the expected error."""
        if not (self.is_predicted and self.decision and self.decision.outcome in ("sustained", "failed")):
            return False
        limits = self._capacity_limits
        ranges = {name: self.expected_range(name) or (0, math.inf) for name in limits}
        if self.decision.outcome == "sustained":
            return any(ranges[name][1] > limit for name, limit in limits.items())
        missed = [name for name, limit in limits.items() if (self.mean(name) or 0) > limit]
        return bool(missed) and all(ranges[name][0] <= limits[name] for name in missed)

    @property
    def _capacity_limits(self) -> dict[str, float]:
        """Those that it was a trial of."""
        groups = (result.config.get("capacity", {}).get("limits", {}) for result in self.results.values())
        return {name: limit for limits in groups for name, limit in limits.items() if limit is not None}

    def requests(self, repeat: int) -> list[dict[str, Any]]:
        """The lines of requests.jsonl. None of them if it is damaged, which is then added to `damaged`."""
        path = self.folder / str(repeat) / REQUESTS
        try:
            with path.open("rb") as lines:
                rows = list(map(orjson.loads, lines))
            cause = next(
                (f"line {n} is no request" for n, row in enumerate(rows, 1) if not _is_row(row)), None
            )
        except (OSError, orjson.JSONDecodeError) as error:
            cause = str(error)
        if cause is None:
            return rows
        self._leave_out(f"{path} is damaged ({cause})")
        return []

    def series(self, repeat: int) -> list[Series]:
        """What was sampled during the load. Nothing if its file is damaged, which is added to `damaged`."""
        path = self.folder / str(repeat) / SERIES
        try:
            return read(path, Sampled).series if path.is_file() else []
        except Damaged as error:
            self._leave_out(str(error))
            return []

    def bootstrap(self, repeat: int) -> dict[str, CorpusScore]:
        """Nothing if its file is damaged or lost, which is then added to `damaged`."""
        path = self.folder / str(repeat) / BOOTSTRAP
        try:
            return read(path, Bootstrap).scores
        except Damaged as error:
            self._leave_out(str(error))
        except OSError as error:
            self._leave_out(f"{path} is damaged ({error.strerror})")
        return {}

    def _leave_out(self, damage: str) -> None:
        if damage not in self.damaged:
            self.damaged.append(damage)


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
    def results(self) -> list[Result]:
        return [result for point in self.points for result in point.results.values()]

    @property
    def has_predictions(self) -> bool:
        return any(point.is_predicted for point in self.points)

    @property
    def scored_metrics(self) -> set[str]:
        """Those whose intervals are over prompts."""
        return {name for point in self.points for name in point.scored_metrics}

    @property
    def corpus_metrics(self) -> list[str]:
        """Those of the table that score all answers together."""
        return [name for name in self.main_metrics if any(name in each.corpus_scores for each in self.points)]

    @property
    def has_several_answers(self) -> bool:
        """Whether any point's requests had beams, or samples."""
        requests = (result.config.get("request", {}) for result in self.results)
        return any(max(request.get("beam_width", 1), request.get("n", 1)) > 1 for request in requests)

    @property
    def main_metrics(self) -> list[str]:
        """What the pick names, the headline of each metric plugin, and the experiment's columns."""
        measured = {name for result in self.results for name in result.metrics}
        measured |= {name for point in self.points for name in point.judgements}
        headline = [name for result in self.results for name in result.headline]
        if self.has_several_answers:
            headline = [each for name in headline for each in (self.spec(name).per_request or name, name)]
        else:  # there is nothing to rank
            headline = [name for name in headline if not self.spec(name).ranks_answers]
        scored, named = self.scored_metrics, self.index.pick.metrics
        if scored & set(named):  # the pick says which measure of quality counts
            headline = [name for name in headline if name not in scored]
        wanted = [*named, *headline, *self.index.columns]
        return [name for name in dict.fromkeys(wanted) if name in measured]

    def spec(self, metric: str) -> MetricSpec:
        return spec_among(self.points, metric)

    def baseline_of(self, point: PointResults) -> PointResults | None:
        """The point that differs from this one only in having the baseline's values."""
        baseline = self.index.baseline
        if not baseline:
            return None
        wanted = point.swept | baseline
        # A point lacks a swept key that its plugin has no option for.
        matches = (
            p for p in self.points if baseline.keys() <= p.swept.keys() and p.swept.items() <= wanted.items()
        )
        return next(matches, None)


def spec_among(points: Iterable[PointResults], metric: str) -> MetricSpec:
    """The first that a result has stored, or else what the name alone says."""
    stored = (result.specs.get(metric) for point in points for result in point.results.values())
    return next(filter(None, stored), None) or MetricSpec(metric)


def how_predicted(points: Iterable[PointResults]) -> str | None:
    """What to call something that is made from the points, unless all were measured."""
    kinds = {point.is_predicted for point in points if point.results}
    return None if True not in kinds else "partly predicted" if False in kinds else "predicted"


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and row.keys() >= {"index", "first_token_s", "outputs", "error"}
        and all(isinstance(row.get(key), int | float) for key in ROW_TIMES)
        and isinstance(row.get("replica", 0), int)
        and isinstance(fingerprint := row.get(FINGERPRINT, []), list)
        and all(isinstance(part, int) for part in fingerprint)
        and isinstance(scores := row.get(SCORES, {}), dict)
        and all(isinstance(score, int | float) for score in scores.values())
        and isinstance(weights := row.get(WEIGHTS, {}), dict)
        and all(isinstance(weight, int | float) and weight > 0 for weight in weights.values())
    )


def _one_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    return list({finding.code: finding for finding in findings}.values())
