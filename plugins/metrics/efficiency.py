"""How close an engine came to what this machine's hardware allows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import ClassVar, Literal
from urllib.parse import urlsplit

from inferlab import Handle, MetricSpec, Record, Run
from inferlab.engine import Limits, SetupError, measure_limits
from inferlab.plugins.metrics.counters import growth


@dataclass(frozen=True)
class Watched:
    limits: Limits | str  # or why there are none
    counters: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Efficiency:
    """The roofline that this machine's peak rates set for the load, and the share of it that was reached."""

    headline: ClassVar[tuple[str, ...]] = ("efficiency",)
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("efficiency", MetricSpec.SHARE, title="share of the hardware's limit"),
        MetricSpec("floor_s", title="time at the roofline"),
        MetricSpec("peak_gflop_per_s", "GFLOP/s", title="peak rate of arithmetic"),
        MetricSpec("peak_read_gb_per_s", "GB/s", title="peak rate of reading"),
    )

    model: str | None = None
    """The model's hub name or folder, for a server that has another name for it. Null takes the engine's."""
    device: str = "auto"
    """The device of a server that does not report its own: `cpu` or `cuda:N`. `auto` takes any GPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number type of a server that does not report its own. `auto` takes the built-in engine's choice."""

    @contextmanager
    def watch(self, handle: Handle) -> Iterator[Watched]:
        """Peaks are measured before the load, while the engine is idle."""
        if handle.simulation:
            yield Watched("a simulation runs on no hardware")
            return
        if len(handle.servers) > 1:
            yield Watched("the roofline is that of one replica, so measure one")
            return
        if (
            handle.url
            and not handle.pid
            and urlsplit(handle.url).hostname not in ("127.0.0.1", "localhost", "::1")
        ):
            yield Watched("the engine is not on this machine")
            return
        device, dtype = handle.facts.get("device", self.device), handle.facts.get("dtype", self.dtype)
        quantization = handle.facts.get("quantization", "none")
        cache_dtype = "float16" if handle.facts.get("cache_dtype") == "float16" else "auto"
        limits = _limits(self.model or handle.model, device, dtype, quantization, cache_dtype)
        with growth(handle) as counters:
            yield Watched(limits, counters)

    def measure(self, run: Run) -> dict[str, float]:
        limits, records, rows = run.watched.limits, run.completed, None
        if any(None in (record.prompt_tokens, record.output_tokens) for record in records):
            limits = "the engine did not count its tokens"
        elif run.options.has_catalog or run.options.choices < run.options.beam_width:
            rows = run.watched.counters.get("decode_rows")  # the answers do not show how many beams ran
            limits = "the engine does not count the beams that it runs" if rows is None else limits
        if isinstance(limits, str):
            run.note(f"efficiency was not measured: {limits}")
            return {}
        busy_s, most_at_once = _in_flight(records)
        roofline = roofline_s(records, most_at_once, limits, rows)
        if roofline > busy_s:
            run.note("efficiency is over 1, so the machine was slower when its peaks were measured")
        return {
            "efficiency": roofline / busy_s,
            "floor_s": roofline,
            "peak_gflop_per_s": limits.operations_per_s / 1e9,
            "peak_read_gb_per_s": limits.bytes_per_s / 1e9,
        }


def roofline_s(
    records: Sequence[Record], most_at_once: int, limits: Limits, decode_rows: float | None = None
) -> float:
    """The work's arithmetic at the peak matrix rate, or its memory traffic if that takes longer.

    `decode_rows` is what ran after the prompts' own passes. If it is not given, each answer ran in each step.
    """
    weights = limits.layer_weights + limits.head_weights
    operations = attention_operations = tokens_read = states_read = 0.0
    steps = []
    for record in records:
        prompt, cached = record.prompt_tokens or 0, record.cached_tokens or 0
        width = max(len(record.choices), 1)
        steps.append(max((record.output_tokens or 0) / width, 1))
        later = steps[-1] - 1  # the prompt's own pass gives the first token
        rows = width * later if decode_rows is None else decode_rows / len(records)
        operations += 2 * weights * rows
        attention_operations += 4 * limits.attention_width * rows * (prompt + steps[-1] / 2)
        if limits.encoder_weights:  # each token of a source meets all others, and the decoder reads one more
            operations += 2 * limits.encoder_weights * (prompt - cached) + 2 * weights
            attention_operations += 4 * limits.encoder_attention_width * prompt * (prompt - cached)
        else:
            operations += 2 * limits.layer_weights * (prompt - cached)
            attention_operations += 2 * limits.attention_width * (prompt**2 - cached**2)
        # Each token's key and query meet the recurrent state. A prompt's tokens also update it.
        attention_operations += limits.state_floats * (6 * (prompt - cached) + 4 * rows)
        # At best, a request's answers share all but their newest tokens.
        states_read += later
        tokens_read += later * (prompt + steps[-1] / 2)
    passes = max(*steps, sum(steps) / most_at_once)
    encoder_passes = sum(not record.cached_tokens for record in records) / most_at_once
    weights_read = passes * weights + encoder_passes * limits.encoder_weights
    traffic = weights_read * limits.weight_bytes + tokens_read * limits.token_bytes
    traffic += states_read * limits.state_floats * 4  # it is always float32
    attention_s = attention_operations / limits.attention_operations_per_s
    return max(operations / limits.operations_per_s + attention_s, traffic / limits.bytes_per_s)


def _in_flight(records: Sequence[Record]) -> tuple[float, int]:
    """For how long any request was in flight, and the most that were at once."""
    changes = sorted([(r.sent_s, 1) for r in records] + [(r.finished_s, -1) for r in records])
    counts = list(accumulate(change for _, change in changes))
    gaps = [end - start for (start, _), (end, _) in pairwise(changes)]
    return sum(gap for gap, count in zip(gaps, counts, strict=False) if count), max(counts)


@cache  # one yardstick for all of a sweep's points
def _limits(model: str, *settings: str) -> Limits | str:
    """The limits, or why there are none."""
    try:
        return measure_limits(model, *settings)
    except SetupError as error:
        return str(error)
