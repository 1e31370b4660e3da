"""Runs a scheduled step on the device: the forward pass, and then sampling and beam selection."""

from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from functools import partial
from typing import NamedTuple

from torch import Tensor

from inferlab.engine.backends.clock import StepClock
from inferlab.engine.backends.graphs import Graphs, Recorder, bucket_of, buckets
from inferlab.engine.backends.transfer import upload, upload_into
from inferlab.engine.cache.device import DeviceCache, Form
from inferlab.engine.core.search.catalog_beams import CatalogSelector
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.core.search.open_beams import BeamSelector
from inferlab.engine.core.search.sampler import Sampler
from inferlab.engine.core.search.seats import EXTRA_SEATS, Seats
from inferlab.engine.core.search.selection import Pending, Placed
from inferlab.engine.core.search.unit import PromptScores
from inferlab.engine.models.model import Model
from inferlab.engine.steps import CancelFlag, Scheduled, StepAbandoned, StepInput

LEAST_FOR_PROMPT_TILES = 256  # prompt tokens in a step


class StepOutput(NamedTuple):
    """What a step gave. A GPU may still be working on it, until its clock has been waited for."""

    step: StepInput = StepInput()  # as it ran
    clock: StepClock | None = None
    prompt_scores: tuple[Pending, ...] = ()
    sampled: tuple[Pending, ...] = ()
    decode_rows: int = 0
    aborted: frozenset[int] = frozenset()  # the jobs whose work may have been skipped
    unwritten: frozenset[int] = frozenset()  # the pages that they were to fill
    out_of_memory: Exception | None = None


class Runner:
    def __init__(self, model: Model, pages: int, max_rows: int, max_tokens: int) -> None:
        self.config, self.pages, self.max_rows = model.config, pages, max_rows
        self.backend = backend = model.backend
        self._model = model
        seats, tokens = max_rows + EXTRA_SEATS, bucket_of(max_tokens)
        self._cache = DeviceCache(
            self.config.cache_layout, backend, pages, seats, tokens, self.config.context_len
        )
        self._seats = Seats(max_rows, self._cache, backend.device)
        self._sampler = Sampler(model, self._seats)
        self._selector = BeamSelector(model, self._seats)
        self._catalog_selector = CatalogSelector(model, self._seats)
        self._max_tokens = max_tokens
        self._graphs: Graphs[Form] | None = None

    def run(self, step: StepInput, aborted: AbstractSet[int] = frozenset()) -> StepOutput:
        """On a GPU this only queues the step, unless a job has a stop checker.

        A CPU's step can take many seconds, so it starts over without the aborted jobs if that pays.
        """
        if not step.entries:
            return StepOutput()
        try:
            return self._run(step, CancelFlag(step, frozenset() if self.backend.queues_ahead else aborted))
        except StepAbandoned as abandoned:
            dropped = abandoned.job_ids
        rest = self.run(step.without(dropped), aborted)
        return rest._replace(
            aborted=rest.aborted | dropped, unwritten=rest.unwritten | step.written_by(dropped)
        )

    def read(self, step: StepInput, first: int) -> Iterator[Tensor]:
        """Run a chunk of one prompt, and give the logits at its places from `first` on, in blocks."""
        (entry,) = step.entries
        with self.backend.threads():
            hidden = self._forward_step(step, entry.tokens, entry.tokens, CancelFlag())
        hidden = hidden[max(first - entry.position, 0) : entry.tokens]
        for block in self.backend.logit_blocks(len(hidden)):
            with self.backend.threads():
                logits = self._model.head(hidden[block])
            yield logits

    def record_graphs(self) -> None:
        """Of the forward pass and of the sampling after it: all of them, or none."""
        recorder, forms = Recorder(), [Form(tokens) for tokens in buckets(self._max_tokens)]
        if self.backend.prompt_tile_tokens:
            forms += [Form(form.tokens, True) for form in forms if form.tokens >= LEAST_FOR_PROMPT_TILES]
        padding = {form: self._cache.pack(StepInput(), form) for form in forms}
        forward = partial(self._forward, step=StepInput(), cancel=CancelFlag())
        graphs = recorder.record(forward, self._cache.buffer, padding)
        hidden = graphs.outputs[forms[0]]
        draws = self._sampler.record(recorder, hidden, self.max_rows)
        beams = self._selector.record(recorder, hidden, self.max_rows)
        self._graphs, self._sampler.graphs, self._selector.graphs = graphs, draws, beams

    def _run(self, step: StepInput, cancel: CancelFlag) -> StepOutput:
        scoring, samples, searches = list[Placed](), list[Placed](), list[Placed]()
        end = prompt_tokens = 0
        for entry in step.entries:
            end += entry.tokens
            if entry.prompt_ids is not None:
                prompt_tokens += entry.tokens
                if entry.scores_prompt:
                    scoring.append((entry, end))
            if entry.step is not None:
                (searches if entry.key.job.is_search else samples).append((entry, end))

        aborted, clock = cancel.aborted, StepClock(self.backend.device)
        with self.backend.threads():
            hidden = self._forward_step(step, end, prompt_tokens, cancel)
            scores = [self._score_prompt(one, hidden[last - one.tokens :], aborted) for one, last in scoring]
            sampled = [
                *self._sample(hidden, samples, aborted),
                *self._select(hidden, searches, clock, aborted),
            ]
        clock.mark()
        return StepOutput(step, clock, tuple(scores), tuple(sampled), end - prompt_tokens, frozenset(aborted))

    def _forward_step(self, step: StepInput, tokens: int, prompt_tokens: int, cancel: CancelFlag) -> Tensor:
        is_mostly_prompts = prompt_tokens >= max(LEAST_FOR_PROMPT_TILES, tokens - prompt_tokens)
        padded = bucket_of(tokens) if self.backend.queues_ahead else tokens
        form = Form(padded, is_mostly_prompts and self.backend.prompt_tile_tokens is not None)
        packed = self._cache.pack(step, form)
        if self._graphs:
            return self._graphs.replay(form, packed)
        upload_into(self._cache.buffer, packed)
        return self._forward(form, step, cancel)

    def _forward(self, form: Form, step: StepInput, cancel: CancelFlag) -> Tensor:
        context = self._cache.context(step, form, cancel)
        return self._model.forward(self._seats.resolve(context.batch.token_ids, context.batch.seats), context)

    def _sample(self, hidden: Tensor, samples: list[Placed], aborted: AbstractSet[int]) -> Iterator[Pending]:
        for block in self.backend.logit_blocks(len(samples)):
            if live := _not_aborted(samples[block], aborted):
                entries, ends = zip(*live, strict=True)
                yield self._sampler.launch(hidden, entries, ends)

    def _select(
        self,
        hidden: Tensor,
        searches: list[Placed],
        clock: StepClock,
        aborted: AbstractSet[int],
    ) -> Iterator[Pending]:
        for selector, has_catalog in ((self._selector, False), (self._catalog_selector, True)):
            own = [
                (entry, end) for entry, end in searches if (entry.key.job.catalog is not None) == has_catalog
            ]
            if live := _not_aborted(own, aborted):
                yield selector.launch(hidden, live, clock, aborted)

    def _score_prompt(self, entry: Scheduled, hidden: Tensor, aborted: AbstractSet[int]) -> Pending:
        job, reads = entry.key.job, []
        following = job.prompt[entry.position + 1 : entry.position + 1 + entry.tokens]
        for block in self.backend.logit_blocks(len(following)):
            if job.id in aborted:
                break
            tokens, logits = upload(following[block], self.backend.device), self._model.head(hidden[block])
            with self.backend.torch_work(len(tokens)):
                reads.append(report(logits, tokens, [job.logprobs or 0] * len(tokens)))
        return lambda: [(entry.key, PromptScores(entry.position, [one for read in reads for one in read()]))]


def _not_aborted(pairs: list[Placed], aborted: AbstractSet[int]) -> list[Placed]:
    return [pair for pair in pairs if pair[0].key.job.id not in aborted] if aborted else pairs
