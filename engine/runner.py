"""Runs a scheduled step on the device: the forward pass, then the picks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, bucket_of
from inferlab.engine.backends.transfer import staged, upload
from inferlab.engine.batch import Batch, buffer_length, pack
from inferlab.engine.cache.pages import pages_for
from inferlab.engine.jobs import PAGE_TOKENS, Update
from inferlab.engine.model.decoder import Decoder
from inferlab.engine.search.beam import BeamSearch
from inferlab.engine.search.logprobs import ROWS_AT_ONCE, report
from inferlab.engine.search.sample import Sample
from inferlab.engine.search.sampler import Sampler
from inferlab.engine.search.seats import Seats
from inferlab.engine.search.selection import BeamSelector
from inferlab.engine.search.unit import Piece


@dataclass(frozen=True)
class Step:
    """A step that the device may still be working on."""

    pieces: list[Piece]
    clock: StepClock
    deliveries: list[Callable[[], list[Update]]]

    def finish(self) -> list[Update]:
        """Wait for the device, and hand each unit its results."""
        self.clock.wait()
        return [update for deliver in self.deliveries for update in deliver()]


class Runner:
    def __init__(self, decoder: Decoder, pages: int, max_rows: int, max_tokens: int, *, graphs: bool) -> None:
        self._decoder = decoder
        self._backend = backend = decoder.backend
        shape, device = backend.shape, backend.device
        self._spare_slot = pages * PAGE_TOKENS
        size = (2, shape.kv_heads, self._spare_slot + PAGE_TOKENS, shape.head_dim)
        # Zeroed, so that all of the memory is taken now and no page is first touched while being timed.
        self._caches = [torch.zeros(size, dtype=backend.dtype, device=device) for _ in range(shape.layers)]
        self._seats = Seats(max_rows, shape.context_len, device)
        self._sampler = Sampler(self._seats)
        self._selector = BeamSelector(backend, decoder.head, self._seats)
        # Every step's input goes to this one buffer, because a graph replays on fixed addresses.
        length = buffer_length(bucket_of(max_tokens), max_rows * pages_for(shape.context_len))
        self._buffer = torch.empty(length, dtype=torch.int32, device=device)
        self._graphs = Graphs(self._load_padding, self._forward, max_tokens) if graphs else None

    def launch(self, pieces: list[Piece]) -> Step:
        """Queue the whole step. Only a job's screen makes this wait for the device."""
        firsts = [0, *accumulate(piece.count for piece in pieces)]
        tokens = bucket_of(firsts[-1]) if self._backend.queues_ahead else firsts[-1]
        packed = pack(pieces, tokens, self._backend.tile_tokens, self._spare_slot)
        samples, searches, rows = _picking(pieces, firsts)

        clock = StepClock(self._backend.device)
        self._buffer[: len(packed)].copy_(staged(packed, self._backend.device), non_blocking=True)
        hidden = self._graphs.replay(tokens) if self._graphs else self._forward(tokens)
        deliveries = [
            self._score_prompt(piece, hidden[first:])
            for piece, first in zip(pieces, firsts, strict=False)
            if piece.unit.scores_prompt and not piece.from_seats
        ]
        if rows:
            hidden = hidden.index_select(0, upload(rows, self._backend.device))
            if samples:
                deliveries.append(self._sampler.launch(self._decoder.head(hidden[: len(samples)]), samples))
            if searches:
                deliveries.append(self._selector.launch(hidden[len(samples) :], searches, clock))
        clock.mark()
        return Step(pieces, clock, deliveries)

    def _forward(self, tokens: int) -> Tensor:
        seats = self._seats
        batch = Batch.view(self._buffer, tokens, seats.trails)
        seats.extend_trails(batch.seats, batch.trail_lengths, batch.slots)
        return self._decoder.forward(seats.resolve(batch.token_ids, batch.seats), batch, self._caches)

    def _load_padding(self, tokens: int) -> None:
        packed = torch.from_numpy(pack([], tokens, self._backend.tile_tokens, self._spare_slot))
        self._buffer[: len(packed)] = packed

    def _score_prompt(self, piece: Piece, hidden: Tensor) -> Callable[[], list[Update]]:
        unit, reads = piece.unit, []
        following = unit.job.prompt[piece.position + 1 :][: piece.count]
        for start in range(0, len(following), ROWS_AT_ONCE):
            tokens = upload(following[start:][:ROWS_AT_ONCE], self._backend.device)
            logits = self._decoder.head(hidden[start : start + len(tokens)])
            reads.append(report(logits, tokens, [unit.job.logprobs or 0] * len(tokens)))

        def deliver() -> list[Update]:
            unit.prompt_logprobs[piece.position :] = [logprob for read in reads for logprob in read()]
            return []

        return deliver


def _picking(pieces: list[Piece], firsts: list[int]) -> tuple[list[Sample], list[BeamSearch], list[int]]:
    """The units that pick a token in this step, and the tokens whose logits they need, samples first."""
    samples, searches, sample_rows = [], [], []
    beam_rows: list[int] = []
    for piece, end in zip(pieces, firsts[1:], strict=True):
        if piece.picks and isinstance(piece.unit, Sample):
            samples.append(piece.unit)
            sample_rows.append(end - 1)
        elif piece.picks and isinstance(piece.unit, BeamSearch):
            searches.append(piece.unit)
            beam_rows.extend(range(end - (piece.count if piece.from_seats else 1), end))
    return samples, searches, sample_rows + beam_rows
