"""Runs every check."""

from collections.abc import Callable, Iterable

from inferlab.contracts.findings import Finding, Verdict
from inferlab.contracts.specs import DatasetSpec
from inferlab.measure.answer_room import cut_answers
from inferlab.measure.verdict import answers, cache, traffic
from inferlab.measure.verdict.evidence import Evidence

OF_GENERATION = (
    answers.prompt_drift,
    answers.short_output,
    answers.ignored_setting,
    answers.outside_catalog,
    answers.outgrown,
    answers.unanswered_calls,
    answers.unanswered_turns,
    cache.cache_miss,
)
OF_ANY_KIND = (
    traffic.client_lag,
    cache.contamination,
    traffic.not_reached,
    traffic.too_short,
    traffic.still_settling,
    traffic.slot_wait,
    traffic.change_over_time,
    traffic.busy_machine,
    traffic.few_samples,
)
# A simulation does what it is asked, so these could only mistake it for a server that does not.
OF_REAL_SERVERS = (answers.prompt_drift, answers.ignored_setting, cache.contamination)


def judge(evidence: Evidence, dataset: DatasetSpec) -> Verdict:
    findings = list(answers.errors(evidence))
    simulation = evidence.run.handle.simulation
    skipped = OF_REAL_SERVERS if simulation else ()

    def found_by(checks: Iterable[Callable[[Evidence], Iterable[Finding]]]) -> list[Finding]:
        return [finding for check in checks if check not in skipped for finding in check(evidence)]

    if evidence.completed:
        findings += simulation.check_run(evidence.run) if simulation else ()
        if not (client := evidence.workload.preparer.client).generates:
            findings += client.check(evidence.run) if client.check else ()
        else:
            findings += found_by(OF_GENERATION)
            findings += cut_answers(evidence.run)
            findings += dataset.check_run(evidence.run) if dataset.check_run else ()
        findings += found_by(OF_ANY_KIND)
    return Verdict.of([*findings, *evidence.found])
