"""The client against inferlab's own server, where they must agree on every token."""

import pytest

import inferlab
from inferlab import Request
from inferlab.cli import run as run_command
from inferlab.engine import LLM, EngineOptions
from inferlab.plugins import ChatClient, RandomDataset
from support.measuring import reasons, run
from support.models import SHARED_DATA, SMOLLM, write_llama2_tokenizer, write_model
from support.serving import serving
from support.sweeps import read_results

ON_CPU = EngineOptions(device="cpu", dtype="float32", cache_gb=0.1)


class Parrots:
    def requests(self, context):
        return [Request("🦜" * 6, 10, prefers_ignore_eos=True)]


def test_tokens_that_are_parts_of_a_character_are_each_timed():
    with LLM(SMOLLM, ON_CPU) as llm, serving(llm) as server:
        (choice,) = run(server, Parrots()).records[0].choices
    assert len(choice.text) < len(choice.chunk_times_s) == 10


def test_a_llama_2_tokenizer_gives_the_client_the_servers_count(tmp_path):
    write_llama2_tokenizer(model := write_model(tmp_path))
    with LLM(model, ON_CPU) as llm, serving(llm) as server:
        measured = run(server, RandomDataset(4, 40, 2), ChatClient())
    assert reasons(measured) == set()
    assert all(record.prompt_tokens == record.expected_prompt_tokens for record in measured.records)


@pytest.mark.skipif(not (SHARED_DATA / "wikidata_questions.jsonl").exists(), reason="needs the questions")
def test_wider_beams_find_as_many_answers_as_the_same_search_over_transformers():
    overrides = [
        *("dataset=prompts", f"dataset.path={SHARED_DATA}/wikidata_questions.jsonl", "dataset.output_len=16"),
        *("dataset.column=context", "dataset.reference_column=continuation", "+metric=quality"),
        *(f"request.choices_path={SHARED_DATA}/wikidata_answers.json", "request.beam_width=2,4,10"),
        *("request.ignore_eos=true", "client=direct", "load.concurrency=25"),
        *("engine.device=cpu", "engine.dtype=float32", "engine.cache_gb=0.5", "tracking.uri=null"),
    ]
    table = inferlab.load_results(inferlab.run_experiment(None, overrides))
    assert (100 * table["exact_match"]).tolist() == pytest.approx([34, 34, 34], abs=1.01)
    assert (100 * table["recall_at_10"]).tolist() == pytest.approx([48, 56, 71], abs=1.01)
    assert set(table["reasons"]) <= {"", "client_lag"}


@pytest.mark.parametrize("client", ["completions", "direct", "chat"])
def test_sessions_have_exact_lengths_and_reach_the_ideal_cache(tiny_model, client):
    sessions = ["dataset.turns=4", "dataset.input_len=160", "dataset.output_len=16", "dataset.num_prompts=3"]
    engine = [f"model={tiny_model}", f"client={client}", "engine.device=cpu"]
    caches = ["engine.prefix_caching=false,true"] * (client == "direct")
    assert run_command([*sessions, *engine, *caches, "output_dir=out", "tracking.uri=null"]) == 0
    for result in read_results("out"):
        metrics, verdict = result["metrics"], result["verdict"]
        is_cached = result["config"]["engine"]["prefix_caching"]
        assert {reason["code"] for reason in verdict["reasons"]} <= {"client_lag"}
        if client != "chat":  # random weights answer with tokens that their text does not encode to again
            assert metrics["total_input_tokens"] == 3 * (160 + 336 + 512 + 688)
            assert metrics["ideal_cache_hit_share"] == pytest.approx(
                (160 + 336 + 512) / (160 + 336 + 512 + 688)
            )
            assert metrics["cache_hit_share"] == metrics["ideal_cache_hit_share"] * is_cached
        assert ("cache_miss" in [note["code"] for note in verdict["notes"]]) == (not is_cached)
