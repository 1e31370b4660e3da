"""How much work was done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from inferlab import Record, Request, Run

TOTALS = {
    "prompt_tokens": "total_input_tokens",
    "output_tokens": "total_output_tokens",
    "items": "total_items",
}


@dataclass(frozen=True)
class Throughput:
    """Requests and tokens, in all and per second."""

    headline: ClassVar[tuple[str, ...]] = ("output_throughput", "item_throughput", "request_throughput")

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        counts = ["completed", "failed", "error_share", "retries", "duration", "reasoning_tokens"]
        return [*counts, "window_requests", *TOTALS.values(), *self.headline, "total_token_throughput"]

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
        for count, name in TOTALS.items():
            if (total := _total(completed, count)) is not None:
                numbers[name] = total
        prompt, output, items = (_total(window.completed, count) for count in TOTALS)
        generated = output if items is None else 0
        both = None if prompt is None or generated is None else prompt + generated
        amounts = {"output_throughput": output, "item_throughput": items, "total_token_throughput": both}
        return numbers | {
            name: each / window.duration_s for name, each in amounts.items() if each is not None
        }


def _total(records: Sequence[Record], count: str) -> int | None:
    """None if any is unknown."""
    counts = [getattr(record, count) for record in records]
    return None if None in counts else sum(counts)
