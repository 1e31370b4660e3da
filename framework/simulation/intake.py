"""The way from a request's sending to a simulated server's scheduler."""

import math

from inferlab.simulation.profile import Profile

IN_A_ROW_S = 1e-4  # at least, between two requests that are read one after another


class Intake:
    def __init__(self, profile: Profile) -> None:
        self._costs, self._keeps_order = profile.costs, profile.limits.keeps_order
        self._last_s = -math.inf

    def arrival_s(self, sent_s: float, prompt_tokens: int) -> float:
        """Requests must be given in the order in which they were sent."""
        own_s: float = sent_s + self._costs.request_s(prompt_tokens)
        self._last_s = max(own_s, self._last_s + IN_A_ROW_S) if self._keeps_order else own_s
        return self._last_s
