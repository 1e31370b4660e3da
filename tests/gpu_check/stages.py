"""Runs each stage in processes of its own and under a time limit, so that none can stop another."""

import os
import resource
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from gpu_check import ROOT, findings

SKIPPED = 77  # the exit status of a stage that lacks something optional
LAST_LINES, LAST_FINDINGS = 15, 12  # that are printed; the files have all


@dataclass(frozen=True)
class Stage:
    name: str
    limit_s: float
    command: list


def run_stages(stages, out, budget_s):
    """Gives each stage's outcome. Only two files are written, as few may come back from a rented machine."""
    out.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + budget_s, {}
    print(f"Saving to {out / findings.FILE} and {out / 'log.txt'}", flush=True)
    for stage in stages:
        print(f"== {stage.name}", flush=True)
        outcomes[stage.name] = run_and_report(stage, out, deadline - time.monotonic())
    print("\n" + "\n".join(f"{name:16} {outcome}" for name, outcome in outcomes.items()), flush=True)
    return outcomes


def run_and_report(stage, out, left_s):
    started, earlier = time.monotonic(), len(findings.read(out))
    with (out / "log.txt").open("a+", errors="replace") as log:
        print(f"== {stage.name}", file=log, flush=True)
        start = log.tell()
        status = run(stage, out, log, min(stage.limit_s, left_s)) if left_s > 0 else None
        log.seek(start)
        last_lines = log.read().splitlines()[-LAST_LINES:]
    stopped = "timed out" if stage.limit_s <= left_s else "not finished"
    outcome = {0: "passed", SKIPPED: "skipped", None: stopped}.get(status, "failed")
    findings.append(out, stage.name, {"outcome": outcome, "seconds": round(time.monotonic() - started)})

    if outcome in ("failed", "timed out"):
        for line in last_lines:
            print("   |", line[:200])
    for finding in findings.read(out)[earlier:][-LAST_FINDINGS:]:
        print("  ", findings.as_text(finding), flush=True)
    return outcome


def run(stage, out, log, limit_s):
    """The exit status, or None if it was stopped at the limit."""
    process = subprocess.Popen(
        stage.command,
        cwd=ROOT,
        env=os.environ
        | findings.variables(out, stage.name)
        | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        process_group=0,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )
    try:
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        signal_all(process, signal.SIGABRT)  # on which Python logs where each thread stands
        return None
    finally:
        signal_all(process, signal.SIGKILL)  # what it left behind would disturb the next stage's timings


def signal_all(process, number):
    """The wait is bounded, as a process that hangs in a driver may outlast any signal."""
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(process.pid, number)
        process.wait(5)
