"""Which replica gets each request, by the servers' own counts."""

import os
import random
import signal
from collections import Counter
from contextlib import ExitStack
from multiprocessing.context import SpawnProcess

import pytest

from inferlab import Chat, Request, Session
from inferlab.measure.affinity import homes_of
from inferlab.plugins import RemoteEngine
from support.batching import Settings
from support.conversations import Conversations, run_on_fleet
from support.measuring import Ids, notes, run
from support.scripted_server import ScriptedServer


@pytest.fixture(scope="module")
def by_routing():
    return {name: run_on_fleet(Conversations(), name, concurrency=30) for name in ("sticky", "round_robin")}


def test_sticky_routing_comes_near_the_ideal_and_beats_round_robin(by_routing):
    (sticky, _), (in_turn, _) = by_routing.values()
    ideal = Conversations().ideal_hit_share()
    assert 0.95 * ideal < sticky.metrics["cache_hit_share"] <= ideal
    assert sticky.metrics["ideal_cache_hit_share"] == pytest.approx(ideal)
    assert sticky.metrics["busiest_replica_load"] < 1.3
    assert in_turn.metrics["cache_hit_share"] < 0.75 * ideal
    assert sticky.metrics["later_turns_mean_ttft_ms"] < 0.7 * in_turn.metrics["later_turns_mean_ttft_ms"]
    assert sticky.verdict.valid and in_turn.verdict.valid
    assert "load.routing=round_robin sends a session's turns to different replicas" in notes(in_turn)


@pytest.mark.parametrize("routing", ["sticky", "round_robin"])
def test_the_figures_are_the_servers_own_counts(by_routing, routing):
    measurement, servers = by_routing[routing]
    metrics, counts = measurement.metrics, [server.scheduler.counters for server in servers]
    total = sum(counts, Counter())
    for number, (server, own) in enumerate(zip(servers, counts, strict=True)):
        assert sum(record.row()["replica"] == number for record in measurement.records) == len(server.bodies)
        assert metrics[f"replica_{number}_request_share"] == own["request_success"] / total["request_success"]
        assert metrics[f"replica_{number}_cached_tokens"] == own["prefix_cache_hits"]
        assert metrics[f"replica_{number}_cache_hit_share"] == own["prefix_cache_hits"] / own["prompt_tokens"]
    for name in ("cache_hit_share", "fleet_cache_hit_share", "server_cache_hit_share"):
        assert metrics[name] == total["prefix_cache_hits"] / total["prompt_tokens"]


def test_least_busy_spares_a_slow_replica_and_round_robin_does_not():
    speeds = [Settings(), Settings(step_s=0.04)]
    sent = {
        routing: [len(each.bodies) for each in run_on_fleet(Ids(48), routing, speeds, concurrency=4)[1]]
        for routing in ("round_robin", "least_busy")
    }
    assert sent["round_robin"] == [24, 24]
    assert sent["least_busy"][0] > 3 * sent["least_busy"][1] > 0


def test_every_replica_is_warmed_up():
    measurement, servers = run_on_fleet(Ids(1), "round_robin", warmups=2)
    assert [len(server.bodies) for server in servers] == [3, 2, 2, 2]
    assert measurement.metrics["server_requests"] == 1


@pytest.fixture
def ctrl_c_for_each_new_worker(monkeypatch):
    def start_and_interrupt(process, start=SpawnProcess.start):
        start(process)
        os.kill(process.pid, signal.SIGINT)

    monkeypatch.setattr(SpawnProcess, "start", start_and_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_several_workers_leave_ctrl_c_to_the_run_and_route_as_one(ctrl_c_for_each_new_worker):
    with ExitStack() as stack:
        servers = [stack.enter_context(ScriptedServer()) for _ in range(3)]
        engine = RemoteEngine([server.url for server in servers])
        measurement = run(None, Ids(9), engine=engine, workers=2)
    assert [len(server.bodies) for server in servers] == [3, 3, 3]
    for record in measurement.records:
        assert list(record.request.prompt) in [body["prompt"] for body in servers[record.replica].bodies]


FORMS = {
    "ids": lambda ids: ids,
    "text": lambda ids: " ".join(map(str, ids)),
    "chat": lambda ids: Chat([{"role": "user", "content": " ".join(map(str, ids))}]),
}


def asking_about(documents, form="ids"):
    """A request for each number, of a system prompt, the document of that number, and a question."""

    def ids(seed, count):
        return random.Random(seed).choices(range(50_000), k=count)

    prompts = (ids("system", 500) + ids(each, 200) + ids(f"q{n}", 100) for n, each in enumerate(documents))
    return [Session([Request(FORMS[form](prompt), 1)]) for prompt in prompts]


@pytest.mark.parametrize("form", FORMS)
def test_requests_that_share_a_document_stay_together_under_one_system_prompt(form):
    documents = random.Random(0).sample(list(range(8)) * 5, 40)
    homes = homes_of(asking_about(documents, form), 4)
    assert len(set(zip(documents, homes, strict=True))) == 8
    assert set(Counter(homes).values()) == {10}


@pytest.mark.parametrize(("documents", "replicas"), [([0] * 7 + [1, 2, 3], 2), ([0, 1] * 8, 4), ([0] * 8, 8)])
def test_a_prefix_that_one_replica_could_not_serve_attracts_none(documents, replicas):
    assert set(Counter(homes_of(asking_about(documents), replicas)).values()) == {len(documents) // replicas}


def test_a_prefix_for_which_no_replica_has_room_is_spread_and_longer_ones_still_attract():
    asked = [(tenant, document) for tenant in range(5) for document in range(4)] * 2
    sessions = [Session([Request([tenant] * 200 + [9 + document] * 200, 1)]) for tenant, document in asked]
    homes = homes_of(sessions, 4)
    assert set(Counter(homes).values()) == {10}
    assert len({(tenant, home) for (tenant, _), home in zip(asked, homes, strict=True)}) == 4 + 4
    assert homes[:20] == homes[20:]


def test_a_long_conversation_that_comes_last_still_finds_room():
    sessions = [Session([Request([number], 1)] * turns) for number, turns in enumerate([2] * 30 + [20])]
    homes = homes_of(sessions, 4)
    assert (
        max(sum(len(s.turns) for s, home in zip(sessions, homes, strict=True) if home == n) for n in range(4))
        <= 24
    )
