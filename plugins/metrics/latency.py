"""How long requests took."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from inferlab import ConfigError, Record, Run


@dataclass(frozen=True)
class Latency:
    """The mean, median, spread and percentiles of ttft, itl, tpot, e2el and waiting."""

    headline: ClassVar[tuple[str, ...]] = ("mean_e2el_ms", "mean_ttft_ms", "mean_tpot_ms")

    percentiles: list[float] = field(default_factory=lambda: [90, 99])

    def __post_init__(self) -> None:
        if not all(0 <= percent <= 100 for percent in self.percentiles):
            raise ConfigError(f"metric.latency.percentiles must be from 0 to 100, not {self.percentiles}")

    def measure(self, run: Run) -> dict[str, float]:
        records = run.completed
        seconds = {
            "e2el": [e2el_s(record) for record in records],
            "ttft": [ttft for record in records if (ttft := ttft_s(record)) is not None],
            "tpot": [tpot for record in records for tpot in tpots_s(record)],
            "itl": [gap for r in records for c in r.choices for gap in np.diff(c.chunk_times_s).tolist()],
            "wait": [wait_s(record) for record in records],
        }
        numbers: dict[str, float] = {}
        for name, samples in seconds.items():
            if samples:
                ms = np.array(samples) * 1000
                figures = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
                figures |= {f"p{percent:g}": np.percentile(ms, percent) for percent in self.percentiles}
                numbers |= {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
        return numbers


def wait_s(record: Record) -> float:
    return max(0.0, record.sent_s - record.scheduled_s)


def ttft_s(record: Record) -> float | None:
    first = record.first_token_s
    return None if first is None else first - record.sent_s


def e2el_s(record: Record) -> float:
    last_tokens_s = (choice.chunk_times_s[-1] for choice in record.choices if choice.chunk_times_s)
    return max(last_tokens_s, default=record.finished_s) - record.sent_s


def tpots_s(record: Record) -> Iterator[float]:
    """The time per output token of each streamed choice that has more than one."""
    chunks = sum(len(choice.chunk_times_s) for choice in record.choices)
    all_full = all(choice.finish_reason == "length" for choice in record.choices)
    for choice in record.choices:
        if times_s := choice.chunk_times_s:
            # Usage counts all choices together. Unless ids tell, share it out as well as can be known.
            share = 1 / len(record.choices) if all_full else len(times_s) / chunks
            tokens = len(choice.token_ids) or round((record.output_tokens or 0) * share)
            if tokens > 1:
                yield (times_s[-1] - times_s[0]) / (tokens - 1)
