"""The `remote` and `command` engines, and what the HTTP clients send them."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from inferlab import ConfigError, EngineError, Launch
from inferlab.config.schema import build
from inferlab.plugins import (
    ChatClient,
    CommandEngine,
    CompletionsClient,
    PromptsDataset,
    RandomDataset,
    RemoteEngine,
    Server,
)
from inferlab.plugins.engines.child import free_port
from support.measuring import Ids, run
from support.scripted_server import ScriptedServer

# Starts a helper that leaves its session, as a server's workers may, and says what it was given.
SERVER = f"""
import json, os, subprocess, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from support.scripted_server import ScriptedServer
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
told = dict(pids=[os.getpid(), helper.pid], argv=sys.argv[2:], env=os.environ.get("GIVEN"))
print(json.dumps(told), flush=True)
with ScriptedServer(port=int(sys.argv[1])):
    time.sleep(600)
"""
OWNER = """
import pathlib, sys, time
from inferlab import Launch
from inferlab.plugins import CommandEngine
with CommandEngine(sys.argv[2:]).start(Launch("m", pathlib.Path(sys.argv[1]))):
    print("up", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def argv(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return [sys.executable, str(tmp_path / "server.py"), "{port}"]


def attach(url, model=None, **options):
    launch = Launch(model or "", None)
    with RemoteEngine(url, **options).start(launch) as handle:
        return handle


def running(pids):
    processes = psutil.process_iter(["status"])
    return [p.pid for p in processes if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_remote_takes_the_model_and_context_that_the_server_lists(ending):
    with ScriptedServer(model="alias", card={"max_model_len": 77}) as server:
        handle = attach(server.url + ending)
    assert (handle.url, handle.model, handle.context_len, server.bodies) == (server.url, "alias", 77, [])


def test_remote_refuses_a_model_that_is_not_served():
    with ScriptedServer(model="alias") as server, pytest.raises(ConfigError, match="It lists alias"):
        attach(server.url, "other")


@pytest.mark.parametrize(("refusal", "serves_at"), [(404, "chat/completions"), (400, "v1/completions")])
def test_remote_takes_a_model_that_is_served_and_not_listed(refusal, serves_at):
    async def as_a_gateway(request, body):
        is_served = body["model"] == "hidden" and request.path.endswith(serves_at)
        return None if is_served else web.json_response({"error": "no such model"}, status=refusal)

    with ScriptedServer(model="listed", card={"max_model_len": 77}, script=as_a_gateway) as server:
        handle = attach(server.url, "hidden")
        with pytest.raises(ConfigError, match="It lists listed"):
            attach(server.url, "absent")
    assert (handle.model, handle.context_len) == ("hidden", None)


@pytest.mark.parametrize(
    ("owner", "others"), [("vllm", ["/reset_mm_cache", "/reset_encoder_cache"]), ("someone", [])]
)
def test_vllms_caches_of_images_are_emptied_too(owner, others):
    posted = []

    async def note_the_route(request):
        posted.append(request.path)
        return web.Response(status=200 if request.path in others else 404)

    with ScriptedServer(card={"owned_by": owner}, elsewhere=note_the_route) as server:
        assert attach(server.url).reset_cache()
    assert [route for route in posted if "cache" in route] == others


def test_vllm_gets_a_new_salt_even_if_it_says_that_its_cache_is_empty(tiny_model):
    with ScriptedServer(card={"owned_by": "vllm"}) as server:
        for _ in range(2):
            run(server, RandomDataset(1, 8, 2), tokenizer=tiny_model)
    first, second = server.bodies
    assert first["cache_salt"] != second["cache_salt"]
    assert first["prompt"] == second["prompt"]  # so that the answers of two points can be compared


@pytest.mark.parametrize("defaults", ["model", "openai"])
def test_sglang_has_two_tokens_less_than_it_lists_and_may_sample_as_the_model_says(defaults):
    async def server_info(request):
        return web.json_response({"sampling_defaults": defaults} if request.path == "/server_info" else {})

    with ScriptedServer(card={"owned_by": "sglang", "max_model_len": 64}, elsewhere=server_info) as server:
        handle = attach(server.url)
    assert handle.context_len == 62
    assert ("--sampling-defaults openai" in " ".join(handle.notes)) == (defaults == "model")


@pytest.mark.parametrize("counts_cached", [False, True])
def test_llamacpps_prompt_tokens_are_those_that_it_computed(counts_cached):
    def page(server):
        each = {"prompt_tokens": 2, "tokens_predicted": 3, "n_decode": 4}
        each |= {"prompt_tokens_cached": 6} if counts_cached else {}
        return "".join(f"llamacpp:{name}_total {n * len(server.bodies)}\n" for name, n in each.items())

    with ScriptedServer(metrics=page) as server:
        numbers = run(server, Ids(2), metrics={"server": Server()}).metrics_by_plugin["server"]
    always = {"server_uncached_prompt_tokens": 4, "server_output_tokens": 6, "server_steps": 8}
    of_the_cache = {"server_prompt_tokens": 16, "server_cache_hits": 12, "server_cache_hit_share": 0.75}
    assert numbers == always | (of_the_cache if counts_cached else {})


@pytest.mark.parametrize("owner", ["someone", "vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("can_reset", [False, True])
@pytest.mark.slow
def test_optional_routes_that_hang_cost_three_short_waits(owner, can_reset):
    asked = []

    async def hang(request):
        asked.append(request.method)
        await asyncio.sleep(600)

    with ScriptedServer(card={"owned_by": owner}, can_reset=can_reset, elsewhere=hang) as server:
        began_s = time.monotonic()
        is_empty = attach(server.url).reset_cache()
        assert time.monotonic() - began_s < 5
    assert asked == ["GET", "GET", "POST"]  # an invented route, the version and a reset
    assert is_empty == (can_reset and owner != "vllm")  # whose caches of images come first


def test_a_busy_servers_version_and_reset_are_waited_for():
    async def answer_slowly(request):
        if request.path not in ("/server_info", "/flush_cache"):
            return web.Response(status=404)
        await asyncio.sleep(1.2)
        return web.json_response({"version": "1.0"})

    with ScriptedServer(card={"owned_by": "sglang"}, can_reset=False, elsewhere=answer_slowly) as server:
        handle = attach(server.url)
        assert (handle.facts.get("version"), handle.reset_cache()) == ("1.0", True)


def test_a_server_that_is_not_there_is_an_engine_error():
    with pytest.raises(EngineError, match="no server answers"):
        attach(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    "url", [None, "127.0.0.1:8000", "http://", "http://127.0.0.1:x", "http://me:pw@127.0.0.1"]
)
def test_a_wrong_url_is_refused(url):
    with pytest.raises(ConfigError, match=r"engine\.url"):
        RemoteEngine(url)


def test_the_key_and_headers_reach_the_server_and_no_result(monkeypatch):
    async def quote(request, body):
        return web.Response(
            status=400, text=f"bad: {request.headers['Authorization']} {request.headers['X-Team']}"
        )

    monkeypatch.setenv("MY_KEY", "sk-secret")
    with ScriptedServer(api_key="sk-secret", script=quote) as server:
        with pytest.raises(ConfigError, match="api_key_env"):
            attach(server.url)
        client = CompletionsClient(headers={"X-Team": "other-secret"})
        measured = run(server, client=client, engine=RemoteEngine(server.url, "MY_KEY"))
        assert "secret" not in repr((measured, client, attach(server.url, api_key_env="MY_KEY")))
    assert measured.records[0].error == "HTTP 400: bad: Bearer *** ***"


def test_the_clients_headers_also_open_the_servers_other_routes():
    with ScriptedServer(api_key="gateway") as server:
        server.cache.add("earlier traffic")
        measured = run(server, client=CompletionsClient(headers={"Authorization": "Bearer gateway"}))
    assert (measured.metrics["completed"], server.cache) == (1, set())


def test_a_key_given_in_place_of_its_variable_is_not_shown():
    with pytest.raises(ConfigError, match="api_key_env") as raised:
        RemoteEngine("http://127.0.0.1:1", "sk-secret")
    assert "secret" not in str(raised.value)


def test_a_header_cannot_smuggle_another():
    with pytest.raises(ConfigError, match=r"client\.headers"):
        build(ChatClient, {"headers": {"X-Team": "a\r\nHost: b"}}, "client.")


def test_a_request_holds_only_what_was_asked(tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello")
    dataset = PromptsDataset(str(tmp_path / "prompts.txt"), output_len=2)
    beams = {
        "beam_width": 3,
        "length_penalty": 0.5,
        "logprobs": 1,
        "ignore_eos": True,
        "extra_body": {"seed": 1},
    }
    with ScriptedServer() as server:
        run(server, dataset)
        run(server, dataset, ChatClient(), request=beams)
    always = {"model": "scripted", "max_tokens": 2, "temperature": 0}
    assert server.bodies == [
        always | {"prompt": "Hello", "stream": True, "stream_options": {"include_usage": True}},
        always
        | {"messages": [{"role": "user", "content": "Hello"}], "use_beam_search": True, "n": 3}
        | {"length_penalty": 0.5, "logprobs": True, "top_logprobs": 1, "ignore_eos": True, "seed": 1},
    ]


def test_command_fills_in_its_arguments_with_no_shell_and_stops_the_whole_tree(argv, tmp_path):
    flags = {"size": 3, "on": True, "unset": None}
    engine = CommandEngine([*argv, "{model}", '{"json": 1}', False], flags, {"GIVEN": "of {model}"})
    with engine.start(Launch("a; $HOME", tmp_path / "engine.log")) as handle:
        told = json.loads((tmp_path / "engine.log").read_text())
        assert running(told["pids"]) == sorted(told["pids"])
        assert (handle.pid, handle.model) == (told["pids"][0], "scripted")
    assert (told["argv"], told["env"]) == (
        ["a; $HOME", '{"json": 1}', "false", "--size", "3", "--on"],
        "of a; $HOME",
    )
    assert running(told["pids"]) == []


def test_the_server_ends_when_the_run_is_killed(argv, tmp_path):
    log = tmp_path / "engine.log"
    with subprocess.Popen([sys.executable, "-c", OWNER, log, *argv], stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"up\n"
        pids = json.loads(log.read_text())["pids"]
        were_running = running(pids)
        owner.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while running(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (were_running, running(pids)) == (sorted(pids), [])


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        (["no-such-server"], ConfigError, "cannot run 'no-such-server'"),
        ([sys.executable, "-c", "exit('no GPU')"], EngineError, "(?s)status 1.*no GPU"),
        ([sys.executable, "-c", "import time; time.sleep(600)"], EngineError, "did not answer"),
    ],
)
def test_a_server_that_does_not_start_says_why(tmp_path, command, error, message):
    engine = CommandEngine([*command, "{port}"], startup_timeout_s=0.2 if "answer" in message else 60)
    before = set(psutil.Process().children())
    with pytest.raises(error, match=message), engine.start(Launch("m", tmp_path / "engine.log")):
        pass
    assert set(psutil.Process().children()) <= before
