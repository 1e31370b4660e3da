"""inferlab and `vllm bench serve` in turn, on one vLLM server and one workload. It needs `vllm` on the PATH.

python benchmarks/beside_vllm_bench.py
"""

import tempfile
from pathlib import Path

from load_generator import vllm_bench

from inferlab.contracts.options import LoadOptions
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point
from inferlab.plugins import CommandEngine, CompletionsClient, Latency, RandomDataset, Throughput

ROUNDS = 2
CONCURRENCY = 2
DATASET = RandomDataset(num_prompts=12, input_len=64, output_len=8, range_ratio=0.5)
SERVER = [
    "vllm",
    "serve",
    "{model}",
    "--host=127.0.0.1",
    "--port={port}",
    "--dtype=float32",
    "--enforce-eager",
]
FIGURES = ["total_input_tokens", "total_output_tokens", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms"]


def main(folder: Path) -> None:
    engine = CommandEngine([*SERVER], env={"VLLM_SERVER_DEV_MODE": 1})
    metrics = {"latency": Latency(), "throughput": Throughput()}
    point = Point(DATASET, CompletionsClient(), engine, metrics, load=LoadOptions(CONCURRENCY, warmups=2))
    print("| client |", " | ".join(FIGURES), "|\n|" + "---|" * (1 + len(FIGURES)))
    with engine.start(point.launch(folder / "server.log")) as handle:
        for _ in range(ROUNDS):
            report("inferlab", measure(point, handle).metrics)
            assert handle.reset_cache and handle.reset_cache()
            report("vllm bench serve", vllm_bench("vllm", str(handle.url), DATASET, CONCURRENCY, folder))


def report(client: str, metrics: dict[str, float]) -> None:
    print(f"| {client} |", " | ".join(f"{metrics[name]:,.0f}" for name in FIGURES), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
