"""The real server of a plan: its profile, and the loads that are measured on it."""

from dataclasses import dataclass, replace
from pathlib import Path

from inferlab.config.secrets import Secrets
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.measure.dry_run import check
from inferlab.probe.hosted import may_be_hosted
from inferlab.probe.run import probe_server
from inferlab.results.measured import PointResults
from inferlab.results.terminal import say
from inferlab.simulation.profile import PROFILE, Profile, identity_of, read_profile
from inferlab.sweep.assignment import Assignment
from inferlab.sweep.identity import short_digest
from inferlab.sweep.point_runner import PointRunner


@dataclass(frozen=True)
class Server:
    """It has a runner of its own, so an engine that the run starts stays up while others are simulated."""

    assignment: Assignment
    runner: PointRunner

    def check_is_of(self, profile: Profile) -> None:
        profile.check_is_of(identity_of(self._handle()), "the server")

    def probed(self, sweep_folder: Path) -> Path:
        """The folder of its profile. One that an earlier command made of the same server is used again."""
        handle, config = self._handle(), self.assignment.config
        if may_be_hosted(handle):
            raise ConfigError(
                f"{Secrets().hide(handle.url)} may be a hosted API, which is no replica and charges for each "
                "token. If it is a server of your own, run `inferlab probe URL --out DIR`, and add "
                "plan.profile=DIR."
            )
        settings = [config["engine"], config["tokenizer"], identity_of(self.assignment.as_stored(handle))]
        folder = sweep_folder / f"profile-{short_digest(settings)}"
        if not (folder / PROFILE).is_file() or read_profile(folder).unpredictable:
            check(self.assignment.point, handle)  # traffic that the model cannot take need not wait for it
            say("Probing the server, for two minutes at most", stderr=True)
            try:
                probe_server(self.assignment.point, handle, folder)
            except EngineError as error:
                raise EngineError(self.assignment.secrets.scrub(str(error))) from None
        return folder

    def _handle(self) -> Handle:
        handle = self.runner.started(self.assignment)
        if handle.replicas or handle.router:
            raise ConfigError(
                "a plan measures one replica, and works out the fleet itself. Name a single server in "
                "engine.url, with no router before it."
            )
        return handle


def measured(assignment: Assignment, runner: PointRunner, announcement: str = "") -> PointResults:
    """A point that stands beside the sweep's own. A valid result of an earlier command is used again."""
    stored = assignment.results()
    if stored.results and stored.reasons:
        assignment = replace(assignment, folder=assignment.next_folder())
    if assignment.missing_repeats:
        if announcement:
            say(announcement, stderr=True)
        assignment.forget_failures()
        runner.run([assignment], lambda assignment, repeat: None)
    return assignment.results()
