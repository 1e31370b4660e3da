"""Finds the highest rate, or the most users, that stay within latency limits.

Each load that it tries is a trial, which decides for itself how long it must be: see measure/trials.py.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inferlab.config.options import CapacityOptions
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.metrics import CONVENTIONS
from inferlab.measure.trials import Decision, Misses, Outcome
from inferlab.results.measured import PointResults
from inferlab.results.wording import show

ALONE = 1.25  # with no more requests than this in flight, a lower load cannot change much
NO_LOWER = 0.8  # of what it was
WIDE = 1.3  # times a load: a gap this wide between trials says little
UNTESTED: tuple[Outcome, ...] = ("client", "erred")  # these set no top to a bracket

MeasureBatch = Callable[[Sequence[Sequence[str]]], list[PointResults]]


@dataclass(frozen=True)
class Trial:
    load: float
    point: PointResults
    decision: Decision


def search_capacity(options: CapacityOptions, overrides: Sequence[str], measure: MeasureBatch) -> str:
    """Halve the range of loads, on a logarithmic scale, and say what was found."""
    search, key = Search(options), f"load.{options.over}"

    def try_loads(next_load: Callable[[], float | None]) -> None:
        while (load := next_load()) is not None:
            (point,) = measure([[*overrides, f"{key}={load}"]])
            search.trials.append(Trial(load, point, _decision(point, options)))

    try_loads(search.next_load)
    swept, answer = search.trials[-1].point.swept, search.answer()
    others = " ".join(f"{name}={show(value)}" for name, value in swept.items() if name != key)
    whose = f" with {others}" * bool(others)
    if not any(trial.point.is_predicted for trial in search.trials):
        return f"Capacity{whose}: {answer}"
    try_loads(search.next_load_in_doubt)
    return f"Predicted capacity{whose}: {answer} {search.expected_range()}".rstrip()


class Search:
    """What the trials so far say: where to look next, and in the end the answer."""

    def __init__(self, options: CapacityOptions) -> None:
        self.trials: list[Trial] = []
        self._options = options
        self._is_of_users = options.over == "concurrency"

    def next_load(self) -> float | None:
        if self._stopper or self._hopeless:
            return None
        options, above, (lowest, highest) = self._options, self._above, self._ends
        # A higher load has more requests within load.duration_s, so the search goes up from a starved one.
        low = max([lowest, *(trial.load for trial in self._with("sustained", "starved"))])
        top = min([highest, *(p.load for p in above if p.load > low and p.decision.outcome != "near")])
        # An undecided load that kept the limits may be far under the capacity, so look above it first.
        near = [trial.load for trial in self._with("near") if low < trial.load < top]
        if near and self._has_room(near[-1], top, WIDE - 1):
            return self._middle(near[-1], top)
        high, tolerance = (near[0], options.tolerance * 2 / 3) if near else (top, options.tolerance)
        if not self.trials or self._has_room(low, high, tolerance):
            return self._middle(low, high)
        # Only the range's own end can show that the range is too short.
        end = options.max_concurrency if self._is_of_users else options.max_rate
        if self._best and not above and low < end:
            return end
        # The bracket's top is a load that surely fails, and should be near the undecided ones.
        undecided = [trial.load for trial in self._with("over", "near") if trial.load > low]
        if not (self._best and undecided):
            return None
        top = min([highest, WIDE**3 * undecided[0], *(p.load for p in self._with("failed", *UNTESTED))])
        return self._middle(undecided[-1], top) if self._has_room(undecided[-1], top, WIDE - 1) else None

    def answer(self) -> str:
        best, above, over = self._best, self._above, self._options.over
        if stopper := self._stopper:
            found = f"at least {self._sustained(best)}" if best else "unknown"
            return f"{found}. At {self._amount(stopper.load)}, {stopper.decision.reason}."
        failed = next((trial for trial in above if trial.decision.outcome == "failed"), None)
        undecided = [above[0]] if above and above[0] is not failed else []
        why = "".join(self._why(trial) for trial in [*undecided, *filter(None, [failed])])
        if best and not above:
            return f"at least {self._sustained(best)}. Raise capacity.max_{over}."
        if best:
            is_bracketed = failed and (
                not undecided or failed.load < (WIDE + self._options.tolerance) * best.load
            )
            is_bracketed = is_bracketed and above[0].decision.outcome not in UNTESTED
            return f"{'' if is_bracketed else 'at least '}{self._sustained(best)}.{why}"
        load = "number of users" if self._is_of_users else "rate"
        limits = "limits" if len(self._options.set_limits) > 1 else "limit"
        if self._hopeless:
            return f"no {load} meets the {limits}, as a lower one does not lower the share of misses.{why}"
        if starved := self._with("starved"):
            return f"unknown.{self._why(starved[-1])}{why}"
        if above[0].decision.outcome not in ("failed", "over"):
            return f"unknown.{why}"
        lower = f" Lower capacity.min_{over} to look further." * (above[0].load != 1)
        return f"no {load} that was tried meets the {limits}.{why}{lower}"

    def next_load_in_doubt(self) -> float | None:
        """For predictions: finds where the limits hold, and where they fail, despite the expected error."""
        if self._stopper or not self._knows_errors:
            return None
        (lowest, highest), tolerance = self._ends, self._options.tolerance
        safe, unsafe = self._beyond_doubt
        loads = [trial.load for trial in self.trials]
        low, high = safe or lowest, unsafe or highest
        above = min((load for load in loads if load > low), default=low)
        if self._best and self._has_room(low, above, tolerance):
            return self._middle(low, above)
        below = max((load for load in loads if load < high), default=high)
        if self._with("failed") and self._has_room(below, high, tolerance):
            return self._middle(below, high)
        return None

    def expected_range(self) -> str:
        """How far the real server's capacity may be from the predicted one."""
        if not (self._best or self._with("failed")):
            return ""
        if not self._knows_errors:
            return "How far that may be off is not known, as a limited metric has no expected error."
        safe, unsafe = self._beyond_doubt
        # Latency says little of where a server is full, and that moves with its throughput.
        error = max(trial.point.expected_error(CONVENTIONS.request_rate) or 0 for trial in self.trials)
        if safe and self._best:
            served = self._best.point.mean(CONVENTIONS.request_rate) if self._unit == "requests/s" else None
            least = min(safe, min(self._best.load, served or math.inf) * (1 - error))
            safe = None if least <= 0 else math.floor(least) if self._is_of_users else _rounded_down(least)
        if unsafe:
            most = max(unsafe, self._with("failed")[0].load * (1 + error))
            unsafe = math.ceil(most) if self._is_of_users else float(f"{most:.3g}")
        opening = "Given the expected error, the real"
        if safe and unsafe:
            found = f"{opening} capacity lies between {safe:g} and {self._amount(unsafe)}."
        elif safe:
            found = f"{opening} capacity is at least {self._amount(safe)}."
        elif unsafe:
            found = f"{opening} capacity is under {self._amount(unsafe)}, if any load meets the limits."
        else:
            found = f"{opening} server may meet the limits or miss them at any load that was tried."
        codes = ", ".join(each.code for each in self._best.point.warnings) if self._best else ""
        return found + f" The sustained load has a warning ({codes})." * bool(codes)

    @property
    def _beyond_doubt(self) -> tuple[float | None, float | None]:
        """The highest load that surely keeps the limits, and the lowest above the best that surely fails."""
        safe = (trial.load for trial in self._with("sustained") if not trial.point.is_in_doubt)
        unsafe = (p.load for p in self._above if p.decision.outcome == "failed" and not p.point.is_in_doubt)
        return max(safe, default=None), min(unsafe, default=None)

    @property
    def _knows_errors(self) -> bool:
        points = [trial.point for trial in self.trials]
        return all(
            p.expected_range(name) for p in points for name in self._options.set_limits if p.values(name)
        )

    @property
    def _ends(self) -> tuple[float, float]:
        """Users are whole, so their range's own ends can be tried too."""
        options = self._options
        if self._is_of_users:
            return options.min_concurrency - 0.5, options.max_concurrency + 0.5
        return options.min_rate, options.max_rate

    def _with(self, *outcomes: Outcome) -> list[Trial]:
        """From the lowest load to the highest."""
        return sorted((p for p in self.trials if p.decision.outcome in outcomes), key=lambda p: p.load)

    @property
    def _best(self) -> Trial | None:
        return next(reversed(self._with("sustained")), None)

    @property
    def _above(self) -> list[Trial]:
        """The loads above the best that did not pass."""
        least = self._best.load if self._best else 0
        return [trial for trial in self._with("failed", *UNTESTED, "over", "near") if trial.load > least]

    @property
    def _stopper(self) -> Trial | None:
        """A trial that went wrong for another reason than its load."""
        if len(self.trials) == 1 and not self.trials[0].point.results:
            return self.trials[0]
        return next(iter(self._with("invalid")), None)

    @property
    def _hopeless(self) -> bool:
        """Whether requests that had the server to themselves missed a limit as they did at a higher load."""
        if self._best or len(self._above) < 2 or not self._with("failed"):
            return False
        lowest, *higher = self._above
        return lowest.decision.in_flight <= ALONE and any(
            _is_no_lower(misses, trial.decision.misses[metric])
            for trial in higher
            for metric, misses in lowest.decision.misses.items()
            if trial.load >= 2 * lowest.load and metric in trial.decision.misses
        )

    def _has_room(self, low: float, high: float, tolerance: float) -> bool:
        return high / low > 1 + tolerance and not (self._is_of_users and math.floor(low) + 1 >= high)

    def _middle(self, low: float, high: float) -> float:
        middle = math.sqrt(low * high)
        return max(math.floor(low) + 1, math.floor(middle)) if self._is_of_users else float(f"{middle:.4g}")

    def _sustained(self, best: Trial) -> str:
        """A rate is never more than was served."""
        served = best.point.mean(CONVENTIONS.request_rate)
        if served and self._unit == "requests/s":
            return f"{self._amount(_rounded_down(min(best.load, served)))} sustained"
        return f"{self._amount(best.load)} sustained" + (
            f" ({served:.3g} requests/s served)" if served else ""
        )

    def _why(self, trial: Trial) -> str:
        words = {"failed": "Failed", "client": "Not tested"}.get(trial.decision.outcome, "Undecided")
        return f" {words} at {self._amount(trial.load)}: {trial.decision.reason.rstrip('.')}."

    def _amount(self, load: float) -> str:
        return f"{load:g} {'user' if load == 1 and self._is_of_users else self._unit}"

    @property
    def _unit(self) -> str:
        if self._is_of_users:
            return "users"
        has_sessions = any(trial.point.values(CONVENTIONS.completed_sessions) for trial in self.trials)
        return "sessions/s" if has_sessions else "requests/s"


def _decision(point: PointResults, options: CapacityOptions) -> Decision:
    if point.failures or not point.decision:
        return Decision("failed", "the point failed")
    settings = point.settings
    if options.over == "concurrency" and (settings.get("load.rate") or settings.get("load.self_timed")):
        raise ConfigError(
            "capacity.over=concurrency searches for users, who ask when they have their answer. "
            "Set load.rate=null and load.self_timed=false."
        )
    for metric in options.set_limits:
        if not point.values(metric) and not point.reasons:
            needs = point.spec(metric).needs
            hint = f" It needs {needs}. Set this limit to null." * bool(needs)
            hint = hint or suggestion(metric, point.metric_names)
            causes = "".join(f" {warning}." for warning in point.warnings)
            raise ConfigError(f"capacity.limits.{metric}: the points have no such metric.{hint}{causes}")
    return point.decision


def _is_no_lower(now: Misses, before: Misses) -> bool:
    """Neither their share, within chance, nor how far they were over."""
    most_share = (now.count + 2 * math.sqrt(now.count)) / now.out_of
    return (
        most_share >= NO_LOWER * before.count / before.out_of
        and now.mean_excess >= NO_LOWER * before.mean_excess
    )


def _rounded_down(rate: float) -> float:
    """To three digits."""
    step = 10.0 ** (math.floor(math.log10(rate)) - 2)
    return math.floor(rate / step + 1e-6) * step
