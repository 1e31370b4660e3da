"""How far predictions lie from measurements, on a real engine on this machine's CPU. It should be idle.

    python benchmarks/prediction_real.py DIR                                  # the built-in engine
    python benchmarks/prediction_real.py DIR --llama-server PROGRAM --gguf FILE
    python benchmarks/prediction_real.py DIR --again [--refit]                # only predicts, from DIR

The engine is probed with `inferlab probe`. Then the first rows of Azure's and Mooncake's traces and some
conversations, all scaled down, are each measured three times at 60% of capacity, and predicted. Capacity is
the rate at which eight users who never wait get through the same load. Each load is as long as time allows.

A prediction passes within 15% of the repeats' mean, or 35% for a p90, or within their spread (the highest
less the lowest) if that is wider. It exits with 1 if one does not.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from inferlab import cli, run_experiment
from inferlab.config.compose import Composer
from inferlab.config.points import build_point
from inferlab.config.registry import discover
from inferlab.probe.fitting import fit_profile
from inferlab.probe.folder import read_observations, write_profile
from inferlab.results.folder import read_sweep
from inferlab.results.measured import PointResults
from inferlab.simulation.profile import read_profile

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.batching_loads import TIMES, Trace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS, USERS, PILOT_SESSIONS = 3, 8, 12
TOLERANCES = {
    "output_throughput": 0.15,
    **{f"mean_{name}_ms": 0.15 for name in TIMES},
    **{f"p90_{name}_ms": 0.35 for name in TIMES},
}


@dataclass(frozen=True)
class Load:
    name: str
    overrides: list[str]
    trace: Path | None = None

    def of(self, sessions: int) -> list[str]:
        path = [f"dataset={self.name}", f"dataset.path={self.trace}"] if self.trace else []
        return [*path, *self.overrides, f"dataset.num_prompts={sessions}"]

    def at(self, sessions: int, rate: float) -> list[str]:
        if not self.trace:
            return [*self.of(sessions), f"load.rate={rate:.4f}", "load.think_time_s=[0.2,1]"]
        span_s = Trace(self.name, self.trace, sessions).span_s()
        return [*self.of(sessions), f"dataset.time_scale={sessions / rate / span_s:.5f}"]


def loads_in(data: Path) -> list[Load]:
    chats = ["turns=3", "prefix_len=32", "input_len=24", "output_len=12", "range_ratio=0.5"]
    return [
        # Scaled with its prompts, most of Azure's answers would have one token.
        Load("azure", ["dataset.length_scale=0.04", "dataset.output_len=6"], data / "azure_code_trace.csv"),
        Load("mooncake", ["dataset.length_scale=0.01"], data / "mooncake_conversation_trace.jsonl"),
        Load("chats", ["client=chat", *(f"dataset.{each}" for each in chats)]),
    ]


def measure_all(options: argparse.Namespace) -> None:
    end_s, folder, loads, plans = time.monotonic() + options.seconds, options.dir, loads_in(options.data), {}
    folder.mkdir(parents=True)
    with serving(options) as url:
        probe_s = min(max(40, options.seconds / 4), 120)
        cli.main(["probe", url, "--out", str(folder / "profile"), f"--seconds={probe_s}"])
        read_profile(folder / "profile")  # without one, measuring would be in vain
        for number, load in enumerate(loads):
            until_s = time.monotonic() + (end_s - time.monotonic()) / (len(loads) - number)
            plans[load.name] = measure_load(load, url, options.percent / 100, until_s, folder)
            (folder / "loads.json").write_text(json.dumps(plans, indent=1))


def measure_load(load: Load, url: str, share: float, until_s: float, folder: Path) -> list[str]:
    """Returns the overrides of what it measured."""
    remote = ["engine=remote", f"engine.url={url}"]

    def capacity(sessions: int, name: str, seed: int) -> float:
        closed = [f"load.concurrency={USERS}", "load.self_timed=false", "load.window=all", f"seed={seed}"]
        point = run(folder / f"{load.name}-{name}", [*remote, *load.of(sessions), *closed])
        return sessions / point.values("duration")[0]

    rough = capacity(PILOT_SESSIONS, "pilot", seed=1)
    # A repeat lasts 1 / share as long as the backlog does, and a burst at its end may add half of that again.
    backlogs = 1 + REPEATS * (1 / share + 0.5)
    if (sessions := round(rough * (until_s - time.monotonic()) / backlogs)) < PILOT_SESSIONS / 2:
        sys.exit(f"{load.name} is served at only {rough:.2f} a second. Free the machine, or raise --seconds")
    sessions = max(sessions, PILOT_SESSIONS)
    overrides = [*load.at(sessions, share * capacity(sessions, "capacity", seed=2)), f"repeats={REPEATS}"]
    run(folder / f"{load.name}-measured", [*remote, *overrides])
    return overrides


@contextmanager
def serving(options: argparse.Namespace) -> Iterator[str]:
    overrides = ["engine=remote", f"engine.url={options.url}"] if options.url else [f"model={MODEL}"]
    if options.llama_server:
        argv = [str(options.llama_server), "--model", "{model}", "--host", "127.0.0.1", "--port", "{port}"]
        overrides = ["engine=llamacpp", f"model={options.gguf}", f"engine.argv={json.dumps(argv)}"]
    composer = Composer(discover(), overrides)
    point = build_point(composer.point([]).config, composer.registry)
    with point.engine.start(point.launch(options.dir / "server.log")) as handle:
        yield str(handle.url)


def run(folder: Path, overrides: list[str]) -> PointResults:
    run_experiment(None, [*overrides, f"output_dir={folder}", "tracking.uri=null"])
    return read_sweep(folder).points[0]


def compare(folder: Path, profile: Path, scratch: Path) -> int:
    """Prints the table, and returns the number of misses."""
    if refusal := read_profile(profile).unpredictable:
        sys.exit(f"cannot be predicted: {refusal}")
    lines = ["| load | metric | measured | spread | predicted | stated error | error | allowed | |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|--:|---|")
    for name, overrides in json.loads((folder / "loads.json").read_text()).items():
        measured = read_sweep(folder / f"{name}-measured").points[0]
        with redirect_stdout(sys.stderr):
            predicted = run(scratch / name, ["engine=simulated", f"engine.profile={profile}", *overrides])
        label = f"{name}, {measured.values('completed')[0]:.0f} requests"
        label += "".join(f" ({reason.code})" for reason in measured.reasons)
        errors = [result.prediction.errors for result in predicted.results.values() if result.prediction]
        for metric, tolerance in TOLERANCES.items():
            values = measured.values(metric)
            truth, value = statistics.fmean(values), statistics.fmean(predicted.values(metric))
            spread, error = (max(values) - min(values)) / truth, value / truth - 1
            stated, allowed = statistics.fmean(each.get(metric, 0) for each in errors), max(tolerance, spread)
            lines.append(
                f"| {label} | `{metric}` | {truth:,.1f} | {spread:.0%} | {value:,.1f} | {stated:.0%} "
                f"| {error:+.0%} | {allowed:.0%} | {'missed' if abs(error) > allowed else ''} |"
            )
    print("\n".join(lines))
    return sum("missed" in line for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=lambda text: Path(text).resolve(), metavar="DIR", help="a new folder")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help=f"of {MODEL}")
    parser.add_argument("--url", help="of a server that is running already")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--percent", type=int, default=60, help="of capacity")
    parser.add_argument("--seconds", type=float, default=490, help="for the probe and all measurements")
    parser.add_argument("--again", action="store_true", help="measure nothing")
    parser.add_argument("--refit", action="store_true", help="fit the probe's stored loads again first")
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("--llama-server and --gguf go together")
    if options.dir.exists() != options.again:
        parser.error("DIR must exist with --again, and be new without it")
    if not options.again:
        with redirect_stdout(sys.stderr):
            measure_all(options)
    with tempfile.TemporaryDirectory() as scratch:
        profile = options.dir / "profile"
        if options.refit and (seen := read_observations(profile)):
            profile = options.dir / "refitted"
            profile.mkdir(exist_ok=True)
            write_profile(profile, fit_profile(seen))
        return int(compare(options.dir, profile, Path(scratch)) > 0)


if __name__ == "__main__":
    sys.exit(main())
