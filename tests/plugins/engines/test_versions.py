"""Each server states its version and its weights in a place of its own."""

from pathlib import Path

import pytest
from aiohttp import web

from inferlab import Launch
from inferlab.cli import run
from inferlab.plugins import RemoteEngine
from support.scripted_server import ScriptedServer


def answering(route, info):
    async def answer(request):
        return web.json_response(info) if request.path == route else web.Response(status=404)

    return answer


@pytest.mark.parametrize(
    ("card", "route", "info", "stated"),
    [
        ({"owned_by": "vllm", "root": "org/big"}, "/version", {"version": "0.11.0"}, ["0.11.0", "org/big"]),
        ({"owned_by": "sglang"}, "/server_info", {"version": "0.5.4", "model_path": "/m"}, ["0.5.4", "/m"]),
        ({"owned_by": "llamacpp"}, "/props", {"build_info": "b7-a", "model_path": "q4"}, ["b7-a", "q4"]),
        ({"owned_by": "library", "created": 5}, "/api/version", {"version": "0.24"}, ["0.24", "m as of 5"]),
        ({"created": 5}, "/version", ["no", "version"], [None, None]),
    ],
)
def test_a_server_is_asked_for_its_version_and_its_weights(card, route, info, stated):
    with (
        ScriptedServer(model="m", card=card, elsewhere=answering(route, info)) as server,
        RemoteEngine(server.url).start(Launch("m", Path())) as handle,
    ):
        assert [handle.facts.get(name) for name in ("version", "root")] == stated


def test_a_resumed_sweep_measures_an_upgraded_server_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("inferlab.results.publish.write_summaries", lambda sweep: None)  # a second of charts
    Path("prompts.txt").write_text("one")
    info, sweep = {}, ["dataset=prompts", "dataset.path=prompts.txt", "output_dir=out", "tracking.uri=null"]
    with ScriptedServer(itl_s=0, elsewhere=answering("/version", info)) as server:
        for info["version"] in ("1.0", "1.1"):
            assert run([*sweep, "engine=remote", f"engine.url={server.url}", "load.warmups=0"]) == 0
    assert len(server.bodies) == 2
    assert "version was 1.0 and is now 1.1" in capsys.readouterr().err
