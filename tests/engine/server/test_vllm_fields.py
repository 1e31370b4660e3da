"""Every field of vLLM 0.36's completion and chat requests is obeyed, is refused, or changes no answer."""

from unittest import mock

import pytest

from inferlab.engine import LLM, EngineOptions
from inferlab.engine.requests.params import ChatParams
from inferlab.engine.requests.tokenizer import Tokenizer
from support.serving import CHAT, COMPLETIONS, serving

HELLO = [{"role": "user", "content": "hello"}]
ASK = {COMPLETIONS: {"prompt": "a b c d"}, CHAT: {"messages": HELLO}}
SEEDED = {"seed": 0, "max_tokens": 6, "request_id": "1"}
ENDS, REPEATS = {"logit_bias": {"2": 100}}, {"logit_bias": {"300": 8}, "temperature": 0}
BEAMS, STREAMS = {"use_beam_search": True, "n": 2}, {"stream": True}

# Each field, a value with which vLLM answers otherwise, and what else a request needs to show that.
OF_BOTH = [
    ("allowed_token_ids", [5], {}),
    ("bad_words", ["a"], {}),
    ("ec_transfer_params", {"do_remote_encode": True}, {}),
    ("frequency_penalty", 2, REPEATS),
    ("ignore_eos", True, ENDS),
    ("include_stop_str_in_output", True, REPEATS | {"stop": " "}),
    ("kv_transfer_params", {"do_remote_decode": True}, {}),
    ("length_penalty", 2, BEAMS),
    ("logit_bias", {"300": 100}, {}),
    ("logprob_token_ids", [5], {}),
    ("max_completion_tokens", 2, {}),
    ("max_tokens", 2, {}),
    ("min_p", 1, {}),
    ("min_tokens", 3, ENDS),
    ("n", 2, {}),
    ("presence_penalty", -2, {"temperature": 0, "max_tokens": 40}),
    ("priority", 1, {}),
    ("prompt_logprobs", 1, {}),
    ("repetition_detection", {"max_pattern_size": 1, "min_count": 2}, {}),
    ("repetition_penalty", 100, REPEATS),
    ("request_id", "2", {}),
    ("response_format", {"type": "json_object"}, {}),
    ("return_token_ids", True, {}),
    ("return_tokens_as_token_ids", True, {}),
    ("return_weight_versions", True, {}),
    ("seed", 1, {}),
    ("skip_special_tokens", False, ENDS | {"ignore_eos": True}),
    ("stop", " ", REPEATS),
    ("stop_token_ids", [300], REPEATS),
    ("stream", True, {}),
    ("stream_interval", 4, STREAMS),
    ("stream_options", {"include_usage": True}, STREAMS),
    ("structured_outputs", {"choice": ["a"]}, {}),
    ("temperature", 0, {}),
    ("thinking_token_budget", 0, {}),
    ("top_k", 1, {}),
    ("top_p", 0.01, {}),
    ("truncate_prompt_tokens", 2, {}),
    ("truncation_side", "right", {"truncate_prompt_tokens": 2}),
    ("use_beam_search", True, {}),
    ("vllm_xargs", {"target_token": 5}, {}),
    ("watermarking", True, {}),
]
OF_COMPLETIONS = [("echo", True, {}), ("logprobs", 1, {}), ("prompt_embeds", "AAAA", {}), ("suffix", "z", {})]
BEGUN = {"messages": [*HELLO, {"role": "assistant", "content": "a b"}]}
OF_CHATS = [
    ("add_generation_prompt", False, {}),
    ("chat_template", "{{ messages }}", {}),
    ("continue_final_message", True, BEGUN),
    ("documents", [{"title": "a", "text": "b"}], {}),
    ("echo", True, BEGUN),
    ("include_reasoning", False, {}),
    ("logprobs", True, {}),
    ("reasoning_effort", "low", {}),
    ("return_prompt_text", True, {}),
    ("tool_choice", "required", {}),
    ("tools", [{"type": "function", "function": {"name": "add"}}], {}),
    ("top_logprobs", 2, {"logprobs": True}),
]
CASES = [(COMPLETIONS, *case) for case in OF_BOTH + OF_COMPLETIONS] + [(CHAT, *c) for c in OF_BOTH + OF_CHATS]
ELSEWHERE = {"add_special_tokens", "cache_salt", "chat_template_kwargs", "messages"}  # other files test these
EXTENSIONS = {
    "beam_width": (3, {}),
    "beam_width_array": ([1, 3], {}),
    "catalog": ("ids", {}),
    "detokenize": (False, {}),
    "detokenize_candidates": (True, BEAMS),
    "structured_outputs": ({"choice": ["a"]}, BEAMS),
    "truncation_strategy": ("turns", {"truncate_prompt_tokens": 22, "return_token_ids": True}),
}

# They are for routers, other routes, images, experts, or decoders that put spaces between tokens.
WITHOUT_EFFECT = {
    "media_io_kwargs": {"video": {"num_frames": 1}},
    "mm_payload": "none",
    "mm_processor_kwargs": {"max_pixels": 1},
    "parallel_tool_calls": False,  # with no tools
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "routed_experts_prompt_start": 1,
    "session_id": "a",
    "spaces_between_special_tokens": False,
    "user": "a",
}
SWITCHED_OFF = {
    "bad_words": [],
    "include_reasoning": True,
    "kv_transfer_params": None,
    "logprob_token_ids": [],
    "priority": 0,
    "repetition_detection": {"max_pattern_size": 0},
    "return_prompt_text": False,
    "return_weight_versions": False,
    "stream_interval": 1,
    "thinking_token_budget": -1,
    "vllm_xargs": {},
    "watermarking": False,
}


def said(server, route, fields):
    """The answer without what differs from one call to the next."""
    server.ok("/reset_prefix_cache", {})
    body = ASK[route] | SEEDED | fields
    if body.get("stream"):
        return [chunk | {"created": 0} for chunk in server.stream(route, body)]
    return server.ok(route, body) | {"created": 0}


@pytest.mark.parametrize(("route", "name", "value", "others"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES])
def test_a_field_that_changes_the_answer_is_obeyed_or_refused_by_name(server, route, name, value, others):
    without = said(server, route, others)
    status, answer = server.call(route, ASK[route] | SEEDED | others | {name: value})
    if status == 200:
        assert said(server, route, others | {name: value}) != without
    else:
        assert (status, answer["error"]["param"]) == (400, name)


@pytest.mark.parametrize("route", ASK)
@pytest.mark.parametrize("fields", [WITHOUT_EFFECT, SWITCHED_OFF], ids=["without effect", "switched off"])
def test_the_other_fields_are_accepted(server, route, fields):
    assert said(server, route, fields) == said(server, route, {})


def test_the_model_list_names_the_fields_that_vllm_lacks_and_each_has_an_effect(tiny_model):
    """A benchmark sends these only to a server that lists them."""
    vllms = {name for _, name, *_ in CASES} | WITHOUT_EFFECT.keys() | ELSEWHERE
    options = EngineOptions(device="cpu", dtype="float32", catalogs={"ids": "random:9x2"})
    with LLM(tiny_model, options) as llm, serving(llm) as server:
        listed = server.ok("/v1/models")["data"][0]["extensions"]
        assert ChatParams.model_fields.keys() - vllms - {"best_of"} <= set(listed)
        for name in listed:
            value, others = EXTENSIONS[name]
            with mock.patch.object(
                Tokenizer, "decode", autospec=True, side_effect=Tokenizer.decode
            ) as decode:
                without = said(server, CHAT, others), decode.call_count
                decode.reset_mock()
                assert (said(server, CHAT, others | {name: value}), decode.call_count) != without, name


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 9}])
def test_max_completion_tokens_limits_a_completion(server, limits):
    body = {"prompt": "a", "ignore_eos": True, "max_completion_tokens": 2} | limits
    assert server.ok(COMPLETIONS, body)["usage"]["completion_tokens"] == 2
    body |= {"prompt": [5] * 2000, "truncate_prompt_tokens": -1}
    assert server.ok(COMPLETIONS, body)["usage"]["total_tokens"] == 1024
