"""One plugin of each kind. Together they measure a parrot, which needs no model."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import inferlab


@dataclass(frozen=True)
class Counting:
    """Prompts that count up, each from its own number."""

    num_prompts: int = 12
    """How many prompts to send."""
    words: int = 8
    """How many numbers each prompt has."""

    def __post_init__(self) -> None:
        if self.words < 1:
            raise inferlab.ConfigError(f"dataset.words must be 1 or more, not {self.words}")

    def requests(self, context: inferlab.DatasetContext) -> Iterator[inferlab.Request]:
        for first in range(context.seed, context.seed + self.num_prompts):
            prompt = " ".join(str(first + step) for step in range(self.words))
            yield inferlab.Request(prompt, output_len=self.words)


@dataclass(frozen=True)
class Parrot:
    """Repeats its prompt, a word at a time."""

    word_ms: float = 2.0
    """How many milliseconds it takes over each word."""

    @contextmanager
    def start(self, launch: inferlab.Launch) -> Iterator[inferlab.Handle]:
        # A real engine would load `launch.model` here, and free it after the yield.
        yield inferlab.Handle(model="parrot", engine=self.repeat, reset_cache=lambda: True)

    async def repeat(self, prompt: str) -> AsyncIterator[str]:
        for word in prompt.split():
            await asyncio.sleep(self.word_ms / 1000)
            yield word


@dataclass(frozen=True)
class Call:
    """Calls the parrot in this process."""

    in_process: ClassVar[bool] = True

    @asynccontextmanager
    async def connect(self, handle: inferlab.Handle, connections: int) -> AsyncIterator[inferlab.Send]:
        async def send(request: inferlab.Request) -> inferlab.Record:
            sent_s, words, times_s = time.perf_counter(), [], []
            async for word in handle.engine(request.prompt):
                words.append(word)
                times_s.append(time.perf_counter())
            answer = inferlab.Choice(" ".join(words), chunk_times_s=times_s)
            return inferlab.Record(
                sent_s, time.perf_counter(), [answer], prompt_tokens=len(words), output_tokens=len(words)
            )

        yield send


@dataclass(frozen=True)
class Slowest:
    """Mean latency of the slowest requests."""

    count: int = 3

    def measure(self, run: inferlab.Run) -> dict[str, float]:
        latencies_s = sorted(record.finished_s - record.sent_s for record in run.window.completed)
        return {"slowest_ms": 1000 * statistics.fmean(latencies_s[-self.count :])}


@inferlab.hookimpl
def inferlab_datasets() -> dict[str, type]:
    return {"counting": Counting}


@inferlab.hookimpl
def inferlab_engines() -> dict[str, type]:
    return {"parrot": Parrot}


@inferlab.hookimpl
def inferlab_clients() -> dict[str, type]:
    return {"call": Call}


@inferlab.hookimpl
def inferlab_metrics() -> dict[str, type]:
    return {"slowest": Slowest}
