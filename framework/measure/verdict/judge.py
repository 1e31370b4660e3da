"""Runs every check."""

from inferlab.contracts.findings import Verdict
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


def judge(evidence: Evidence, dataset: DatasetSpec) -> Verdict:
    findings = list(answers.errors(evidence))
    if evidence.completed:
        if not (client := evidence.workload.preparer.client).generates:
            findings += client.check(evidence.run) if client.check else ()
        else:
            findings += (finding for check in OF_GENERATION for finding in check(evidence))
            findings += cut_answers(evidence.run)
            findings += dataset.check_run(evidence.run) if dataset.check_run else ()
        findings += (finding for check in OF_ANY_KIND for finding in check(evidence))
    return Verdict.of([*findings, *evidence.found])
