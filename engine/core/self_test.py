"""Tries the GPU kernels and graphs against their references, on the GPU at hand, before they serve anyone.

It also compiles them, so that no request waits for that.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from inferlab.engine.backends.choice import name_of
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.toolchain import missing_tools
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.runner import LEAST_FOR_PROMPT_TILES, Runner
from inferlab.engine.errors import SetupError, is_out_of_memory
from inferlab.engine.jobs import Beams, Job, Sampling, Update
from inferlab.engine.models.config import ModelConfig
from inferlab.engine.models.model import Model
from inferlab.engine.models.weights import random_weights
from inferlab.engine.trie import Catalog, build_trie

log = logging.getLogger(__name__)

# After a short prompt the beams' own tokens weigh most. A long one spans many blocks and shares of keys.
SHORT_PROMPT, LONG_PROMPT = 5, 1200
SOURCE = 70  # tokens, for a model with an encoder
LAST_CHUNK = 200  # of the long prompt: it fills several tiles, and is too short to get those for prompts
PAGES, ROWS, WIDTH, STEPS = 96, 16, 3, 3
NEARLY_GREEDY = 1e-3  # a temperature at which a draw is within the tolerance of the likeliest token
TOLERANCE = 0.25  # of a log-probability: several times bfloat16's rounding, and well under a fault's effect


class OtherAnswers(Exception):
    """The kernels ran, and are wrong."""


class Faults:
    """What has gone wrong on this GPU. Later faults may only follow from the first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._name = name_of(device)  # which a dead context might not give
        self.found: list[str] = []

    def passes(self, what: str, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
        except Exception as error:  # compilers and drivers fail with errors of many types
            if is_out_of_memory(error):
                raise
            self.found.append(f"on {self._name} {what} {_cause(error)}")
            log.warning(self.found[-1])  # at once, as the process may not live to say more
        else:
            return True
        torch.ones(1, device=self._device).item()  # raises if the fault has left the GPU's context dead
        return False

    @contextmanager
    def as_the_cause(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, SetupError) or not self.found:
                raise
            raise SetupError(
                f"{self.found[0]}, and this process can no longer use the GPU. "
                "Start it again with engine.kernels=plain."
            ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, OtherAnswers):
        return "gave other answers than PyTorch's operators"
    return ". ".join(filter(None, [f"failed ({error!r})", missing_tools()]))


def self_test(config: ModelConfig, backend: PlainBackend, *, graphs: bool) -> None:
    """Raises if the backend is wrong on one layer of each of the model's kinds, with random weights."""
    config = config.smallest()
    short, long = (
        [place % config.vocab_size for place in range(min(length, config.context_len - STEPS))]
        for length in (SHORT_PROMPT, LONG_PROMPT)
    )
    chunk = max(len(long) - LAST_CHUNK, LEAST_FOR_PROMPT_TILES)
    source = long[:SOURCE] if config.encoder else []

    def run(kind: type[PlainBackend], *batches: list[Job]) -> list[Update]:
        # At this scale logits spread by about 1 whatever the size, so that one tolerance serves all models.
        weights = random_weights(backend.device, backend.dtype, config.tied, std=config.hidden_size**-0.5)
        model = Model(config, kind(config, backend.device, backend.dtype), weights)
        runner = Runner(model, PAGES, ROWS, ROWS + chunk)
        if graphs and kind.queues_ahead:
            runner.record_graphs()
        core, updates = BuiltinCore(runner, chunk, prefix_caching=False), []
        for jobs in batches:
            for job in jobs:
                core.add(replace(job, source=source))
            while core.busy():
                updates += core.step()
        return sorted(updates, key=lambda update: update.job_id)

    def search(job_id: int, prompt: list[int], steps: int, catalog: Catalog | None = None) -> Job:
        return Job(job_id, prompt, steps, Beams(), WIDTH, logprobs=0, catalog=catalog)

    def scoring(job_id: int, answer: Update) -> Job:
        prompt = [*(long if answer.job_id == 2 else short), *answer.token_ids]
        return Job(job_id, prompt, 0, logprobs=1, score_prompt=True)

    items = np.random.default_rng(0).integers(8, size=(40, STEPS), dtype=np.int32)
    catalog = Catalog(build_trie(items.ravel(), np.full(len(items), STEPS, np.int32)))
    longer = [search(1, short, STEPS), search(2, long, STEPS), search(3, short, STEPS, catalog)]
    samples = [Job(4, short, 1), Job(5, short, 1, Sampling(temperature=NEARLY_GREEDY))]
    # With one layer, what a prompt's token attended to shows only in its own logits, so all are scored.
    reading = Job(-1, long, 0, logprobs=0, score_prompt=True)
    try:
        read, *updates = run(type(backend), [reading], [search(0, short, 1), *longer, *samples])
    except IndexError as error:  # a selected beam descends from no beam of its search
        raise OtherAnswers from error
    beams, sampled = updates[: -len(samples)], updates[-len(samples) :]
    if any(beam.item is None or [*beam.token_ids] != [*items[beam.item]] for beam in beams[-WIDTH:]):
        raise OtherAnswers
    # Rounding may choose other tokens, so the reference scores the answers instead of searching for them.
    answers = enumerate([*beams[WIDTH:], *sampled], start=1)
    reference_read, *scored = run(
        PlainBackend, [reading, search(0, short, 1), *(scoring(*pair) for pair in answers)]
    )
    references, of_samples = scored[: len(beams)], scored[len(beams) :]
    last = [(one.prompt_logprobs or [])[-1] for one in of_samples]
    if any(logprob.value < logprob.top_values[0] - TOLERANCE for logprob in last):
        raise OtherAnswers
    found = [logprob.value for beam in beams for logprob in beam.logprobs or ()]
    expected = [
        logprob.value
        for one in references
        for logprob in one.logprobs or (one.prompt_logprobs or [])[-STEPS:]
    ]
    if len(found) != WIDTH * (1 + len(longer) * STEPS):
        raise OtherAnswers
    found += [logprob.value for logprob in read.prompt_logprobs or ()]
    expected += [logprob.value for logprob in reference_read.prompt_logprobs or ()]
    if not np.allclose(found, expected, rtol=0, atol=TOLERANCE):
        raise OtherAnswers
