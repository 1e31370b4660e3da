"""How much work was done."""

from dataclasses import dataclass
from typing import ClassVar

from inferlab import Run


@dataclass(frozen=True)
class Throughput:
    """Requests and tokens, in all and per second."""

    headline: ClassVar[tuple[str, ...]] = ("output_throughput", "request_throughput")

    def measure(self, run: Run) -> dict[str, float]:
        completed, duration_s = run.completed, run.duration_s
        numbers = {
            "completed": len(completed),
            "failed": len(run.records) - len(completed),
            "duration": duration_s,
            "request_throughput": len(completed) / duration_s,
        }
        if any(None in (record.prompt_tokens, record.output_tokens) for record in completed):
            return numbers
        input_tokens = sum(record.prompt_tokens or 0 for record in completed)
        output_tokens = sum(record.output_tokens or 0 for record in completed)
        return numbers | {
            "total_input_tokens": input_tokens,
            "total_output_tokens": output_tokens,
            "output_throughput": output_tokens / duration_s,
            "total_token_throughput": (input_tokens + output_tokens) / duration_s,
        }
