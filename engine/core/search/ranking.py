"""When a search's beams finish, how they rank, and when it is over. Both cores use it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferlab.engine.jobs import Beams, EarlyStopping, Job

FEW_IDS = 8

Floats = NDArray[np.floating]


def ranking_of(job: Job) -> "Ranking":
    assert isinstance(job.search, Beams)
    kind = Ranking if job.search.early_stopping is None else TransformersRanking
    return kind(job, job.search)


class Ranking:
    """vLLM's rules. A length counts the prompt but no EOS, and the search ends once it cannot improve."""

    def __init__(self, job: Job, beams: Beams) -> None:
        self._job, self._beams = job, beams
        self._uncounted_ids = np.array(sorted(job.stop_ids | beams.eos_ids), np.int32)
        self.pool_size = job.n  # the finished beams that are kept

    def finishing(self, ending_sums: Floats, other_sums: Floats, width: int) -> NDArray[np.intp] | slice:
        """Of the candidates that end a beam, those that count. Of the others, the best are enough."""
        return slice(None)

    def scores(self, sums: ArrayLike, generated: int, last_tokens: ArrayLike) -> NDArray[np.float64]:
        return self._divided(
            sums, len(self._job.prompt) + generated - among(last_tokens, self._uncounted_ids)
        )

    def goes_on(self, best_sum: float, generated: int, worst_score: float) -> bool:
        """With a full pool. Sums only fall, so no beam can beat its present one at the best of lengths."""
        lengths = len(self._job.prompt) + np.array([generated, self._job.max_tokens])
        return bool(self._divided(best_sum, lengths).max() >= worst_score)

    def _divided(self, sums: ArrayLike, lengths: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.asarray(sums) / np.asarray(lengths, np.float64) ** self._beams.length_penalty)


class TransformersRanking(Ranking):
    """transformers' rules. A length counts all tokens but the decoder's first, EOS too."""

    def __init__(self, job: Job, beams: Beams) -> None:
        super().__init__(job, beams)
        self._forced = len(job.prompt) - 1
        self.pool_size = job.n if job.catalog else max(job.rows, job.n)

    def finishing(self, ending_sums: Floats, other_sums: Floats, width: int) -> NDArray[np.intp] | slice:
        """Only those that are among the step's `width` best."""
        best = np.argsort(-np.concatenate([ending_sums, other_sums]), kind="stable")[:width]
        return best[best < len(ending_sums)]

    def scores(self, sums: ArrayLike, generated: int, last_tokens: ArrayLike) -> NDArray[np.float64]:
        return self._divided(sums, self._forced + generated)

    def goes_on(self, best_sum: float, generated: int, worst_score: float) -> bool:
        rule = self._beams.early_stopping
        lengths = [generated, self._job.max_tokens] if rule is EarlyStopping.NEVER else [generated]
        best_hope = self._divided(best_sum, self._forced + np.array(lengths)).max()
        return rule is not EarlyStopping.AT_ONCE and bool(best_hope > worst_score)


def among(tokens: ArrayLike, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    """`np.isin`, whose preparations take far longer than comparing with the usual one or two stop ids."""
    if len(ids) > FEW_IDS:
        return np.isin(tokens, ids)
    found = np.zeros(np.shape(tokens), bool)
    for one in ids:
        found |= tokens == one
    return found
