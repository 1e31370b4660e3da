"""The host's record of a beam search: who descends from whom, the finished beams, and when to stop.

The device selects the beams (`selection.py`). Nothing here is needed to start the next step.
"""

import math
from array import array
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.cache.prefix import Prefix
from inferlab.engine.core.search.ranking import among, ranking_of
from inferlab.engine.core.search.unit import Unit
from inferlab.engine.jobs import Job, Logprob, Update
from inferlab.engine.steps import Ints, Scheduled

# Beams start over when preempted, so they reserve this many steps, and twice as many as they last got.
RESERVED_STEPS = 32

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class BeamStep:
    """What one step found. A place is an index into the flattened candidates."""

    ids: Ints  # [beams, candidates]
    logprobs: Floats  # [beams, candidates]; -inf where there is no candidate
    stopped: NDArray[np.bool_] | None  # [beams, candidates]; the stop checker finished these
    places: Ints  # [width], of the candidates that live on
    sums: Floats  # [width]; -inf where too few were left
    top_logprobs: list[Logprob] | None  # for each beam, if the job reports log-probabilities


@dataclass(frozen=True)
class Level:
    """Beams of one length: each is a beam of the level before, and one more token."""

    parents: Ints
    tokens: Ints
    logprobs: Floats
    sums: Floats
    top_logprobs: list[Logprob] | None  # by parent
    items: Ints | None = None  # of beams that have finished in a catalog

    def only(self, beams: NDArray[np.integer]) -> "Level":
        arrays = {name: value[beams] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)


@dataclass(frozen=True)
class CatalogStep:
    """What one step found in a catalog."""

    live: Level
    finished: Level


@dataclass(frozen=True)
class Finished:
    score: float
    ancestors: int  # levels before its last token
    last: Level
    index: int
    reason: Literal["stop", "length"]


class BeamSearch(Unit):
    resumes = False

    def __init__(self, job: Job, prefix: Prefix) -> None:
        super().__init__(job, prefix, rows=job.rows)
        self._ranking = ranking_of(job)
        self._reserved_steps = RESERVED_STEPS
        self.restart()

    def restart(self) -> None:
        self._reserved_steps = max(self._reserved_steps, 2 * self.steps)
        self.steps = 0
        self._levels: list[Level] = []
        self._pool: list[Finished] = []
        self._live_ids: Ints | None = None  # the live beams' prompt and tokens, if the job needs them

    def tokens_to_hold(self) -> tuple[int, int]:
        steps = min(max(self.steps, self._reserved_steps), self.job.max_tokens - 1)
        return len(self.job.prompt), self.job.beam_tokens(steps)

    def decode(self) -> Scheduled:
        step, live = self.steps, self._seat_live_beams()
        self.steps += 1
        return Scheduled(self.key, self.computed + step - 1, live, self.seats, step, None, self._live_ids)

    def accept(self, result: BeamStep | CatalogStep) -> list[Update]:
        """Gives the answer if the search is over."""
        if isinstance(result, CatalogStep):
            self._finish(result.finished, "stop")
            return self._grow(result.live)
        if self.job.stop_ids or result.stopped is not None:
            self._finish_ending(result)
        live = _level(result, result.places, result.sums)
        if len(self._levels) + 1 == self.job.max_tokens:
            self._finish(live, "length")
        return self._grow(live)

    def _finish_ending(self, step: BeamStep) -> None:
        ending = among(step.ids, self.job.sorted_stop_ids)
        if step.stopped is not None:
            ending |= step.stopped
        if (places := ending.ravel().nonzero()[0].astype(np.int32)).size:
            sums = self._sums()[places // step.ids.shape[1]] + step.logprobs.take(places)
            counted = self._ranking.finishing(sums, step.sums, len(step.places))
            if (places := places[counted]).size:
                self._finish(_level(step, places, sums[counted]), "stop")

    def _finish(self, beams: Level, reason: Literal["stop", "length"]) -> None:
        """Offer beams of the step to the pool of the best."""
        ancestors, size = len(self._levels), self._ranking.pool_size
        scores = self._ranking.scores(beams.sums, ancestors + 1, beams.tokens)
        best = np.argsort(-scores, kind="stable")[:size]
        best = best[np.isfinite(scores[best])]
        beams = beams.only(best)  # the pool keeps this alive, so not the others
        for index, score in enumerate(scores[best].tolist()):
            self._pool.append(Finished(score, ancestors, beams, index, reason))
        self._pool.sort(key=lambda beam: -beam.score)
        del self._pool[size:]

    def _grow(self, live: Level) -> list[Update]:
        """End the step with the beams that live on."""
        self._levels.append(live)
        if self.job.needs_history:
            before = self._history() if self._live_ids is None else self._live_ids
            self._live_ids = np.column_stack([before[live.parents], live.tokens])
        return [] if len(self._levels) < self.job.max_tokens and self._can_improve() else self._answer()

    def _seat_live_beams(self) -> int:
        """How many rows the next step needs. In a catalog, fewer beams may be left than could exist."""
        if self.job.catalog is None or len(self._levels) < self.steps:  # the device alone knows, as yet
            return self.job.width(self.steps - 1)
        live = np.flatnonzero(np.isfinite(self._sums()))
        self._levels[-1] = self._levels[-1].only(live)
        self.seats = array("i", np.take(self.seats, live).tolist() + np.delete(self.seats, live).tolist())
        return len(live)

    def _sums(self) -> Floats:
        return self._levels[-1].sums if self._levels else np.zeros(1, np.float32)

    def _can_improve(self) -> bool:
        best_sum = float(self._sums().max(initial=-np.inf))
        if len(self._pool) < self._ranking.pool_size:
            return math.isfinite(best_sum)
        return self._ranking.goes_on(best_sum, len(self._levels), self._pool[-1].score)

    def _trace(self, levels: int, last: NDArray[np.integer]) -> tuple[Ints, Ints]:
        """The index in each level, and the token there, of some beams' ancestors: [beams, steps]."""
        indices = np.empty((len(last), levels), np.int32)
        tokens = np.empty_like(indices)
        for step in reversed(range(levels)):
            indices[:, step] = last
            tokens[:, step] = self._levels[step].tokens[last]
            last = self._levels[step].parents[last]
        return indices, tokens

    def _answer(self) -> list[Update]:
        updates, best = [], self._pool[: self.job.n]
        for ancestors in {beam.ancestors for beam in best}:
            ranked = [(rank, beam) for rank, beam in enumerate(best) if beam.ancestors == ancestors]
            parents = np.array([beam.last.parents[beam.index] for _, beam in ranked])
            indices, tokens = self._trace(ancestors, parents)
            for (rank, beam), path, ids in zip(ranked, indices.tolist(), tokens.tolist(), strict=True):
                updates.append(
                    Update(
                        self.job.id,
                        rank,
                        array("i", [*ids, int(beam.last.tokens[beam.index])]),
                        finish_reason=beam.reason,
                        logprobs=None if self.job.logprobs is None else self._logprobs(beam, path),
                        prompt_logprobs=self._prompt_logprobs if self.job.score_prompt else None,
                        cached_tokens=self.prefix.cached_tokens or 0,
                        score=beam.score,
                        choices=len(best),
                        item=None if beam.last.items is None else int(beam.last.items[beam.index]),
                    )
                )
        # A model that gives only NaN leaves no beam, and the job must still end.
        nothing = [Update(self.job.id, 0, [], finish_reason="stop")]
        return sorted(updates, key=lambda update: update.choice) or nothing

    def _logprobs(self, beam: Finished, path: list[int]) -> list[Logprob]:
        steps = [*zip(self._levels, path, strict=False), (beam.last, beam.index)]
        return [
            replace(beams.top_logprobs[beams.parents[index]], value=float(beams.logprobs[index]))
            for beams, index in steps
            if beams.top_logprobs is not None
        ]


def _level(step: BeamStep, places: Ints, sums: Floats) -> Level:
    parents = places // step.ids.shape[1]
    return Level(parents, step.ids.take(places), step.logprobs.take(places), sums, step.top_logprobs)
