"""Times whole runs of a Mooncake trace on 8 simulated replicas, with both passes, the report and MLflow.

Usage: python benchmarks/simulation_speed.py TRACE [--copies 10] [--routing sticky]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import PROFILE, Limits, Profile, profile_text

ROUTINGS = ["round_robin", "least_busy", "sticky"]
# About an 8B model on a large GPU.
STEP = Terms(6, prompt_token_ms=0.022, attention_pair_ms=1.1e-6, decoded_token_ms=0.03, context_token_ms=5e-5)
SERVER = Profile(
    identity={"model": "an-8b-model", "context_len": "131072"},
    costs=Costs([STEP], request_ms=2, request_token_ms=0.001),
    limits=Limits(max_num_seqs=256, max_num_batched_tokens=8192, kv_cache_tokens=450_000),
    step_error=0.04,
    errors={"mean_e2el_ms": 0.03},
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--copies", type=int, default=1, help="of the trace, one after another")
    parser.add_argument("--routing", choices=ROUTINGS, nargs="+", default=ROUTINGS)
    asked = parser.parse_args()
    for routing in asked.routing:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / PROFILE).write_text(profile_text(SERVER))
            rows = write_copies(asked.trace, asked.copies, folder / "trace.jsonl")
            print(f"{rows:,} requests, {routing}: {timed_run(folder, routing)}", flush=True)


def write_copies(trace: Path, copies: int, to: Path) -> int:
    """Each copy has prompts of its own. Gives the number of rows."""
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    span = 1 + max(row["timestamp"] for row in rows)
    hashes = 1 + max(each for row in rows for each in row["hash_ids"])
    with to.open("w") as file:
        for copy in range(copies):
            for row in rows:
                ids = [each + copy * hashes for each in row["hash_ids"]]
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + copy * span, "hash_ids": ids}),
                    file=file,
                )
    return copies * len(rows)


def timed_run(folder: Path, routing: str) -> str:
    command = [str(Path(sys.executable).with_name("run")), "dataset=mooncake", "dataset.path=trace.jsonl"]
    command += [
        "engine=simulated",
        f"engine.profile={PROFILE}",
        "engine.replicas=8",
        f"load.routing={routing}",
    ]
    began_s = time.perf_counter()
    with (folder / "log").open("w") as log:
        _, status, used = os.wait4(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log).pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    peak_gb = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    cpu_s = used.ru_utime + used.ru_stime
    return f"{time.perf_counter() - began_s:.0f} s, {cpu_s:.0f} s of CPU, {peak_gb:.2f} GB at most"


if __name__ == "__main__":
    main()
