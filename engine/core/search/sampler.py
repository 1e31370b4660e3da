"""Draws the samples' next tokens on the device: penalties, temperature, filters, then the draw."""

import secrets
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inferlab.engine.backends.graphs import Graphs, Recorder, bucket_of, buckets
from inferlab.engine.backends.transfer import download, upload
from inferlab.engine.core.search.catalog_samples import Walk
from inferlab.engine.core.search.logprobs import report, rows_at_once
from inferlab.engine.core.search.penalties import Penalties, is_penalized
from inferlab.engine.core.search.rules import apply_rules
from inferlab.engine.core.search.sample import Sampled
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.core.search.selection import Pending
from inferlab.engine.jobs import GREEDY_BELOW, Sampling
from inferlab.engine.models.model import Model
from inferlab.engine.steps import Scheduled, UnitKey


class Sampler:
    graphs: Graphs[int] | None = None  # by rows, for steps whose samples need only their temperatures

    def __init__(self, model: Model, seats: Seats) -> None:
        self._backend = model.backend
        self._head = model.head
        self._seats = seats
        self._device = seats.tokens.device
        self._penalties = Penalties(self._device)
        self._seeded = torch.Generator(self._device)
        self._unseeded = torch.Generator(self._device)
        self._unseeded.seed()

    def launch(self, hidden: Tensor, samples: Sequence[Scheduled], ends: Sequence[int]) -> Pending:
        """Sample each one's next token. `ends` says where its tokens end in `hidden`."""
        rows = np.array(ends) - 1
        is_plain = all(map(_needs_only_temperature, samples))
        if is_plain and self.graphs:
            size = bucket_of(len(rows))
            return _bare(samples, self.graphs.replay(size, self._pack(size, samples, rows)))
        logits = self._head(hidden.index_select(0, upload(rows, self._device)))
        if is_plain and all(sample.key.job.sampling.temperature < GREEDY_BELOW for sample in samples):
            return _bare(samples, self._seat(samples, self._backend.argmax(logits).int()))
        return self._sample(logits, samples)

    def record(self, recorder: Recorder, hidden: Tensor, most_rows: int) -> Graphs[int]:
        """The graphs for steps whose hidden states are in `hidden`."""
        sizes = buckets(min(most_rows, self._backend.logit_rows))
        padding = {size: self._pack(size, [], np.empty(0, np.int64)) for size in sizes}
        buffer = hidden.new_empty(len(padding[sizes[0]]), dtype=torch.int64)
        return recorder.record(partial(self._draw_and_seat, hidden, buffer), buffer, padding)

    def _pack(
        self, size: int, samples: Sequence[Scheduled], own_rows: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """The input of `_draw_and_seat`."""
        rows, seats, temperatures = np.zeros(size, np.int64), np.full(size, self._seats.spare), np.zeros(size)
        rows[: len(samples)], seats[: len(samples)] = own_rows, [sample.seats[0] for sample in samples]
        temperatures[: len(samples)] = [sample.key.job.sampling.temperature for sample in samples]
        temperatures[temperatures < GREEDY_BELOW] = 0
        return np.concatenate([rows, seats, temperatures.view(np.int64), [secrets.randbits(63)]])

    def _draw_and_seat(self, hidden: Tensor, packed: Tensor, size: int) -> Tensor:
        (rows, seats, temperatures), seed = packed[: 3 * size].view(3, size), packed[3 * size]
        logits = self._head(hidden.index_select(0, rows))
        tokens = self._backend.draw(logits, temperatures.view(torch.float64), seed)
        self._seats.tokens[seats] = tokens
        return tokens

    def _seat(self, samples: Sequence[Scheduled], tokens: Tensor) -> Tensor:
        seats = upload([sample.seats[0] for sample in samples], self._device, np.int64)
        self._seats.tokens.index_copy_(0, seats, tokens)
        return tokens

    def _sample(self, logits: Tensor, samples: Sequence[Scheduled]) -> Pending:
        size = rows_at_once(logits)
        blocks = [
            self._choose(logits[at:][:size], samples[at:][:size]) for at in range(0, len(samples), size)
        ]
        chosen = torch.cat(blocks, dim=1)
        tokens = self._seat(samples, chosen[0])
        counts = (sample.key.job.logprobs for sample in samples)
        if wanted := {row: count for row, count in enumerate(counts) if count is not None}:
            rows = upload(list(wanted), self._device)
            with self._backend.torch_work(len(rows)):
                read_logprobs = report(logits[rows], tokens[rows], list(wanted.values()))
        on_host = download(chosen)

        def read() -> Iterator[tuple[UnitKey, Sampled]]:
            logprobs = dict(zip(wanted, read_logprobs(), strict=True)) if wanted else {}
            for row, (sample, token, node, is_item) in enumerate(
                zip(samples, *on_host.tolist(), strict=True)
            ):
                yield sample.key, Sampled(token, logprobs.get(row), node, bool(is_item))

        return read

    def _choose(self, logits: Tensor, samples: Sequence[Scheduled]) -> Tensor:
        """Each row's token, and what `Walk.follow` says of it: [3, rows]."""
        jobs = [sample.key.job for sample in samples]
        penalized = {row: sample for row, sample in enumerate(samples) if is_penalized(sample)}
        walk = Walk(samples, self._seats)
        if penalized or any(job.catalog or job.rules for job in jobs):
            logits = logits.to(torch.float32, copy=True)
        for row, sample in penalized.items():
            self._penalties.apply(sample, logits[row])
        for row, (sample, job) in enumerate(zip(samples, jobs, strict=True)):
            if job.rules:
                apply_rules(job, sample.step or 0, sample.history, logits[row : row + 1])
        walk.restrict(logits)
        drawn = {
            row: samples[row] for row, job in enumerate(jobs) if job.sampling.temperature >= GREEDY_BELOW
        }
        with self._backend.torch_work(len(drawn)):
            tokens = self._backend.argmax(logits)
            if drawn:
                rows = upload(list(drawn), self._device)
                tokens[rows] = self._draw(logits[rows].float(), list(drawn.values()))
        for row, sample in penalized.items():
            self._penalties.count(sample.key, tokens[row : row + 1])
        return torch.cat([tokens[None].int(), walk.follow(tokens)])

    def _draw(self, logits: Tensor, samples: list[Scheduled]) -> Tensor:
        """A race of exponential clocks, which rounding sways far less than a search in cumulative sums."""
        settings = [sample.key.job.sampling for sample in samples]
        weights = filtered_weights(logits, settings)
        noise = torch.empty_like(weights)
        if any(sampling.seed is None for sampling in settings):
            noise.uniform_(generator=self._unseeded)
        for row, (sample, sampling) in enumerate(zip(samples, settings, strict=True)):
            if sampling.seed is not None:
                # Seeded by its place in the answer, a draw does not depend on the batch or on preemption.
                place = [sample.key.choice, (sample.step or 0) + 1]
                entropy = np.random.SeedSequence([sampling.seed % 2**64, *place])
                self._seeded.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
                noise[row].uniform_(generator=self._seeded)
        return self._backend.argmax(weights.div_(noise.clamp_(min=1e-30).log_().neg_()))


def _bare(samples: Sequence[Scheduled], tokens: Tensor) -> Pending:
    """For samples that need to know nothing but their tokens."""
    on_host = download(tokens)
    return lambda: zip([sample.key for sample in samples], on_host.tolist(), strict=False)


def _needs_only_temperature(sample: Scheduled) -> bool:
    job = sample.key.job
    return job.needs_only_temperature and (sample.step or 0) >= job.sampling.min_tokens


def filtered_weights(logits: Tensor, settings: list[Sampling]) -> Tensor:
    """Probabilities relative to the likeliest token's, and 0 for those that min-p, top-k or top-p drop."""
    vocab_size = logits.shape[1]
    columns = [(s.temperature, s.min_p, min(s.top_k, vocab_size) or vocab_size, s.top_p) for s in settings]
    temperature, min_p, top_k, top_p = upload(columns, logits.device, np.float32).T[:, :, None]
    weights = (logits - logits.amax(dim=-1, keepdim=True)).div_(temperature).exp_()
    if any(s.min_p for s in settings):
        weights.masked_fill_(weights < min_p, 0)
    if any(s.top_k or s.top_p < 1 for s in settings):
        longest = max(count for _, _, count, _ in columns)
        ranked, ids = weights.topk(longest)
        ranked.masked_fill_(torch.arange(longest, device=logits.device) >= top_k, 0)
        mass = ranked.cumsum(dim=-1)
        beyond = (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
        ranked[:, 1:].masked_fill_(beyond, 0)
        weights = torch.zeros_like(weights).scatter_(1, ids, ranked)
    return weights
