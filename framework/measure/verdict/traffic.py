"""Checks that the load was the one asked for, and that one mean can stand for all of it."""

import math
import re
from collections.abc import Iterator
from typing import SupportsFloat

import numpy as np

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Record
from inferlab.measure.sizing import FOR_EACH_USER
from inferlab.measure.verdict.evidence import Evidence
from inferlab.measure.verdict.trends import QueueGrowth, Step, clearest_step, columns, queue_growth
from inferlab.measure.window import FEWEST_FOR_EACH_USER, cut_short, session_spans_s

NOTABLE_S = 0.020
NOTABLE_SHARE = 0.05
TAIL_SAMPLES = 100  # requests; with fewer, the 99th percentile is one mishap
CLEAR_QUEUE_GROWTH = 1.2
# A step counts if it is at least so large and so sure: a short run can show only a large one.
CLEAR_STEPS = ((3.0, 2.3), (2.0, 3.0), (1.4, 4.0))


def client_lag(evidence: Evidence) -> Iterator[Finding]:
    load, completed = evidence.load, evidence.measured
    whole_s = float(np.median([r.finished_s - r.sent_s for r in completed]))
    first_s = float(np.median([(r.first_token_s or r.finished_s) - r.sent_s for r in completed]))
    # A late send changes the load, and is small beside a whole request. A late loop changes each time read.
    for what, delays_s, typical_s in (
        (
            "requests were sent",
            [load.late_s[record.index] for record in evidence.run.window.records],
            whole_s,
        ),
        ("the client's event loop ran", load.loop_lag_s or [0.0], first_s),
    ):
        mean_s, tail_s = np.mean(delays_s), np.percentile(delays_s, 99)
        moves_the_mean = mean_s > max(NOTABLE_S / 4, NOTABLE_SHARE * typical_s)
        moves_the_tail = len(completed) >= TAIL_SAMPLES and tail_s > 2 * NOTABLE_SHARE * typical_s
        if tail_s > NOTABLE_S and (moves_the_mean or moves_the_tail):
            yield Finding(
                "client_lag",
                f"{what} {_ms(mean_s)} late on average and {_ms(tail_s)} at the 99th percentile, against a "
                f"median latency of {_ms(typical_s)}. Set more load.workers, or give the client cores of "
                "its own",
            )
            return


def not_reached(evidence: Evidence) -> Iterator[Finding]:
    workload, begun, unit = evidence.workload, len(evidence.first_turns), evidence.workload.unit
    if workload.due_s is None and workload.cap_is_set and begun < (workload.cap or 0):
        yield Finding(
            "load_not_reached",
            f"load.concurrency is {workload.cap}, but with {begun} {unit} it was never reached. "
            "Raise dataset.num_prompts to several times the concurrency",
        )
    duration_s, ended_s = workload.load.duration_s, _session_ends_s(evidence)
    last_begun_s = max(record.sent_s for record in evidence.first_turns)
    last_s = max(ended_s) if workload.due_s is None else last_begun_s
    if (
        duration_s
        and not evidence.is_trial
        and begun == len(workload.sessions)
        and last_s < (1 - 2 * NOTABLE_SHARE) * duration_s
    ):
        yield Finding(
            "load_not_reached",
            f"load.duration_s is {duration_s:g}, but it was never reached: the {begun} {unit} ran "
            f"out after {last_s:.3g} s. Raise dataset.num_prompts",
        )
    # The server carries what a rate leads to only once sessions end as often as they begin.
    over = sum(end_s < last_begun_s for end_s in ended_s)
    if workload.load.rate and 2 * over < begun and (workload.has_turns or not _growing_queue(evidence)):
        yield Finding(
            "load_not_reached",
            f"only {over} of {begun} {unit} had ended when the last began, so the load never settled at what "
            f"load.rate={workload.load.rate:g} leads to. Raise {_key_that_ended_it(evidence)}",
        )


def too_short(evidence: Evidence) -> Iterator[Finding]:
    """A load that was to be measured in its steady state, and had none."""
    workload, users, begun = evidence.workload, evidence.workload.load.users, len(evidence.first_turns)
    if workload.load.window != "steady" or evidence.run.steady or evidence.load.engine_lost:
        return
    if users and begun < users and workload.cap_is_set:  # `not_reached` has said so
        return
    if users == 1:  # both windows give the same metrics
        return
    key, each = _key_that_ended_it(evidence), f" for {users} users" if users else ""
    enough = f" to {FOR_EACH_USER * users} or more" if users and begun < FOR_EACH_USER * users else ""
    if users and key == "dataset.num_prompts" and not enough:  # a slow first round makes a long ramp
        key += " or, if the server was cold, load.warmups"
    message = (
        f"{begun} {workload.unit}{each} were too few for a steady state, so they were measured whole, as a "
        f"batch job, with its opening and its end. Raise {key}{enough * (key == 'dataset.num_prompts')}, or "
        "set load.window=all if a batch job is what you mean"
    )
    nobody_asked = users and not workload.cap_is_set and begun < FEWEST_FOR_EACH_USER * users
    yield Finding("batch_job", message) if nobody_asked else Finding("too_short", message)


def still_settling(evidence: Evidence) -> Iterator[Finding]:
    """Users with like lengths drift apart only slowly. By chance, five means fall in a row once in 120."""
    records = sorted(evidence.measured, key=lambda record: record.sent_s)
    if not (evidence.workload.load.users and evidence.run.steady) or len(records) < TAIL_SAMPLES:
        return
    first_tokens_s = [(record.first_token_s or record.finished_s) - record.sent_s for record in records]
    means_s = [part.mean() for part in np.array_split(np.array(first_tokens_s), 5)]
    if (np.diff(means_s) < 0).all() and means_s[-1] < (1 - NOTABLE_SHARE) * means_s[0]:
        yield Finding(
            "still_settling",
            f"the mean time to first token fell in each fifth of the window, from {_ms(means_s[0])} to "
            f"{_ms(means_s[-1])}. Raise {_key_that_ended_it(evidence)} to see where it settles",
        )


def _key_that_ended_it(evidence: Evidence) -> str:
    ran_out = len(evidence.first_turns) == len(evidence.workload.sessions)
    return "dataset.num_prompts" if ran_out else "load.duration_s"


def _session_ends_s(evidence: Evidence) -> list[float]:
    """One that only the load's duration cut short never ended."""
    run = evidence.run
    failed = {record.request.session for record in run.records if record.error is not None}
    endless = cut_short(evidence.workload, evidence.load, run) - failed
    return [math.inf if n in endless else end_s for n, (_, end_s) in session_spans_s(run.records).items()]


def slot_wait(evidence: Evidence) -> Iterator[Finding]:
    workload, records = evidence.workload, evidence.first_turns
    if workload.due_s is None or workload.cap is None:
        return
    wait_s = np.mean([record.sent_s - record.scheduled_s for record in records])
    latency_s = np.mean([record.finished_s - record.sent_s for record in evidence.completed])
    if wait_s - np.mean(list(evidence.load.late_s.values())) > max(NOTABLE_S, NOTABLE_SHARE * latency_s):
        yield Finding(
            "slot_wait",
            f"requests waited {_ms(wait_s)} on average for one of the {workload.cap} slots, on top of a "
            f"latency of {_ms(latency_s)}. Set load.concurrency=null to send each when it is due",
        )


def change_over_time(evidence: Evidence) -> Iterator[Finding]:
    workload, completed = evidence.workload, evidence.measured
    if growth := _growing_queue(evidence):
        yield Finding(
            "queue_grew",
            f"the queue grew: {growth.offered_per_s:.3g} {workload.unit}/s were offered and "
            f"{growth.served_per_s:.3g} served, and latency rose from {_ms(growth.early_s)} to "
            f"{_ms(growth.late_s)}. It reflects the load's length; for the server's own, lower the rate",
        )
        return

    # Requests that run together share their luck, and the first of them find the server idle.
    together = _most_in_flight(completed)
    opening = together if together > 1 and not evidence.run.steady else 0
    records = sorted(completed, key=lambda record: record.sent_s)[opening:]
    shortest = max(3, together, len(records) // 10)
    for name, least_s, seconds, lengths in _series(records):
        step = clearest_step(seconds, shortest) if np.isfinite(seconds).all() else None
        if step and _is_clear(step, _explained(step, lengths), least_s, timed=bool(workload.due_s)):
            yield Finding(
                "unsteady",
                f"the median {name} was {_ms(step.before)} in the load's first part and {_ms(step.after)} in "
                f"its second, from {records[step.place].sent_s:.3g} s on, so one mean stands for neither. "
                "Raise load.warmups if the server was cold, or find out what else it was doing",
            )
            return


def _growing_queue(evidence: Evidence) -> QueueGrowth | None:
    growth = queue_growth(evidence.completed) if evidence.workload.due_s else None
    return growth if growth and growth.size > CLEAR_QUEUE_GROWTH else None


def busy_machine(evidence: Evidence) -> Iterator[Finding]:
    if (cores := evidence.cores) and cores.is_starved:
        yield Finding(
            "busy_machine",
            f"other processes took {cores.others:.1f} of the machine's {cores.usable} cores, and the engine "
            f"got {cores.engine:.1f} of the {cores.asked:.2g} that it would use. Stop them, and measure "
            "again",
        )


def few_samples(evidence: Evidence) -> Iterator[Finding]:
    percentiles = (re.match(r"p(\d\d?(?:\.\d+)?)_", name) for name in evidence.scored.metrics)
    shown = {match[1] for match in percentiles if match}
    count = len(evidence.measured)
    needs = {percent: round(100 / (100 - float(percent))) for percent in sorted(shown, key=float)}
    if thin := [f"p{percent} needs {needed}" for percent, needed in needs.items() if count < needed]:
        yield Finding("few_samples", f"{count} requests are too few for a percentile: {', '.join(thin)}")


def _series(records: list[Record]) -> list[tuple[str, float, np.ndarray, list[np.ndarray]]]:
    """Times that a steady server keeps: their name, the least notable change, the times, and the lengths
    that they depend on. What is not known is NaN."""
    sent, first, finished = columns(records, "sent_s", "first_token_s", "finished_s")
    prompt, cached, output = columns(records, "prompt_tokens", "cached_tokens", "output_tokens")
    computed = prompt - np.nan_to_num(cached)
    per_token = (finished - first) / np.maximum(output - 1, 1)
    return [
        ("end-to-end latency", NOTABLE_S, finished - sent, [computed, prompt, output]),
        ("time to first token", NOTABLE_S, first - sent, [computed, prompt]),
        ("time per output token", NOTABLE_S / 10, per_token, [computed, prompt]),
    ]


def _is_clear(step: Step, explained: float, least_s: float, *, timed: bool) -> bool:
    """Random arrivals make spells of higher latency by themselves."""
    steps = [(2.5, 4.0)] if timed else CLEAR_STEPS
    is_sure = any(step.factor / explained >= factor and step.sigmas >= sigmas for factor, sigmas in steps)
    return is_sure and abs(step.after - step.before) > least_s


def _explained(step: Step, lengths: list[np.ndarray]) -> float:
    """How much of a step longer requests could cause: attention grows as the square of their length."""
    parts = [(each[: step.place].mean(), each[step.place :].mean()) for each in lengths]
    ratios = [(after + 1) / (before + 1) for before, after in parts if not np.isnan(before + after)]
    return max((1.0, *(ratio if step.after > step.before else 1 / ratio for ratio in ratios))) ** 2


def _most_in_flight(records: list[Record]) -> int:
    sent = np.sort([record.sent_s for record in records])
    ended = np.searchsorted(np.sort([record.finished_s for record in records]), sent, "right")
    return int((np.arange(1, len(sent) + 1) - ended).max())


def _ms(seconds: SupportsFloat) -> str:
    return f"{float(seconds) * 1000:,.0f} ms"
