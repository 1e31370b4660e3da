"""How a search's finished beams are ranked. Both cores use it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferlab.engine.jobs import Beams, Job

FEW_IDS = 8


class Ranking:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.search, Beams)
        self._job = job
        self._length_penalty = job.search.length_penalty
        self._uncounted_ids = np.array(sorted(job.end_ids | job.search.model_end_ids), np.int32)

    def scores(self, sums: ArrayLike, generated: int, last_tokens: ArrayLike) -> NDArray[np.float64]:
        return self._divided(sums, generated - among(last_tokens, self._uncounted_ids))

    def best_hope(self, total: float, generated: int) -> float:
        """Sums only fall, so no live beam can beat its present sum at the most favourable length."""
        return float(self._divided(total, np.array([generated, self._job.max_tokens])).max())

    def _divided(self, sums: ArrayLike, counted: NDArray[np.integer]) -> NDArray[np.float64]:
        lengths = np.asarray(len(self._job.prompt) + counted, np.float64)
        return np.asarray(np.asarray(sums) / lengths**self._length_penalty, np.float64)


def among(tokens: ArrayLike, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    """`np.isin`, whose preparations take far longer than comparing with the usual one or two end ids."""
    if len(ids) > FEW_IDS:
        return np.isin(tokens, ids)
    found = np.zeros(np.shape(tokens), bool)
    for one in ids:
        found |= tokens == one
    return found
