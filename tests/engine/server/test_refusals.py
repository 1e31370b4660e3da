"""A wrong request gets a 4xx that names its fault, and harms nothing."""

import random
import re

import pytest

from inferlab.engine import LLM, EngineOptions
from inferlab.engine.requests.params import ChatParams, CompletionParams
from support.serving import CHAT, COMPLETIONS, serving

HELLO = [{"role": "user", "content": "hello"}]
GOOD = {"prompt": "a b", "messages": HELLO, "max_tokens": 2}
BEAMS = {"use_beam_search": True, "n": 2}
LONG_CALL = {"function": {"arguments": "x" * 10**6}}
TOOL = {"type": "function", "function": {"name": "add"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def among(*items):
    return {"structured_outputs": {"choice": list(items)}}


# The fields to add, the one at fault, and what the message must say of it.
ON_BOTH_ROUTES = [
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_tokens": 1.5}, "max_tokens", "integer"),
    ({"max_tokens": 1024}, "max_tokens", "context length, 1024"),
    ({"min_tokens": 3}, "min_tokens", "at most max_tokens"),
    ({"n": 0}, "n", "equal to 1"),
    ({"n": 1025}, "n", "1024"),
    ({"temperature": -1}, "temperature", "equal to 0"),
    ({"top_p": 0}, "top_p", "greater than 0"),
    ({"top_p": 1.1}, "top_p", "equal to 1"),
    ({"top_k": -2}, "top_k", "-1"),
    ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    ({"logit_bias": {"512": 1}}, "logit_bias", "0 to 511"),
    ({"logit_bias": {"cat": 1}}, "logit_bias", "integer"),
    ({"stop_token_ids": [-1]}, "stop_token_ids", "0 to 511"),
    ({"stop": [""]}, "stop", "at least 1"),
    ({"stop": "x", "detokenize": False}, "stop", "need text"),
    ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens", "1024"),
    ({"truncate_prompt_tokens": 1025}, "truncate_prompt_tokens", "1024"),
    ({"truncation_side": "middle"}, "truncation_side", "'left' or 'right'"),
    ({"stream": "yes"}, "stream", "boolean"),
    ({"stream_options": 1}, "stream_options", "object"),
    ({**BEAMS, "presence_penalty": 1}, "presence_penalty", "use_beam_search"),
    ({**BEAMS, "logit_bias": {"5": 1}}, "logit_bias", "use_beam_search"),
    ({**BEAMS, "min_tokens": 1}, "min_tokens", "use_beam_search"),
    ({"tools": [{"type": "function"}]}, "tools", "not supported"),
    ({"cache_salt": ""}, "cache_salt", "at least 1"),
    ({"cache_salt": 7}, "cache_salt", "string"),
    ({"n": 2, "best_of": 3}, "best_of", "equals n"),
    ({"beam_width": 1025}, "beam_width", "1024"),
    ({"beam_width": 2, "n": 3}, "n", "at most the 2 of beam_width"),
    ({"beam_width": 2, "use_beam_search": False}, "beam_width", "use_beam_search is false"),
    ({"beam_width": 2, "min_tokens": 1}, "min_tokens", "use_beam_search"),
    ({"beam_width_array": []}, "beam_width_array", "at least 1"),
    ({"beam_width_array": [2, 0]}, "beam_width_array", "beam_width_array.1"),
    ({"beam_width_array": [2, 4], "n": 5}, "n", "at most the 4 of beam_width_array"),
    ({"beam_width_array": [2, 4], "beam_width": 2}, "beam_width", "largest"),
    ({"catalog": "shoes"}, "catalog", "'shoes' is unknown"),
    ({**among("a"), "catalog": "shoes"}, "catalog", "together"),
    (among(), "structured_outputs", "no items"),
    (among("a", ""), "structured_outputs", "item 1 ('') is empty"),
    (among("a", []), "structured_outputs", "item 1 ([]) is empty"),
    (among("a", 7), "structured_outputs", "item 1 (7) must be"),
    (among([5, "a"]), "structured_outputs", "item 0 ([5, 'a']) must be"),
    (among([True]), "structured_outputs", "item 0 ([True]) must be"),
    (among([5], [6, 512]), "structured_outputs", "item 1 ([6, 512]) holds id 512"),
    (among([-1]), "structured_outputs", "holds id -1"),
    (among([2**63]), "structured_outputs", "0 to 511"),
    (among(["a", "<a_12>"]), "structured_outputs", "holds '<a_12>'"),
    (among([5] * 1025), "structured_outputs", "1 to 1,024"),
    (among("a" * 20_000), "structured_outputs", "16,384 characters"),
    (among(*"a" * 250_001), "structured_outputs", "250,000 items"),
    (among([5, 6]), "max_tokens", "takes 3 tokens, with the EOS token"),
    ({**among([5, 6, 7]), "ignore_eos": True}, "max_tokens", "takes 3 tokens"),
    ({**among("a"), "stop": "x"}, "stop", "with a catalog"),
    ({**among("a"), "stop_token_ids": [5]}, "stop_token_ids", "with a catalog"),
    ({**among("a"), "min_tokens": 1}, "min_tokens", "with a catalog"),
    ({**among("a"), "detokenize_candidates": True}, "detokenize_candidates", "with a catalog"),
    ({"structured_outputs": {"regex": "a+"}}, "structured_outputs", "'regex' is not supported"),
    ({"structured_outputs": {"choice": "a"}}, "structured_outputs", "list"),
    ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
]
CASES = [(route, *case) for route in (COMPLETIONS, CHAT) for case in ON_BOTH_ROUTES] + [
    (COMPLETIONS, {"prompt": None}, "prompt", "required"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "list of token ids"),
    (COMPLETIONS, {"prompt": [True]}, "prompt", "list of token ids"),
    (COMPLETIONS, {"prompt": [[5], [512]]}, "prompt", "id 512"),
    (COMPLETIONS, {"prompt": ["a"] * 10_001}, "prompt", "10,000"),
    (COMPLETIONS, {"prompt": ["a"] * 65, "n": 1024}, "prompt", "65,536 choices"),
    (
        COMPLETIONS,
        {"prompt": [[5] * 1000] * 9, "n": 1000, "return_token_ids": True},
        "return_token_ids",
        "Lower n",
    ),
    (COMPLETIONS, {"logprobs": 101}, "logprobs", "100"),
    (COMPLETIONS, {"truncation_strategy": "turns"}, "truncation_strategy", "chats only"),
    (
        COMPLETIONS,
        {"prompt": "a" * 9000, "truncate_prompt_tokens": 5, "echo": True, "n": 1000},
        "echo",
        "Lower n",
    ),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages", "0.content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "image_url"),
    (CHAT, {"messages": [{"role": "assistant", "content": None}]}, "messages", "0.content"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [LONG_CALL] * 3}]}, "messages", "2,097,152"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "not supported"),
    (CHAT, {"tools": [TOOL]}, "tools", "no place"),
    (CHAT, {"tools": [TOOL], "parallel_tool_calls": False}, "parallel_tool_calls", "not supported"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "messages", "no place"),
    ("/tokenize", {"tools": [TOOL]}, "tools", "no place"),
    (COMPLETIONS, {"top_logprobs": 2}, "top_logprobs", "chats only"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs=true"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
    (CHAT, {"truncation_strategy": "turns", "truncation_side": "right"}, "truncation_side", "left"),
    ("/tokenize", {"messages": None, "prompt": [5]}, "prompt", "string"),
    ("/detokenize", {"tokens": [512]}, "tokens", "0 to 511"),
]


@pytest.mark.parametrize(("route", "fields", "param", "limit"), CASES)
def test_a_wrong_field_is_named_with_its_limit_before_any_stream_starts(server, route, fields, param, limit):
    status, answer = server.call(route, {**GOOD, "stream": True, **fields})
    error = answer["error"]
    assert (status, error["code"], error["type"], error["param"]) == (
        400,
        400,
        "invalid_request_error",
        param,
    )
    assert re.search(rf"\b{param}\b", error["message"])
    assert limit in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}'],
)
def test_a_body_that_is_no_json_object_in_unicode_is_a_400(server, body):
    status, answer = server.call(COMPLETIONS, body)
    assert (status, "JSON" in answer["error"]["message"]) == (400, True)


def test_null_is_the_default_and_unknown_fields_are_ignored(server):
    nulls = dict.fromkeys([*CompletionParams.model_fields, "tools", "model", "stream", "stream_options"])
    body = {**nulls, "prompt": "a", "ignore_eos": True, "user": "x", "response_format": {"type": "text"}}
    assert server.ok(COMPLETIONS, body)["usage"]["completion_tokens"] == 16
    assert server.ok(COMPLETIONS, {**body, "max_tokens": 3.0})["usage"]["completion_tokens"] == 3
    assert server.ok("/tokenize", {"prompt": "a", "self": 1})["count"] == 1


def test_unknown_models_routes_and_methods_get_an_error_object(server):
    assert server.call(CHAT, {**GOOD, "model": "other"})[1]["error"]["code"] == 404
    assert server.call("/v1/embeddings", {})[1]["error"]["code"] == 404
    assert server.call(COMPLETIONS)[1]["error"]["code"] == 405


def test_a_body_may_have_32_mib(server):
    body = b'{"prompt": "a", "max_tokens": 1}'
    assert server.call(COMPLETIONS, body.ljust(32 * 2**20))[0] == 200
    status, answer = server.call(COMPLETIONS, body.ljust(32 * 2**20 + 1))
    assert (status, "32 MiB" in answer["error"]["message"]) == (413, True)


def test_a_request_that_could_never_fit_the_cache_is_refused_at_once(tiny_model):
    with LLM(tiny_model, EngineOptions(device="cpu", cache_gb=0.0001)) as llm, serving(llm) as server:
        status, answer = server.call(COMPLETIONS, {**GOOD, **BEAMS, "n": 100, "max_tokens": 100})
        assert (status, "cache_gb" in answer["error"]["message"]) == (400, True)
        # With no max_tokens, a chat takes the room that the cache has.
        usage = server.ok(CHAT, {"messages": HELLO, "ignore_eos": True})["usage"]
        pages = sum(count for name, count in server.metrics().items() if name.startswith("cache_pages"))
        assert usage["total_tokens"] == pytest.approx(16 * pages, abs=16)


def test_no_odd_value_brings_a_5xx_or_changes_a_later_answer(server):
    rng = random.Random(0)
    probe = {"prompt": "a b", "temperature": 0}
    before = server.ok(COMPLETIONS, probe)["choices"]
    names = sorted({*CompletionParams.model_fields, *ChatParams.model_fields, "stream", "tokens"})
    odd = [None, True, False, 0, 1, -1, 2, 10, 100, 2**63 - 1, 2**64, 1e-300, 1e300, 0.5, "", "a", "turns"]
    odd += [[], [0], [[]], [None], ["a"], [{}], {}, {"0": -1e300}, {"1": 1e300}, {"a": {}}]
    for _ in range(1500):
        fields = {name: rng.choice(odd) for name in rng.sample(names, rng.randint(1, 3))}
        route = rng.choice([COMPLETIONS, COMPLETIONS, CHAT, CHAT, "/tokenize", "/detokenize"])
        body = {**GOOD, **rng.choice([{}, BEAMS]), "max_completion_tokens": 2, **fields}
        status, answer = server.call(route, body)
        assert status in (200, 400), (route, fields, answer)
        assert "server_error" not in str(answer), (route, fields)
    assert server.ok(COMPLETIONS, probe)["choices"] == before
