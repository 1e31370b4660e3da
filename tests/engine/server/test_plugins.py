"""The engine as the plugins start it: as a child process, and in process for `client=direct`."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from urllib.parse import urlsplit

import psutil
import pytest

from inferlab import Chat, ConfigError, Handle, Launch, Request, RequestOptions
from inferlab.plugins.clients.direct import Direct
from inferlab.plugins.engines.builtin import Builtin, Transformers
from support.serving import COMPLETIONS, Caller, until

KEY = {"Authorization": "Bearer open-sesame"}


def test_the_plugins_load_without_torch_or_transformers():
    check = "import sys, inferlab.plugins; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_child_serves_with_a_key_and_answers_everyone_before_it_stops(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "open-sesame")
    log = tmp_path / "engine.log"
    allowed = {"allowed_origins": ["https://app.example"], "allowed_hosts": ["llm.example"]}
    engine = Builtin(device="cpu", dtype="float32", max_batch_rows=2, api_key_env="TEST_KEY", **allowed)
    with engine.start(Launch(tiny_model, log)) as handle:
        assert (handle.context_len, handle.facts["dtype"], handle.reset_cache()) == (1024, "float32", True)
        assert handle.facts["version"] == version("inferlab")
        server, child = Caller(urlsplit(handle.url).port), psutil.Process(handle.pid)
        assert server.call("/metrics")[0] == 401
        callers = {"Origin": "https://app.example", "Host": "llm.example"}, {"Host": "other.example"}
        assert [server.call("/health", headers=headers)[0] for headers in callers] == [200, 403]
        assert "open-sesame" not in "".join(child.cmdline()) + log.read_text()

        body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
        with closing(server.send(COMPLETIONS, body, KEY)) as short:
            finishing = short.getresponse()
            endless = {"prompt": "a", "n": 1000, "max_tokens": 1000, "ignore_eos": True}
            with closing(server.send(COMPLETIONS, endless, KEY)) as long:
                until(lambda: "num_requests_waiting 0.0" not in server.call("/metrics", headers=KEY)[1])
                child.send_signal(signal.SIGTERM)
                assert b'"finish_reason":"length"' in finishing.read()
                assert "shut down" in json.load(long.getresponse())["error"]["message"]
        assert child.wait(timeout=60) == 0
    assert "Traceback" not in log.read_text()


def test_a_childs_setup_error_is_one_config_error(tiny_model, tmp_path):
    with (
        pytest.raises(ConfigError, match=r"^device is 'cuda:99'.*Set device=cpu to run without one.$"),
        Transformers(device="cuda:99").start(Launch(tiny_model, tmp_path / "engine.log")),
    ):
        pass


def test_wrong_settings_are_config_errors(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match=r"engine\.cache_gb must be a positive"):
        Builtin(cache_gb=-1)
    with pytest.raises(ConfigError, match="api_key_env"):
        Builtin(api_key_env="NO_SUCH_VARIABLE").serve(tiny_model)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="another host or port"),
    ):
        Builtin(port=taken.getsockname()[1]).serve(tiny_model)
    with (
        pytest.raises(ConfigError, match=r"has no config\.json"),
        Builtin().start(Launch(str(tmp_path), tmp_path / "engine.log", in_process=True)),
    ):
        pass


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (Builtin(allowed_origins=["app.example"]), "allowed_origins holds 'app.example'. Give a scheme"),
        (Builtin(allowed_origins=["https://app.example/chat"]), "allowed_origins holds"),
        (Transformers(allowed_hosts=["http://llm.example"]), "allowed_hosts holds 'http://llm.example'"),
        (Builtin(allowed_hosts="llm.example"), "are lists"),
    ],
)
def test_a_key_that_could_match_nobody_is_refused_before_the_model_loads(monkeypatch, engine, message):
    monkeypatch.setattr("inferlab.plugins.engines.builtin.SERVE_PORT", 0)
    with pytest.raises(ConfigError, match=message):
        engine.serve("a model that is never looked for")


def send_direct(handle, request):
    async def send_one():
        async with Direct().connect(handle, 1) as send:
            return await send(request)

    return asyncio.run(send_one())


@pytest.mark.parametrize(
    "engine", [Builtin(device="cpu"), Transformers(device="cpu")], ids=["builtin", "transformers"]
)
def test_direct_records_what_the_engine_answered(engine, tiny_model, tmp_path):
    with engine.start(Launch(tiny_model, tmp_path / "engine.log", in_process=True)) as handle:
        record = send_direct(handle, Request(range(300, 310), 5, options=RequestOptions(ignore_eos=True)))
        (expected,) = handle.engine.generate(
            list(range(300, 310)), max_tokens=5, temperature=0, ignore_eos=True
        )
        (choice,) = record.choices
        assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
        assert (record.prompt_tokens, record.output_tokens, len(choice.chunk_times_s)) == (10, 5, 5)
        assert record.sent_s < record.first_token_s < record.finished_s

        chat = Chat([{"role": "user", "content": "hello"}])
        beams = RequestOptions(beam_width=3, ignore_eos=True, truncate_prompt_tokens=4)
        record = send_direct(handle, Request(chat, 5, options=beams))
        assert (record.prompt_tokens, record.output_tokens, record.first_token_s) == (4, 15, None)
        assert send_direct(handle, Request(chat, 1, options=RequestOptions(logprobs=2))).output_tokens == 1


def test_direct_needs_an_engine_in_process():
    with pytest.raises(ConfigError, match="engine=builtin"):
        send_direct(Handle("some-model"), Request("a", 1))
