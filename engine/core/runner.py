"""Runs a scheduled step on the device: the forward pass, then the picks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch, buffer_length
from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, bucket_of
from inferlab.engine.backends.transfer import staged, upload
from inferlab.engine.core.packing import pack
from inferlab.engine.core.recurrence import RecurrencePlanner
from inferlab.engine.core.search.beam import BeamSearch
from inferlab.engine.core.search.catalog_beams import CatalogSelector
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.core.search.sampler import Sampler
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.core.search.selection import BeamSelector
from inferlab.engine.core.search.unit import Scheduled, Unit
from inferlab.engine.jobs import PAGE_TOKENS, Update, pages_for
from inferlab.engine.models.decoder import Decoder
from inferlab.engine.models.layers import Context
from inferlab.engine.models.shape import Shape
from inferlab.engine.state.recurrent import StateSizes

U = TypeVar("U", bound=Unit)
Deliver = Callable[[], list[Update]]  # to be called once the step is done
Interlude = Callable[[], object]


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Step:
    """A step that the device may still be working on."""

    scheduled: list[Scheduled]
    clock: StepClock
    deliveries: list[Deliver]

    def finish(self) -> list[Update]:
        """Wait for the device, and hand each unit its results."""
        self.clock.wait()
        return [update for deliver in self.deliveries for update in deliver()]


class Runner:
    def __init__(self, decoder: Decoder, pages: int, max_rows: int, max_tokens: int) -> None:
        self.shape, self.pages, self.max_rows = decoder.shape, pages, max_rows
        self._decoder = decoder
        self._backend = backend = decoder.backend
        shape, device = decoder.shape, backend.device
        self._spare_slot = pages * PAGE_TOKENS
        size = (shape.attention_layers, 2, shape.kv_heads, self._spare_slot + PAGE_TOKENS, shape.head_dim)
        # Zeroed, so that all of the memory is taken now and no page is first touched while being timed.
        cache = torch.zeros(size, dtype=backend.dtype, device=device)
        self._caches = list(cache)
        self.state_sizes = state_sizes(shape, cache.dtype)
        self._planner = self.state_sizes and RecurrencePlanner(self.state_sizes, cache)
        self._seats = Seats(max_rows, shape.context_len, device)
        self._sampler = Sampler(backend, self._seats)
        self._selector = BeamSelector(decoder, self._seats)
        self._catalog_selector = CatalogSelector(decoder, self._seats)
        # Every step's input goes to this one buffer, because a graph replays on fixed addresses.
        length = buffer_length(bucket_of(max_tokens), max_rows * pages_for(shape.context_len))
        self._buffer = torch.empty(length, dtype=torch.int32, device=device)
        self._max_tokens = max_tokens
        self._graphs: Graphs | None = None
        self.queues_ahead = backend.queues_ahead

    def record_graphs(self) -> None:
        self._graphs = Graphs(self._load_padding, self._forward, self._max_tokens)

    def launch(
        self,
        scheduled: list[Scheduled],
        between_layers: Interlude = _nothing,
        between_blocks: Interlude = _nothing,
    ) -> Step:
        """Queue the whole step. Only a job's screen makes this wait for the device.

        Units may end in either interlude. The first may also raise, as a forward pass can be made again.
        """
        backend, firsts = self._backend, [0, *accumulate(entry.count for entry in scheduled)]
        tokens = bucket_of(firsts[-1]) if backend.queues_ahead else firsts[-1]
        packed = pack(scheduled, tokens, backend.tile_tokens, self._spare_slot)

        clock = StepClock(backend.device)
        with backend.threads():
            self._buffer[: len(packed)].copy_(staged(packed, backend.device), non_blocking=True)
            hidden = (
                self._graphs.replay(tokens)
                if self._graphs
                else self._forward(tokens, scheduled, between_layers)
            )
            deliveries = [
                self._score_prompt(entry, hidden[first:], between_blocks)
                for entry, first in zip(scheduled, firsts, strict=False)
                if entry.unit.scores_prompt and not entry.from_seats
            ]
            deliveries += self._sample(hidden, *_picking(Sample, scheduled, firsts), between_blocks)
            for selector, has_catalog in ((self._selector, False), (self._catalog_selector, True)):
                searches, rows = _picking(BeamSearch, scheduled, firsts, has_catalog)
                if searches:
                    states = self._rows(hidden, rows)
                    deliveries.append(selector.launch(states, searches, clock, between_blocks))
        clock.mark()
        return Step(scheduled, clock, deliveries)

    def _sample(
        self, hidden: Tensor, samples: list[Sample], rows: list[int], between: Interlude
    ) -> list[Deliver]:
        deliveries, size = [], self._backend.logit_rows
        for start in range(0, len(samples), size):
            block = zip(samples[start : start + size], rows[start : start + size], strict=True)
            if live := {sample: row for sample, row in block if not sample.ended}:
                logits = self._decoder.head(self._rows(hidden, list(live.values())))
                deliveries.append(self._sampler.launch(logits, list(live)))
                between()
        return deliveries

    def _rows(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return hidden.index_select(0, upload(rows, self._backend.device))

    def _forward(
        self, tokens: int, scheduled: Sequence[Scheduled] = (), between_layers: Interlude = _nothing
    ) -> Tensor:
        seats = self._seats
        batch = Batch.view(self._buffer, tokens, seats.trails)
        seats.extend_trails(batch.seats, batch.trail_lengths, batch.slots)
        token_ids = seats.resolve(batch.token_ids, batch.seats)
        context = Context(
            batch, self._caches, self._planner.plan(scheduled, batch) if self._planner else None
        )
        return self._decoder.forward(token_ids, context, between_layers)

    def _load_padding(self, tokens: int) -> None:
        packed = torch.from_numpy(pack([], tokens, self._backend.tile_tokens, self._spare_slot))
        self._buffer[: len(packed)] = packed

    def _score_prompt(self, entry: Scheduled, hidden: Tensor, between: Interlude) -> Deliver:
        unit, reads, size = entry.unit, [], self._backend.logit_rows
        following = unit.job.prompt[entry.position + 1 : entry.position + 1 + entry.count]
        for start in range(0, len(following), size):
            if unit.ended:
                break
            tokens = upload(following[start:][:size], self._backend.device)
            logits = self._decoder.head(hidden[start : start + len(tokens)])
            with self._backend.torch_work(len(tokens)):
                reads.append(report(logits, tokens, [unit.job.logprobs or 0] * len(tokens)))
            between()

        def deliver() -> list[Update]:
            unit.prompt_logprobs[entry.position :] = [logprob for read in reads for logprob in read()]
            return []

        return deliver


def state_sizes(shape: Shape, cache_dtype: torch.dtype) -> StateSizes | None:
    """A recurrent state is float32, whatever the type of the pages that hold it."""
    page_floats = PAGE_TOKENS * shape.token_bytes(cache_dtype.itemsize) // torch.float32.itemsize
    return StateSizes(shape.delta, len(shape.recurrent_layers), page_floats) if shape.delta else None


def _picking(
    kind: type[U], scheduled: list[Scheduled], firsts: list[int], has_catalog: bool | None = None
) -> tuple[list[U], list[int]]:
    """The units of a kind that pick a token in this step, and the tokens whose logits they need."""
    units: list[U] = []
    rows: list[int] = []
    for entry, end in zip(scheduled, firsts[1:], strict=True):
        unit = entry.unit
        is_wanted = has_catalog in (None, unit.job.catalog is not None)
        if entry.picks and isinstance(unit, kind) and is_wanted and not unit.ended:
            units.append(unit)
            rows += range(end - (entry.count if entry.from_seats else 1), end)
    return units, rows
