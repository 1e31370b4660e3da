"""Runs every check."""

from collections.abc import Iterable

from inferlab.contracts.findings import Finding, Verdict
from inferlab.measure.verdict import answers, cache, traffic
from inferlab.measure.verdict.evidence import Evidence

CHECKS = (
    answers.prompt_drift,
    answers.short_output,
    answers.ignored_setting,
    traffic.client_lag,
    cache.contamination,
    traffic.not_reached,
    traffic.slot_wait,
    traffic.change_over_time,
    traffic.busy_machine,
    traffic.few_samples,
)


def judge(evidence: Evidence, found_so_far: Iterable[Finding]) -> Verdict:
    checks = (answers.errors, *CHECKS) if evidence.completed else (answers.errors,)
    return Verdict.of([*(finding for check in checks for finding in check(evidence)), *found_so_far])
