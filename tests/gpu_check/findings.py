"""What the stages find: a line of JSON each, saved at once. As a pytest plugin it saves the failed tests."""

import json
import os
from pathlib import Path

FILE = "findings.jsonl"


def save(**finding):
    """For a stage to call."""
    append(Path(os.environ["GPU_CHECK_OUT"]), os.environ["GPU_CHECK_STAGE"], finding)


def variables(out, stage):
    return {"GPU_CHECK_OUT": str(out), "GPU_CHECK_STAGE": stage}


def append(out, stage, finding):
    with (out / FILE).open("a") as file:
        file.write(json.dumps({"stage": stage} | finding) + "\n")


def read(out):
    lines = (out / FILE).read_text().splitlines() if (out / FILE).exists() else []
    return [json.loads(line) for line in lines]


def as_text(finding):
    shown = {name: value for name, value in finding.items() if name not in ("stage", "details")}
    return ", ".join(f"{name}: {value}" for name, value in shown.items())[:400]


def pytest_runtest_logreport(report):
    """pytest itself tells why a test failed only at its end, which a stage may not reach."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        save(failed=report.nodeid, details=report.longreprtext)


def pytest_terminal_summary(terminalreporter):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        kinds = "passed", "failed", "error", "skipped"
        save(**{kind: len(terminalreporter.stats.get(kind, ())) for kind in kinds})
