"""The simulated fleets of one plan and one profile, each of which is a point of the sweep."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from inferlab.config.compose import Composed, Composer
from inferlab.config.schema import NAME_KEY
from inferlab.contracts.errors import EngineError
from inferlab.measure.trials import Decision
from inferlab.results.measured import PointResults
from inferlab.results.plans import worst
from inferlab.simulation.profile import PROFILE, read_profile
from inferlab.sweep.assignment import Assignment, Method, make_assignment
from inferlab.sweep.plan.excerpt import Excerpt
from inferlab.sweep.plan.names import NAMES
from inferlab.sweep.plan.predicting import Predictor
from inferlab.sweep.plan.search import Tried, fewest_replicas, most_traffic
from inferlab.sweep.plan.traffic import survey

REPLICAS = "engine.replicas"


class Points(Protocol):
    """The sweep, as a plan needs it."""

    def complete(self, assignments: Sequence[Assignment]) -> list[PointResults]: ...

    def withdraw(self, assignments: Iterable[Assignment]) -> None: ...

    def put_last(self, assignments: Iterable[Assignment]) -> None: ...


@dataclass(frozen=True)
class Setup:
    """The config that one plan is for. It makes the plan's points."""

    composer: Composer
    base: Composed
    folder: Path

    @property
    def is_simulated(self) -> bool:
        return bool(self._engine[NAME_KEY] == NAMES.engine)

    @property
    def named_profile(self) -> Path | None:
        named = self.composer.options.plan.profile or (self.is_simulated and self._engine["profile"])
        return Path(named).expanduser().resolve() if named else None

    @property
    def has_server(self) -> bool:
        """Whether the plan uses one. With a profile it can do without."""
        is_given = not self.is_simulated and self._engine.get("url", "") is not None
        return not self.named_profile or (is_given and self.composer.options.plan.confirm)

    @property
    def own_point(self) -> Composed:
        """What the user described: the server, or where there is none, one simulated replica."""
        named = self.named_profile
        return self._simulating(named, 1) if named and not self.has_server else self.base

    def on_its_own(self) -> Assignment:
        return self._assignment(self.own_point, None, {})

    def on_the_server(self, method: Method | None = None, **swept: Any) -> Assignment:
        return self._assignment(self.base, method, swept)

    def simulated(
        self, profile: Path, replicas: int, method: Method | None = None, **swept: Any
    ) -> Assignment:
        return self._assignment(self._simulating(profile, replicas), method, swept)

    def _simulating(self, profile: Path, replicas: int) -> Composed:
        """Where the user's own engine is simulated, its other options hold."""
        own = self._engine if self.is_simulated else {NAME_KEY: NAMES.engine}
        file = profile / PROFILE if profile.is_dir() else profile
        keys = {"engine": own | {"profile": str(file), REPLICAS.removeprefix("engine."): replicas}}
        # The profile has been held against the server, which may have its own name for the model.
        model = {"model": None} if self.has_server else {}
        return replace(self.base, config={**self.base.config, **keys, **model})

    def _assignment(self, composed: Composed, method: Method | None, swept: dict[str, Any]) -> Assignment:
        composed = replace(composed, swept=composed.swept | swept)
        return make_assignment(composed, self.composer.registry, self.composer.options, self.folder, method)

    @property
    def _engine(self) -> dict[str, Any]:
        return dict(self.base.config["engine"])


def as_planned(composer: Composer, composed: Composed) -> Composed:
    """A point as it will run. A plan from a profile may have no server, and then simulates one."""
    return Setup(composer, composed, Path()).own_point if composer.options.plan.is_asked else composed


class Fleets:
    """Each number of replicas is simulated when it is first asked for."""

    def __init__(self, setup: Setup, place: Path, sweep: Points) -> None:
        self.place, self.results = place, dict[int, PointResults]()
        self._setup, self._sweep, self._options = setup, sweep, setup.composer.options.plan
        self._assignments: dict[int, Assignment] = {}
        profile, window_s = read_profile(place), self._options.window_s
        self.traffic, self._guess = survey(setup.simulated(place, 1).point, profile, window_s)
        self._predictor = Predictor(profile, self.traffic, self._options.set_limits, window_s)

    def fewest(self) -> int | None:
        return fewest_replicas(self._attempt, self._guess, self._options.max_replicas)

    def decision(self, replicas: int) -> Decision:
        if replicas not in self.results:
            assignment = self._setup.simulated(
                self.place, replicas, self._predictor.method, **{REPLICAS: replicas}
            )
            self._assignments[replicas] = assignment
            self.results[replicas] = self._sweep.complete([assignment])[0]
        if decision := self.results[replicas].decision:
            return decision
        causes = (failure.cause for failure in self.results[replicas].failures.values())
        raise EngineError(f"the fleet of {replicas} could not be simulated: {next(causes)}")

    def excerpt(self, replicas: int) -> Excerpt:
        return self._predictor.excerpt(self._assignments[replicas].point)

    def headroom(self, replicas: int) -> float:
        point = self._assignments[replicas].point
        return most_traffic(lambda times: self._predictor.keeps_limits(point, times), replicas) - 1

    def put_in_order(self) -> None:
        """For the table. A search tries them in another."""
        self._sweep.put_last(self._assignments[replicas] for replicas in sorted(self._assignments))

    def withdraw(self) -> None:
        self._sweep.withdraw(self._assignments.values())

    def _attempt(self, replicas: int) -> Tried:
        decision, point = self.decision(replicas), self.results[replicas]
        share = max(
            (point.mean(worst(metric)) or 0) * (1 + (point.expected_error(worst(metric)) or 0)) / (limit or 1)
            for metric, limit in self._options.set_limits.items()
        )
        # If it missed although every metric is within its limit, they say nothing of how far off it is.
        return Tried(decision, math.inf if share <= 1 and decision.outcome != "sustained" else share)
