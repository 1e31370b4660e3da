"""Refusals, errors, counts and results in the forms that other servers give them."""

import base64
import json
import struct
from dataclasses import dataclass

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from inferlab import Chat, ConfigError, Request, Session
from inferlab.plugins import (
    ChatClient,
    EmbeddingsClient,
    PromptsDataset,
    RandomDataset,
    RerankClient,
    SglangClient,
)
from support.measuring import Ids, Words, alarms, reasons, run
from support.scripted_server import DONE, ScriptedServer, delta, event, stream, text, usage

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is the Louvre?"}]


def answered(answer, dataset=None, client=None, *, card=None, **options):
    """`answer` is JSON or, as a tuple, the pieces of a stream."""

    async def script(request, body):
        return await stream(request, *answer) if isinstance(answer, tuple) else web.json_response(answer)

    with ScriptedServer(script=script, card=card, virtual_time=True) as server:
        return run(server, dataset, client, **options)


@dataclass(frozen=True)
class Given:
    given: list

    def requests(self, context):
        return self.given


def test_a_file_of_messages_is_sent_as_chats_by_the_default_client(tmp_path, tiny_model):
    paths = []

    async def note_the_path(request, body):
        paths.append(request.path)

    (tmp_path / "rows.json").write_text(json.dumps([{"messages": MESSAGES}, {"prompt": "Once upon a"}]))
    with ScriptedServer(script=note_the_path, tokenizer=AutoTokenizer.from_pretrained(tiny_model)) as server:
        dataset = PromptsDataset(str(tmp_path / "rows.json"), output_len=2)
        measured = run(server, dataset, tokenizer=tiny_model, concurrency=1)
    assert paths == ["/v1/chat/completions", "/v1/completions"]
    assert (server.bodies[0]["messages"], server.bodies[1]["prompt"]) == (MESSAGES, "Once upon a")
    assert all(record.prompt_tokens == record.expected_prompt_tokens for record in measured.records)


def test_sglangs_own_route_gets_messages_through_the_template(tiny_model):
    bodies = []

    async def generate(request):
        if request.path != "/generate":
            raise web.HTTPNotFound
        bodies.append(await request.json())
        return web.json_response({"text": "a", "meta_info": {"finish_reason": {"type": "stop"}}})

    first, second = Request(Chat(MESSAGES), 2), Request(Chat(MESSAGES[1:]), 2, continues=True)
    with ScriptedServer(elsewhere=generate) as server:
        run(server, Given([first]), SglangClient(), tokenizer=tiny_model)
        with pytest.raises(ConfigError, match=r"dataset\.history=recorded"):
            run(server, Given([Session([first, second])]), SglangClient(), tokenizer=tiny_model)
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    assert [body["input_ids"] for body in bodies] == [expected["input_ids"]]


@pytest.mark.parametrize(
    "answer",
    [
        (delta(content="Sure"), delta("content_filter"), DONE),
        (delta("sensitive", content="a"), DONE),
        (delta(refusal="I can"), delta(refusal="not"), delta("stop"), DONE),
        {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]},
        {"choices": [{"message": {"content": None, "refusal": "I cannot"}, "finish_reason": "stop"}]},
    ],
)
def test_a_refusal_is_no_finished_answer(answer):
    assert "refused to answer" in answered(answer, Words(), ChatClient()).failure


@pytest.mark.parametrize(
    ("counts", "written"),
    [
        ({"prompt_cache_hit_tokens": 60, "prompt_cache_miss_tokens": 40}, None),
        ({"cached_tokens": 60}, None),
        ({"prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}}, 30),
        ({"prompt_tokens_details": {"cached_tokens": 60, "cache_creation_input_tokens": 30}}, 30),
        ({"prompt_tokens_details": {"cached_tokens": 0}, "cache_read_input_tokens": 60}, None),
        ({"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}, 30),
        ({"prompt_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}, 30),
    ],
)
def test_cached_tokens_are_read_under_each_providers_names(counts, written):
    counts = {"prompt_tokens": 100, "completion_tokens": 1, "total_tokens": 101} | counts
    (record,) = answered((text(" a", "stop"), event({"usage": counts}), DONE), Words()).records
    assert (record.prompt_tokens, record.cached_tokens, record.output_tokens) == (100, 60, 1)
    assert record.row().get("cache_write_tokens") == written


@pytest.mark.parametrize("streams", [True, False])
def test_the_usage_of_inferlabs_own_server_is_audited_too(streams, tiny_model):
    whole = {"choices": [{"text": " a b", "finish_reason": "stop"}], "usage": usage(8, 32)}
    pieces = text(" a"), text(" b", "stop"), event({"usage": usage(8, 32)}), DONE
    options = {
        "card": {"extensions": ["detokenize"]},
        "tokenizer": tiny_model,
        "request": {"stream": streams},
    }
    measured = answered(pieces if streams else whole, Ids(output_len=32), **options)
    assert (measured.metrics["total_output_tokens"], alarms(measured).keys()) == (2, {"usage_mismatch"})


def test_usage_is_held_against_the_ids_where_no_text_was_asked_for():
    answer = {"choices": [{"token_ids": [5, 6], "finish_reason": "stop"}], "usage": usage(8, 32)}
    options = {"card": {"extensions": ["detokenize"]}, "request": {"stream": False, "detokenize": False}}
    assert answered(answer, Ids(output_len=32), **options).metrics["total_output_tokens"] == 2


def test_a_server_that_refuses_return_token_ids_is_not_sent_it_again(tiny_model):
    async def as_tensorrt_llm(request, body):
        if "return_token_ids" not in body:
            return None
        message = "[{'type': 'extra_forbidden', 'loc': ('body', 'return_token_ids'), 'input': True}]"
        return web.json_response({"object": "error", "message": message, "code": 400}, status=400)

    with ScriptedServer(script=as_tensorrt_llm, virtual_time=True) as server:
        measured = run(server, RandomDataset(2, 10, 2, turns=3), tokenizer=tiny_model, concurrency=1)
    assert (measured.metrics["completed"], measured.metrics["failed"]) == (6, 0)
    assert ["return_token_ids" in body for body in server.bodies] == [True] + [False] * 6


def test_a_servers_error_is_kept_as_plain_text():
    async def in_colour(request, body):
        return web.Response(status=500, text="\x1b[1;31mno\x1b[0m\x1b]0;way\x07\x9b\u202eout")

    with ScriptedServer(script=in_colour) as server:
        assert run(server).records[0].error == "HTTP 500: no ]0;way   out"


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


@pytest.mark.parametrize(
    ("vector", "is_usable"),
    [
        ([0.0, 0.5], True),
        (packed(0.0, 0.5), True),
        ([None, None], False),
        ([0.5, None], False),
        ([0.5, float("nan")], False),
        (packed(0.5, float("inf")), False),
        ([], False),
        (None, False),
    ],
)
def test_a_vector_that_is_not_all_numbers_is_an_error(vector, is_usable):
    answer = {"data": [{"embedding": [0.5, 0.5]}, {"embedding": vector}]}
    assert reasons(answered(answer, Words(2), EmbeddingsClient(2))) == (set() if is_usable else {"errors"})


@pytest.mark.parametrize(
    ("scores", "fields", "codes"),
    [
        ([0.9], {"top_n": 1}, set()),
        ([0.9, 0.0], {"top_k": 2}, set()),
        ([0.9, 0.5, 0.0], {"top_n": 10}, set()),
        ([0.9, 0.5, 0.0], {"top_n": 1}, {"ignored_setting"}),
        ([0.9], {"top_n": 2}, {"ignored_setting"}),
        ([0.9, 0.5, None], {}, {"errors"}),
    ],
)
def test_a_reranker_gives_as_many_scores_as_were_asked_for(scores, fields, codes):
    answer = {"results": [{"relevance_score": score} for score in scores]}
    assert reasons(answered(answer, Words(3), RerankClient(3), request={"extra_body": fields})) == codes


@pytest.mark.parametrize(("returned", "tokens"), [(3, 150), (2, None)])
def test_sglangs_rerank_answers_with_a_bare_list(returned, tokens):
    answer = [{"score": 0.5, "index": n, "meta_info": {"prompt_tokens": 50}} for n in range(returned)]
    measured = answered(answer, Words(3), RerankClient(3), request={"extra_body": {"top_n": returned}})
    assert (reasons(measured), measured.records[0].prompt_tokens) == (set(), tokens)
    assert measured.metrics["total_items"] == 3


def test_no_client_overrules_a_catalogs_length_penalty():
    with ScriptedServer() as server:
        run(server, request={"catalog": "colours", "beam_width": 2})
    assert "length_penalty" not in server.bodies[0]
