"""Traces, on the built-in engine and through the experiments that ship."""

import json
import subprocess

import pytest
from transformers import AutoTokenizer

from inferlab.contracts.options import LoadOptions
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point
from inferlab.plugins import Builtin, CompletionsClient, Resources, Server, TimedTraceDataset
from support.measuring import reasons
from support.models import SHARED_DATA, SMOLLM, write_model
from support.scripted_server import ScriptedServer
from support.sweeps import ROOT, RUN, read_results

pytestmark = pytest.mark.model
PAGE = 16
TRACES = [
    (ROOT / "experiments" / "made_up_trace.jsonl", 1),
    (SHARED_DATA / "mooncake_conversation_trace.jsonl", 1 / 16),
]


@pytest.fixture(scope="module")
def handle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    model = write_model(folder / "model", max_position_embeddings=8192)
    point = Point(None, CompletionsClient(), Builtin(device="cpu"), {}, model)
    with point.engine.start(point.launch(folder / "engine.log")) as started:
        yield started


def predicted_hits(rows, scale):
    """The tokens of each row's leading hashes that an earlier row had."""
    seen = set()
    for row in rows:
        known = sum(hash_id in seen for hash_id in row["hash_ids"])
        yield min(known * 512, row["input_length"]) * scale
        seen.update(row["hash_ids"])


@pytest.mark.parametrize(("path", "scale"), TRACES)
def test_cached_tokens_are_what_the_hashes_predict(handle, path, scale):
    if not path.is_file():
        pytest.skip("the public traces are not here")
    dataset = TimedTraceDataset(str(path), num_prompts=50, length_scale=scale, output_len=2)
    load = LoadOptions(concurrency=1, self_timed=False)
    metrics = {"server": Server(), "resources": Resources()}
    measured = measure(Point(dataset, CompletionsClient(), None, metrics, load=load), handle)

    rows = [json.loads(line) for line in path.read_text().splitlines()[:50]]
    cached = [record.cached_tokens for record in measured.records]
    assert cached == pytest.approx(list(predicted_hits(rows, scale)), abs=PAGE)
    assert measured.metrics["server_cache_hits"] == sum(cached) > 0
    assert measured.metrics["engine_memory_mb"] > 100
    assert reasons(measured) == set()


def test_token_drift_shows_that_only_ids_keep_their_lengths(tmp_path):
    with ScriptedServer(model=SMOLLM, tokenizer=AutoTokenizer.from_pretrained(SMOLLM)) as server:
        overrides = ["engine=remote", f"engine.url={server.url}", "output_dir=out", "tracking.uri=null"]
        finished = subprocess.run([RUN, "+experiment=token_drift", "strict=true", *overrides], cwd=tmp_path)
    assert finished.returncode == 1
    assert sorted(len(body["prompt"]) for body in server.bodies[:4]) == [2290, 6758, 7236, 7322]
    codes = [{reason["code"] for reason in r["verdict"]["reasons"]} for r in read_results(tmp_path / "out")]
    assert ["prompt_drift" in point for point in codes] == [False, True]
