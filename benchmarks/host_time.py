"""The host's time for a step of the GPU path, with the device's work stubbed out. It needs no GPU.

python benchmarks/host_time.py

Each workload runs twice. The first time, PyTorch's operators do the work of each CUDA graph on a tiny model.
The second time is timed, and a replay only gives what the first gave. CUDA's own calls are not in the figures.
"""

import gc
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.graphs import Graphs, Packed
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.transfer import upload_into
from inferlab.engine.core import runner
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.search.logprobs import GPU_ROWS_AT_ONCE
from inferlab.engine.jobs import Beams, Job, Sampling
from inferlab.engine.models.decoder import Decoder
from inferlab.engine.models.shape import Shape
from inferlab.engine.models.weights import random_weights

ROUNDS, PROMPT_TOKENS, ROWS = 5, 512, 256
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    requests: int
    search: Sampling | Beams
    width: int = 1
    steps: int = 64
    end_ids: frozenset[int] = frozenset()
    vocab_size: int = 4096


WORKLOADS = {
    "256 greedy samples": Workload(256, Sampling()),
    # A draw is not recorded, so here the CPU does its arithmetic too. A small vocabulary leaves little of that.
    "256 drawn samples": Workload(256, Sampling(temperature=1), vocab_size=16),
    "4 searches of width 60": Workload(4, Beams(), 60, 32),
    "the same with an end token": Workload(4, Beams(), 60, 32, frozenset({2})),
}


class StandIn(PlainBackend):
    """Is planned for as the GPU's backend is, with Qwen3-1.7B's two queries for each key."""

    queues_ahead, tile_tokens, logit_rows = True, 32, 1024

    def threads(self) -> Any:
        return nullcontext()

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return queries.flatten(1)


class Tape:
    """Stands in for the recorder of graphs. It keeps what each replay gave, and can give that again."""

    def __init__(self) -> None:
        self.results: deque[Tensor] = deque()
        self.is_playing = False

    def record(self, work: Callable[[Any], Tensor], buffer: Tensor, padding: dict[Hashable, Packed]) -> Any:
        largest = next(iter(padding))
        upload_into(buffer, padding[largest])
        outputs = {largest: (memory := work(largest))}

        def replay(key: Hashable) -> None:
            if not self.is_playing:
                self.results.append(result := work(key))
                outputs[key] = memory[: len(result)].copy_(result)
            else:
                outputs[key] = self.results.popleft()

        graphs: Any = {key: Replay(partial(replay, key)) for key in padding}
        return Graphs(buffer, graphs, outputs)


@dataclass(frozen=True)
class Replay:
    replay: Callable[[], None]


def step_times_ms(workload: Workload, tape: Tape) -> list[float]:
    """Of the steps in which all requests decode: schedule, launch and update."""
    sizes = {"width": 32, "feed_forward": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "layers": 1}
    shape = Shape(**sizes, vocab_size=workload.vocab_size, context_len=1024, norm_eps=1e-6)  # type: ignore[arg-type]
    weights = random_weights(CPU, torch.float32, std=0.2)
    decoder = Decoder(shape, StandIn(shape, CPU, torch.float32), weights, torch.ones(1024, 16))
    prefill_tokens = workload.requests * PROMPT_TOKENS
    steps = runner.Runner(decoder, ROWS * 64, ROWS, ROWS + prefill_tokens)
    with patch.object(runner, "Recorder", lambda: tape):
        steps.record_graphs()
    core, generator = BuiltinCore(steps, prefill_tokens, prefix_caching=True), random.Random(0)
    for job_id in range(workload.requests):
        prompt = generator.choices(range(shape.vocab_size), k=PROMPT_TOKENS)
        core.add(Job(job_id, prompt, workload.steps, workload.search, workload.width, workload.end_ids))

    gc.collect()  # what the round before has left
    times_ms = []
    while core.busy():
        started = time.perf_counter()
        core.step()
        if core.stats().running == workload.requests:
            times_ms.append(1000 * (time.perf_counter() - started))
    return times_ms[2:]  # the first launches the prompts, and the second updates them


@torch.inference_mode()
@patch("inferlab.engine.core.search.sampler.rows_at_once", lambda logits: GPU_ROWS_AT_ONCE)
def main() -> None:
    torch.set_num_threads(1)
    for name, workload in WORKLOADS.items():
        tape, means_ms = Tape(), []
        step_times_ms(workload, tape)
        results, tape.is_playing = tape.results, True
        for _ in range(ROUNDS):
            tape.results = results.copy()
            means_ms.append(statistics.fmean(step_times_ms(workload, tape)))
        low, high = min(means_ms), max(means_ms)
        print(f"{name}: {statistics.median(means_ms):.2f} ms a step ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
