"""What a verdict says, and how much each kind of finding weighs. docs/verdict.md explains the codes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Severity = Literal["invalid", "warning", "note"]

REPLICA_LOST, NOT_SCORED = "replica_lost", "not_scored"
SIGNATURE = "signature"  # of a note that says how a corpus was scored
# The framework's own codes. With these, the metrics are not those of the load that was asked for.
INVALID = (
    *("errors", "prompt_drift", "short_output", "ignored_setting", "outside_catalog"),
    *("client_lag", "cache_contamination", "cut_answers", REPLICA_LOST),
)
# With these, the metrics that remain are true, but would mislead someone who saw them alone.
WARNINGS = (
    *("some_errors", "usage_mismatch", "buffered", "no_token", "queue_grew", "slot_wait", "unsteady"),
    *("load_not_reached", "too_short", "outgrown", "endless_answers", "busy_machine", "metric_failed"),
    NOT_SCORED,
)


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    # Whether it makes the point invalid, stands beside its verdict as a warning, or is only a note.
    # `auto` goes by the lists above, and makes a note of any other code.
    severity: Severity | Literal["auto"] = field(default="auto", repr=False)

    def __post_init__(self) -> None:
        if self.severity == "auto":
            severity = "invalid" if self.code in INVALID else "warning" if self.code in WARNINGS else "note"
            object.__setattr__(self, "severity", severity)
        elif self.severity not in get_args(Severity):
            raise ValueError(f"{self.code}: severity must be invalid, warning or note, not {self.severity!r}")

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class Verdict:
    valid: bool
    reasons: list[Finding]  # why it is invalid
    notes: list[Finding]  # warnings are among them

    @property
    def findings(self) -> list[Finding]:
        return [*self.reasons, *self.notes]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Verdict":
        distinct = list(dict.fromkeys(findings))
        reasons = [finding for finding in distinct if finding.severity == "invalid"]
        return cls(not reasons, reasons, [finding for finding in distinct if finding not in reasons])
