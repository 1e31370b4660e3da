"""The way from a request's sending to a simulated server's scheduler."""

import math
from random import Random

from inferlab.simulation.profile import Profile
from inferlab.simulation.scheduler import WAKE_S

IN_A_ROW_S = 1e-4  # at least, between two requests that are read one after another
TIE_BREAK_S = 1e-9  # an event loop would take timers of one instant in any order


class Intake:
    def __init__(self, profile: Profile, chance: Random | None = None) -> None:
        """With `chance`, each request's delay varies within the profile's error, which shuffles a burst."""
        self._profile, self._chance = profile, chance
        self._last_s = -math.inf

    def arrival_s(self, sent_s: float, prompt_tokens: int) -> float:
        """Requests must be given in the order in which they were sent."""
        delay_s: float = self._profile.costs.request_s(prompt_tokens)
        if self._chance:
            delay_s *= self._profile.slowdown_by(self._chance)
        arrival_s = sent_s + delay_s
        if self._profile.limits.keeps_order:
            arrival_s = max(arrival_s, self._last_s + IN_A_ROW_S)
        elif abs(arrival_s - self._last_s) < WAKE_S:
            arrival_s = self._last_s + TIE_BREAK_S
        self._last_s = arrival_s
        return arrival_s
