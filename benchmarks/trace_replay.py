"""The client's time and memory over a whole trace, sped up, against a server that only counts.

python benchmarks/trace_replay.py mooncake|azure FILE [COPIES]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from inferlab.measure.dry_run import check
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point
from inferlab.plugins import CommandEngine, CompletionsClient, Throughput, TimedTraceDataset

SPEED_UP = 1000
SERVER = [sys.executable, str(Path(__file__).with_name("known_timing.py")), "{port}", "0", "0"]


def main(preset: str, trace: Path, copies: int, folder: Path) -> None:
    options = yaml.safe_load((Path(__file__).parents[1] / "conf" / "dataset" / f"{preset}.yaml").read_text())
    del options["defaults"]
    text = trace.read_text().strip() + "\n"
    (folder / trace.name).write_text(text * copies)
    dataset = TimedTraceDataset(str(folder / trace.name), time_scale=copies / SPEED_UP, **options)
    point = Point(dataset, CompletionsClient(), CommandEngine([*SERVER]), {"work": Throughput()})
    check(point)
    with point.engine.start(point.launch(folder / "server.log")) as handle:
        check(point, handle)
        reports: list[float] = []
        measured = measure(point, handle, lambda done, total: reports.append(time.time()) if done else None)
    metrics = measured.metrics
    print(f"requests: {metrics['completed']:,.0f}, failed: {metrics['failed']:,.0f}")
    print(f"tokens: {metrics['total_input_tokens']:,.0f} in, {metrics['total_output_tokens']:,.0f} out")
    print(f"first answers: {reports[0] - psutil.Process().create_time():.1f} s after the process began")
    print(f"load: {metrics['duration']:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")
    print("verdict:", " ".join(reason.code for reason in measured.verdict.reasons) or "valid")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 1, Path(scratch))
