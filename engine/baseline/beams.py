"""Beam search by `generate`.

transformers finishes and ranks beams by rules of its own. So it is told of no end token and keeps only
the live beams, while a logits processor takes the finishing candidates out and pools them by our rules.
"""

import math
import time
from array import array
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.baseline.call import Call, NothingLeft
from inferlab.engine.jobs import Beams, Job, Update


class BeamCall(Call):
    def search(self) -> None:
        width = self.jobs[0].n
        self._pools = [Pool(job) for job in self.jobs]
        sequences = self.generate(
            [job.prompt for job in self.jobs],
            num_beams=width,
            num_return_sequences=width,
            logits_processor=[self._before_selection],
        )
        updates = []
        for pool, beams in zip(self._pools, sequences[:, self.prompt_len :].split(width), strict=True):
            if (pool.job.id, None) not in self.ended:
                pool.follow(beams.tolist())
                for beam, total in pool.live.values():
                    pool.add(beam, total, "length")
                updates += pool.answer()
        self.report(updates)

    def _before_selection(self, sequences: Tensor, logprobs: Tensor) -> Tensor:
        # Beams are paused only while their reader does text work that the last step left to it.
        while any(job.request in self.paused for job in self.jobs if (job.id, None) not in self.ended):
            time.sleep(0.01)
        width = self.jobs[0].n
        if width == 1:  # which transformers takes for greedy decoding, and gives logits
            logprobs = logprobs.log_softmax(-1)
        generated, updates = sequences[:, self.prompt_len :].tolist(), []
        for number, pool in enumerate(self._pools):
            if (pool.job.id, None) in self.ended:
                continue
            rows = slice(number * width, (number + 1) * width)
            pool.follow(generated[rows])
            if pool.can_improve():
                pool.take_finishing(logprobs[rows])
            else:
                updates += pool.answer()
                self.end(pool.job.id, None)
        self.report(updates)
        if all((job.id, None) in self.ended for job in self.jobs):
            raise NothingLeft
        return logprobs


class Pool:
    """One job's best finished beams, and the sums of its live ones."""

    def __init__(self, job: Job) -> None:
        assert isinstance(job.search, Beams)
        self.job = job
        self.live: dict[int, tuple[list[int], float]] = {}  # by row: the generated ids, and their sum
        self._rules = job.search
        self._finished: list[Update] = []
        self._logprobs: Tensor | None = None  # [width, vocabulary], of the last step

    def follow(self, beams: list[list[int]]) -> None:
        """Work out the sums of the beams that transformers chose. Rows that it could not fill are dead."""
        if self._logprobs is None:
            self.live = {0: ([], 0.0)}
            return
        row_of = {tuple(beam): row for row, (beam, _) in self.live.items()}
        rows = {
            tuple(beam): row
            for row, beam in reversed(list(enumerate(beams)))
            if beam and tuple(beam[:-1]) in row_of
        }
        parents = [row_of[beam[:-1]] for beam in rows]
        gains = self._logprobs[parents, [beam[-1] for beam in rows]].tolist()
        self.live = {
            row: (beams[row], self.live[parent][1] + gain)
            for row, parent, gain in zip(rows.values(), parents, gains, strict=True)
            if gain > -math.inf
        }

    def take_finishing(self, logprobs: Tensor) -> None:
        """Pool the candidates that finish their beam, and leave transformers only the others."""
        self._logprobs = logprobs
        screen = self._rules.screen
        if not self.job.end_ids and screen is None:
            return
        rows = list(self.live)
        values, ids = logprobs[rows].topk(2 * self.job.n)  # [live, 2 * width]
        finishing = torch.isin(ids, ids.new_tensor(sorted(self.job.end_ids)))
        beams = np.array([beam for beam, _ in self.live.values()], np.int32)
        if screen and (screened := screen(beams, ids.cpu().numpy())) is not None:
            finishing |= finishing.new_tensor(screened)
        found = finishing.nonzero()[:, 0].tolist(), ids[finishing].tolist(), values[finishing].tolist()
        for place, token, value in zip(*found, strict=True):
            beam, total = self.live[rows[place]]
            self.add([*beam, token], total + value, "stop")
        logprobs.fill_(-math.inf)
        logprobs[ids.new_tensor(rows)[:, None], ids] = values.masked_fill(finishing, -math.inf)

    def add(self, beam: list[int], total: float, reason: Literal["stop", "length"]) -> None:
        uncounted = beam[-1] in self.job.end_ids or beam[-1] in self._rules.model_end_ids
        score = self._score(total, len(beam) - uncounted)
        self._finished.append(Update(self.job.id, 0, array("i", beam), finish_reason=reason, score=score))

    def can_improve(self) -> bool:
        """Sums only fall, so no live beam can beat its present sum at the most favourable length."""
        self._keep_best()
        if not self.live or len(self._finished) < self.job.n:
            return bool(self.live)
        beam, total = max(self.live.values(), key=lambda live: live[1])
        best = max(self._score(total, len(beam)), self._score(total, self.job.max_tokens))
        return best >= (self._finished[-1].score or 0.0)

    def answer(self) -> list[Update]:
        self._keep_best()
        # A model that gives only NaN leaves no beam, and the job must still end.
        beams = self._finished or [Update(self.job.id, 0, [], finish_reason="stop")]
        return [replace(beam, choice=rank, choices=len(beams)) for rank, beam in enumerate(beams)]

    def _keep_best(self) -> None:
        self._finished.sort(key=lambda beam: -(beam.score or 0.0))
        del self._finished[self.job.n :]

    def _score(self, total: float, generated: int) -> float:
        return total / math.pow(len(self.job.prompt) + generated, self._rules.length_penalty)
