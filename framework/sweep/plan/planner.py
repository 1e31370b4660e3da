"""A plan from start to end: the profile, the search, the confirmation and the answer."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from inferlab.config.compose import Composer
from inferlab.config.schema import flatten
from inferlab.contracts.errors import ConfigError
from inferlab.probe.folder import add_loads
from inferlab.results.plans import PlanAnswer, Status
from inferlab.results.terminal import say
from inferlab.simulation.profile import PROFILE, read_profile
from inferlab.sweep.assignment import Method
from inferlab.sweep.identity import short_digest
from inferlab.sweep.plan.checks import check_options, check_point
from inferlab.sweep.plan.confirming import Comparison, Replayer, describe, expected_time
from inferlab.sweep.plan.fleets import Fleets, Points, Setup
from inferlab.sweep.plan.names import NAMES
from inferlab.sweep.plan.sentences import Conclusion, in_words, replicas_in_words
from inferlab.sweep.plan.server import Server, measured
from inferlab.sweep.point_runner import PointRunner

HOURS_IN_A_MONTH = 730


def make_plans(composer: Composer, folder: Path, sweep: Points) -> Iterator[tuple[PlanAnswer, list[str]]]:
    """One for each point of the grid, as data and in sentences. All are checked before anything is sent."""
    check_options(composer)
    setups = [Setup(composer, composer.point(overrides), folder) for overrides in composer.grid()]
    with closing(PointRunner()) as runner:
        for planner in [Planner(setup, sweep, runner) for setup in setups]:
            yield planner.plan()


class Planner:
    """Makes one plan."""

    def __init__(self, setup: Setup, sweep: Points, runner: PointRunner) -> None:
        self._setup, self._sweep, self._options = setup, sweep, setup.composer.options.plan
        self._named = named = setup.named_profile
        if named:
            read_profile(named)
        self._checked = setup.on_its_own()
        self._server = Server(self._checked, runner) if setup.has_server else None
        check_point(self._checked, self._options.set_limits)
        self._comparisons: list[Comparison] = []
        self._fleets: Fleets | None = None

    def plan(self) -> tuple[PlanAnswer, list[str]]:
        self._place = self._first_profile()
        conclusion = self._conclude()
        fleets, needed, spare = self._fleets, conclusion.needed, self._options.spare
        if fleets and needed:
            fleets.decision(needed + max(1, spare))  # more replicas may be worse, as each has its own cache
        if fleets:
            fleets.put_in_order()
        price, replicas = self._price(), needed and needed + spare
        answer = PlanAnswer(
            status=conclusion.status,
            swept=self._checked.swept,
            limits=self._options.set_limits,
            window_s=self._options.window_s,
            routing=self._checked.point.load.routing,
            profile=str(self._place),
            needed=needed,
            spare=spare,
            replicas=replicas,
            monthly_usd=None if price is None or not replicas else HOURS_IN_A_MONTH * price * replicas,
            headroom=round(fleets.headroom(needed), 3) if fleets and needed else None,
            prediction=fleets.results[needed].folder.name if fleets and needed else None,
            confirmations=[comparison.as_stored() for comparison in self._comparisons],
        )
        return answer, in_words(answer, conclusion, fleets, self._comparisons)

    def _first_profile(self) -> Path:
        if self._server and self._named:
            self._server.check_is_of(read_profile(self._named))
        if self._named:
            return self._named
        assert self._server is not None
        return self._server.probed(self._setup.folder)

    def _conclude(self) -> Conclusion:
        """With the profile as it is now. If the server then does otherwise, once more with a new fit."""
        if unpredictable := read_profile(self._place).unpredictable:
            return Conclusion("unpredictable", unpredictable)
        if self._fleets:
            self._fleets.withdraw()
        self._fleets = fleets = Fleets(self._setup, self._place, self._sweep)
        if (needed := fleets.fewest()) is None:
            return Conclusion("unreachable")
        if not (self._server and self._options.confirm):
            return Conclusion("unconfirmed", "nothing was replayed on a real server", needed)

        self._comparisons.append(comparison := self._replay(fleets, needed, self._server))
        disagreement = comparison.disagreement
        if fault := comparison.fault:
            why = f"the replay on the server is not valid ({fault})"
            is_bad = disagreement or comparison.has_failed_requests or comparison.missed
            return Conclusion("disagreed", why) if is_bad else Conclusion("unconfirmed", why, needed)
        if not disagreement and (conclusion := self._agreed(fleets, needed, comparison)):
            return conclusion
        why = disagreement or "the server was slower than predicted, by more than the limits leave room for"
        if len(self._comparisons) > 1:
            return Conclusion("disagreed", f"even after a new fit, {why}")
        say(f"The figures disagree: {why}. Fitting the profile again.", stderr=True)
        try:
            self._place = self._refitted(comparison)
        except ConfigError as error:
            return Conclusion("disagreed", f"{why}, and there was no new fit, as {error}")
        return self._conclude()

    def _replay(self, fleets: Fleets, needed: int, server: Server) -> Comparison:
        excerpt = fleets.excerpt(needed)
        method = Method(Replayer(excerpt, fleets.traffic), [fleets.results[needed].folder.name])
        with closing(PointRunner()) as runner:
            predicted = measured(self._setup.simulated(self._place, 1, method, replay="predicted"), runner)
        announcement = (
            f"The simulation needs {replicas_in_words(needed)}. To confirm that, the server now gets "
            f"{describe(excerpt)}. With what warms its cache and builds its queue, that takes about "
            f"{expected_time(predicted)}."
        )
        real = measured(self._setup.on_the_server(method, replay="measured"), server.runner, announcement)
        return Comparison(excerpt, predicted, real, self._options.set_limits)

    def _agreed(self, fleets: Fleets, needed: int, comparison: Comparison) -> Conclusion | None:
        """Figures that agree may still differ by more than the fleet has to spare."""
        if comparison.leaves_room(fleets.results[needed], needed):
            status: Status = "agreed" if comparison.missed else "confirmed"
            return Conclusion(status, needed=needed)
        more = needed + 1
        if fleets.decision(more).outcome == "sustained" and comparison.leaves_room(
            fleets.results[more], more
        ):
            why = f"the server was a little slower than predicted, so {replicas_in_words(needed)} may not do"
            return Conclusion("agreed", why, more)
        return None

    def _refitted(self, comparison: Comparison) -> Path:
        """In a folder of its own, so that a profile that the user named stays as it is."""
        folder = self._setup.folder / f"profile-refit-{short_digest(comparison.measured.folder.name)}"
        if not (folder / PROFILE).is_file():
            add_loads(self._place, [comparison.load()], folder)
        return folder

    def _price(self) -> float | None:
        settings = flatten(self._checked.config)
        return next((settings[key] for key in NAMES.price_keys if settings.get(key) is not None), None)
