"""How far predictions lie from measurements, on batching servers of which the probe knows only the URL.

    python benchmarks/prediction_truth.py [SERVER ...] [--keep DIR] [--reuse-profiles] [--real-time]

A SERVER is a name or a seed of tests/support/batching_kinds.py, and `odd-3` is `odd` with other noise.

Each is probed with `inferlab probe`. Then Azure's trace, Mooncake's at an eighth of its lengths, and
conversations are measured over HTTP and predicted, at 30%, 60% and 80% of capacity. A server that no model
fits must get "cannot be predicted".

Capacity comes from the server's own scheduler. For a trace it is the rate at which a backlog of its requests
is served, so its bursts go far beyond capacity. For conversations it is the best rate of any closed loop.

A cell is the prediction's error and, in brackets, the error that it stated. `!` marks one beyond 10%, or 25%
for a p99, and `?` one beyond the stated error. It exits with 1 on any `!`, or on a wrong verdict.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"  # no hub knows these servers' model

from inferlab import ConfigError, cli
from inferlab.simulation.profile import PROFILE, read_profile
from support.batching_kinds import NAMED, UNFITTABLE, server_of, settings_of
from support.batching_loads import TOLERANCES, Chats, Trace, measured, predicted

TESTS = Path(__file__).parents[1] / "tests"


class Examination:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.tally = options, folder, Counter[str]()
        data = options.data.resolve()
        self.loads = {
            "azure": Trace("azure", data / "azure_code_trace.csv", 1000),
            "mooncake": Trace("mooncake", data / "mooncake_conversation_trace.jsonl", 1500, 0.125),
            "chats": Chats(),
        }

    def examine(self, name: str) -> None:
        profile = self.folder / f"{name}{'-real-time' * self.options.real_time}"
        if not (self.options.reuse_profiles and (profile / PROFILE).exists()):
            self.probe(name, profile)
        try:
            refusal = read_profile(profile).unpredictable
        except ConfigError:
            print(f"\n{name}: ! the probe left no profile. See {profile}.txt")
            self.tally["wrong verdicts"] += 1
            return
        is_said = "cannot be predicted" in " ".join(Path(f"{profile}.txt").read_text().lower().split())
        is_wrong = {bool(refusal), is_said} != {name in UNFITTABLE}
        self.tally["wrong verdicts"] += is_wrong
        print(f"\n{name}: {'! ' * is_wrong}{f'cannot be predicted: {refusal}' if refusal else 'predictable'}")
        if not refusal and name not in UNFITTABLE:
            print(f"{'':24}", *(f"{metric.removesuffix('_ms')[-10:]:>15}  " for metric in TOLERANCES))
            for load in self.options.loads:
                for percent in self.options.percents:
                    self.compare(name, profile, load, percent)

    def probe(self, name: str, profile: Path) -> None:
        shutil.rmtree(profile, ignore_errors=True)
        log = Path(f"{profile}.txt")
        with self.serving(name) as url, log.open("w") as said, redirect_stdout(said), redirect_stderr(said):
            cli.main(["probe", url, "--out", str(profile)])

    def compare(self, name: str, profile: Path, load_name: str, percent: int) -> None:
        settings, load = settings_of(name), self.loads[load_name]
        rate = percent / 100 * self.kept([settings, load], lambda: load.capacity(settings))
        overrides = load.overrides(settings, rate)
        truth = self.kept([settings, overrides, self.options.real_time], lambda: self.truth(name, overrides))
        found, cells = predicted(profile, overrides), []
        assert found.prediction
        for metric, tolerance in TOLERANCES.items():
            value, stated = found.metrics[metric], found.prediction.errors.get(metric, 0)
            error = value / truth[metric] - 1
            is_miss, is_beyond = abs(error) > tolerance, abs(truth[metric] / value - 1) > stated
            self.tally.update({"figures": 1, "misses": is_miss, "beyond the stated error": is_beyond})
            cells.append(f"{error:+7.1%} ({stated:5.1%}){' !'[is_miss]}{' ?'[is_beyond]}")
        alarms = [finding.code for finding in found.verdict.findings if finding.severity != "note"]
        print(f"{load_name:9}{percent:3}% {rate:8.2f}/s", *cells, *alarms, flush=True)
        if self.options.values:
            for label, metrics in ("measured", truth), ("predicted", found.metrics):
                print(f"{label:>24}", *(f"{metrics[metric]:15.1f}  " for metric in TOLERANCES))

    def truth(self, name: str, overrides: list[str]) -> dict[str, float]:
        with self.serving(name) as url:
            found = measured(url, overrides)
        if found.verdict.reasons:
            sys.exit(f"the measurement is invalid: {found.verdict.reasons[0].message}")
        return dict(found.metrics)

    def kept(self, key: list[Any], compute: Callable[[], Any]) -> Any:
        """Computed once for each key and each version of the servers."""
        sources = [(TESTS / "support" / f"batching{end}.py").read_text() for end in ("", "_server")]
        path = self.folder / "measured" / f"{hashlib.sha256(repr([key, sources]).encode()).hexdigest()}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    @contextmanager
    def serving(self, name: str) -> Iterator[str]:
        if not self.options.real_time:
            with server_of(name, virtual_time=True) as server:
                yield server.url
            return
        command = [sys.executable, "-m", "support.batching_kinds", name]
        with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().strip()
            finally:
                process.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="*", default=[*NAMED, *UNFITTABLE], metavar="SERVER")
    parser.add_argument(
        "--loads", nargs="+", default=(loads := ["azure", "mooncake", "chats"]), choices=loads
    )
    parser.add_argument("--percents", nargs="+", type=int, default=[30, 60, 80], help="of capacity")
    parser.add_argument("--data", type=Path, default=TESTS.parents[1] / "shared" / "data", help="the traces")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep profiles and measurements here")
    parser.add_argument("--reuse-profiles", action="store_true", help="probe only where DIR has none")
    parser.add_argument("--real-time", action="store_true", help="each server is a process; it takes hours")
    parser.add_argument("--values", action="store_true", help="print the figures themselves too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        examination = Examination(options, options.keep or Path(scratch))
        examination.folder.mkdir(parents=True, exist_ok=True)
        for name in options.servers:
            examination.examine(name)
    tally = examination.tally
    print("\n" + ", ".join(f"{what}: {int(count)}" for what, count in tally.items()))
    return int(tally["misses"] + tally["wrong verdicts"] > 0)


if __name__ == "__main__":
    sys.exit(main())
