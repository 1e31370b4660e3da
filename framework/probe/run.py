"""One probe of a running engine: sends its stages, keeps each as it ends, and fits the profile."""

from pathlib import Path

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.measure.point import Point
from inferlab.probe.fitting import fit_profile
from inferlab.probe.folder import LOADS, read_observations, set_aside, write_observations, write_profile
from inferlab.probe.loads import SHORT
from inferlab.probe.observations import Observations
from inferlab.probe.prober import Allowance, Prober, Refused
from inferlab.probe.prompts import Ask
from inferlab.probe.stages import PARTS
from inferlab.results.progress import display
from inferlab.results.terminal import say
from inferlab.simulation.profile import PROFILE, Profile, identity_of

USUAL_BUDGET = Allowance(seconds=120, tokens=2_000_000)
NOT_FOR_LOADS_S = 15  # of the budget: for starting, and for the fit
RESERVED = 0.6  # of the time of later stages, which a stage may not take however far it overruns
FOR_THE_CHECK = 0.25  # of the whole time, as without the check there is no profile
FEWEST_CHUNKS = 4


class NoAnswer(EngineError):
    """The server did not answer even the first request."""


def probe_server(point: Point, handle: Handle, folder: Path, budget: Allowance = USUAL_BUDGET) -> Profile:
    """Goes on with an unfinished probe of the same server in `folder`. Ctrl-C keeps what was measured."""
    if handle.replicas:
        raise ConfigError("a profile is of one replica: give the address of one, with no router before it")
    seen, stage = _resumed(folder, handle), ""
    for_loads = Allowance(budget.seconds - NOT_FOR_LOADS_S, budget.tokens)
    with display("") as show:

        def show_progress() -> None:
            spent_s = for_loads.seconds - prober.left.seconds
            show(
                spent_s / for_loads.seconds, f"{spent_s:.0f} s, {prober.ledger.sent_tokens:,} tokens: {stage}"
            )

        prober = Prober(point, handle, seen, for_loads, show_progress)
        _warm_up(prober)
        if not seen.loads and (earlier := set_aside(folder, PROFILE, LOADS)):
            say(f"The earlier profile stays in {earlier}", stderr=True)
        try:
            for place, part in enumerate(PARTS):
                if part.stage not in seen.finished_stages and not seen.obstacle:
                    stage, weights = part.title, [each.weight for each in PARTS[place:]]
                    allowance = prober.left * (part.weight / sum(weights))
                    prober.reserved_s = RESERVED * (prober.left.seconds - allowance.seconds)
                    if any(later.stage == "check" for later in PARTS[place + 1 :]):
                        prober.reserved_s = max(prober.reserved_s, FOR_THE_CHECK * for_loads.seconds)
                    part.send(prober, allowance)
                    _check_streams(seen)
                    seen.finished_stages.append(part.stage)
                    write_observations(folder, seen)
        except Refused as refusal:
            seen.obstacle = str(refusal)
        finally:
            if seen.loads:
                write_observations(folder, seen)
    if not seen.loads:
        raise EngineError(f"the server cannot be predicted: {seen.obstacle}")
    say(f"Used up to {prober.ledger.sent_tokens:,} tokens. Fitting the profile.", stderr=True)
    return write_profile(folder, fit_profile(seen))


def is_unfinished(seen: Observations) -> bool:
    return not seen.obstacle and len(seen.finished_stages) < len(PARTS)


def _resumed(folder: Path, handle: Handle) -> Observations:
    identity, seen = identity_of(handle), read_observations(folder)
    if seen is None or seen.identity != identity or not is_unfinished(seen):
        return Observations(identity=identity, speculates=handle.speculates)
    say(f"Going on with the unfinished probe in {folder}", stderr=True)
    seen.loads = seen.of(*seen.finished_stages)
    return seen


def _warm_up(prober: Prober) -> None:
    try:
        for ask in (Ask(SHORT, 8), Ask(8 * SHORT, 4)):
            if ask.prompt_tokens < prober.context_len / 2 and not prober.send(None, [[ask]]):
                raise EngineError("the server did not answer a short request within the probe's budget")
    except Refused as refusal:
        raise NoAnswer(str(refusal)) from None


def _check_streams(seen: Observations) -> None:
    if not seen.loads:
        raise EngineError("the probe's budget is too small for this server. Raise --seconds or --max-tokens.")
    if max(len(each.times_s) for load in seen.loads for each in load.served) < FEWEST_CHUNKS:
        raise EngineError(
            "the server cannot be predicted, as its answers came in one piece or ended at once, and so show "
            "no steps. If a proxy stands before it, turn off its buffering."
        )
