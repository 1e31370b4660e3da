"""What a sweep costs beyond its measurements: 200 small points against a server that answers at once."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.scripted_server import ScriptedServer
from support.sweeps import RUN, read_results


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, ScriptedServer() as server:
        Path(scratch, "prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(8)))
        command = [
            RUN,
            "engine=remote",
            f"engine.url={server.url}",
            "dataset=prompts",
            "dataset.path=prompts.txt",
        ]
        command += ["dataset.output_len=range(1,21)", "load.concurrency=range(1,11)", "output_dir=out"]
        command += [f"tracking.uri=sqlite:///{scratch}/mlflow.db"]
        for name in ("first run", "resumed"):
            began = time.perf_counter()
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            print(f"{name}: {time.perf_counter() - began:.1f} s")
        results = read_results(Path(scratch, "out"))
        measured_s = sum(result["metrics"]["duration"] for result in results)
        print(f"{len(results)} points, {measured_s:.1f} s of them under load")
        print(f"report.html: {Path(scratch, 'out/report.html').stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
