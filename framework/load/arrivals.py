"""When sessions begin."""

import numpy as np


def random_arrivals_s(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """The gaps follow a gamma distribution, which with a burstiness of 1 is a Poisson process."""
    gaps_s = np.random.default_rng(seed).gamma(burstiness, 1 / rate / burstiness, count - 1)
    return [0.0, *gaps_s.cumsum().tolist()]
