"""The stages that run an experiment as a user does. Only these need all of inferlab, and so the wheels."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import ROOT
from gpu_check.findings import save
from gpu_check.shapes import write_shape
from gpu_check.stages import SKIPPED
from gpu_check.wheels import WHEELS, lacking


def main(device, experiment, *overrides):
    wheels = sorted(WHEELS.glob("*.whl")) if lacking() else []
    if lacking() and not wheels:
        save(skipped=f"this Python lacks {', '.join(lacking())}. Bring the wheels/ of `make gpu-wheels`.")
        return SKIPPED
    with tempfile.TemporaryDirectory() as name:
        site, model, results = (Path(name, part) for part in ("site", "model", "results"))
        install(wheels, site)
        write_shape(model, "Qwen3-1.7B", device)
        command = [
            site / "bin" / "run",
            f"+experiment={experiment}",
            f"model={model}",
            f"output_dir={results}",
        ]
        command += [f"engine.device={device}", "engine.weights=random", "tracking.uri=null"]
        # A rehearsal's figures mean nothing, so it does not matter whether a busy machine spoils them.
        command += ["dataset.num_prompts=4", "dataset.input_len=32"] if device == "cpu" else ["strict=true"]
        paths = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
        sweep = subprocess.Popen([*command, *overrides], cwd=name, env=os.environ | {"PYTHONPATH": paths})
        saved = save_points_as_they_come(sweep, results)
    return sweep.returncode or (None if saved else "The sweep measured no point.")


def install(wheels, site):
    shutil.rmtree(ROOT / "build" / "lib", ignore_errors=True)  # setuptools would pack files that are gone
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT, *wheels], check=True)


def save_points_as_they_come(sweep, results):
    saved, running = set(), True
    while running:
        time.sleep(0.5)
        running = sweep.poll() is None
        for path in sorted(set(results.glob("*/*/result.json")) - saved):
            result = json.loads(path.read_text())
            metrics, verdict = result["metrics"], result["verdict"]
            headline = {name: round(metrics[name], 3) for name in result["headline"] if name in metrics}
            save(point=path.parents[1].name, valid=verdict["valid"], **headline, details=result)
            saved.add(path)
    return saved


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
