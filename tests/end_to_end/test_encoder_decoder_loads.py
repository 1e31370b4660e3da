"""What `run` sends to a server whose model has a beam width of its own, and a context for each side."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web

from inferlab import ConfigError, Request
from inferlab.cli import run as run_command
from inferlab.plugins import ChatClient, PromptsDataset, Quality, TimedTraceDataset
from support.measuring import Ids, alarms, reasons, run
from support.scripted_server import ScriptedServer, usage
from support.sweeps import mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")
CONTEXT = 64
OURS = {"extensions": ["beam_width"], "max_model_len": CONTEXT}
SUMMARIZER = OURS | {"setup": {"encoder_decoder": True, "beam_width": 4}}
NO_SEARCH = {"beam_width": 1, "use_beam_search": False}
FOUR_BEAMS = {"use_beam_search": True, "n": 4}


def search_of(body):
    return {name: body[name] for name in ("beam_width", "use_beam_search", "n") if name in body}


def at(server):
    return ["engine=remote", f"engine.url={server.url}"]


@pytest.mark.parametrize(
    ("card", "overrides", "sent", "width"),
    [
        (SUMMARIZER, [], FOUR_BEAMS, 4),
        (SUMMARIZER, ["request.beam_width=1"], NO_SEARCH, 1),
        (SUMMARIZER, ["request.beam_width=2"], {"use_beam_search": True, "n": 2}, 2),
        (SUMMARIZER, ["request.beams_returned=1"], {"use_beam_search": True, "beam_width": 4}, 4),
        (SUMMARIZER, ["request.temperature=0.7"], NO_SEARCH, 1),
        (SUMMARIZER, ["request.extra_body.temperature=0.7"], NO_SEARCH, 1),
        (SUMMARIZER, ["request.n=2"], NO_SEARCH | {"n": 2}, 1),
        (OURS, ["request.extra_body.beam_width=3"], {"beam_width": 3}, 1),
        ({}, ["request.beam_width=1"], {}, 1),
    ],
)
def test_a_width_that_is_set_is_sent_and_an_unset_one_is_the_models(small, card, overrides, sent, width):
    with ScriptedServer(card=card) as server:
        assert run_command([*small, *at(server), *overrides]) == 0
    assert [search_of(body) for body in server.bodies] == [sent] * 3
    [result] = read_results("out")
    assert (result["config"]["request"]["beam_width"], result["verdict"]["valid"]) == (width, True)


def test_a_resumed_sweep_tells_the_models_width_from_a_width_of_one(small, tracked, uri, capsys):
    with ScriptedServer(card=SUMMARIZER) as server:
        assert run_command([*small, *at(server), *tracked]) == 0
        assert "it is the model's own, 4" in capsys.readouterr().err
        assert mlflow_runs(uri, "out")[1][0].data.params["request.beam_width"] == "4"
        assert run_command([*small, *at(server)]) == 0
        assert len(server.bodies) == 3
        assert run_command([*small, *at(server), "request.beam_width=1"]) == 0
        assert "request.beam_width was 4 and is now 1" in capsys.readouterr().err
        assert run_command([*small, *at(server), "request.beam_width=null,1"]) == 0
    assert [result["config"]["request"]["beam_width"] for result in read_results("out")] == [4, 1]


def test_the_prompt_and_the_answer_each_have_a_whole_context():
    with ScriptedServer(itl_s=0, card=SUMMARIZER) as server:
        assert reasons(run(server, Ids(1, CONTEXT, CONTEXT - 1))) == set()
        with pytest.raises(ConfigError, match=r"with a prompt of 65\. Shorten them"):
            run(server, Ids(1, CONTEXT + 1, 1))
        with pytest.raises(ConfigError, match=r"Set dataset\.output_len to 63 or less"):
            run(server, Ids(1, 1, CONTEXT))
        with pytest.raises(ConfigError, match=r"takes no chats.*client=completions"):
            run(server, PromptsDataset(__file__, num_prompts=1), ChatClient())


def answering(finish_reason="stop", cached=lambda body: 0):
    async def script(request, body):
        prompt, tokens = body["prompt"], body["max_tokens"]
        length = min(CONTEXT, len(prompt.split() if isinstance(prompt, str) else prompt))
        choice = {"index": 0, "text": " ".join(map(str, range(tokens))), "finish_reason": finish_reason}
        return web.json_response({"choices": [choice], "usage": usage(length, tokens, cached(body))})

    return script


def test_a_prompt_that_is_cut_to_fit_keeps_the_whole_context():
    with ScriptedServer(script=answering(), card=SUMMARIZER) as server:
        measured = run(server, Ids(1, 100, 30), request={"truncate_prompt_tokens": -1, "stream": False})
    assert (measured.records[0].expected_prompt_tokens, reasons(measured)) == (CONTEXT, set())


@pytest.mark.parametrize("metrics", [{}, {"quality": Quality()}], ids=["timed", "scored"])
def test_a_default_length_is_all_that_the_decoder_takes_and_filling_it_is_no_fault_of_the_load(metrics):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a b c", "answer": "d"}))
    with ScriptedServer(script=answering("length"), card=SUMMARIZER) as server:
        measured = run(server, PromptsDataset("rows.jsonl"), metrics=metrics, request={"stream": False})
    assert (server.bodies[0]["max_tokens"], reasons(measured)) == (CONTEXT - 1, set())
    assert ("endless_answers" in alarms(measured)) == bool(metrics)


@dataclass(frozen=True)
class SharedStarts:
    def requests(self, context):
        return [Request([*range(48), last], 2) for last in (100, 101, 100)]


@pytest.mark.parametrize(("cached", "found"), [([0, 0, 49], set()), ([0, 49, 49], {"cache_contamination"})])
def test_only_a_whole_equal_prompt_could_have_been_cached(cached, found):
    counts = iter(cached)
    with ScriptedServer(script=answering(cached=lambda body: next(counts)), card=SUMMARIZER) as server:
        measured = run(server, SharedStarts(), request={"stream": False}, concurrency=1)
    assert [record.ideal_cached_tokens for record in measured.records] == [0, 0, 49]
    assert reasons(measured) == found


def test_a_trace_is_cut_on_each_side_by_itself():
    rows = [{"timestamp": 0, "input_length": a, "output_length": b} for a, b in ((60, 60), (90, 90))]
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ScriptedServer(script=answering(), card=SUMMARIZER) as server:
        trace = TimedTraceDataset("trace.jsonl", overflow="truncate")
        records = run(server, trace, request={"stream": False}).records
    assert [(record.prompt_tokens, record.output_len) for record in records] == [(60, 60), (64, 63)]
