import re

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from inferlab.contracts.findings import INVALID, SIGNATURE, WARNINGS
from inferlab.plugins import ChatClient, CompletionsClient, Latency, PromptsDataset, RandomDataset
from support.measuring import Ids, notes, reasons, run
from support.models import SMOLLM
from support.scripted_server import ScriptedServer, usage
from support.sweeps import ROOT

OURS = {"extensions": ["truncation_strategy", "detokenize", "detokenize_candidates"]}


def answering(texts=("a",), counts=None):
    async def script(request, body):
        return web.json_response({"choices": [{"text": text} for text in texts], "usage": counts})

    return ScriptedServer(script=script)


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"{word} " * 40 + "\n" for word in "abc"))
    return PromptsDataset(str(path), output_len=2)


def test_a_faithful_server_gets_a_clean_verdict():
    with ScriptedServer(ttft_s=0.1, virtual_time=True) as server:
        verdict = run(server, Ids(80), metrics={"latency": Latency([90])}, concurrency=10).verdict
    assert (verdict.valid, verdict.reasons, verdict.notes) == (True, [], [])


def test_one_failure_makes_the_point_invalid_but_not_failed():
    async def script(request, body):
        return web.Response(status=500, text="boom") if body["prompt"][0] == 1 else None

    with ScriptedServer(script=script) as server:
        measured = run(server, Ids(3))
    assert not measured.verdict.valid
    assert measured.verdict.reasons[0].message.startswith(
        "1 of 3 requests failed, most often with: HTTP 500."
    )
    assert measured.failure is None


@pytest.mark.parametrize("client", [CompletionsClient("decoded"), ChatClient("decoded")])
@pytest.mark.model
def test_plainly_decoded_prompts_drift(client):
    with ScriptedServer(tokenizer=AutoTokenizer.from_pretrained(SMOLLM)) as server:
        assert reasons(run(server, RandomDataset(2, 500, 1), client, tokenizer=SMOLLM)) == {"prompt_drift"}


@pytest.mark.parametrize(
    ("request_options", "server", "expected"),
    [
        ({"ignore_eos": True}, {"counts": usage(8, 3)}, set()),
        ({"ignore_eos": True}, {"counts": usage(8, 2)}, {"short_output"}),
        ({}, {"counts": usage(8, 2)}, set()),
        ({}, {"texts": ["a b c d"], "counts": usage(8, 4)}, {"ignored_setting"}),
        ({}, {"counts": usage(9, 3)}, {"prompt_drift"}),
        ({"beam_width": 2, "ignore_eos": True}, {"texts": "ab", "counts": usage(8, 6)}, set()),
        ({"beam_width": 2, "ignore_eos": True}, {"texts": "ab", "counts": usage(8, 3)}, {"short_output"}),
        ({"beam_width": 2, "ignore_eos": True}, {"texts": "a", "counts": usage(8, 3)}, {"ignored_setting"}),
        ({"beam_width": 2}, {"texts": "aa", "counts": usage(8, 6)}, {"ignored_setting"}),
        ({"n": 2}, {"texts": "aa", "counts": usage(8, 6)}, set()),
        ({"truncate_prompt_tokens": 5}, {"counts": usage(5, 3)}, set()),
        ({"truncate_prompt_tokens": 5}, {"counts": usage(8, 3)}, {"ignored_setting"}),
        ({"truncate_prompt_tokens": 5}, {"counts": usage(4, 3)}, {"prompt_drift"}),
        ({"truncate_prompt_tokens": 50}, {"counts": usage(8, 3)}, set()),
    ],
)
def test_the_servers_counts_are_held_to_what_was_asked(request_options, server, expected):
    with answering(**server) as running:
        assert reasons(run(running, request=request_options)) == expected


@pytest.mark.parametrize("extension", [{"detokenize": False}, {"detokenize_candidates": True}])
@pytest.mark.parametrize(("card", "expected"), [(OURS, set()), ({}, {"ignored_setting"})])
def test_an_extension_counts_only_where_it_is_listed(extension, card, expected):
    with ScriptedServer(card=card) as server:
        assert reasons(run(server, request=extension)) == expected


@pytest.mark.parametrize(("card", "noted"), [(OURS, False), ({}, True)])
def test_a_foreign_servers_beams_are_unverified(card, noted):
    with ScriptedServer(card=card) as server:
        measured = run(server, request={"beam_width": 3})
    assert reasons(measured) == set()
    assert ("unverified: the server does not say whether" in notes(measured)) == noted


def test_real_prompts_left_in_a_cache_contaminate_the_next_run(prompts, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    with ScriptedServer(caching=True, can_reset=False, tokenizer=tokenizer) as server:
        first, second = (run(server, prompts, ChatClient(), tokenizer=tiny_model) for _ in range(2))
    assert reasons(first) == set()
    assert reasons(second) == {"cache_contamination"}
    assert "its cache held earlier traffic" in second.verdict.reasons[-1].message


def test_a_prefix_that_prompts_share_is_no_contamination(tiny_model):
    with ScriptedServer(caching=True) as server:
        measured = run(server, RandomDataset(4, 40, 1, prefix_len=48), tokenizer=tiny_model, warmups=1)
    assert sum(record.cached_tokens for record in measured.records) == 3 * 48
    assert reasons(measured) == set()


@pytest.mark.model
def test_a_template_that_the_warm_up_cached_is_no_contamination():
    with ScriptedServer(caching=True, tokenizer=AutoTokenizer.from_pretrained(SMOLLM)) as server:
        measured = run(server, RandomDataset(2, 40, 1), ChatClient(), tokenizer=SMOLLM, warmups=1)
    assert [record.cached_tokens for record in measured.records] == [16, 16]
    assert reasons(measured) == set()


def test_prompts_that_truncation_makes_equal_are_no_contamination(tmp_path, tiny_model):
    (tmp_path / "prompts.txt").write_text("".join(word + " z" * 40 + "\n" for word in "abc"))
    with ScriptedServer(caching=True, tokenizer=AutoTokenizer.from_pretrained(tiny_model)) as server:
        dataset = PromptsDataset(str(tmp_path / "prompts.txt"), output_len=1)
        measured = run(server, dataset, request={"truncate_prompt_tokens": 32}, tokenizer=tiny_model)
    assert sum(record.cached_tokens for record in measured.records) == 2 * 32
    assert reasons(measured) == set()


@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()])
def test_text_needs_no_tokenizer_and_its_counts_are_then_the_servers(prompts, client):
    with ScriptedServer(model="an alias") as server:
        measured = run(server, prompts, client, request={"truncate_prompt_tokens": 25}, warmups=1)
    assert measured.metrics["total_input_tokens"] == 3 * 25
    assert reasons(measured) == set()
    assert "server's own count" in notes(measured)


def test_without_usage_the_tokenizer_counts_and_a_note_says_so(tiny_model):
    with answering([" a b"]) as server:
        counted, uncounted = run(server, tokenizer=tiny_model), run(server)
    assert (counted.metrics["total_input_tokens"], counted.metrics["total_output_tokens"]) == (8, 2)
    assert "counted by the tokenizer" in notes(counted)
    assert "total_output_tokens" not in uncounted.metrics
    assert "could not be counted" in notes(uncounted)


def test_a_percentile_of_too_few_requests_gets_a_note():
    with ScriptedServer(virtual_time=True) as server:
        assert (
            notes(run(server, Ids(99), concurrency=1))
            == "few_samples: 99 requests are too few for a percentile: p99 needs 100"
        )
        assert notes(run(server, Ids(100), concurrency=1)) == ""


def test_the_docs_explain_every_code():
    sources = [*(ROOT / "framework").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
    used = {code for file in sources for code in re.findall(r'Finding\(\s*"(\w+)"', file.read_text())}
    explained = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/verdict.md").read_text(), re.MULTILINE))
    assert explained == {*used, *INVALID, *WARNINGS, SIGNATURE}
