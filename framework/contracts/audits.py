"""For a metric that scores answers only once the engines have stopped, as it needs the machine itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from inferlab.contracts.engines import Handle
from inferlab.contracts.findings import Finding


@dataclass(frozen=True)
class Target:
    """What a load is sent to."""

    model: str  # as the user named it, or else as the server does. Empty until a running server has named it
    tokenizer: str | None = None  # if the user named one
    handle: Handle | None = None  # None before the engine has started


@dataclass(frozen=True)
class Listing:
    """A few rows of evidence, which the report shows as a table. They must not quote a prompt."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Audit:
    """What a metric found in the answers of one measurement."""

    metrics: Mapping[str, float]
    # The metrics that are means over requests, by a record's index, and what each request weighs in them.
    scores: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    weights: Mapping[int, float] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    listings: Sequence[Listing] = ()


# Takes the share that is done, and words for it. At 0 they are printed.
Progress = Callable[[float, str], None]
Auditor = Callable[[bytes, Progress], Audit]  # takes what the metric's `keep` gave
