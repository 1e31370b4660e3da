"""A metric with its own unit, direction and verdict check."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import inferlab


@dataclass(frozen=True)
class Stalls:
    """How often a stream paused for so long that a reader would notice."""

    metric_specs: ClassVar = [
        inferlab.MetricSpec("stalls", unit="per answer", better="lower", title="number of stalls")
    ]

    pause_ms: float = 200.0
    """A gap between two chunks counts as a stall if it is longer than this."""
    most: float = 2.0
    """With more stalls than this in the mean answer, the point is invalid."""

    def measure(self, run: inferlab.Run) -> dict[str, float]:
        streams = [choice.chunk_times_s for record in run.window.completed for choice in record.choices]
        gaps_ms = [1000 * (later - earlier) for times_s in streams for earlier, later in pairwise(times_s)]
        return {"stalls": sum(gap_ms > self.pause_ms for gap_ms in gaps_ms) / len(streams)}

    def check_run(self, run: inferlab.Run, values: Mapping[str, float]) -> Iterator[inferlab.Finding]:
        if stalls := values["stalls"]:
            severity = "invalid" if stalls > self.most else "warning"
            yield inferlab.Finding("stalled", f"the mean answer stalled {stalls:.2g} times", severity)


@inferlab.hookimpl
def inferlab_metrics() -> dict[str, type]:
    return {"stalls": Stalls}
