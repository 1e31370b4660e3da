"""SmolLM2 in float32 against recorded rankings of real catalogs, and semantic ids on a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from inferlab.engine import LLM, EngineOptions, read_catalog
from support.models import SHARED_DATA, SMOLLM, write_model
from support.serving import serving, text_of

RECORDING = SHARED_DATA / "catalog_answers.jsonl"
CASES = [json.loads(line) for line in RECORDING.read_text().splitlines()] if RECORDING.exists() else []

pytestmark = pytest.mark.skipif(not CASES, reason="needs the recorded answers")


@pytest.fixture(scope="module")
def server():
    with LLM(SMOLLM, EngineOptions(dtype="float32", cache_gb=0.25)) as llm, serving(llm) as caller:
        yield caller


def check(server, case):
    items = read_catalog(SHARED_DATA / case["catalog"])
    choices = server.ok(case["route"], {**case["request"], "structured_outputs": {"choice": items}})[
        "choices"
    ]
    assert [choice["item"] for choice in choices] == case["expect"]["items"], case["name"]
    assert [choice["score"] for choice in choices] == pytest.approx(case["expect"]["scores"], abs=0.002)
    assert [text_of(choice) for choice in choices] == [items[choice["item"]] for choice in choices]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_case_matches_alone(server, case):
    check(server, case)


def test_all_cases_match_at_once(server):
    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(lambda case: check(server, case), CASES))


def test_transformers_gives_the_same_rankings():
    """Its searches of width 50 and 1,000 would take minutes."""
    narrow = [case for case in CASES if "beam_width" not in case["request"]]
    with (
        LLM(SMOLLM, EngineOptions(dtype="float32"), core="transformers") as llm,
        serving(llm) as server,
        ThreadPoolExecutor(len(narrow)) as pool,
    ):
        list(pool.map(lambda case: check(server, case), narrow))


def test_semantic_ids_load_on_a_model_that_has_their_tokens(tmp_path):
    path = SHARED_DATA / "semantic_ids.json"
    items = list(json.loads(path.read_text()).values())
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path / "plain", with_weights=False))
    tokenizer.add_tokens([f"<{place}_{code}>" for place in "abc" for code in range(256)], special_tokens=True)
    tokenizer.save_pretrained(write_model(tmp_path, vocab_size=len(tokenizer)))
    with LLM(str(tmp_path), EngineOptions(dtype="float32", catalogs={"amazon": str(path)})) as llm:
        assert llm.catalogs == {"amazon": 3686}
        beams = llm.generate("".join(items[0]), catalog="amazon", beam_width=256, n=50, ignore_eos=True)
    assert len({beam.text for beam in beams}) == 50
    for beam in beams:
        assert beam.text == "".join(items[beam.item])
        assert items.index(items[beam.item]) == beam.item
