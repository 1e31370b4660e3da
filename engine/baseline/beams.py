"""Beam search by `generate`.

transformers knows neither vLLM's rules nor catalogs. So it is told of no EOS token and keeps only
the live beams, while a logits processor takes the finishing candidates out and pools them by the job's.
"""

import math
import time
from array import array
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.backends.trie import Branches, DeviceTries
from inferlab.engine.baseline.call import Call, NothingLeft, branches_in
from inferlab.engine.core.search.ranking import ranking_of
from inferlab.engine.jobs import Job, Update
from inferlab.engine.trie import ROOT, Catalog

Reason = Literal["stop", "length"]


class BeamCall(Call):
    def search(self) -> None:
        width = self.jobs[0].rows
        self._pools = [Pool(job, self.tries) for job in self.jobs]
        sequences = self.generate(
            self.jobs,
            self._before_selection,
            num_beams=width,
            num_return_sequences=width,
        )
        updates = []
        for pool, beams in zip(self._pools, sequences[:, self.prompt_len :].split(width), strict=True):
            if (pool.job.id, None) not in self.ended:
                pool.follow(beams.tolist())
                for beam in pool.live.values():
                    pool.add(beam.ids, beam.total, "length")
                updates += pool.answer()
        self.report(updates)

    def _before_selection(self, sequences: Tensor, logprobs: Tensor) -> Tensor:
        # Beams are paused only while their reader does text work that the last step left to it.
        while any(job.request in self.paused for job in self.jobs if (job.id, None) not in self.ended):
            time.sleep(0.01)
        width = self.jobs[0].rows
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


@dataclass(frozen=True)
class Live:
    ids: list[int]
    total: float
    node: int = ROOT  # in the job's catalog


class Pool:
    """One job's best finished beams, and its live ones."""

    def __init__(self, job: Job, tries: DeviceTries) -> None:
        self.job = job
        self.live: dict[int, Live] = {}  # by row
        self._ranking = ranking_of(job)
        self._tries = tries
        self._finished: list[Update] = []
        self._step = -1
        self._logprobs: Tensor | None = None  # [width, vocabulary], of that step
        self._branches: Branches | None = None  # in a catalog, those of its live beams that could live on

    def follow(self, beams: list[list[int]]) -> None:
        """Work out the sums of the beams that transformers chose. Rows that it could not fill are dead."""
        if self._logprobs is None:
            self.live = {0: Live([], 0.0)}
            return
        parent_rows, parents = list(self.live), list(self.live.values())
        place_of = {tuple(parent.ids): place for place, parent in enumerate(parents)}
        rows = {
            tuple(beam): row
            for row, beam in reversed(list(enumerate(beams)))
            if beam and tuple(beam[:-1]) in place_of
        }
        places, tokens = [place_of[beam[:-1]] for beam in rows], [beam[-1] for beam in rows]
        gains = self._logprobs[[parent_rows[place] for place in places], tokens].tolist()
        nodes = [ROOT] * len(rows)
        if self._branches is not None:
            nodes = self._branches.of(places).follow(self._branches.tokens.new_tensor(tokens))[0].tolist()
        grown = [
            (row, Live(beams[row], parents[place].total + gain, node))
            for row, place, gain, node in zip(rows.values(), places, gains, nodes, strict=True)
            if gain > -math.inf
        ]
        self.live = dict(sorted(grown, key=lambda pair: -pair[1].total)[: self.job.width(self._step)])

    def take_finishing(self, logprobs: Tensor) -> None:
        """Pool the candidates that finish their beam, and leave transformers only the others."""
        self._step, self._logprobs = self._step + 1, logprobs
        job, rows = self.job, list(self.live)
        if job.catalog is not None:
            others = self._finish_items(job.catalog, logprobs[rows])
        elif job.stop_ids or job.stop_checker or len(job.widths) > 1:
            others = self._finish_ends(logprobs[rows])
        else:
            return
        logprobs.fill_(-math.inf)
        logprobs[rows] = others

    def add(self, beam: list[int], total: float, reason: Reason, item: int | None = None) -> None:
        score = float(self._ranking.scores(total, len(beam), beam[-1]))
        self._finished.append(Update(self.job.id, 0, array("i", beam), reason, score=score, item=item))

    def can_improve(self) -> bool:
        self._keep_best()
        if not self.live or len(self._finished) < self._ranking.pool_size:
            return bool(self.live)
        beam = max(self.live.values(), key=lambda live: live.total)
        return self._ranking.goes_on(beam.total, len(beam.ids), self._finished[-1].score or 0.0)

    def answer(self) -> list[Update]:
        self._keep_best()
        # A model that gives only NaN leaves no beam, and the job must still end.
        beams = self._finished[: self.job.n] or [Update(self.job.id, 0, [], finish_reason="stop")]
        return [beam._replace(choice=rank, choices=len(beams)) for rank, beam in enumerate(beams)]

    def _finish_ends(self, logprobs: Tensor) -> Tensor:
        live, stop_checker = list(self.live.values()), self.job.stop_checker
        width = self.job.width(self._step)
        values, ids = logprobs.topk(2 * width)
        finishing = torch.isin(ids, ids.new_tensor(sorted(self.job.stop_ids)))
        beams = np.array([beam.ids for beam in live], np.int32)
        if stop_checker and (stopped := stop_checker(beams, ids.cpu().numpy())) is not None:
            finishing |= finishing.new_tensor(stopped)
        totals = np.array([[beam.total] for beam in live]) + values.cpu().numpy()
        ending = finishing.cpu().numpy() & np.isfinite(totals)
        counted = self._ranking.finishing(totals[ending], totals[~ending], width)
        found = ending.nonzero()[0], ids.cpu().numpy()[ending], totals[ending]
        for place, token, total in zip(*(part[counted].tolist() for part in found), strict=True):
            self.add([*live[place].ids, token], total, "stop")
        return logprobs.fill_(-math.inf).scatter_(1, ids, values.masked_fill(finishing, -math.inf))

    def _finish_items(self, catalog: Catalog, logprobs: Tensor) -> Tensor:
        live = list(self.live.values())
        nodes = logprobs.new_tensor([beam.node for beam in live], dtype=torch.int32)
        branches = branches_in(catalog, self._tries, nodes, self._step, self.job.max_tokens)
        places, columns = branches.finishes.nonzero().T
        tokens, ends = branches.tokens[places, columns], branches.nodes[places, columns]
        totals = logprobs.new_tensor([beam.total for beam in live])[places] + logprobs[places, tokens]
        best = totals.topk(min(self.job.n, len(totals))).indices
        found = (part[best].tolist() for part in (places, tokens, totals, ends))
        for place, token, total, node in zip(*found, strict=True):
            self.add([*live[place].ids, token], total, "stop", int(catalog.trie.items[node]))
        self._branches = replace(branches, finishes=torch.zeros_like(branches.finishes))
        return self._branches.restrict(logprobs)

    def _keep_best(self) -> None:
        self._finished.sort(key=lambda beam: -(beam.score or 0.0))
        del self._finished[self._ranking.pool_size :]
