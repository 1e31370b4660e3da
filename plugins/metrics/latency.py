"""How long requests took."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from inferlab import Choice, MetricSpec, Record, Request, Run

STREAM = "a stream, which beams and request.stream=false do not give. The metrics of e2el need none"
# The title of each distribution, and what it needs.
TIMES = {
    "e2el_ms": ("latency", ""),
    "ttft_ms": ("time to first token", STREAM),
    "ttfo_ms": ("time to first answer token", STREAM),
    "tpot_ms": ("time per output token", STREAM),
    "itl_ms": ("time between chunks", STREAM),
    "wait_ms": ("wait before sending", ""),
}
CHUNK_SIZE = MetricSpec("tokens_per_chunk", "tokens", "neither", "mean size of a chunk", needs=STREAM)
NOTABLE_CHUNK_SIZE = 1.1
SAME_STEP_S = 0.00025  # chunks that follow each other sooner were made together


@dataclass(frozen=True)
class Latency:
    """The mean, median, spread and percentiles of ttft, ttfo, itl, tpot, e2el and waiting; chunk sizes."""

    headline: ClassVar[tuple[str, ...]] = ("mean_e2el_ms", "mean_ttft_ms", "mean_tpot_ms")

    percentiles: list[Annotated[float, Field(ge=0, le=100)]] = field(default_factory=lambda: [90, 99])
    """The percentiles to give of each time. One that a limit, a column or the pick names is added."""

    @property
    def metric_specs(self) -> list[MetricSpec]:
        statistics = ["mean", "median", "std", *(f"p{percent:g}" for percent in self.percentiles)]
        times = [
            MetricSpec(
                f"{statistic}_{time}",
                title=f"{'spread of' if statistic == 'std' else statistic} {title}",
                needs=needs,
                number_in="percentiles" if statistic.startswith("p") else "",
                shown_with=("slot_wait",) if (statistic, time) == ("mean", "wait_ms") else (),
            )
            for time, (title, needs) in TIMES.items()
            for statistic in statistics
        ]
        return [*times, CHUNK_SIZE]

    def headline_for(self, run: Run) -> Sequence[str]:
        is_notable = (tokens_per_chunk(run.window.completed) or 1) >= NOTABLE_CHUNK_SIZE
        return [*self.headline, CHUNK_SIZE.name] if is_notable else self.headline

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        is_streamed = not requests or requests[0].options.streamed
        return [spec.name for spec in self.metric_specs if is_streamed or spec.needs != STREAM]

    def measure(self, run: Run) -> dict[str, float]:
        numbers: dict[str, float] = {}
        for name, ms in self.distributions(run).items():
            statistics = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
            statistics |= {f"p{percent:g}": np.percentile(ms, percent) for percent in self.percentiles}
            numbers |= {f"{statistic}_{name}": float(value) for statistic, value in statistics.items()}
        if size := tokens_per_chunk(run.window.completed):
            numbers[CHUNK_SIZE.name] = size
        records = run.completed
        if unanswered := sum(ttft_s(record) is not None and ttfo_s(record) is None for record in records):
            run.note(
                f"{unanswered} of {len(records)} requests ended while reasoning, and have no ttfo. "
                "Raise dataset.output_len"
            )
        return numbers

    def distributions(self, run: Run) -> dict[str, NDArray[np.float64]]:
        records = sorted(run.window.completed, key=lambda record: record.sent_s)
        gaps_s = [np.diff(choice.chunk_times_s) for record in records for choice in record.choices]
        seconds: dict[str, Sequence[float] | NDArray[np.float64]] = {
            "e2el": [e2el_s(record) for record in records],
            "ttft": [ttft for record in records if (ttft := ttft_s(record)) is not None],
            "ttfo": [ttfo for record in records if (ttfo := ttfo_s(record)) is not None],
            "tpot": [tpot for record in records for tpot in tpots_s(record)],
            "itl": np.concatenate([[], *gaps_s]),
            "wait": [wait_s(record) for record in records],
        }
        if any(map(lacks_tpot, records)):  # those that could be counted are the full ones, and no fair sample
            seconds["tpot"] = []
        return {f"{name}_ms": 1000 * np.array(samples) for name, samples in seconds.items() if len(samples)}


def wait_s(record: Record) -> float:
    return max(0.0, record.sent_s - record.scheduled_s)


def ttft_s(record: Record) -> float | None:
    first = record.first_token_s
    return None if first is None else first - record.sent_s


def ttfo_s(record: Record) -> float | None:
    """The time to the first token of the answer proper, after any reasoning."""
    firsts_s = (time_s for c in record.choices for time_s in c.chunk_times_s[c.reasoning_chunks :][:1])
    return min((first_s - record.sent_s for first_s in firsts_s), default=None)


def e2el_s(record: Record) -> float:
    last_tokens_s = (choice.chunk_times_s[-1] for choice in record.choices if choice.chunk_times_s)
    return max(last_tokens_s, default=record.finished_s) - record.sent_s


def lacks_tpot(record: Record) -> bool:
    """Whether its tokens were streamed, and could not be counted."""
    return record.shown_tokens is None and any(len(choice.chunk_times_s) > 1 for choice in record.choices)


def tpots_s(record: Record) -> Iterator[float]:
    """The time per token, of each choice that came in more than one step. The first step's are not timed."""
    for choice, times_s, tokens in _streams(record):
        first = 1 + len(list(takewhile(lambda pair: pair[1] - pair[0] < SAME_STEP_S, pairwise(times_s))))
        if (
            first < len(times_s)
            and (later := tokens - _opening_tokens(choice, first, len(times_s), tokens)) > 0
        ):
            yield (times_s[-1] - times_s[first - 1]) / later


def tokens_per_chunk(records: Sequence[Record]) -> float | None:
    """None if the tokens of some stream could not be counted."""
    streams = [stream for record in records for stream in _streams(record)]
    # A stream that came in one piece has lost the times of its chunks, and not their number.
    chunks = sum(len(times_s) if len(times_s) > 1 else len(c.chunk_ends) or 1 for c, times_s, _ in streams)
    counts = [tokens for _, _, tokens in streams]
    return sum(counts) / chunks if counts and all(counts) else None


def _streams(record: Record) -> Iterator[tuple[Choice, Sequence[float], int]]:
    """Each choice that was streamed, with the times of its chunks and the number of tokens in them."""
    # Where the reasoning was hidden, a summary of it may still have come.
    hidden = record.hidden_tokens
    streams = [choice.chunk_times_s[choice.reasoning_chunks if hidden else 0 :] for choice in record.choices]
    all_full = all(choice.finish_reason == "length" for choice in record.choices)
    shown, chunks = record.shown_tokens or 0, sum(map(len, streams))
    for choice, times_s in zip(record.choices, streams, strict=True):
        if times_s:
            # Usage counts all choices together. Unless ids tell, share it out as well as can be known.
            share = 1 / len(record.choices) if all_full else len(times_s) / chunks
            tokens = len(choice.token_ids) or round(shown * share)
            # An EOS token that is counted and not sent came after the last chunk.
            tokens -= choice.finish_reason == "stop" and tokens == len(times_s) + 1
            yield choice, times_s, tokens


def _opening_tokens(choice: Choice, opening: int, chunks: int, tokens: int) -> int:
    """How many tokens the first `opening` of its last `chunks` held, as far as their text shows."""
    ends = choice.chunk_ends[-chunks:]
    if tokens <= chunks or not (ends and choice.text):
        return opening
    said, words = choice.text[: ends[opening - 1]], len(choice.text.split())
    if words > 1 and len(said.split()) <= opening:
        return opening
    share = len(said.split()) / words if words > 1 else len(said) / len(choice.text)
    with_text = tokens * len(set(ends) - {0}) / chunks  # a special token has none
    return min(max(opening, round(share * with_text)), tokens - (chunks - opening))
