"""How truly a client sees a server with known timing: inferlab, and vLLM's two if they are on the PATH.

python benchmarks/load_generator.py [STREAMS ...]

`vllm` is the Python client. `vllm-rs`, the Rust one, is in the folder `vllm` of its wheel.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from inferlab.contracts.options import LoadOptions
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point
from inferlab.plugins import CommandEngine, CompletionsClient, Latency, RandomDataset, Throughput

FIRST_TOKEN_MS, GAP_MS = 100, 10
INPUT_LEN, OUTPUT_LEN = 128, 200
REQUESTS_PER_STREAM = 4
SERVER = [sys.executable, str(Path(__file__).with_name("known_timing.py")), "{port}"]


def main(stream_counts: list[int], folder: Path) -> None:
    engine = CommandEngine([*SERVER, FIRST_TOKEN_MS, GAP_MS])
    metrics = {"latency": Latency(), "throughput": Throughput()}
    print("| streams | client | tokens/s | of the ideal | mean ttft error, ms | verdict |\n|" + "---|" * 6)
    for streams in stream_counts:
        dataset = RandomDataset(streams * REQUESTS_PER_STREAM, INPUT_LEN, OUTPUT_LEN)
        load = LoadOptions(concurrency=streams, warmups=0, window="all")
        point = Point(dataset, CompletionsClient(), engine, metrics, load=load)
        with engine.start(point.launch(folder / "server.log")) as handle:
            ours = measure(point, handle)
            report(
                streams, "inferlab", ours.metrics, " ".join(r.code for r in ours.verdict.reasons) or "valid"
            )
            for program in filter(shutil.which, ("vllm", "vllm-rs")):
                theirs = vllm_bench(program, str(handle.url), dataset, streams, folder)
                report(streams, f"{program} bench serve", theirs, "")


def vllm_bench(
    program: str, url: str, dataset: RandomDataset, streams: int, folder: Path
) -> dict[str, float]:
    flags = {
        "base-url": url,
        "model": SMALL_MODEL,
        "tokenizer": Path(hf_hub_download(SMALL_MODEL, "tokenizer.json")).parent,
        "dataset-name": "random",
        "random-input-len": dataset.input_len,
        "random-output-len": dataset.output_len,
        "num-prompts": dataset.num_prompts,
        "temperature": 0,
        "percentile-metrics": "ttft,tpot,itl,e2el",
        "max-concurrency": streams,
        "result-filename": folder / "vllm.json",
    }
    command = [program, "bench", "serve", "--save-result", "--disable-tqdm", "--ignore-eos"]
    subprocess.run(
        [*command, *(f"--{name}={value}" for name, value in flags.items())], check=True, capture_output=True
    )
    result: dict[str, float] = json.loads((folder / "vllm.json").read_text())
    return result


def report(streams: int, client: str, metrics: dict[str, float], verdict: str) -> None:
    ideal = streams * OUTPUT_LEN * 1000 / (FIRST_TOKEN_MS + (OUTPUT_LEN - 1) * GAP_MS)
    seen, error_ms = metrics["output_throughput"], metrics["mean_ttft_ms"] - FIRST_TOKEN_MS
    print(
        f"| {streams} | {client} | {seen:,.0f} | {seen / ideal:.0%} | {error_ms:.1f} | {verdict} |",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([int(count) for count in sys.argv[1:]] or [16, 512, 1024], Path(scratch))
