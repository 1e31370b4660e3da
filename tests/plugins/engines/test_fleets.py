"""Replicas: which are taken, what each is given, and what happens when one dies."""

import json
import os
import resource
import signal
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
from aiohttp import web

from inferlab import ConfigError, EngineError, Launch, Request
from inferlab.config.schema import build
from inferlab.plugins import Builtin, CommandEngine, Cost, RemoteEngine, Replicas, Server
from inferlab.plugins.engines import hardware
from inferlab.plugins.engines.router import RouterOptions
from inferlab.sweep.point_runner import EngineLog
from support.batching import Settings
from support.batching_server import BatchingServer, batching_fleet
from support.measuring import Ids, Words, reasons, run
from support.scripted_server import ScriptedServer
from support.searching import search

# Says what it was given, and lists a model. Its arguments are a port, and what each replica does.
SERVER = """
import http.server, json, os, sys, time
port, number, *conducts = sys.argv[1:]
cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
told = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
with open(port, "w") as file:
    json.dump(told | {"pid": os.getpid(), "cpus": cpus, "rest": conducts}, file)
os.rename(port, f"told-{number}")
print("hello from", number, flush=True)
conduct = conducts[int(number)] if number.isdigit() and conducts else "serves"
while conduct == "hangs" or (conduct == "fails" and not os.path.exists("told-1")):
    time.sleep(0.01)
if conduct == "fails":
    sys.exit("no memory")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "m"}]}')

http.server.HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
"""
ARGV = [sys.executable, "-S", "server.py", "{port}", "{replica}"]
SNAPSHOTS = "/cache/hub/models--maker--Small-1B/snapshots"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "server.py").write_text(SERVER)
    return Launch("m", tmp_path / "engine.log")


def told(name):
    return SimpleNamespace(**json.loads(Path(f"told-{name}").read_text()))


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@contextmanager
def fleet_of(*servers, **options):
    with ExitStack() as stack:
        yield RemoteEngine([stack.enter_context(server).url for server in servers], **options)


def attached(*servers):
    with fleet_of(*servers) as engine, engine.start(Launch("", None)) as handle:
        return handle


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"model": "small"}, {"model": "large"}),
        ({"card": {"root": "/models/small"}}, {"card": {"root": "/models/large"}}),
        ({"card": {"root": f"{SNAPSHOTS}/0a1b"}}, {"card": {"root": f"{SNAPSHOTS}/2c3d"}}),
        ({"card": {"root": f"{SNAPSHOTS}/0a1b"}}, {"card": {"root": "maker/large"}}),
        ({"card": {"setup": {"quantization": "none"}}}, {"card": {"setup": {"quantization": "int8"}}}),
    ],
)
def test_replicas_of_different_models_are_refused_before_the_load(one, other):
    servers = ScriptedServer(), ScriptedServer(**one), ScriptedServer(**other)
    with fleet_of(*servers[1:]) as engine, pytest.raises(ConfigError, match="different models") as refusal:
        run(None, engine=engine)
    assert all(server.url in str(refusal.value) and not server.bodies for server in servers[1:])


def test_a_fleet_can_do_what_all_of_its_replicas_can():
    handle = attached(
        ScriptedServer(card={"root": "/mnt/a/Model", "max_model_len": 90, "extensions": ["x", "y"]}),
        ScriptedServer(card={"root": "maker/model", "max_model_len": 60, "extensions": ["y"]}),
    )
    assert (handle.context_len, handle.extensions) == (60, {"y"})
    assert handle.notes == ("the replicas differ in root: /mnt/a/Model and maker/model",)


def test_a_models_name_on_the_hub_and_its_folder_in_the_hubs_cache_are_one_model():
    roots = "maker/Small-1B", f"{SNAPSHOTS}/0a1b/"
    assert len(attached(*(ScriptedServer(card={"root": root}) for root in roots)).replicas) == 2


def test_it_is_noted_if_only_some_replicas_speculate():
    servers = BatchingServer(), BatchingServer(Settings(draft_tokens=2))
    handle = attached(*servers)
    assert handle.speculates
    assert handle.notes == (f"the replicas differ in speculation: it shows only at {servers[1].url}",)


def test_the_connections_to_all_replicas_count_against_the_file_limit(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))
    with fleet_of(ScriptedServer(), ScriptedServer()) as engine, pytest.raises(ConfigError, match="364 open"):
        run(None, Ids(150), engine=engine, concurrency=150)


def test_a_replica_that_is_listed_twice_is_refused():
    with ScriptedServer() as server, pytest.raises(ConfigError, match="2 times"):
        RemoteEngine([server.url, f"{server.url}/v1"]).start(Launch("", None))


@pytest.mark.parametrize(
    ("plugin", "options", "message"),
    [
        (RemoteEngine, {"url": []}, "engine.url must be the server's address"),
        (RemoteEngine, {"url": ["http://127.0.0.1:1", "b"]}, "engine.url must be the server's address"),
        (RemoteEngine, {"url": "http://127.0.0.1:1/v1, http://127.0.0.1:2/v1"}, "List replicas as"),
        (Builtin, {"replicas": 0}, "engine.replicas must be"),
        (Builtin, {"router": {"argv": ["router", "{port}"]}}, "routes to {urls}"),
        (Builtin, {"router": {"url": "http://127.0.0.1:1"}}, "needs engine=remote"),
    ],
)
def test_wrong_settings_are_named(plugin, options, message):
    with pytest.raises(ConfigError, match=message):
        build(plugin, options, "engine.")


def test_the_caches_of_all_replicas_are_emptied():
    servers = [ScriptedServer(caching=True) for _ in range(3)]
    with fleet_of(*servers) as engine:
        for _ in range(2):
            measurement = run(None, Words(6), engine=engine)
    assert [record.cached_tokens for record in measurement.records] == [0] * 6


def test_one_cache_that_cannot_be_emptied_is_enough_to_spoil_a_repeat():
    with fleet_of(ScriptedServer(), ScriptedServer(can_reset=False)) as engine:
        sent = set()
        first, again = (run(None, Words(4), engine=engine, sent_before=sent) for _ in range(2))
    assert (reasons(first), reasons(again)) == (set(), {"cache_contamination"})


def test_the_price_by_the_hour_is_for_each_replica():
    with fleet_of(ScriptedServer(), ScriptedServer(), ScriptedServer()) as engine:
        metrics = run(
            None, Ids(6), engine=engine, metrics={"cost": Cost(usd_per_hour=3.6)}, window="all"
        ).metrics
    assert metrics["usd_per_1k_requests"] == pytest.approx(3 * metrics["duration"] / 6)


def dying_at(count):
    async def script(request, body):
        if len(server.bodies) == count:
            await server.die()

    return (server := ScriptedServer(script=script))


@pytest.mark.parametrize("place", [0, 1])
def test_a_replica_that_dies_makes_the_point_invalid_by_name(place):
    servers = [ScriptedServer()]
    servers.insert(place, dying_at(3))
    with fleet_of(*servers) as engine:
        measurement = run(None, Ids(12), engine=engine, concurrency=1, max_error_share=0.5)
    assert measurement.failure is None and reasons(measurement) == {"replica_lost"}
    assert f"replica {place} ({servers[place].url})" in str(measurement.verdict.reasons[-1])
    assert servers[1 - place].url not in str(measurement.verdict.reasons)


@pytest.mark.parametrize("place", [0, 1], ids=["before any answer", "after an answer"])
def test_a_replica_that_dies_ends_a_capacity_search_and_sets_no_limit(place):
    servers = [ScriptedServer()]
    servers.insert(place, dying_at(1))
    keys = {"limits": {"mean_e2el_ms": 5000}, "over": "concurrency", "max_concurrency": 2}
    with fleet_of(*servers) as engine:
        found = search(servers[0], Ids(500), None, keys, engine=engine, warmups=0)
    assert found.sentence.startswith(f"Capacity: unknown. At 1 user, replica {place} ({servers[place].url})")


@pytest.mark.parametrize("dead", [1, 2])
def test_a_death_in_the_warm_ups_fails_the_point_only_if_no_replica_is_left(dead):
    with fleet_of(dying_at(1), dying_at(1) if dead == 2 else ScriptedServer()) as engine:
        measurement = run(None, Ids(40), engine=engine, concurrency=1, warmups=1)
    assert len(measurement.records) < 10 and "replica_lost" in reasons(measurement)
    assert (measurement.failure is not None) == (dead == 2)


def test_a_replica_that_hangs_ends_the_load_though_the_other_answers():
    with batching_fleet([Settings(), Settings(step_s=1e6)]) as servers:
        engine = RemoteEngine([server.url for server in servers])
        measurement = run(None, Ids(40), engine=engine, concurrency=1, timeout_s=1)
    assert len(measurement.records) < 10
    assert measurement.verdict.reasons[-1].message.startswith("replica 1 ")


def router_to(choose):
    """It sends each request to the first of the chosen replicas that answers, as real ones retry."""

    async def forward(request, body):
        async with aiohttp.ClientSession() as session:
            for replica in choose(len(router.bodies)):
                with suppress(aiohttp.ClientError):
                    async with session.post(replica.url + request.path, json=body) as answer:
                        return web.Response(body=await answer.read(), content_type=answer.content_type)
        return web.Response(status=503)

    return (router := ScriptedServer(script=forward, can_reset=False))


def test_behind_a_router_the_shares_come_from_the_replicas_counters():
    replicas = BatchingServer(), BatchingServer()
    with router_to(lambda count: [replicas[count % 4 == 0]]) as router:
        with fleet_of(*replicas, router=RouterOptions(url=router.url)) as engine:
            metrics = run(None, Ids(8), engine=engine, metrics={"replicas": Replicas()}).metrics
            with pytest.raises(ConfigError, match=r"engine\.router chooses"):
                run(None, engine=engine, routing="sticky")
        assert len(router.bodies) == 8
    assert (metrics["replica_0_requests"], metrics["replica_1_requests"]) == (6, 2)
    assert metrics["busiest_replica_load"] == 1.5


def test_a_death_that_a_router_hides_is_still_found():
    replicas = dying_at(2), ScriptedServer()
    with (
        router_to(lambda count: replicas) as router,
        fleet_of(*replicas, router=RouterOptions(url=router.url)) as engine,
    ):
        measurement = run(None, Ids(4), engine=engine, concurrency=1)
    assert measurement.metrics["failed"] == 0 and reasons(measurement) == {"replica_lost"}


@pytest.mark.parametrize("front", ["proxy", "tunnel"])
def test_a_death_is_found_though_the_replicas_address_still_takes_connections(front):
    class Fronted(ScriptedServer):
        async def _models(self, request):
            if not router.bodies:
                return await super()._models(request)
            if front == "tunnel":
                request.transport.abort()
            return web.Response(status=502)

    replicas = ScriptedServer(), Fronted()
    with (
        router_to(lambda count: replicas) as router,
        fleet_of(*replicas, router=RouterOptions(url=router.url)) as engine,
    ):
        assert reasons(run(None, Ids(2), engine=engine)) == {"replica_lost"}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux ties a process to cores")
def test_started_replicas_and_their_router_get_their_shares_and_end_with_the_run(launch):
    log, cpus = EngineLog(), os.sched_getaffinity(0)
    router = RouterOptions([*ARGV[:-1], "router", "{urls}", "--all={urls}"])
    with CommandEngine(ARGV, replicas=2, router=router).start(Launch("m", log.path)) as handle:
        urls, first, second = [replica.url for replica in handle.replicas], told(0), told(1)
        assert handle.pids == [first.pid, second.pid, told("router").pid]
        assert told("router").rest == [*urls, f"--all={urls[0]},{urls[1]}"] and handle.url not in urls
        assert len(first.cpus) == len(second.cpus) and {*first.cpus, *second.cpus} <= cpus
        assert set(first.cpus).isdisjoint(second.cpus) or "more replicas than cores" in handle.notes[0]
        assert os.sched_getaffinity(0) == set(told("router").cpus) == cpus
        os.kill(second.pid, signal.SIGKILL)
    assert not any(map(is_running, handle.pids))
    assert "==> replica-1 <==\nhello from 1\n" in log.new_text()
    log.close()


def test_a_router_that_is_not_installed_is_named_before_any_replica_starts(launch):
    engine = CommandEngine(ARGV, replicas=2, router=RouterOptions(["no-such-router", "{port}", "{urls}"]))
    with pytest.raises(ConfigError, match="cannot run 'no-such-router'"), engine.start(launch):
        pass
    assert not Path("told-0").exists()


def test_the_gpus_that_the_user_names_are_shared_out(launch):
    with CommandEngine(ARGV, env={"CUDA_VISIBLE_DEVICES": "7,2,3,5,6"}, replicas=2).start(launch):
        assert [told(number).CUDA_VISIBLE_DEVICES for number in (0, 1)] == ["7,2", "3,5"]


def test_a_replica_that_does_not_start_is_named_and_none_is_left_running(launch):
    began_s = time.monotonic()
    engine = CommandEngine([*ARGV, "serves", "hangs", "fails"], replicas=3, startup_timeout_s=1000)
    with pytest.raises(EngineError, match=r"(?s)^replica 2: .*no memory"), engine.start(launch):
        pass
    assert time.monotonic() - began_s < engine.startup_timeout_s
    assert not any(is_running(told(number).pid) for number in range(3))


@pytest.fixture
def four_cores_of_two_threads(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(hardware, "TOPOLOGY", tmp_path)
    monkeypatch.setattr(hardware, "within_cpu_quota", lambda cores: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("cpus", "threads", "crowded"),
    [
        ([[0, 4, 1, 5], [2, 6, 3, 7]], "2", ""),
        ([[0, 4], [1, 5], [2, 6]], "1", ""),
        ([[0, 4], [1, 5], [2, 6], [3, 7], [0, 4]], "1", "core"),
    ],
)
def test_replicas_get_whole_cores_in_equal_numbers(four_cores_of_two_threads, cpus, threads, crowded):
    shares = hardware.shares(len(cpus), gpus=[])
    assert [share.cpus for share in shares] == cpus
    assert {(share.env["OMP_NUM_THREADS"], share.crowded) for share in shares} == {(threads, crowded)}


@pytest.mark.model
def test_two_replicas_of_our_engine_answer_alike_and_count_as_we_do(tiny_model, launch):
    prompt = list(range(5, 45))
    dataset = SimpleNamespace(requests=lambda context: [Request(prompt, 4)] * 6)
    engine = Builtin(device="cpu", kernels="plain", cache_gb=0.01, replicas=2)
    options = {"metrics": {"replicas": Replicas(), "server": Server()}, "log_path": launch.log_path}
    measurement = run(None, dataset, engine=engine, model=str(tiny_model), concurrency=1, **options)
    assert [record.replica for record in measurement.records] == [0, 1] * 3
    assert [record.cached_tokens for record in measurement.records] == [0, 0, 32, 32, 32, 32]
    assert len({record.choices[0].text for record in measurement.records}) == 1
    assert (measurement.metrics["server_requests"], measurement.metrics["server_cache_hits"]) == (6, 128)


def test_replicas_of_our_engine_do_not_fight_over_one_gpus_memory(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigError, match=r"Set engine\.cache_gb"):
        Builtin(replicas=2).start(launch)
