"""What the tests of sweeps share: result folders written by hand, and ways to look into real ones."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from inferlab.plugins import TimedTraceDataset

ROOT = Path(__file__).parents[2]
RUN = shutil.which("run", path=Path(sys.executable).parent)

# For engine=command. It prints its arguments as real servers do, and notes its pid in ./pids.
SERVER = f"""
import os, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.scripted_server import ScriptedServer
print("started with", sys.argv, os.environ.get("SERVER_TOKEN"), flush=True)
print("threads:", os.environ.get("OMP_NUM_THREADS"), flush=True)
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
with ScriptedServer(ttft_s=float(sys.argv[2]), port=int(sys.argv[1])):
    time.sleep(600)
"""


def command_engine(ttft_s=0.0, *arguments):
    """Overrides that start the scripted server as a process of its own."""
    Path("server.py").write_text(SERVER)
    return [
        "engine=command",
        f"engine.argv={json.dumps([sys.executable, 'server.py', '{port}', ttft_s, *arguments])}",
    ]


def trace_preset(name, path, **options):
    preset = yaml.safe_load((ROOT / "conf" / "dataset" / f"{name}.yaml").read_text())
    del preset["defaults"]
    return TimedTraceDataset(str(path), **preset | options)


def install(source):
    """pip builds a wheel and unpacks it into ./site."""
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *options, source], check=True)
    return Path("site").resolve()


def engine_pids():
    return [int(line) for line in Path("pids").read_text().split()]


def read_results(folder):
    """Every result.json, by point and then repeat."""
    points = json.loads(Path(folder, "sweep.json").read_text())["points"]
    files = (file for point in points for file in sorted(Path(folder, point["name"]).glob("*/result.json")))
    return [json.loads(file.read_text()) for file in files]


def mlflow_runs(uri, folder):
    """The parent run that sweep.json names, and all other runs of its experiment."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    parent = client.get_run(json.loads(Path(folder, "sweep.json").read_text())["mlflow_run_id"])
    runs = client.search_runs([parent.info.experiment_id])
    return parent, [run for run in runs if run.info.run_id != parent.info.run_id]


def files_holding(secret, *folders):
    assert all(Path(folder).is_dir() for folder in folders), "a folder that is not there holds nothing"
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if secret.encode() in file.read_bytes()]


def wait_until(condition, timeout_s=900):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it did not come to pass"
        time.sleep(0.02)


def write_sweep(folder, points, *, output="a", reasons=(), cpu="X", **index):
    """`points` is a list of (swept values, {metric: a value for each repeat}).

    A third member holds more fields of the point's result.json, such as its `prediction`.
    """
    entries = [{"name": f"p{number}", "swept": swept} for number, (swept, *_) in enumerate(points)]
    for entry, (swept, metrics, *more) in zip(entries, points, strict=True):
        for repeat, values in enumerate(zip(*metrics.values(), strict=True)):
            place = folder / entry["name"] / str(repeat)
            place.mkdir(parents=True)
            verdict = {"valid": not reasons, "reasons": list(reasons), "notes": []}
            result = {
                "format": 1,
                "config": swept,
                "environment": {"hardware": {"cpu": cpu}},
                "verdict": verdict,
            }
            result |= {"metrics": dict(zip(metrics, values, strict=True)), "headline": list(metrics)}
            (place / "result.json").write_text(json.dumps(result | dict(*more)))
            times = {"scheduled_s": 0, "sent_s": 0, "first_token_s": 0.1, "finished_s": 0.2}
            (place / "requests.jsonl").write_text(
                "".join(
                    f"{json.dumps({'index': n, 'outputs': [output], 'error': None} | times)}\n"
                    for n in (0, 1)
                )
            )
    repeats = len(next(iter(points[0][1].values())))
    head = {
        "format": 1,
        "id": "0",
        "experiment": "test",
        "started": "2030-01-01T00:00:00",
        "repeats": repeats,
    }
    (folder / "sweep.json").write_text(json.dumps(head | {"points": entries} | index))
    return folder
