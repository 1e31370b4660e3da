"""The server over time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from pydantic import PositiveFloat

from inferlab import Finding, Handle, MetricSpec, Run, Series
from inferlab.plugins.metrics.scraping import Scraper, can_be_sampled, scraping
from inferlab.plugins.metrics.slowness import History, why_slow


@dataclass(frozen=True)
class Gauges:
    """The server's queue, KV cache and preemptions over time. It joins any load of a server that has them."""

    samples: ClassVar[bool] = True

    every_s: PositiveFloat | None = 0.1
    """The shortest mean time between two readings of a server. Null takes none."""

    def suits_engine(self, handle: Handle) -> bool:
        return any(map(can_be_sampled, handle.servers))

    def expected_names(self, requests: object) -> list[str]:
        return []

    def watch(self, handle: Handle) -> AbstractContextManager[Sequence[Scraper]]:
        return scraping(handle, self.every_s) if self.every_s else nullcontext(())

    def measure(self, run: Run) -> dict[str, float]:
        if not self.suits_engine(run.handle):
            run.note("the server shows no running or waiting requests at /metrics, so nothing was sampled")
        for number, scraper in enumerate(run.watched):
            if 0 < len(scraper.readings) < scraper.failures:
                who = f"replica {number}" if run.handle.replicas else "the server"
                run.note(
                    f"{who} left most readings of /metrics unanswered, so its lines in the report have gaps"
                )
        return {}

    def series(self, run: Run) -> Iterator[Series]:
        for history in _histories(run):
            for title, unit, values in (
                ("running requests", "", history.running),
                ("waiting requests", "", history.waiting),
                ("KV cache use", MetricSpec.SHARE, history.kv_cache_use),
                ("preemptions so far", "", history.preemptions),
            ):
                yield Series(title, history.times_s.tolist(), values.tolist(), unit, history.replica)

    def check_run(self, run: Run, values: Mapping[str, float]) -> Iterator[Finding]:
        if sentence := why_slow(_histories(run), run):
            yield Finding("slow", sentence, "note")


def _histories(run: Run) -> list[History]:
    return [
        History.of(scraper.readings, run.start_s, number if run.handle.replicas else None)
        for number, scraper in enumerate(run.watched)
        if scraper.readings
    ]
