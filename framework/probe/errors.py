"""How far a profile is from what was measured, and whether that rules it out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from inferlab.contracts.metrics import CONVENTIONS
from inferlab.probe.settings import SETTINGS
from inferlab.probe.timeline import Floats
from inferlab.simulation.profile import Profile
from inferlab.simulation.replay import Served, replay

PERCENTS = (90, 99)
MOST_ERROR = 0.2  # in a mean of the loads that were kept out of the fit
MOST_SCATTER = 0.2  # of single requests, in any load
MOST_STEP_ERROR = 0.15
SHORTEST_JUDGED_S = 1.0  # in a shorter load, one pause or one step in another order spoils every request
# Requests that come within this time of each other may each wait so long for every other to be read.
AT_ONCE_S, PARSING_S = 0.1, 0.0005
JITTER_S = 0.005  # no model foresees a network's, and it matters to no plan


@dataclass(frozen=True)
class Comparison:
    """The same requests as the server served them, and as the model did."""

    measured: list[Served]
    modelled: list[Served]

    @classmethod
    def of(cls, profile: Profile, load: list[Served], judged: slice = slice(None)) -> "Comparison":
        return cls(load[judged], replay(profile, load)[0][judged])

    @classmethod
    def within_error(cls, profile: Profile, load: list[Served]) -> "Comparison":
        """With the costs higher or lower by their error, if that is nearer."""
        factors = (1, 1 + profile.step_error, 1 / (1 + profile.step_error))
        profiles = (replace(profile, costs=profile.costs.scaled(each, each)) for each in factors)
        return min((cls.of(each, load) for each in profiles), key=cls.scatter)

    def mean_ratios(self) -> list[float]:
        """Of the model to the measurement, for each of the three times."""
        pairs = zip(_times_s(self.modelled).values(), _times_s(self.measured).values(), strict=True)
        return [float(one.mean() / other.mean()) if len(one) and other.any() else 1.0 for one, other in pairs]

    def errors(self) -> dict[str, float]:
        modelled, measured = _metrics(self.modelled), _metrics(self.measured)
        return {
            name: abs(value / modelled[name] - 1) for name, value in measured.items() if modelled.get(name)
        }

    def scatter(self) -> float:
        """Two kinds of server behind one address can have the right means, with every request wrong."""
        modelled, measured = (
            _times_s(each)[SETTINGS.whole_answer] for each in (self.modelled, self.measured)
        )
        sent_s = np.sort([each.sent_s for each in self.measured])
        most_at_once = (sent_s.searchsorted(sent_s + AT_ONCE_S) - np.arange(len(sent_s))).max()
        if most_at_once == len(sent_s):  # which of a burst's requests gets in first is chance
            modelled, measured = np.sort(modelled), np.sort(measured)
        misses_s = np.abs(modelled - measured) - JITTER_S - PARSING_S * most_at_once
        return float(np.maximum(misses_s, 0).sum() / measured.sum())

    def large_errors(self) -> Iterator[tuple[float, str]]:
        """Of the means, beyond chance. Among few requests, one that overtakes another can move them far."""
        modelled = _times_s(self.modelled)
        for name, measured_s in _times_s(self.measured).items():
            if len(misses_s := modelled[name] - measured_s) > 1:
                chance_s = 2 * misses_s.std(ddof=1) / np.sqrt(len(misses_s))
                jitter_s = 0 if name == SETTINGS.each_token else JITTER_S
                if abs(misses_s.mean()) - chance_s - jitter_s > MOST_ERROR * modelled[name].mean():
                    error = self.errors()[f"mean_{name}"]
                    yield error, f"its mean_{name} was {error:.0%} off on a load that was kept out of the fit"


def mean_errors(checks: list[Comparison]) -> dict[str, float]:
    """Over the loads, weighted by their requests."""
    found = defaultdict(list)
    for check in checks:
        for name, error in check.errors().items():
            found[name].append((error, len(check.measured)))
    return {name: fmean(*zip(*pairs, strict=True)) for name, pairs in found.items()}


def worst_misfit(checks: list[Comparison], others: list[Comparison], step_error: float) -> str | None:
    faults = [fault for check in checks for fault in check.large_errors()]
    lasting = [each for each in others if max(s.last_s for s in each.measured) >= SHORTEST_JUDGED_S]
    if (scatter := max((each.scatter() for each in (*checks, *lasting)), default=0)) > MOST_SCATTER:
        faults.append((scatter, f"it missed the latency of the mean request by {scatter:.0%} in one load"))
    if step_error > MOST_STEP_ERROR:
        faults.append((step_error, f"like steps differed by {step_error:.0%} from one load to another"))
    return f"the model of one batching server does not fit it, as {max(faults)[1]}" if faults else None


def _times_s(served: list[Served]) -> dict[str, Floats]:
    sent_s, first_s, last_s, tokens = np.array(
        [(s.sent_s, s.first_s, s.last_s, s.output_tokens) for s in served]
    ).T
    return {
        SETTINGS.first_token: first_s - sent_s,
        SETTINGS.each_token: (last_s - first_s)[tokens > 1] / (tokens[tokens > 1] - 1),
        SETTINGS.whole_answer: last_s - sent_s,
    }


def _metrics(served: list[Served]) -> dict[str, float]:
    """Times are in seconds, whatever their names say, as only their ratios are used."""
    duration_s = max(each.last_s for each in served) - min(each.sent_s for each in served)
    metrics = dict.fromkeys((CONVENTIONS.token_rate, CONVENTIONS.request_rate), 1 / duration_s)
    for name, times_s in _times_s(served).items():
        if len(times_s):
            metrics[f"mean_{name}"] = float(times_s.mean())
            metrics |= {f"p{percent}_{name}": float(np.percentile(times_s, percent)) for percent in PERCENTS}
    return metrics
