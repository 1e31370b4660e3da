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

# After a short prompt the beams' trails weigh most. A long one spans many blocks and shares of keys.
SHORT_PROMPT, LONG_PROMPT = 5, 1200
PAGES, ROWS, WIDTH, STEPS = 96, 16, 3, 3
TOLERANCE = 0.25  # of a log-probability: several times bfloat16's rounding, and well under a fault's effect


def fault_of(backend: PlainBackend, rotations: Tensor, *, graphs: bool) -> str | None:
    """What is wrong with the backend, if anything, on one layer of the model's shape with random weights."""
    shape = replace(backend.shape, layers=1, tied_head=True)
    short, long = (
        [place % shape.vocab_size for place in range(min(length, shape.context_len - STEPS))]
        for length in (SHORT_PROMPT, LONG_PROMPT)
    )

    def run(kind: type[PlainBackend], units: list[Unit]) -> list[Update]:
        # At this scale logits spread by about 1 whatever the width, so that one tolerance serves all models.
        weights = random_weights(backend.device, backend.dtype, std=shape.width**-0.5)
        decoder = Decoder(kind(shape, backend.device, backend.dtype), weights, rotations)
        runner = Runner(decoder, PAGES, ROWS, ROWS + LONG_PROMPT, graphs=graphs and kind.queues_ahead)
        scheduler = Scheduler(PagePool(PAGES, keep_released=False), ROWS, LONG_PROMPT)
        for unit in units:
            scheduler.add(unit)
        updates = []
        while pieces := scheduler.schedule():
            updates += runner.launch(pieces).finish()
            for unit in [unit for unit in scheduler.running if unit.ended]:
                scheduler.end(unit.job.id)
        return sorted(updates, key=lambda update: update.job_id)

    def search(job_id: int, prompt: list[int], steps: int) -> Unit:
        return BeamSearch(Job(job_id, prompt, steps, Beams(), WIDTH, logprobs=0), Prefix(b""), Beams())

    def scoring(beam: Update) -> Unit:
        prompt = (short if beam.job_id == 1 else long) + beam.token_ids
        job = Job(WIDTH * beam.job_id + beam.choice, prompt, 0, score_prompt=True)
        return Sample(job, Prefix(b""), Sampling(), 0)

    try:
        beams = run(type(backend), [search(0, short, 1), search(1, short, STEPS), search(2, long, STEPS)])
    except Exception as error:  # compilers and drivers fail with errors of many types
        return f"failed ({error!r})"
    # Rounding may choose other beams, so the twins score the longer ones instead of searching for them.
    twins = run(PlainBackend, [search(0, short, 1), *map(scoring, beams[WIDTH:])])
    found = [logprob.value for beam in beams for logprob in beam.logprobs or ()]
    expected = [
        logprob.value for twin in twins for logprob in twin.logprobs or (twin.prompt_logprobs or [])[-STEPS:]
    ]
    if len(found) == WIDTH * (1 + 2 * STEPS) and np.allclose(found, expected, rtol=0, atol=TOLERANCE):
        return None
    return "gave other answers than PyTorch's operators"
