"""Runs a scheduled step on the device: the forward pass, then the picks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch, buffer_length
from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, Recorder, bucket_of, buckets
from inferlab.engine.backends.transfer import upload, upload_into
from inferlab.engine.core.packing import pack
from inferlab.engine.core.recurrence import RecurrencePlanner
from inferlab.engine.core.search.beam import BeamSearch, Ints
from inferlab.engine.core.search.catalog_beams import CatalogSelector
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.open_beams import BeamSelector
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.core.search.sampler import Sampler
from inferlab.engine.core.search.seats import Seats
from inferlab.engine.core.search.unit import Scheduled, Unit
from inferlab.engine.jobs import PAGE_TOKENS, Update, pages_for
from inferlab.engine.models.decoder import Decoder
from inferlab.engine.models.layers import Context
from inferlab.engine.models.shape import Shape
from inferlab.engine.state.recurrent import StateSizes

LEAST_FOR_PROMPT_TILES = 256  # prompt tokens in a step

Deliver = Callable[[], list[Update]]  # to be called once the step is done
Interlude = Callable[[], object]


def _nothing() -> None:
    pass


class Form(NamedTuple):
    """All that a forward pass's launches depend on."""

    tokens: int
    prompt_tiles: bool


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
        cache = backend.zeroed_cache(size)
        self._caches = list(cache)
        self.state_sizes = state_sizes(shape, cache.dtype)
        self._planner = self.state_sizes and RecurrencePlanner(self.state_sizes, cache)
        self._seats = Seats(max_rows, shape.context_len, backend)
        self._sampler = Sampler(decoder, self._seats)
        self._selector = BeamSelector(decoder, self._seats)
        self._catalog_selector = CatalogSelector(decoder, self._seats)
        length = buffer_length(bucket_of(max_tokens), max_rows * pages_for(shape.context_len))
        self._buffer = torch.empty(length, dtype=torch.int32, device=device)
        self._max_tokens = max_tokens
        self._graphs: Graphs[Form] | None = None
        self.queues_ahead = backend.queues_ahead

    def record_graphs(self) -> None:
        """Of the forward pass and of the picks after it: all of them, or none."""
        recorder, forms = Recorder(), [Form(tokens, False) for tokens in buckets(self._max_tokens)]
        if self._backend.prompt_tile_tokens:
            forms += [Form(form.tokens, True) for form in forms if form.tokens >= LEAST_FOR_PROMPT_TILES]
        graphs = recorder.record(self._forward, self._buffer, {form: self._pack([], form) for form in forms})
        hidden = graphs.outputs[forms[0]]
        draws = self._sampler.record(recorder, hidden, self.max_rows)
        beams = self._selector.record(recorder, hidden, self.max_rows)
        self._graphs, self._sampler.graphs, self._selector.graphs = graphs, draws, beams

    def launch(
        self,
        scheduled: list[Scheduled],
        between_layers: Interlude = _nothing,
        between_blocks: Interlude = _nothing,
    ) -> Step:
        """Queue the whole step. Only a job's screen makes this wait for the device.

        Units may end in either interlude. The first may also raise, as a forward pass can be made again.
        """
        backend, ends = self._backend, list(accumulate(entry.count for entry in scheduled))
        prefills = [(entry, end) for entry, end in zip(scheduled, ends, strict=True) if not entry.from_seats]
        form = self._form(ends[-1], sum(entry.count for entry, _ in prefills))
        packed = self._pack(scheduled, form)

        clock = StepClock(backend.device)
        with backend.threads():
            if self._graphs:
                hidden = self._graphs.replay(form, packed)
            else:
                upload_into(self._buffer, packed)
                hidden = self._forward(form, scheduled, between_layers)
            deliveries = [
                self._score_prompt(entry, hidden[end - entry.count :], between_blocks)
                for entry, end in prefills
                if entry.unit.scores_prompt
            ]
            picking = {entry.unit: end for entry, end in zip(scheduled, ends, strict=True) if entry.picks}
            deliveries += self._sample(hidden, picking, between_blocks)
            deliveries += self._select(hidden, picking, clock, between_blocks)
        clock.mark()
        return Step(scheduled, clock, deliveries)

    def read(self, entry: Scheduled, first: int) -> Iterator[Tensor]:
        """Run a part of a prompt, and give the logits at its places from `first` on, in blocks."""
        backend, form = self._backend, self._form(entry.count, entry.count)
        with backend.threads():
            upload_into(self._buffer, self._pack([entry], form))
            hidden = self._forward(form, [entry])[: entry.count]
        for start in range(max(first - entry.position, 0), entry.count, backend.logit_rows):
            with backend.threads():
                logits = self._decoder.head(hidden[start : start + backend.logit_rows])
            yield logits

    def _form(self, tokens: int, prompt_tokens: int) -> Form:
        is_mostly_prompts = prompt_tokens >= max(LEAST_FOR_PROMPT_TILES, tokens - prompt_tokens)
        padded = bucket_of(tokens) if self.queues_ahead else tokens
        return Form(padded, is_mostly_prompts and self._backend.prompt_tile_tokens is not None)

    def _pack(self, scheduled: list[Scheduled], form: Form) -> Ints:
        larger = self._backend.prompt_tile_tokens if form.prompt_tiles else None
        return pack(scheduled, form.tokens, larger or self._backend.tile_tokens, self._spare_slot)

    def _sample(self, hidden: Tensor, ends: dict[Unit, int], between: Interlude) -> list[Deliver]:
        """ends: where the tokens of each unit that picks end in `hidden`."""
        samples = [unit for unit in ends if type(unit) is Sample]
        deliveries, size = [], self._backend.logit_rows
        for start in range(0, len(samples), size):
            if live := [sample for sample in samples[start : start + size] if not sample.ended]:
                deliveries.append(self._sampler.launch(hidden, live, [ends[sample] - 1 for sample in live]))
                between()
        return deliveries

    def _select(
        self, hidden: Tensor, ends: dict[Unit, int], clock: StepClock, between: Interlude
    ) -> list[Deliver]:
        searches, deliveries = [unit for unit in ends if type(unit) is BeamSearch], []
        for selector, has_catalog in ((self._selector, False), (self._catalog_selector, True)):
            if own := [
                one for one in searches if (one.job.catalog is not None) == has_catalog and not one.ended
            ]:
                deliveries.append(selector.launch(hidden, own, [ends[one] for one in own], clock, between))
        return deliveries

    def _forward(
        self, form: Form, scheduled: Sequence[Scheduled] = (), between_layers: Interlude = _nothing
    ) -> Tensor:
        seats = self._seats
        batch = Batch.view(self._buffer, form.tokens, seats.trails, form.prompt_tiles)
        seats.extend_trails(batch.seats, batch.trail_lengths, batch.slots)
        token_ids = seats.resolve(batch.token_ids, batch.seats)
        context = Context(
            batch, self._caches, self._planner.plan(scheduled, batch) if self._planner else None
        )
        return self._decoder.forward(token_ids, context, between_layers)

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
