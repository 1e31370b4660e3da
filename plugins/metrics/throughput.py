"""How much work was done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from inferlab import Request, Run


@dataclass(frozen=True)
class Throughput:
    """Requests and tokens, in all and per second."""

    headline: ClassVar[tuple[str, ...]] = ("output_throughput", "item_throughput", "request_throughput")

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        counts = ["completed", "failed", "error_share", "retries", "duration", "reasoning_tokens"]
        totals = ["total_input_tokens", "total_output_tokens", "total_items"]
        return [*counts, *totals, *self.headline, "total_token_throughput"]

    def measure(self, run: Run) -> dict[str, float]:
        completed, duration_s = run.completed, run.duration_s
        numbers = {
            "completed": len(completed),
            "failed": len(run.records) - len(completed),
            "error_share": 1 - len(completed) / len(run.records),
            "retries": sum(record.retries for record in run.records),
            "duration": duration_s,
            "request_throughput": len(completed) / duration_s,
        }
        if reasoning := [r.reasoning_tokens for r in completed if r.reasoning_tokens is not None]:
            numbers["reasoning_tokens"] = sum(reasoning)
        totals = {
            "input": _total([record.prompt_tokens for record in completed]),
            "output": _total([record.output_tokens for record in completed]),
        }
        numbers |= {f"total_{side}_tokens": total for side, total in totals.items() if total is not None}
        if totals["output"] is not None:
            numbers["output_throughput"] = totals["output"] / duration_s
        if (items := _total([record.items for record in completed])) is not None:
            numbers |= {"total_items": items, "item_throughput": items / duration_s}
            del totals["output"]  # nothing is generated
        if (both := _total(list(totals.values()))) is not None:
            numbers["total_token_throughput"] = both / duration_s
        return numbers


def _total(counts: list[int | None]) -> int | None:
    """None if any is unknown."""
    return None if None in counts else sum(filter(None, counts))
