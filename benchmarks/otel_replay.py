"""Checks the order in which spans are replayed, and what a larger file of them costs.

python benchmarks/otel_replay.py order [SEEDS]     # random graphs, in virtual time
python benchmarks/otel_replay.py files FILE...     # recordings, in real time
python benchmarks/otel_replay.py size [CALLS]      # that many calls, and ten times as many
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.plugins import OtelDataset
from support.measuring import run
from support.scripted_server import ScriptedServer
from support.spans import WatchingServer, calls_in, lateness_s, otlp_line, overlapping, random_graph, span

SHAPES = ("conversations", "with messages", "one document", "one chain", "two fan-outs")


def order(folder: Path, seeds: int = 50) -> None:
    late_s = []
    for seed in range(seeds):
        lines, calls = random_graph(seed, 40)
        (folder / "spans.jsonl").write_text(lines)
        with WatchingServer(0.01, 0.01, virtual_time=True) as server:
            run(server, OtelDataset(str(folder / "spans.jsonl")), tokenizer=str(folder))
        late_s += lateness_s(calls, {body["max_tokens"]: times_s for body, *times_s in server.seen})
    print(f"{len(late_s)} calls in {seeds} graphs: at most {max(map(abs, late_s)):.1e} s from their times")


def files(folder: Path, paths: list[Path]) -> None:
    """The server takes as long as the recording says. Its requests come in the order of the spans."""
    for path in paths:
        calls = dict(enumerate(calls_in(path)))
        durations_s = (call.end_s - call.start_s for call in calls.values())
        with WatchingServer(durations_s.__next__, 0) as server:
            run(server, OtelDataset(str(path)), tokenizer=str(folder), workers=2)
        seen = dict(enumerate(sorted(tuple(times_s) for _, *times_s in server.seen)))
        late_ms = [1000 * each for each in lateness_s(calls, seen)]
        recorded = overlapping({place: call[1:] for place, call in calls.items()})
        print(
            f"{path.name}: {len(seen)} calls, {min(late_ms):.0f} to {max(late_ms):.0f} ms late; overlaps "
            f"{sorted(overlapping(seen))}, recorded {sorted(recorded)}"
        )


def size(folder: Path, calls: int = 500) -> None:
    for shape in SHAPES:
        costs = []
        for count in (calls, 10 * calls):
            path, spans = folder / "spans.json", _spans(shape, count)
            with path.open("w") as file:
                file.writelines([otlp_line(*spans)] if shape == "one document" else map(otlp_line, spans))
            with ScriptedServer(0, 0) as server, multiprocessing.get_context("spawn").Pool(1) as pool:
                costs.append((path.stat().st_size / 1e6, *pool.apply(_cost, (server.url, path, count))))
        print(
            f"{shape:14}",
            *(
                f"{name} {small:.1f} -> {large:.1f} {unit} ({large / small:.1f}x)"
                for name, unit, small, large in zip(
                    ("file", "CPU", "memory"), ("MB", "s", "MB"), *costs, strict=True
                )
            ),
            sep="  ",
        )


def _spans(shape: str, count: int) -> Iterator[dict]:
    for number in range(count):
        trace, turn = divmod(number, 10)
        said = [
            {"role": ("user", "assistant")[n % 2], "content": f"{trace} {n} " * 20}
            for n in range(2 * turn + 1)
        ]
        attributes = {"input.messages": json.dumps(said)} if shape == "with messages" else {}
        fields = {"traceId": str(trace)}
        start_s = trace + turn
        if shape == "one chain":
            start_s, fields = number, {"parentSpanId": f"s{number - 1}"}
        elif shape == "two fan-outs":  # each call of the second waits for all of the first
            start_s, fields = 2 * number // count, {}
        yield span(f"s{number}", start_s, start_s + 1, (100 + 50 * turn, 1), attributes, **fields)


def _cost(url: str, path: Path, count: int) -> tuple[float, float]:
    """The client's CPU seconds and added megabytes for a whole measurement, once all is imported."""
    server = SimpleNamespace(url=url)
    first = path.with_name("first.jsonl")
    first.write_text(otlp_line(*_spans("with messages", 2), *_spans("one chain", 2)))
    run(server, OtelDataset(str(first), time_scale=0), tokenizer=str(path.parent))
    began_s, held = time.process_time(), psutil.Process().memory_info().rss
    measured = run(server, OtelDataset(str(path), time_scale=0), tokenizer=str(path.parent), concurrency=16)
    assert measured.metrics["completed"] == count
    status = Path("/proc/self/status").read_text()  # unlike getrusage's, its peak is not the parent's
    return time.process_time() - began_s, (int(status.split("VmHWM:")[1].split()[0]) * 1024 - held) / 1e6


if __name__ == "__main__":
    from support.models import generated_tokenizer  # with torch, which the measured process must not load

    with tempfile.TemporaryDirectory() as scratch:
        generated_tokenizer(512).save_pretrained(scratch)
        task, *arguments = sys.argv[1:]
        if task == "files":
            files(Path(scratch), list(map(Path, arguments)))
        else:
            {"order": order, "size": size}[task](Path(scratch), *map(int, arguments))
