"""When sessions begin."""

import numpy as np


def random_arrivals_s(count: int, rate: float, burstiness: float, seed: int, *, exact: bool) -> list[float]:
    """The gaps follow a gamma distribution, which with a burstiness of 1 is a Poisson process.

    `exact` stretches them all alike, so that the load as a whole offers just that rate.
    """
    gaps_s = np.random.default_rng(seed).gamma(burstiness, 1 / rate / burstiness, count - 1)
    if exact and gaps_s.any():
        gaps_s /= gaps_s.mean() * rate
    return [0.0, *gaps_s.cumsum().tolist()]


def random_phases(users: int, seed: int) -> list[float]:
    """For each user of a closed loop, the point of a cycle at which it begins, from 0 to 1."""
    phases: list[float] = np.random.default_rng([seed, 1]).random(users).tolist()
    return phases
