"""No length that nobody set cuts an answer that is scored."""

import asyncio
import json
import random

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from inferlab.plugins import ChatClient, CompletionsClient, PromptsDataset, Quality
from support.measuring import alarms, reasons, run
from support.scripted_server import ScriptedServer, usage

QUESTION = {"prompt": "What is six times seven?", "answer": "42"}


@pytest.fixture
def ask(tmp_path, tiny_model):
    """Of a server that needs `needs` tokens to reach 42, and refuses what does not fit, as vLLM does."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def ask(
        needs, context_len, row=QUESTION, *, client=None, scored=True, model=tiny_model, data=None, **more
    ):
        most, loops = more.pop("most", None), more.pop("loops", False)

        async def think(request, body):
            prompt_tokens, limit = len(server._ids(body)), body.get("max_tokens", 16)
            if prompt_tokens + limit > (context_len or 10_000):
                return web.json_response({"error": {"message": "too long"}}, status=400)
            if most and limit > most:
                await asyncio.sleep(0.05)  # long enough to be taken for the client's lag
                return web.json_response({"error": {"message": f"at most {most} tokens"}}, status=400)
            words = random.Random(0).choices([" a"] if loops else [" a", "."], k=min(needs, limit) - 1)
            thought, end = "".join(words), "</think>42" * (needs <= limit)
            choice = {
                "index": 0,
                "text": f"<think>{thought}{end}",
                "finish_reason": "stop" if end else "length",
            }
            choice["message"] = {"content": choice["text"]}
            return web.json_response({"choices": [choice], "usage": usage(prompt_tokens, min(needs, limit))})

        (tmp_path / "q.jsonl").write_text("\n".join([json.dumps(row)] * more.pop("rows", 1)))
        dataset = PromptsDataset(str(tmp_path / "q.jsonl"), **data or {})
        card = {"max_model_len": context_len, **more.pop("card", {})}
        metrics = {"quality": Quality()} if scored else {}
        request = {"stream": False, **more.pop("request", {})}
        with ScriptedServer(script=think, model=model, card=card, tokenizer=tokenizer) as server:
            measured = run(server, dataset, client, metrics=metrics, request=request, **more)
        return measured, [body["max_tokens"] for body in server.bodies]

    return ask


@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()])
@pytest.mark.parametrize(("needs", "context_len"), [(200, 300), (5000, None), (20_000, 10**6)])
def test_a_long_answer_is_scored_whole(ask, client, needs, context_len):
    measured, _ = ask(needs, context_len, client=client)
    assert (measured.metrics["exact_match"], reasons(measured)) == (1, set())


@pytest.mark.parametrize("more", [{"model": "hosted"}, {"request": {"truncate_prompt_tokens": -1}}])
def test_the_room_fits_a_prompt_that_is_not_counted_or_may_be_cut(ask, more):
    measured, _ = ask(500, 1000, **more)
    assert measured.metrics["exact_match"] == 1


def test_the_turns_of_a_session_share_the_context(ask):
    row = {"turns": ["One?", "Two?"], "gold": "42"}
    measured, limits = ask(
        500, 2000, row, client=ChatClient(), data={"sessions": True, "reference_column": "gold"}
    )
    assert (measured.metrics["exact_match"], len(limits), reasons(measured)) == (1, 2, set())


def test_beams_share_the_context_and_a_warm_up_stays_short(ask):
    _, (warm_up, limit) = ask(5, 4000, request={"beam_width": 4}, warmups=1)
    assert warm_up == 128
    assert 900 < limit < 1000


@pytest.mark.parametrize(
    ("more", "limit"),
    [
        ({"data": {"output_len": 128}}, 128),
        ({"row": QUESTION | {"max_tokens": 9}}, 9),
        ({"scored": False}, 128),
    ],
)
def test_a_length_that_is_set_holds_and_so_does_the_usual_one_if_nothing_is_scored(ask, more, limit):
    measured, limits = ask(500, 1000, **more)
    assert (limits, reasons(measured)) == ([limit], set())


def test_an_answer_that_is_still_cut_makes_the_point_invalid(ask):
    measured, _ = ask(9000, None)
    assert reasons(measured) == {"cut_answers"}
    assert "by 8192 tokens. Set dataset.output_len" in alarms(measured)["cut_answers"]


def test_an_answer_that_fills_the_context_is_the_models_own_with_a_warning(ask):
    measured, _ = ask(9000, 300)
    assert (measured.metrics["exact_match"], reasons(measured)) == (0, set())
    assert "filled the model's context" in alarms(measured)["endless_answers"]


def test_so_is_one_that_goes_round_in_a_loop(ask):
    measured, _ = ask(9000, None, loops=True)
    assert (measured.metrics["exact_match"], reasons(measured)) == (0, set())
    assert "1 of 1 answers" in alarms(measured)["endless_answers"]


@pytest.mark.parametrize(
    ("context_len", "most", "limits"), [(None, 4096, [8192, 4096]), (10**5, 8192, [32_768, 16_384, 8192])]
)
def test_a_limit_above_a_hosted_models_own_is_lowered_once_for_all(ask, context_len, most, limits):
    measured, sent = ask(3000, context_len, most=most, rows=2, concurrency=1)
    assert (measured.metrics["exact_match"], reasons(measured), sent) == (1, set(), [*limits, most])


def test_a_limit_that_is_set_is_never_lowered(ask):
    measured, sent = ask(5, None, most=4096, data={"output_len": 5000})
    assert (reasons(measured), sent) == ({"errors"}, [5000])


@pytest.mark.parametrize(
    ("client", "prompt", "device", "limit"),
    [
        (CompletionsClient(), "Why?", "cpu", 1024),
        (CompletionsClient(), "Why?<think>\n", "cpu", 32_768),
        (CompletionsClient(), "Why?", "cuda:0", 32_768),
        (ChatClient(), "Why?", "cpu", 32_768),
    ],
)
def test_plain_text_on_a_cpu_has_less_room(ask, client, prompt, device, limit):
    _, sent = ask(5, 10**5, QUESTION | {"prompt": prompt}, client=client, card={"setup": {"device": device}})
    assert sent == [limit]
