"""Other people's servers, each scripted after its documentation or source."""

import asyncio
import json
import ssl
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

from inferlab import ConfigError
from inferlab.cli import run as run_command
from inferlab.plugins import ChatClient, CompletionsClient, RandomDataset, RemoteEngine, Server
from support.measuring import Ids, Words, alarms, reasons, run
from support.scripted_server import DONE, ScriptedServer, delta, stream, text
from support.sweeps import RUN, read_results

pytestmark = pytest.mark.usefixtures("compose_once")
QUIET = ["load.warmups=0", "output_dir=out", "tracking.uri=null"]
OPENAI_FIELDS = {"model", "messages", "max_completion_tokens", "stream", "stream_options"}


def refusing(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


async def as_openai(request, body):
    if "max_tokens" in body:
        return refusing(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    for name in body.keys() - OPENAI_FIELDS:
        return refusing(400, f"Unrecognized request argument supplied: {name}")
    return None


def all_notes(result):
    return " | ".join(note["message"] for note in result["verdict"]["notes"])


@pytest.mark.parametrize(
    ("base", "typed"),
    [
        ("/v1beta/openai", "/v1beta/openai/"),
        ("/api/v3", "/api/v3"),
        ("/openai/v1", "/openai"),
        ("/inference", "/inference"),
        ("/openai/deployments/mine", "/openai/deployments/mine/completions?api-version=2024-10-21"),
    ],
)
def test_the_routes_are_found_under_any_base(base, typed):
    queries = []

    async def note_the_query(request, body):
        queries.append(request.query_string)

    with ScriptedServer(base=base, script=note_the_query) as server:
        assert run(server, engine=RemoteEngine(server.url + typed)).metrics["completed"] == 1
    assert queries == [typed.partition("?")[2]]


def test_a_404_shows_the_url():
    with ScriptedServer() as server:
        measured = run(server, engine=RemoteEngine(f"{server.url}/v3"), model="scripted")
    assert f"at {server.url}/v3/completions" in measured.failure


def test_the_openai_preset_measures_random_prompts_with_any_tokenizer(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "hush-hush")
    with ScriptedServer(script=as_openai, model="gpt x", api_key="hush-hush", can_reset=False) as server:
        remote = ["engine=openai", f"engine.url={server.url}", "engine.api_key_env=OTHER_KEY"]
        assert run_command([*remote, *QUIET, "dataset.num_prompts=2", "dataset.input_len=40"]) == 0
    (result,) = read_results("out")
    assert server.bodies[0].keys() == OPENAI_FIELDS
    assert {reason["code"] for reason in result["verdict"]["reasons"]} <= {"client_lag"}
    assert "lengths of the prompts are the server's own count" in all_notes(result)


def test_a_vllm_under_an_alias_needs_no_tokenizer_for_a_chat():
    with ScriptedServer(model="an alias", card={"owned_by": "vllm"}) as server:
        assert reasons(run(server, RandomDataset(2, 40, 2), ChatClient())) == set()


def test_the_ollama_preset_sends_chats_without_ignore_eos():
    with ScriptedServer(model="smol:latest", other_models=["other:latest"]) as server:
        remote = ["engine=ollama", f"engine.url={server.url}", "model=smol", "dataset.num_prompts=1"]
        assert run_command([*remote, *QUIET]) == 0
    assert server.bodies[0].keys() == OPENAI_FIELDS - {"max_completion_tokens"} | {
        "max_tokens",
        "temperature",
    }


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ([], "client.max_tokens_field=max_completion_tokens"),
        (["client.max_tokens_field=max_completion_tokens"], "request.temperature=null"),
        (["engine=openai", "request.ignore_eos=true"], "request.ignore_eos=false"),
        (["engine=openai", "request.extra_body.top_k=5"], "request.extra_body.top_k=null"),
    ],
)
def test_a_refusal_names_the_key_that_changes_the_field(small, overrides, advice, capsys):
    with ScriptedServer(script=as_openai) as server:
        remote = ["engine=remote", "client=chat", *overrides, f"engine.url={server.url}"]
        assert run_command([*small, *remote, "engine.api_key_env=null"]) == 1
    assert advice in capsys.readouterr().out


def test_a_server_that_takes_no_ids_says_what_to_set():
    async def as_ollama(request, body):
        return refusing(400, "json: cannot unmarshal array into Go struct field .prompt of type string")

    with ScriptedServer(script=as_ollama) as server:
        assert "client.prompt_as=text" in run(server).failure


def test_null_removes_a_field(remote, server):
    assert run_command([*remote, "request.temperature=null", "request.extra_body.stream_options=null"]) == 0
    assert server.bodies[0].keys() == {"model", "prompt", "max_tokens", "stream"}


@pytest.fixture
def rate_limited():
    async def refuse_the_first_two(request, body):
        return refusing(429, "slow down", **{"Retry-After": "2"}) if len(server.bodies) <= 2 else None

    with ScriptedServer(0.1, 0.01, script=refuse_the_first_two, virtual_time=True) as server:
        yield server


def test_a_retry_waits_as_asked_and_is_timed_from_the_first_try(rate_limited):
    measured = run(rate_limited, retries=2)
    assert (measured.metrics["mean_ttft_ms"], measured.metrics["retries"]) == (pytest.approx(4100), 2)
    assert (alarms(measured), "retries" in measured.headline) == ({}, True)


@pytest.mark.parametrize(("allowed", "code"), [(0, "errors"), (0.19, "errors"), (0.2, "some_errors")])
def test_without_retries_the_share_of_errors_is_shown_and_may_be_allowed(rate_limited, allowed, code):
    measured = run(rate_limited, Ids(10), max_error_share=allowed)
    assert "load.retries" in alarms(measured)[code]
    assert measured.verdict.valid == (code == "some_errors")
    assert (measured.metrics["error_share"], "error_share" in measured.headline) == (pytest.approx(0.2), True)


def test_content_may_be_a_list_of_parts():
    thought = delta(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}])
    pieces = [thought, delta("stop", content=[{"type": "text", "text": "a"}]), DONE]
    with ScriptedServer(script=lambda request, body: stream(request, *pieces)) as server:
        (choice,) = run(server, Words(), ChatClient()).records[0].choices
    assert (choice.reasoning, choice.text) == ("hm", "a")


@pytest.mark.parametrize(
    ("card", "option", "sent"), [({"max_model_len": "64"}, "null", 60), ({}, 64, 60), ({}, "null", 100)]
)
def test_a_trace_is_cut_to_a_context_that_is_listed_or_set(card, option, sent, tiny_model):
    Path("trace.jsonl").write_text(json.dumps({"timestamp": 0, "input_length": 100, "output_length": 4}))
    trace = ["dataset=timed_trace", "dataset.path=trace.jsonl", "dataset.overflow=truncate"]
    with ScriptedServer(card=card) as server:
        remote = ["engine=remote", f"engine.url={server.url}", f"engine.max_model_len={option}"]
        assert run_command([*remote, *trace, *QUIET, f"tokenizer={tiny_model}"]) == 0
    assert len(server.bodies[0]["prompt"]) == sent
    assert ("engine.max_model_len" in all_notes(read_results("out")[0])) == (sent == 100)


def test_sglang_is_flushed_and_counted_in_its_own_words():
    flushes = []

    async def flush(request):
        if request.path != "/flush_cache":
            raise web.HTTPNotFound
        flushes.append(request.method)
        return web.Response(text="Cache flushed.")

    def page(server):
        sent = len(server.bodies)
        return f"sglang:prompt_tokens_total {40 * sent}\nsglang:cached_tokens_total {10 * sent}\n"

    options = {"card": {"owned_by": "sglang"}, "can_reset": False, "elsewhere": flush, "metrics": page}
    with ScriptedServer(**options) as server:
        measured = run(server, Words(2), ChatClient(), metrics={"m": Server()}, request={"detokenize": False})
    assert (flushes, measured.metrics["server_cache_hit_share"]) == (["POST"], 0.25)
    assert server.bodies[0].keys() & {"return_token_ids", "cache_salt"} == {"cache_salt"}


def test_a_self_signed_certificate_names_the_variable_that_trusts_it(small, monkeypatch):
    options = "-x509 -newkey rsa:2048 -nodes -keyout key.pem -out own.pem -subj /CN=own"
    subprocess.run(["openssl", "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain("own.pem", "key.pem")
    with ScriptedServer(tls=tls) as server:
        with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
            run(server)
        monkeypatch.setenv("SSL_CERT_FILE", "own.pem")  # read once in a process
        subprocess.run([RUN, *small, "engine=remote", f"engine.url={server.url}"], check=True)
    assert len(server.bodies) == 3


@pytest.mark.parametrize("piece", [text(" a"), text(" a") * 1000], ids=["many reads", "many bytes"])
def test_an_answer_that_never_ends_fails(piece):
    async def go_on(request, body):
        response = await stream(request)
        while True:
            await response.write(piece)
            await asyncio.sleep(0.001)

    with ScriptedServer(script=go_on, virtual_time=True) as server:
        assert "the answer did not end" in run(server, client=CompletionsClient()).failure


@pytest.mark.parametrize(
    ("others", "typed", "status", "said"),
    [
        ([], [], 0, "The model is scripted"),
        ([], ["model=HuggingFaceTB/SmolLM2-135M-Instruct"], 2, "It lists scripted"),
        (["first"], [], 2, "serves several models. It lists first, scripted"),
        (["first"], ["model=scripted"], 0, None),
    ],
)
def test_a_model_is_never_measured_under_another_name(small, others, typed, status, said, capsys):
    with ScriptedServer(other_models=others) as server:
        assert run_command([*small, "engine=remote", f"engine.url={server.url}", *typed]) == status
    printed = capsys.readouterr().err
    assert said in printed if said else "The model is" not in printed
    asked = ["inferlab-no-such-model"] if typed else []  # to learn whether it answers to any name
    assert [body["model"] for body in server.bodies] == (asked if status else ["scripted"] * 3)
