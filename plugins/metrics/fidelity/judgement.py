"""Decides whether the answers are the same model's.

Each test adds up how far each answer strays from the reference, and how far it may. The ratio of the two sums
has a 95% interval over requests. It is *same* if all of that is within 1, and *differs* if none of it is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from inferlab.plugins.metrics.fidelity.reading import Reading, Scored
from inferlab.plugins.metrics.fidelity.yardstick import Yardstick

RISK = 0.025  # on each side
FEWEST_REQUESTS = 8
FEWEST_CLOSE_CALLS = 100  # a model at the limit goes the other way at about one in ten
TEMPERATURE_TOLERANCE = 0.05  # samples show nothing much finer in a few thousand tokens
STRAYS_TOLERANCE = 0.02  # of the tokens

Kind = Literal["greedy", "sampled", "strays", "beams"]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Limits:
    """How far one token may stray."""

    yardstick: Yardstick
    multiple: float

    def of(self, token: Scored, temperature: float) -> tuple[float, float]:
        """How far it strays, and how far it may.

        A temperature that is off by a small share moves the mean surprisal by that share of its variance.
        """
        margin = self.multiple * self.yardstick.margin
        if not temperature:
            return token.margin, margin
        return token.excess, margin / temperature + TEMPERATURE_TOLERANCE * token.variance


@dataclass(frozen=True)
class Test:
    kind: Kind
    readings: Sequence[Reading]
    strayed: Floats  # for each request
    allowed: Floats

    @property
    def tokens(self) -> int:
        return sum(len(reading.tokens) for reading in self.readings)

    @property
    def ratio(self) -> float:
        return float(self.strayed.sum() / self.allowed.sum())

    @property
    def interval(self) -> tuple[float, float]:
        from scipy.special import gammaincinv, ndtri, stdtrit

        if (count := len(self.readings)) < 2:
            return -math.inf, math.inf
        residuals = (self.strayed - self.ratio * self.allowed) / self.allowed.sum()
        variance, t = count / (count - 1) * float(residuals @ residuals), float(stdtrit(count - 1, 1 - RISK))
        if self.kind in ("sampled", "strays"):
            reach = t * math.sqrt(variance)
            return self.ratio - reach, self.ratio + reach

        def quantile(mean: float, spread: float, share: float) -> float:
            return float(spread / mean * gammaincinv(mean**2 / spread, share)) if spread else mean

        # Margins are a few large ones among zeros, so this is Fay and Feuer's interval by the gamma
        # distribution. Its upper end allows for one more request like the worst.
        variance, worst = variance * (t / float(ndtri(1 - RISK))) ** 2, max(float(residuals.max()), 0)
        return quantile(self.ratio, variance, RISK), quantile(
            self.ratio + worst, variance + worst**2, 1 - RISK
        )

    @property
    def is_same(self) -> bool | None:
        low, high = self.interval
        if low > 1 or (self.kind == "sampled" and high < -1):
            return False
        is_within = high < 1 and (self.kind != "sampled" or low > -1)
        return True if is_within and self._shortage <= 1 else None

    @property
    def tokens_needed(self) -> int:
        """To decide, if more tokens looked like these. It has two digits, as it is rough."""
        low, high = self.interval
        distance = max(abs(abs(self.ratio) - 1), 0.25) if self._shortage <= 1 else 1
        for_interval = ((high - low) / distance) ** 2 if high < math.inf else 0
        needed = self.tokens * max(1.5 * self._shortage, for_interval, 1.5)
        step = 10 ** max(int(math.log10(needed)) - 1, 0)
        return int(math.ceil(needed / step) * step)

    @property
    def _shortage(self) -> float:
        """How many times the evidence it takes before agreement says anything."""
        if self.kind == "beams":  # a score shows its error with no close call, if it has an uncertain token
            return FEWEST_REQUESTS / min(len(self.readings), sum(each.exposure for each in self.readings))
        close_calls = sum(token.is_close_call for reading in self.readings for token in reading.tokens)
        return max(FEWEST_REQUESTS / len(self.readings), FEWEST_CLOSE_CALLS / max(close_calls, 1))


def kind_of(reading: Reading) -> Kind:
    answer = reading.answer
    return (
        "beams" if answer.beam_logprob is not None else "sampled" if answer.sampling.temperature else "greedy"
    )


def tests_of(readings: Sequence[Reading], limits: Limits) -> Iterator[Test]:
    """One for each kind of answer that the load had."""
    for kind in dict.fromkeys(map(kind_of, readings)):
        own = [reading for reading in readings if kind_of(reading) == kind]
        yield Test(kind, own, *np.array([_sums(reading, limits) for reading in own]).T)
        if kind == "sampled" and any(token.is_stray for reading in own for token in reading.tokens):
            strays = [sum(token.is_stray - token.unseen for token in reading.tokens) for reading in own]
            allowed = [STRAYS_TOLERANCE * len(reading.tokens) for reading in own]
            yield Test("strays", own, np.array(strays), np.array(allowed))


def judged_together(tests: Sequence[Test]) -> bool | None:
    outcomes = {test.is_same for test in tests}
    return False if False in outcomes else True if outcomes == {True} else None


def _sums(reading: Reading, limits: Limits) -> tuple[float, float]:
    if kind_of(reading) == "beams":
        return reading.beam_error**2, limits.multiple * limits.yardstick.logit_variance * reading.exposure
    pairs = [limits.of(token, reading.answer.sampling.temperature) for token in reading.tokens]
    return sum(strayed for strayed, _ in pairs), sum(allowed for _, allowed in pairs)
