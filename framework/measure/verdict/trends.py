"""Statistics that tell a change during a load from chance. Ranks and medians hold for short runs too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from inferlab.contracts.records import Record

Floats = NDArray[np.float64]

FEWEST_REQUESTS = 8
SURE_SIGMAS = 2.7  # six requests that were all slower than five others just reach it
SERVICE_VARIANCE = 0.15  # allowed for in the time that a request takes, as a share of its mean squared


@dataclass(frozen=True)
class QueueGrowth:
    """How a queue grew. A growth of 1 is what chance gives a server that just keeps up."""

    backlog: float  # by the requests that were due and not yet answered, in the load's second half
    delay: float  # by how much longer later requests took; 0 unless they surely did
    offered_per_s: float
    served_per_s: float
    early_s: float  # the median latency of the first quarter of the requests, and of a late one
    late_s: float

    @property
    def size(self) -> float:
        """Either alone misleads: latency rises while a batch fills, the backlog until the first answer."""
        return min(self.backlog, self.delay)


@dataclass(frozen=True)
class Step:
    """The place where a series changes most clearly, and its medians before and from there."""

    place: int
    before: float
    after: float
    sigmas: float

    @property
    def factor(self) -> float:
        return max(self.before, self.after) / max(min(self.before, self.after), 1e-9)


def queue_growth(completed: Sequence[Record]) -> QueueGrowth | None:
    """None if first turns are too few to tell, or were all due at once."""
    firsts = sorted((r for r in completed if not r.request.turn), key=lambda record: record.scheduled_s)
    due, first, finished, tokens = columns(
        firsts, "scheduled_s", "first_token_s", "finished_s", "output_tokens"
    )
    count = len(due)
    if count < FEWEST_REQUESTS or due[0] == due[-1]:
        return None
    gaps, latencies = np.diff(due), finished - due
    offered, served = 1 / gaps.mean(), (count - 1) / max(np.ptp(finished), 1e-9)
    by_chance = math.sqrt(count * (min(gaps.var() / gaps.mean() ** 2, 4) + SERVICE_VARIANCE))

    backlog = np.arange(count) - np.searchsorted(np.sort(finished), due)
    _, second, _, last = (quarter.mean() for quarter in np.array_split(backlog, 4))
    # A server that batches gets faster again once nothing more arrives, so the third quarter may be slowest.
    early, _, *later = (float(np.median(quarter)) for quarter in np.array_split(latencies, 4))
    # Where lengths vary, a queue shows sooner in the first token, and a full batch in the time for each.
    slowed = any(map(_rises, (latencies, first - due, latencies / np.maximum(tokens, 1))))
    return QueueGrowth(
        backlog=(last - second) / 0.5 / by_chance,  # the quarters lie 1/2 of the load apart, and 3/4
        delay=(max(later) - early) * offered / 0.75 / by_chance if slowed else 0.0,
        offered_per_s=offered,
        served_per_s=min(served, offered),
        early_s=early,
        late_s=max(later),
    )


def clearest_step(values: Floats, shortest: int) -> Step | None:
    """By the Mann-Whitney statistic of every split into two parts of at least `shortest`."""
    count = len(values)
    places = np.arange(shortest, count - shortest + 1)
    if not len(places):
        return None
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - count) / 2
    sigmas = np.abs(ranks.cumsum()[places - 1]) / np.sqrt(places * (count - places) * (count + 1) / 12)
    place = int(places[sigmas.argmax()])
    return Step(place, float(np.median(values[:place])), float(np.median(values[place:])), sigmas.max())


def columns(records: Sequence[Record], *names: str) -> list[Floats]:
    """Those fields of the records, with NaN for None."""
    return [np.array([getattr(record, name) for record in records], float) for name in names]


def _rises(values: Floats) -> bool:
    step = clearest_step(values[np.isfinite(values)], len(values) // 4)
    return step is not None and step.after > step.before and step.sigmas >= SURE_SIGMAS
