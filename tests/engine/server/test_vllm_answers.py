"""SmolLM2 in float32 against what vLLM answered."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferlab.engine import LLM, EngineOptions
from support.models import SHARED_DATA, SMOLLM
from support.serving import serving, text_of

RECORDING = SHARED_DATA / "vllm_answers.jsonl"
CASES = [json.loads(line) for line in RECORDING.read_text().splitlines()] if RECORDING.exists() else []

pytestmark = pytest.mark.skipif(not CASES, reason="needs the recorded answers")


@pytest.fixture(scope="module")
def server():
    with LLM(SMOLLM, EngineOptions(dtype="float32", cache_gb=0.25)) as llm, serving(llm) as caller:
        yield caller


def check(server, case):
    status, answer = server.call(case["route"], {"model": SMOLLM, **case["request"]})
    assert status == case["expect"]["status"], case["name"]
    if status == 200:
        compare(case, [{**choice, "text": text_of(choice)} for choice in answer["choices"]], answer["usage"])


def check_streamed(server, case):
    *chunks, last = server.stream(
        case["route"], {**case["request"], "stream_options": {"include_usage": True}}
    )
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    choices = []
    for index in sorted({piece["index"] for piece in pieces}):
        own = [piece for piece in pieces if piece["index"] == index]
        assert not any(piece["finish_reason"] for piece in own[:-1])
        logprobs = [
            value for piece in own for value in (piece.get("logprobs") or {}).get("token_logprobs", [])
        ]
        choices.append(
            {
                "index": index,
                "text": "".join(map(text_of, own)),
                "token_ids": [token for piece in own for token in piece.get("token_ids", [])],
                "finish_reason": own[-1]["finish_reason"],
                "logprobs": {"token_logprobs": logprobs},
            }
        )
    assert last["choices"] == []
    compare(case, choices, last["usage"])


def compare(case, choices, usage):
    expect = case["expect"]
    assert {name: usage[name] for name in expect["usage"]} == expect["usage"], case["name"]
    for index, (choice, expected) in enumerate(zip(choices, expect["choices"], strict=True)):
        assert choice["index"] == index
        for name, value in expected.items():
            if name == "token_logprobs":
                assert choice["logprobs"][name] == pytest.approx(value, abs=2e-4)
            else:
                assert choice[name] == value, case["name"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_case_matches_alone(server, case):
    check(server, case)


def test_all_cases_match_at_once(server):
    server.ok("/reset_prefix_cache", {})
    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(lambda case: check(server, case), CASES))


def test_all_cases_match_streamed(server):
    answered = [case for case in CASES if case["expect"]["status"] == 200]
    with ThreadPoolExecutor(len(answered)) as pool:
        list(pool.map(lambda case: check_streamed(server, case), answered))
