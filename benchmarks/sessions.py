"""Turns a second against a server with known timing: inferlab, and aiperf if it is on the PATH.

python benchmarks/sessions.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from inferlab import Launch
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.plugins import CommandEngine

USERS, TURNS, INPUT_LEN, OUTPUT_LEN = 1000, 10, 64, 16
FIRST_TOKEN_MS, GAP_MS = 200, 10
SERVER = [sys.executable, str(Path(__file__).with_name("known_timing.py")), "{port}"]
RUN = str(Path(sys.executable).with_name("run"))


def main(folder: Path) -> None:
    with CommandEngine([*SERVER, FIRST_TOKEN_MS, GAP_MS]).start(
        Launch(SMALL_MODEL, folder / "log")
    ) as handle:
        url = str(handle.url)
        print(
            "| client | sessions | users | think time, s | turns/s | late, ms: median, p99 | in all, s | "
            "memory, MB | verdict |"
        )
        print("|---" * 9 + "|")
        ours(url, folder, sessions=4, users=4, think_time_s="0.5")
        ours(url, folder, sessions=USERS, users=USERS, think_time_s="[1,3]")
        ours(url, folder, sessions=USERS, users=USERS, think_time_s="0")
        if shutil.which("aiperf"):
            aiperf(url, folder)
        ours(url, folder, sessions=10 * USERS, users=USERS, think_time_s="0")


def ours(url: str, folder: Path, sessions: int, users: int, think_time_s: str) -> None:
    out = Path(tempfile.mkdtemp(dir=folder))
    keys = {"num_prompts": sessions, "turns": TURNS, "input_len": INPUT_LEN, "output_len": OUTPUT_LEN}
    command = [RUN, "engine=remote", f"engine.url={url}", f"model={SMALL_MODEL}", "client=chat"]
    command += [f"dataset.{key}={value}" for key, value in keys.items()]
    command += [f"load.concurrency={users}", f"load.think_time_s={think_time_s}", "load.window=all"]
    cost = spent([*command, f"output_dir={out}", "tracking.uri=null"])
    (repeat,) = out.glob("*/0")
    result = json.loads((repeat / "result.json").read_text())
    rows = list(map(json.loads, (repeat / "requests.jsonl").read_text().splitlines()))
    median, tail = np.percentile(
        [1000 * (r["sent_s"] - r["scheduled_s"]) for r in rows if r["turn"]], [50, 99]
    )
    verdict = " ".join(reason["code"] for reason in result["verdict"]["reasons"]) or "valid"
    load = f"{sessions:,} | {users:,} | {think_time_s} | {result['metrics']['request_throughput']:,.0f}"
    print(f"| inferlab | {load} | {median:.1f}, {tail:.1f} | {cost} | {verdict} |", flush=True)


def aiperf(url: str, folder: Path) -> None:
    flags = {
        "model": SMALL_MODEL,
        "url": url,
        "endpoint-type": "chat",
        "conversation-num": USERS,
        "num-dataset-entries": USERS,
        "conversation-turn-mean": TURNS,
        "concurrency": USERS,
        "isl": INPUT_LEN,
        "osl": OUTPUT_LEN,
        "ui-type": "none",
        "artifact-dir": folder / "aiperf",
    }
    switches = ["--streaming", "--no-gpu-telemetry", "--no-server-metrics"]
    seconds = spent(["aiperf", "profile", *switches, *(f"--{n}={v}" for n, v in flags.items())]).partition(
        " |"
    )[0]
    result = json.loads((folder / "aiperf" / "profile_export_aiperf.json").read_text())
    assert result["request_count"]["avg"] == USERS * TURNS
    turns_per_s = result["request_throughput"]["avg"]
    print(f"| aiperf | {USERS:,} | {USERS:,} | 0 | {turns_per_s:,.0f} | | {seconds} | | |", flush=True)


def spent(command: list[str]) -> str:
    """Seconds and peak megabytes, as two cells."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - began:.0f} | {usage.ru_maxrss / 1000:,.0f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
