"""The stages that time the engine's core, with random weights. They leave out text and HTTP."""

import itertools
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpu_check.findings import save
from gpu_check.shapes import write_shape
from inferlab.engine.core.startup import start
from inferlab.engine.jobs import PAGE_TOKENS, Beams, Job, Sampling
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from inferlab.engine.trie import Catalog, build_trie


@dataclass(frozen=True)
class Load:
    """Rounds of requests that are sent together."""

    requests: int
    input_len: int
    output_len: int
    width: int | None = None  # None: greedy
    items: int | None = None  # of a catalog
    rounds: int = 5


GREEDY = [Load(1, 128, 128), Load(16, 512, 128), Load(256, 512, 128, rounds=2)]
STAGES = {
    "beams": ("Qwen3-1.7B", [Load(4, 512, 32, width) for width in (60, 20)]),
    "greedy": ("Qwen3-1.7B", GREEDY),
    "catalog": (
        "Qwen3-1.7B",
        [Load(1, length, 3, 256, items, rounds=15) for length in (1000, 5000) for items in (10**6, None)],
    ),
    "long-prompt": ("Qwen3-1.7B", [Load(1, 6758, 1), Load(1, 32_000, 32, rounds=3)]),
    "translation": (
        "T5-base",
        [Load(1, 48, 40, 4), Load(200, 48, 40, 4, rounds=2), Load(64, 48, 40, 16, rounds=2)],
    ),
    "8b": ("Qwen3-8B", [*GREEDY[:2], Load(4, 512, 32, 60), Load(1, 6758, 1)]),
}


def main(device, stage):
    """A slower path is timed too, but fails the stage."""
    model, loads = STAGES[stage]
    with tempfile.TemporaryDirectory() as folder:
        files, started = ModelFiles(write_shape(folder, model, device)), time.perf_counter()
        core = start(files, EngineOptions(device=device, weights="random"))
    save(
        model=model if device == "cuda" else "tiny",
        backend=core.setup.backend,
        dtype=core.setup.dtype,
        start_up_s=round(time.perf_counter() - started, 1),
        cache_tokens=core.stats().total_pages * PAGE_TOKENS,
        notes=core.setup.notes,
    )
    for load in loads:
        if device == "cpu":
            load = replace(load, input_len=load.input_len // 16, rounds=1)
        save(**{name: value for name, value in vars(load).items() if value}, **timed(core, load))
    if device == "cuda":  # torch keeps what it has used, so this is what the reserve had to spare
        save(free_gib=round(torch.cuda.mem_get_info()[0] / 2**30, 2))
    return " ".join(core.setup.notes) or None


def timed(core, load):
    generator, ids, vocab_size = random.Random(0), itertools.count(), core.setup.vocab_size
    catalog = synthetic_catalog(load.items, load.output_len, vocab_size) if load.items else None
    search = Beams() if load.width else Sampling()

    def job():
        prompt = generator.choices(range(vocab_size), k=load.input_len)
        prompt, source = ([0], prompt) if core.setup.encoder_decoder else (prompt, [])
        return Job(
            next(ids), prompt, load.output_len, search, load.width or 1, catalog=catalog, source=source
        )

    warm_up, *rounds = [[job() for _ in range(load.requests)] for _ in range(1 + load.rounds)]
    core.reset_prefix_cache()  # the load before began with the same prompts
    answer(core, warm_up)
    started, busy_s = time.perf_counter(), core.stats().model_s
    first_s, latency_s = np.concatenate([answer(core, jobs) for jobs in rounds]).T
    duration_s = time.perf_counter() - started

    figures = {"mean_latency_ms": 1000 * statistics.fmean(latency_s)}
    if not load.width and load.output_len > 1:  # a search answers only at its end
        figures["mean_ttft_ms"] = 1000 * statistics.fmean(first_s)
        figures["mean_tpot_ms"] = 1000 * statistics.fmean(latency_s - first_s) / (load.output_len - 1)
    figures["busy_share"] = (core.stats().model_s - busy_s) / duration_s
    return {name: round(value, 3) for name, value in figures.items()}


def answer(core, jobs):
    """Each job's seconds to its first token and to its last."""
    started, first_s, last_s, tokens = time.perf_counter(), {}, {}, 0
    for job in jobs:
        core.add(job)
    while core.busy():
        updates = core.step()
        elapsed_s = time.perf_counter() - started
        for update in updates:
            first_s.setdefault(update.job_id, elapsed_s)
            last_s[update.job_id] = elapsed_s
            tokens += len(update.token_ids)
    assert tokens == sum(job.n * job.max_tokens for job in jobs), f"only {tokens} tokens were generated"
    return [(first_s[job.id], last_s[job.id]) for job in jobs]


def synthetic_catalog(items, steps, vocab_size):
    """Like semantic ids, each of an item's tokens is one of a few thousand."""
    ids = np.random.default_rng(0).integers(min(8192, vocab_size), size=items * steps, dtype=np.int32)
    return Catalog(build_trie(ids, np.full(items, steps, np.int32)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
