"""What a verdict says, and how much each kind of finding weighs. docs/verdict.md explains the codes."""

from collections.abc import Iterable
from dataclasses import dataclass

# The figures are not those of the load that was asked for.
INVALID = (
    *("errors", "prompt_drift", "short_output", "ignored_setting", "outside_catalog"),
    *("client_lag", "cache_contamination", "cut_answers"),
)
# The figures that remain are true, but would mislead someone who saw them alone.
WARNINGS = (
    *("some_errors", "usage_mismatch", "buffered", "no_token", "queue_grew", "slot_wait", "unsteady"),
    *("load_not_reached", "too_short", "outgrown", "endless_answers", "busy_machine", "metric_failed"),
)


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True)
class Verdict:
    valid: bool
    reasons: list[Finding]  # why it is invalid
    notes: list[Finding]  # warnings are among them

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Verdict":
        distinct = list(dict.fromkeys(findings))
        reasons = [finding for finding in distinct if finding.code in INVALID]
        return cls(not reasons, reasons, [finding for finding in distinct if finding.code not in INVALID])
