"""The README's command for someone who only measures a remote server."""

import os
import subprocess
from pathlib import Path

from support.sweeps import ROOT, read_results


def test_a_lean_environment_has_no_torch_and_measures_a_server_with_no_other_key(server):
    subprocess.run(["make", "lean"], cwd=ROOT, check=True)  # `make test` has done its work already
    installed = {path.name for path in ROOT.glob(".venv-lean/lib/*/site-packages/*")}
    assert "mlflow" in installed
    assert installed.isdisjoint({"torch", "transformers", "triton", "nvidia"})

    no_tokenizer = {"HF_HUB_OFFLINE": "1", "HF_HOME": "no-models", "HF_HUB_CACHE": "no-models"}
    command = [ROOT / ".venv-lean/bin/run", "engine=remote", f"engine.url={server.url}"]
    done = subprocess.run(command, env=os.environ | no_tokenizer, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    index = min(Path("outputs").rglob("sweep.json"), key=lambda path: len(path.parts))  # MLflow has a copy
    (result,) = read_results(index.parent)
    assert (result["metrics"]["failed"], result["metrics"]["completed"] > 0) == (0, True)
    assert (index.parent / "report.html").exists()
    assert '"mlflow_run_id": null' not in index.read_text()
