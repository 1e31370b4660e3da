"""Keys, full queues, clients that leave, and a step loop that fails."""

import json
from contextlib import closing

import pytest

from inferlab.engine import EngineStopped
from inferlab.engine.jobs import Stats
from inferlab.engine.server.routes import application
from support.scripted_core import scripted
from support.serving import CHAT, COMPLETIONS, serving, until

ASK = {"prompt": "a"}


@pytest.fixture
def held(tiny_model):
    """A server whose core makes no token until its gate opens."""
    with scripted(tiny_model) as (llm, core), serving(llm) as server:
        core.script = [70, 71]
        core.gate.clear()
        yield server, core, llm
        core.gate.set()


def test_a_key_guards_every_route_but_health(tiny_model):
    with scripted(tiny_model) as (llm, _), serving(llm, api_key="open-sesame") as server:
        routes = {route.resource.canonical: route.method for route in application(llm).router.routes()}
        assert routes.pop("/health") and COMPLETIONS in routes
        for route, method in routes.items():
            body = {} if method == "POST" else None
            for header in ({}, {"Authorization": "Bearer wrong é"}, {"Authorization": "Basic open-sesame"}):
                assert server.call(route, body, header)[0] == 401
        assert server.call("/v1/models", headers={"Authorization": "Bearer open-sesame"})[0] == 200
        assert server.call("/health")[0] == 200


def test_past_ten_thousand_waiting_a_request_gets_429(held):
    server, core, _ = held
    with closing(server.send(COMPLETIONS, {"prompt": [[5]] * 10_000, "max_tokens": 1})) as crowd:
        until(lambda: server.metrics()["num_requests_waiting"] == 10_000)
        assert server.call(COMPLETIONS, ASK)[1]["error"]["code"] == 429
        core.gate.set()
        assert len(json.load(crowd.getresponse())["choices"]) == 10_000
    assert server.call(COMPLETIONS, ASK)[0] == 200


def test_many_samples_of_a_few_prompts_do_not_fill_the_queue(server):
    with closing(server.send(COMPLETIONS, {"prompt": [[5]] * 20, "n": 1000, "max_tokens": 1000})):
        until(lambda: server.metrics()["num_requests_running"] > 0)
        assert server.metrics()["num_requests_waiting"] <= 20
    until(lambda: server.metrics()["num_requests_running"] == 0)


def test_a_core_that_counts_each_waiting_sample_does_not_fill_the_queue_either(held):
    server, core, llm = held
    core.stats = lambda: Stats(waiting=1000 * len(core.jobs))
    with closing(server.send(COMPLETIONS, {"prompt": [[5]] * 20})):
        until(lambda: llm.parts.loop.stats.waiting == 20_000)
        assert server.metrics()["num_requests_waiting"] == 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_request_aborted(held, stream):
    server, core, _ = held
    with closing(server.send(COMPLETIONS, {"prompt": ["a", "b"], "stream": stream})):
        until(lambda: len(core.jobs) == 2)
    until(lambda: not core.jobs)


def test_an_aborted_request_frees_its_pages(server):
    body = {"prompt": "a", "n": 200, "max_tokens": 1000, "ignore_eos": True, "use_beam_search": True}
    steps = server.metrics()["steps_total"]
    with closing(server.send(COMPLETIONS, body)):
        until(lambda: server.metrics()["cache_pages.used"] > 0)
    until(lambda: server.metrics()["cache_pages.used"] == 0)
    assert server.metrics()["steps_total"] - steps < 1000


def test_the_cache_usage_is_the_share_of_pages_that_requests_hold(held):
    server, core, llm = held
    core.stats = lambda: Stats(total_pages=8, free_pages=1, cached_pages=5)
    core.gate.set()
    llm.generate("a")
    assert server.metrics()["kv_cache_usage_perc"] == 2 / 8


def test_a_chats_role_comes_with_its_first_token(held):
    server, core, _ = held
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True}
    with closing(server.send(CHAT, body)) as connection:
        response = connection.getresponse()
        until(lambda: core.jobs)
        connection.sock.setblocking(False)
        assert response.fp.peek() == b""
        connection.sock.setblocking(True)
        core.gate.set()
        role, first, *_ = (json.loads(event[6:]) for event in response.read().split(b"\n\n")[:2])
    assert role["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert first["choices"][0]["delta"]["content"]


def test_if_the_step_loop_dies_everyone_is_told(held):
    server, core, llm = held
    core.script = [70, MemoryError("no room")]
    with (
        closing(server.send(COMPLETIONS, ASK)) as whole,
        closing(server.send(COMPLETIONS, {**ASK, "stream": True})) as streamed,
    ):
        until(lambda: len(core.jobs) == 2)
        assert server.call("/health")[0] == 200
        core.gate.set()
        assert whole.getresponse().status == 503
        _, error, done, _ = streamed.getresponse().read().decode().split("\n\n")
    assert "no room" in json.loads(error.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"
    assert "no room" in server.call("/health")[1]["error"]["message"]
    assert server.call("/health")[0] == server.call(COMPLETIONS, {**ASK, "stream": True})[0] == 503
    with pytest.raises(EngineStopped, match="no room"):
        llm.generate("a")


def test_a_cores_notes_reach_the_log_and_the_model_list(tiny_model, caplog):
    with scripted(tiny_model) as (llm, _), serving(llm) as server:
        assert server.ok("/v1/models")["data"][0]["setup"]["notes"] == ["this core is a script"]
    assert "this core is a script" in caplog.messages
