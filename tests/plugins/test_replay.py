"""Traces on the built-in engine."""

import json

import pytest

from inferlab.measurement import measure
from inferlab.options import LoadOptions
from inferlab.plugins import Builtin, CompletionsClient, Resources, Server, TimedTraceDataset
from inferlab.point import Point
from support.measuring import reasons
from support.models import SHARED_DATA, write_model
from support.sweeps import ROOT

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
