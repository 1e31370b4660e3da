"""Whatever the limits allow, one request neither fills the memory nor keeps the others waiting."""

import gc
import json
import random
import socket
import threading
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, closing

import pytest

from inferlab.engine import LLM, EngineOptions, RequestError
from inferlab.engine.requests import mailbox
from inferlab.engine.server import bodies, budget
from support.serving import CHAT, COMPLETIONS, serving, until

PROBE = {"prompt": "a b", "temperature": 0, "max_tokens": 3}
ENDLESS = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


def refusal(server, body, route=COMPLETIONS):
    status, answer = server.call(route, body)
    assert status == 400
    return answer["error"]["message"]


def is_idle(server):
    metrics = server.metrics()
    return not (
        metrics["num_requests_running"] or metrics["num_requests_waiting"] or metrics["cache_pages.used"]
    )


@pytest.mark.parametrize(
    ("field", "limit"),
    [
        (b'"ignored": [' + b"[]," * 10**7 + b"[]]", "300,000 JSON lists"),
        (b'"prompt": [' + b"5," * 16 * 10**6 + b'5], "truncate_prompt_tokens": 8', "2,097,152 JSON values"),
        (b'"logit_bias": {' + b'"1":1,' * 10**6 + b'"1":1}', "keys"),
    ],
    ids=["lists", "ids", "keys"],
)
def test_json_that_would_take_long_is_refused_unparsed(server, monkeypatch, field, limit):
    monkeypatch.setattr(bodies, "orjson", None)
    assert limit in refusal(server, b'{"max_tokens": 1, ' + field + b"}")


def test_a_million_ids_and_any_text_are_within_the_limits(server):
    for prompt in ([5] * 10**6, '[{:,"\\' * 10**6):
        assert (
            server.ok(COMPLETIONS, {"prompt": prompt, "truncate_prompt_tokens": 8})["usage"]["prompt_tokens"]
            == 8
        )


def test_what_strings_hold_is_not_counted_wherever_the_blocks_end(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(1, 9)
        raw = json.dumps(
            {"x": [["".join(rng.choices('\\"[{:', k=rng.randrange(6)))] for _ in range(count)]}
        ).encode()
        monkeypatch.setattr(bodies, "BLOCK_BYTES", rng.randint(1, 7))
        monkeypatch.setattr(bodies, "MAX_STRUCTURES", count + 3)  # the object, its key and its list
        assert bodies.read_json(raw) == json.loads(raw)
        monkeypatch.setattr(bodies, "MAX_STRUCTURES", count + 2)
        with pytest.raises(RequestError, match="lists"):
            bodies.read_json(raw)


def test_text_that_becomes_too_many_tokens_is_refused(server, monkeypatch):
    monkeypatch.setattr(budget, "MAX_PROMPT_TOKENS", 1000)
    assert "1,000 tokens" in refusal(server, {"prompt": ["x" * 100] * 11})


def test_tokenizing_stops_when_the_client_leaves(server, monkeypatch):
    collect, has_begun, unread = budget.collect, threading.Event(), Future()

    def collect_once_it_has_left(prompts, abandoned):
        has_begun.set()
        abandoned.wait(600)
        try:
            return collect(prompts, abandoned)
        finally:
            unread.set_result(len(list(prompts)))

    monkeypatch.setattr(budget, "collect", collect_once_it_has_left)
    with closing(server.send(COMPLETIONS, {"prompt": ["a b " * 100] * 100})):
        assert has_begun.wait(600)
    assert unread.result() == 99


def test_an_answer_too_large_to_hold_is_refused_with_the_length_that_fits(server):
    body = ENDLESS | {"n": 1024, "logprobs": 100}
    assert "max_tokens may be 227 here" in refusal(server, body)
    beams = body | {"prompt": [[5]] * 64, "max_tokens": 5, "use_beam_search": True, "stream": True}
    assert "the limit is 256" in refusal(server, beams)
    scored = {"prompt": [5] * 1000, "n": 1024, "echo": True, "logprobs": 0, "stream": True}
    assert "the limit is 256" in refusal(server, scored)


def test_a_chat_with_no_max_tokens_gets_as_many_as_can_be_held(server, monkeypatch):
    monkeypatch.setattr(budget, "MAX_HELD_MIB", 0.01)
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "ignore_eos": True}
    assert server.ok(CHAT, body)["usage"]["completion_tokens"] == (10_485 - 1200) // 345


def test_a_stream_that_is_not_read_pauses_and_later_loses_nothing(server, monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_BACKLOG_BYTES", 10**5)
    body = ENDLESS | {"n": 8, "logprobs": 100, "stream": True, "stream_options": {"include_usage": True}}
    scheduler = server.llm.parts.loop.core._scheduler
    with closing(server.send(COMPLETIONS, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)

        def has_stalled():
            """No token is made for it while another request is answered."""
            before = sum(unit.steps for unit in list(scheduler.running))
            server.ok(COMPLETIONS, PROBE | {"max_tokens": 200, "ignore_eos": True})
            return before and before == sum(unit.steps for unit in list(scheduler.running))

        until(has_stalled)
        assert scheduler.paused and max(unit.steps for unit in scheduler.running) < 500
        *events, usage, _, _ = connection.getresponse().read().split(b"\n\n")
    assert len(events) == json.loads(usage[6:])["usage"]["completion_tokens"] == 8 * 1000


def random_extreme(rng):
    length, prompts = rng.choice([(1, 1), (1, 64), (1, 5000), (1000, 1), (1000, 64)])
    body = {
        "prompt": [rng.choices(range(3, 512), k=length) for _ in range(prompts)],
        "n": rng.choice([1, 13, 1024]),
        "max_tokens": rng.choice([1, 1024 - length]),
        "logprobs": rng.choice([None, 0, 100]),
        "stop": rng.choice([None, [f" a{'b' * n}" for n in range(64)]]),
        "stop_token_ids": rng.choice([None, None, list(range(0, 512, 2))]),
        "echo": rng.random() < 0.2,
        "stream": rng.random() < 0.6,
        "ignore_eos": True,
    }
    if rng.random() < 0.3:
        beams = {"use_beam_search": True, "detokenize_candidates": rng.random() < 0.5}
        return body | beams | {"max_tokens": min(body["max_tokens"], 20)}
    return body | rng.choice([{}, {"logit_bias": dict.fromkeys(range(512), 1), "repetition_penalty": 2}])


@pytest.fixture(scope="module")
def cramped(tiny_model):
    with LLM(tiny_model, EngineOptions(device="cpu", cache_gb=0.03)) as llm, serving(llm) as server:
        yield server


@pytest.mark.parametrize("seed", range(10))
def test_random_extremes_let_others_through_and_leave_nothing_behind(cramped, monkeypatch, caplog, seed):
    server, rng, admitted, fit = cramped, random.Random(seed), [], budget.fit
    monkeypatch.setattr(budget, "fit", lambda *given: fit(*given) or admitted.append(weakref.ref(given[0])))
    expected = server.ok(COMPLETIONS, PROBE)["choices"]
    with ExitStack() as hang_ups:
        for _ in range(3):
            body, count = random_extreme(rng), len(admitted)
            connection = hang_ups.enter_context(closing(server.send(COMPLETIONS, body)))
            until(lambda: len(admitted) > count or server.has_answered(connection))  # noqa: B023
            if len(admitted) == count:
                assert connection.getresponse().status in (400, 429)
            elif body["stream"] and rng.random() < 0.5:  # a reader that starts, and stalls
                assert connection.getresponse().status == 200
            status, answer = server.call(COMPLETIONS, PROBE)
            assert status == 429 or answer["choices"] == expected
            if rng.random() < 0.3:
                connection.close()
    until(lambda: is_idle(server))
    until(lambda: not server.llm.parts.loop.core._scheduler.paused)
    until(lambda: gc.collect() >= 0 and not any(generation() for generation in admitted))
    assert not caplog.records
