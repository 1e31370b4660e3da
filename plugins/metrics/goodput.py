"""How much work was done in time."""

import math
from dataclasses import dataclass
from typing import ClassVar

from pydantic import PositiveFloat

from inferlab import ConfigError, MetricSpec, Record, Run
from inferlab.plugins.metrics.latency import e2el_s, lacks_tpot, tpots_s, ttft_s, wait_s


@dataclass(frozen=True)
class Goodput:
    """The requests that met every limit, their wait for a slot included."""

    headline: ClassVar[tuple[str, ...]] = ("request_goodput", "goodput_share")
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("request_goodput", "requests/s", title="goodput"),
        MetricSpec("goodput_share", title="share of requests in time"),
    )

    ttft_ms: PositiveFloat | None = None
    """The longest time to first token that a request may take, with its wait to be sent. Null sets none."""
    tpot_ms: PositiveFloat | None = None
    """The longest time per output token that a request may take. Null sets no such limit."""
    e2el_ms: PositiveFloat | None = None
    """The longest end-to-end latency that a request may take, with its wait to be sent. Null sets none."""

    def __post_init__(self) -> None:
        if not (self.ttft_ms or self.tpot_ms or self.e2el_ms):
            raise ConfigError("metric=goodput needs a limit: set metric.goodput.ttft_ms, tpot_ms or e2el_ms")

    def measure(self, run: Run) -> dict[str, float]:
        if self.tpot_ms and any(map(lacks_tpot, run.completed)):
            run.note("goodput is left out, as the tokens of some answers could not be counted for their tpot")
            return {}
        if (self.ttft_ms or self.tpot_ms) and any(ttft_s(record) is None for record in run.completed):
            if run.options.streamed and any(_was_buffered(record) for record in run.completed):
                run.note("goodput is left out, as the ttft and tpot of some streams are not known")
                return {}
            run.note(
                "for answers that were not streamed, goodput held e2el to the ttft limit and had no tpot"
            )
        window = run.window
        good = sum(map(self._in_time, window.completed))
        return {"request_goodput": good / window.duration_s, "goodput_share": good / len(window.records)}

    def _in_time(self, record: Record) -> bool:
        taken_s = [
            (wait_s(record) + (ttft_s(record) or e2el_s(record)), self.ttft_ms),
            (max(tpots_s(record), default=0.0), self.tpot_ms),
            (wait_s(record) + e2el_s(record), self.e2el_ms),
        ]
        return all(seconds * 1000 <= (limit_ms or math.inf) for seconds, limit_ms in taken_s)


def _was_buffered(record: Record) -> bool:
    return record.first_token_s is None and any(choice.text for choice in record.choices)
