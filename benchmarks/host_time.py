"""The host's time for a step of the GPU path, with the device's work stubbed out. It needs no GPU.

python benchmarks/host_time.py

A workload first runs with PyTorch's operators in place of each CUDA graph, on a tiny model. In the timed
rounds, a replay only gives what it gave then. The time of CUDA's own calls is not in the figures.
"""

import gc
import random
import statistics
import time
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import LlamaConfig

from inferlab.engine.backends.batch import Batch
from inferlab.engine.backends.graphs import Graphs
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.transfer import upload_into
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.runner import Runner
from inferlab.engine.jobs import Beams, Job, Sampling, pages_for
from inferlab.engine.models.families import describe
from inferlab.engine.models.model import Model
from inferlab.engine.models.weights import random_weights

ROUNDS, PROMPT_TOKENS, ROWS = 9, 512, 256
CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG = describe(LlamaConfig(num_hidden_layers=1, vocab_size=4096, max_position_embeddings=1024, **SIZES))


@dataclass(frozen=True)
class Workload:
    requests: int
    steps: int
    search: Sampling | Beams
    width: int = 1
    stop_ids: frozenset[int] = frozenset()


WORKLOADS = {
    "256 greedy samples": Workload(256, 64, Sampling()),
    "256 samples at temperature 1": Workload(256, 64, Sampling(temperature=1)),
    "4 searches of width 60": Workload(4, 32, Beams(), 60),
    "4 searches of width 60, with an EOS token": Workload(4, 32, Beams(), 60, frozenset({2})),
}


class StandIn(PlainBackend):
    """The host plans for it as it does for the GPU's backend with Qwen3-1.7B."""

    queues_ahead, tile_tokens, logit_rows = True, 32, 1024

    def threads(self) -> Any:
        return nullcontext()

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
        return queries.flatten(1)


class Tape:
    """Stands in for the recorder of graphs. It keeps what each replay gave, and can give that again."""

    def __init__(self) -> None:
        self._results: list[Tensor] = []
        self._playing: Iterator[Tensor] | None = None

    def rewind(self) -> None:
        self._playing = iter(self._results)

    def record(self, work: Any, buffer: Tensor, padding: dict[Hashable, Any]) -> Graphs[Hashable]:
        largest = next(iter(padding))
        upload_into(buffer, padding[largest])
        outputs = {largest: (memory := work(largest))}

        def replay(key: Hashable) -> None:
            if self._playing:
                outputs[key] = next(self._playing)
            else:
                outputs[key] = result = work(key)
                memory[: len(result)] = result  # where later graphs read it
                self._results.append(result)

        graphs: Any = {key: SimpleNamespace(replay=partial(replay, key)) for key in padding}
        return Graphs(buffer, graphs, outputs)


def mean_step_ms(workload: Workload, tape: Tape) -> float:
    """To schedule, launch and update, in the steps where all the requests decode."""
    weights = random_weights(CPU, torch.float32, std=0.2)
    model = Model(CONFIG, StandIn(CONFIG, CPU, torch.float32), weights)
    prefill_tokens = workload.requests * PROMPT_TOKENS
    runner = Runner(model, ROWS * pages_for(CONFIG.context_len), ROWS, ROWS + prefill_tokens)
    with patch("inferlab.engine.core.runner.Recorder", lambda: tape):
        runner.record_graphs()
    core, generator = BuiltinCore(runner, prefill_tokens, prefix_caching=True), random.Random(0)
    for job_id in range(workload.requests):
        prompt = generator.choices(range(CONFIG.vocab_size), k=PROMPT_TOKENS)
        core.add(Job(job_id, prompt, workload.steps, workload.search, workload.width, workload.stop_ids))

    times_s = []
    while core.busy():
        started = time.perf_counter()
        core.step()
        if core.stats().running == workload.requests:
            times_s.append(time.perf_counter() - started)
    # The first step launches the prompts, and the second updates them.
    return 1000 * statistics.fmean(times_s[2:])


@torch.inference_mode()
@patch("inferlab.engine.core.search.open_beams.download", lambda results: results)  # the device copies them
def main() -> None:
    torch.set_num_threads(1)
    gc.freeze()  # as the server does
    for name, workload in WORKLOADS.items():
        tape, means_ms = Tape(), []
        mean_step_ms(workload, tape)
        for _ in range(ROUNDS):
            tape.rewind()
            means_ms.append(mean_step_ms(workload, tape))
        low, high = min(means_ms), max(means_ms)
        print(f"{name}: {statistics.median(means_ms):.2f} ms a step ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
