"""The stages of `make test-gpu` are independent, keep to their limits, and save what they find."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from gpu_check import ROOT
from gpu_check.stages import SKIPPED, Stage, run_stages
from support.sweeps import wait_until

HANGS = """
def hang():
    deafen = lambda: signal.signal(signal.SIGABRT, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], preexec_fn=deafen)
    save(child=child.pid)
    time.sleep(600)
hang()
"""


def stage(name, code, limit_s=600):
    imports = "import os, signal, subprocess, sys, time; from gpu_check.findings import save"
    return Stage(name, limit_s, [sys.executable, "-c", f"{imports}\n{code}"])


def saved(out):
    return [json.loads(line) for line in (out / "findings.jsonl").read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def test_a_stage_that_fails_crashes_or_hangs_keeps_its_findings_and_stops_no_other(tmp_path, monkeypatch):
    wait = subprocess.Popen.wait

    def wait_from_the_hang(process, timeout=None):
        """On a busy machine Python may take longer to start than the limit."""
        if timeout == 0.2:
            wait_until(lambda: "child" in saved(tmp_path)[-1])
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_from_the_hang)
    stages = [
        stage("fails", "save(ms=1); 1 / 0"),
        stage("crashes", "save(ms=2); os.kill(os.getpid(), signal.SIGKILL)"),
        stage("hangs", HANGS, limit_s=0.2),
        stage("lacks", f"sys.exit({SKIPPED})"),
        stage("last", "save(ms=3)"),
    ]
    outcomes = run_stages(stages, tmp_path, budget_s=3600)
    assert list(outcomes.values()) == ["failed", "failed", "timed out", "skipped", "passed"]
    found, log = saved(tmp_path), (tmp_path / "log.txt").read_text()
    assert {one["stage"]: one["outcome"] for one in found if "outcome" in one} == outcomes
    assert {one["stage"]: one["ms"] for one in found if "ms" in one} == {"fails": 1, "crashes": 2, "last": 3}
    assert "ZeroDivisionError" in log and "in hang" in log
    (child,) = (one["child"] for one in found if "child" in one)
    wait_until(lambda: is_gone(child), timeout_s=120)
    assert len(list(tmp_path.iterdir())) == 2


def test_when_the_time_for_all_is_up_the_rest_are_named_and_not_begun(tmp_path):
    stages = [stage("slow", "time.sleep(600)"), Stage("next", 600, ["touch", tmp_path / "begun"])]
    assert run_stages(stages, tmp_path, budget_s=0.2) == {"slow": "not finished", "next": "not finished"}
    assert not (tmp_path / "begun").exists()


def test_a_failed_test_is_saved_even_if_pytest_does_not_end(tmp_path, monkeypatch):
    (tmp_path / "test_two.py").write_text(
        "import os\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): os._exit(3)"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "gpu_check.findings",
        "--disable-plugin-autoload",
        tmp_path,
    ]
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    assert run_stages([Stage("tests", 600, command)], tmp_path, budget_s=3600) == {"tests": "failed"}
    failure, _ = saved(tmp_path)
    assert failure["failed"].endswith("test_a") and "(6 * 7) == 41" in failure["details"]


def test_a_stage_runs_alone_and_reaches_its_timings_without_the_wheels(tmp_path):
    for name in ("pydantic", "orjson", "hydra", "omegaconf", "mlflow"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name}', name='{name}')")
    environment = os.environ | {"OUT": str(tmp_path / "out"), "PYTHONPATH": f"{ROOT / 'tests'}:{tmp_path}"}
    command = [sys.executable, "-m", "gpu_check", "beams", "--rehearse"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = saved(tmp_path / "out")
    assert {one["stage"] for one in found} == {"beams"}
    assert [one["width"] for one in found if one.get("mean_latency_ms")] == [60, 20]
