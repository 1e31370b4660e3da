"""The host's record of a beam search: who descends from whom, the finished beams, and when to stop.

The device picks the beams (`selection.py`). Nothing here is needed to start the next step.
"""

import math
from array import array
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from inferlab.engine.core.search.ranking import Ranking, among
from inferlab.engine.core.search.unit import Scheduled, Unit
from inferlab.engine.jobs import PAGE_TOKENS, Beams, Job, Logprob, Update, pages_for
from inferlab.engine.state.prefix import Prefix

# Beams start over when preempted, so they reserve this many steps, and twice as many as they last got.
RESERVED_STEPS = 32
WITHIN_PAGE = np.arange(PAGE_TOKENS, dtype=np.int32)

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class BeamStep:
    """What one step found. A place is an index into the flattened candidates."""

    ids: Ints  # [beams, candidates]
    logprobs: Floats  # [beams, candidates]; -inf where there is no candidate
    screened: NDArray[np.bool_] | None  # [beams, candidates]; the screen finished these
    places: Ints  # [width], of the candidates that live on
    sums: Floats  # [width]; -inf where too few were left
    alternatives: list[Logprob] | None  # for each beam, if the job reports log-probabilities


@dataclass(frozen=True)
class Level:
    """Beams of one length: each is a beam of the level before, and one more token."""

    parents: Ints
    tokens: Ints
    logprobs: Floats
    sums: Floats
    alternatives: list[Logprob] | None  # by parent
    items: Ints | None = None  # of beams that have finished in a catalog

    def only(self, beams: NDArray[np.integer]) -> "Level":
        arrays = {name: value[beams] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)


@dataclass(frozen=True)
class Finished:
    score: float
    ancestors: int  # levels before its last token
    last: Level
    index: int
    reason: Literal["stop", "length"]


class BeamSearch(Unit):
    resumes = False

    def __init__(self, job: Job, prefix: Prefix, beams: Beams) -> None:
        super().__init__(job, prefix, rows=job.rows)
        self.beams = beams
        self.is_screened = beams.screen is not None
        self.end_ids = np.array(sorted(job.end_ids), np.int32)
        self._ranking = Ranking(job)
        self.live = 0  # beams in the newest step that was scheduled; they have the first seats
        self._reserved_steps = RESERVED_STEPS
        self._levels: list[Level] = []
        self._pool: list[Finished] = []
        self._shown = np.empty((1, 0), np.int32)  # the live beams' ids, kept only for a screen

    def pages_needed(self) -> tuple[int, int]:
        steps = min(max(self.picks, self._reserved_steps), self.job.max_tokens - 1)
        return pages_for(self.length), pages_for(self.job.beam_tokens(steps))

    def restart(self) -> None:
        self._reserved_steps = max(self._reserved_steps, 2 * self.picks)
        self.picks = 0
        self._levels, self._pool = [], []
        self._shown = np.empty((1, 0), np.int32)

    def decode(self) -> Scheduled:
        position = self.computed + self.picks - 1
        self.live = self._seat_live_beams()
        self.picks += 1
        return Scheduled(self, position, self.live, from_seats=True)

    @property
    def step(self) -> int:
        """The newest that was scheduled, counted from 0."""
        return self.picks - 1

    def trail_slots(self, depth: int, beams: int) -> Ints:
        """Where the beams' keys and values of one step go."""
        first_page, start = divmod(self.job.beam_tokens(depth), PAGE_TOKENS)
        pages = np.array(self.trail_pages[first_page : first_page + pages_for(start + beams)], np.int32)
        return (pages[:, None] * PAGE_TOKENS + WITHIN_PAGE).ravel()[start : start + beams]

    def screen(self, ids: Ints, logprobs: Floats) -> NDArray[np.bool_] | None:
        """Show the live beams and their candidates to the job's screen, and mark those that it finishes."""
        assert self.beams.screen is not None
        live = np.flatnonzero(np.isfinite(self._sums()))
        count = int(np.isfinite(logprobs[live]).sum(axis=1).max(initial=0))
        answer = self.beams.screen(self._shown[live], ids[live, :count])
        if answer is None:
            return None
        screened = np.zeros(ids.shape, bool)
        screened[live, :count] = answer
        return screened

    def accept(self, step: BeamStep) -> list[Update]:
        """Take in a step with no catalog, and give the answer if the search is over."""
        if self.end_ids.size or step.screened is not None:
            self._finish_ending(step)
        live = _level(step, step.places, step.sums)
        if len(self._levels) + 1 == self.job.max_tokens:
            self.finish(live, "length")
        return self.grow(live)

    def finish(self, beams: Level, reason: Literal["stop", "length"]) -> None:
        """Offer beams of the step to the pool of the best."""
        ancestors = len(self._levels)
        scores = self._ranking.scores(beams.sums, ancestors + 1, beams.tokens)
        best = np.argsort(-scores, kind="stable")[: self.job.n]
        best = best[np.isfinite(scores[best])]
        beams = beams.only(best)  # the pool keeps this alive, so not the others
        for index, score in enumerate(scores[best].tolist()):
            self._pool.append(Finished(score, ancestors, beams, index, reason))
        self._pool.sort(key=lambda beam: -beam.score)
        del self._pool[self.job.n :]

    def grow(self, live: Level) -> list[Update]:
        """End the step with the beams that live on, and give the answer if the search is over."""
        self._levels.append(live)
        if self.beams.screen:
            self._shown = np.column_stack([self._shown[live.parents], live.tokens])
        self.ended = len(self._levels) == self.job.max_tokens or not self._can_improve()
        return self._answer() if self.ended else []

    def _finish_ending(self, step: BeamStep) -> None:
        ending = among(step.ids, self.end_ids)
        if step.screened is not None:
            ending |= step.screened
        if (places := ending.ravel().nonzero()[0].astype(np.int32)).size:
            sums = self._sums()[places // step.ids.shape[1]] + step.logprobs.take(places)
            self.finish(_level(step, places, sums), "stop")

    def _seat_live_beams(self) -> int:
        """How many rows the next step needs. In a catalog, fewer beams may be left than could exist."""
        if self.job.catalog is None or len(self._levels) < self.picks:  # the device alone knows, as yet
            return self.job.width(self.step)
        live = np.flatnonzero(np.isfinite(self._sums()))
        self._levels[-1] = self._levels[-1].only(live)
        self.seats = array("i", np.take(self.seats, live).tolist() + np.delete(self.seats, live).tolist())
        return len(live)

    def _sums(self) -> Floats:
        return self._levels[-1].sums if self._levels else np.zeros(1, np.float32)

    def _can_improve(self) -> bool:
        best_sum = float(self._sums().max(initial=-np.inf))
        if len(self._pool) < self.job.n:
            return math.isfinite(best_sum)
        return self._ranking.best_hope(best_sum, len(self._levels)) >= self._pool[-1].score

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
        updates = []
        for ancestors in {beam.ancestors for beam in self._pool}:
            ranked = [(rank, beam) for rank, beam in enumerate(self._pool) if beam.ancestors == ancestors]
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
                        prompt_logprobs=self.prompt_logprobs if self.job.score_prompt else None,
                        cached_tokens=self.prefix.cached_tokens or 0,
                        score=beam.score,
                        choices=len(self._pool),
                        item=None if beam.last.items is None else int(beam.last.items[beam.index]),
                    )
                )
        # A model that gives only NaN leaves no beam, and the job must still end.
        nothing = [Update(self.job.id, 0, [], finish_reason="stop")]
        return sorted(updates, key=lambda update: update.choice) or nothing

    def _logprobs(self, beam: Finished, path: list[int]) -> list[Logprob]:
        steps = [*zip(self._levels, path, strict=False), (beam.last, beam.index)]
        return [
            replace(beams.alternatives[beams.parents[index]], value=float(beams.logprobs[index]))
            for beams, index in steps
            if beams.alternatives is not None
        ]


def _level(step: BeamStep, places: Ints, sums: Floats) -> Level:
    parents = places // step.ids.shape[1]
    return Level(parents, step.ids.take(places), step.logprobs.take(places), sums, step.alternatives)
