"""How much work was done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from inferlab import MetricSpec, Record, Run

TOTALS = ("total_input_tokens", "total_output_tokens", "total_items")


@dataclass(frozen=True)
class Throughput:
    """Requests and tokens, in all and per second."""

    headline: ClassVar[tuple[str, ...]] = ("output_throughput", "item_throughput", "request_throughput")
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("request_throughput", "requests/s", title="throughput"),
        MetricSpec("output_throughput", "tokens/s", per_request="request_throughput"),
        MetricSpec("total_token_throughput", "tokens/s", title="input and output throughput"),
        MetricSpec("item_throughput", "items/s"),
        MetricSpec("duration", "s", "lower"),
        MetricSpec("failed", better="lower"),
        MetricSpec("retries", better="lower", shown_with=("retried",)),
        MetricSpec(
            "error_share",
            better="lower",
            title="share of requests that failed",
            shown_with=("errors", "some_errors"),
        ),
        *map(MetricSpec, ("completed", "window_requests", "reasoning_tokens", *TOTALS)),
    )

    def measure(self, run: Run) -> dict[str, float]:
        completed, window = run.completed, run.window
        numbers = {
            "completed": len(completed),
            "failed": len(run.records) - len(completed),
            "error_share": 1 - len(completed) / len(run.records),
            "retries": sum(record.retries for record in run.records),
            "duration": run.duration_s,
            "window_requests": len(window.records),
            "request_throughput": len(window.completed) / window.duration_s,
        }
        if reasoning := [r.reasoning_tokens for r in completed if r.reasoning_tokens is not None]:
            numbers["reasoning_tokens"] = sum(reasoning)
        numbers |= {name: n for name, n in zip(TOTALS, _totals(completed), strict=True) if n is not None}
        prompt, output, items = _totals(window.completed)
        generated = output if items is None else 0
        both = None if prompt is None or generated is None else prompt + generated
        amounts = {"output_throughput": output, "item_throughput": items, "total_token_throughput": both}
        return numbers | {name: n / window.duration_s for name, n in amounts.items() if n is not None}


def _totals(records: Sequence[Record]) -> list[int | None]:
    """Of input tokens, output tokens and items. None where any request's is unknown."""
    counts = (
        [record.prompt_tokens for record in records],
        [record.output_tokens for record in records],
        # A reranker scores every document, also where it is asked to return only the best.
        [record.items and max(record.items, len(record.request.parts)) for record in records],
    )
    return [None if None in each else sum(filter(None, each)) for each in counts]
