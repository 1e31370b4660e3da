"""Tries the GPU kernels and graphs against their plain twins, on the GPU at hand, before they serve anyone.

It also compiles them, so that no request waits for that.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.cache.prefix import Prefix
from inferlab.engine.jobs import Beams, Job, Sampling, Update
from inferlab.engine.model.decoder import Decoder
from inferlab.engine.model.weights import random_weights
from inferlab.engine.runner import Runner
from inferlab.engine.scheduler import Scheduler
from inferlab.engine.search.beam import BeamSearch
from inferlab.engine.search.sample import Sample
from inferlab.engine.search.unit import Unit

PAGES, ROWS, PREFILL_TOKENS = 32, 8, 24
PROMPT_TOKENS, WIDTH, STEPS = 19, 3, 3
TOLERANCE = 0.12  # of a log-probability: several times bfloat16's rounding, and well under a fault's effect


def fault_of(backend: PlainBackend, rotations: Tensor, *, graphs: bool) -> str | None:
    """What is wrong with the backend, if anything, on one layer of the model's shape with random weights."""
    shape = replace(backend.shape, layers=1, tied_head=True)
    prompt = list(range(1, min(PROMPT_TOKENS, shape.context_len - STEPS) + 1))

    def run(kind: type[PlainBackend], units: list[Unit]) -> list[Update]:
        weights = random_weights(backend.device, backend.dtype)
        decoder = Decoder(kind(shape, backend.device, backend.dtype), weights, rotations)
        runner = Runner(decoder, PAGES, ROWS, ROWS + PREFILL_TOKENS, graphs=graphs and kind.queues_ahead)
        scheduler = Scheduler(PagePool(PAGES, keep_released=False), ROWS, PREFILL_TOKENS)
        scheduler.waiting.extend(units)
        updates = []
        while pieces := scheduler.schedule():
            updates += runner.launch(pieces).finish()
        return sorted(updates, key=lambda update: update.job_id)

    def search(steps: int) -> Unit:
        return BeamSearch(Job(steps, prompt, steps, Beams(), WIDTH, logprobs=0), Prefix(b""), Beams())

    def scoring(beam: Update) -> Unit:
        job = Job(STEPS + beam.choice, prompt + beam.token_ids, 0, score_prompt=True)
        return Sample(job, Prefix(b""), Sampling(), 0)

    try:
        beams = run(type(backend), [search(1), search(STEPS)])
    except Exception as error:  # compilers and drivers fail with errors of many types
        return f"failed ({error!r})"
    # Rounding may choose other beams, so the twins score the longer ones instead of searching for them.
    twins = run(PlainBackend, [search(1), *map(scoring, beams[WIDTH:])])
    found = [logprob.value for beam in beams for logprob in beam.logprobs or ()]
    expected = [
        logprob.value for twin in twins for logprob in twin.logprobs or (twin.prompt_logprobs or [])[-STEPS:]
    ]
    if len(found) == WIDTH * (1 + STEPS) and np.allclose(found, expected, rtol=0, atol=TOLERANCE):
        return None
    return "gave other answers than PyTorch's operators"
