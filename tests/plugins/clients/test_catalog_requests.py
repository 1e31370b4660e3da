"""Catalogs, scores and `beams_returned`, from the wire to the verdict."""

import json

import pytest
from aiohttp import web

import inferlab
from inferlab import ConfigError, RequestOptions
from inferlab.plugins import ChatClient, CompletionsClient
from inferlab.plugins.clients import catalogs
from support.measuring import Ids, Words, notes, reasons, run
from support.scripted_server import DONE, ScriptedServer, event, stream, usage

ITEMS = [" red", " green", " blue", [7, 8], ["<a_1>", "<b_2>"], "<a_3><b_4>", " red"]
OURS = {"extensions": ["structured_outputs", "catalog", "beam_width"]}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "items.json").write_text(json.dumps(ITEMS))
    return str(tmp_path / "items.json")


def answering(*choices, card=None):
    async def script(request, body):
        whole = [{"index": n, "finish_reason": "stop", **choice} for n, choice in enumerate(choices)]
        if "messages" in body:
            whole = [choice | {"message": {"content": choice.pop("text")}} for choice in whole]
        return web.json_response({"choices": whole, "usage": usage(8, len(choices))})

    return ScriptedServer(script=script, card=card, virtual_time=True)


@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()])
def test_a_file_is_read_once_and_a_search_may_give_fewer_and_shorter_answers(path, client, monkeypatch):
    reads, read = [], catalogs.read_catalog
    monkeypatch.setattr(catalogs, "read_catalog", lambda path: reads.append(path) or read(path))
    beams = {"text": " blue", "item": 2, "score": -0.5}, {"text": " red", "item": 0, "score": -2}
    with answering(*beams, card=OURS) as server:
        request = {"choices_path": path, "beam_width": 8, "beams_returned": 4, "ignore_eos": True}
        measurement = run(server, Words(3), client, request=request)
    assert len(reads) == 1
    assert [body["structured_outputs"] for body in server.bodies] == [{"choice": ITEMS}] * 3
    assert (server.bodies[0]["n"], server.bodies[0]["beam_width"]) == (4, 8)
    row = measurement.records[0].row()
    assert (row["outputs"], row["scores"], row["items"]) == ([" blue", " red"], [-0.5, -2], [2, 0])
    assert reasons(measurement) == set()


def test_by_default_beams_are_asked_for_as_vllm_takes_them():
    fields = RequestOptions(beam_width=4).sent_fields()
    assert fields == {"temperature": 0, "n": 4, "use_beam_search": True}


def test_a_streamed_item_comes_with_the_last_chunk():
    async def script(request, body):
        chunks = [{"text": " gr"}, {"text": "een", "finish_reason": "stop", "item": 1}]
        events = [event({"choices": [chunk]}) for chunk in chunks]
        return await stream(request, *events, event({"usage": usage(8, 2)}), DONE)

    with ScriptedServer(script=script, card=OURS, virtual_time=True) as server:
        measurement = run(server, request={"catalog": "colours"})
    assert server.bodies[0]["catalog"] == "colours"
    assert (measurement.records[0].row()["items"], reasons(measurement)) == ([1], set())


@pytest.mark.parametrize(
    ("choice", "item"),
    [
        ({"text": " red"}, 0),  # as vLLM answers; of equal items the first counts
        ({"text": "green"}, 1),
        ({"text": "blue", "item": 2}, 2),
        ({"text": "x", "token_ids": [7, 8, 2], "item": 3}, 3),
        ({"text": "", "item": 4}, 4),
        ({"text": "", "item": 5}, 5),
        ({"text": " pink"}, None),
        ({"text": " pink", "item": 0}, None),
        ({"text": "", "item": 0}, None),
        ({"text": " red", "item": -1}, None),
        ({"text": " red", "item": 99}, None),
        ({"text": "x", "token_ids": [7, 9], "item": 3}, None),
    ],
)
def test_an_answer_is_held_against_the_file(path, choice, item):
    with answering(choice) as server:
        measurement = run(server, request={"choices_path": path, "stream": False})
    assert measurement.records[0].choices[0].item == item
    assert reasons(measurement) == ({"outside_catalog"} if item is None else set())


def test_a_server_that_ignores_a_catalog_or_the_width_is_caught(path):
    with ScriptedServer(virtual_time=True) as server:
        assert reasons(run(server, request={"choices_path": path})) == {"outside_catalog"}
        assert reasons(run(server, request={"catalog": "colours", "beam_width": 2})) == {"outside_catalog"}
        assert reasons(run(server, request={"beam_width": 8, "beams_returned": 2})) == {"ignored_setting"}
        all_returned = run(server, request={"beam_width": 2, "beams_returned": 2})
    assert reasons(all_returned) == set()
    assert "whether its choices came from a beam search" in notes(all_returned)


def test_a_search_that_gives_an_item_twice_or_too_many_is_invalid():
    with answering({"text": "a", "item": 1}, {"text": "a", "item": 1}, card=OURS) as server:
        assert reasons(run(server, request={"catalog": "c", "beam_width": 2})) == {"outside_catalog"}
        assert reasons(run(server, request={"catalog": "c", "n": 2, "stream": False})) == set()
        assert reasons(run(server, request={"beam_width": 2, "beams_returned": 1})) == {"ignored_setting"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_width": 2, "beams_returned": 3}, "above request.beam_width=2"),
        ({"choices_path": "a", "catalog": "b"}, "set only one"),
        ({"choices_path": "missing.json"}, "request.choices_path: .*missing.json"),
    ],
)
def test_wrong_options_are_refused_before_any_request(options, message):
    with ScriptedServer(virtual_time=True) as server, pytest.raises(ConfigError, match=message):
        run(server, Ids(), request=options)
    assert server.bodies == []


def test_a_resumed_sweep_measures_again_when_the_catalog_has_changed(path, tmp_path):
    (tmp_path / "prompts.txt").write_text("A colour:")
    with answering({"text": " red"}) as server:
        overrides = [
            *("engine=remote", f"engine.url={server.url}", "load.warmups=0", "tracking.uri=null"),
            *("dataset=prompts", f"dataset.path={tmp_path}/prompts.txt", f"request.choices_path={path}"),
            f"output_dir={tmp_path}/results",
        ]
        for items in (ITEMS, ITEMS, [" red"]):
            (tmp_path / "items.json").write_text(json.dumps(items))
            inferlab.run_experiment(None, overrides)
    assert [body["structured_outputs"]["choice"] for body in server.bodies] == [ITEMS, [" red"]]
