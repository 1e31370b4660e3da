"""The two validities, against servers whose share of bad answers is known."""

import itertools
import json
from dataclasses import dataclass, replace

import pytest
from aiohttp import web

from inferlab import Chat, Request, RequestOptions, Session
from inferlab.plugins import ChatClient, MessagesClient, ResponsesClient, Validity
from support.hosted_apis import Answer, MessagesApi, ResponsesApi
from support.measuring import notes, run
from support.scripted_server import DONE, ScriptedServer, delta, event, stream, usage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
GOOD, WRONG_TYPE = '{"city": "Oslo"}', '{"city": 3}'
METRICS = {"validity": Validity()}


def asked(schema=CITY):
    tools = [{"name": "weather", "parameters": schema}, {"name": "now"}]
    offered = [{"type": "function", "function": tool} for tool in tools]
    return Request(Chat([{"role": "user", "content": "Is it cold?"}], offered), 20)


@dataclass(frozen=True)
class Given:
    given: list

    def requests(self, context):
        return self.given


def answering(answers, *, index=lambda place: place):
    """Each answer is a text or a list of calls, and perhaps a finish reason. Calls stream by letters."""
    turns = itertools.cycle(answers)

    async def script(request, body):
        said, *ending = next(turns)
        is_text = isinstance(said, str)
        finish_reason = ending[0] if ending else "stop" if is_text else "tool_calls"
        calls = (
            []
            if is_text
            else [{"id": f"c{n}", "function": {"name": a, "arguments": b}} for n, (a, b) in enumerate(said)]
        )
        if not body.get("stream"):
            message = {"content": said} if is_text else {"tool_calls": calls}
            choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
            return web.json_response({"choices": choices, "usage": usage(3, 5)})
        events = [delta(content=said)] if is_text else []
        for place, call in enumerate(calls):
            opening = {
                "index": index(place),
                "id": call["id"],
                "function": {"name": call["function"]["name"]},
            }
            pieces = (
                {"index": index(place), "function": {"arguments": c}} for c in call["function"]["arguments"]
            )
            events += [delta(tool_calls=[each]) for each in (opening, *pieces)]
        last = delta(finish_reason), event({"choices": [], "usage": usage(3, 5)}), DONE
        return await stream(request, b"".join([*events, *last]))

    return ScriptedServer(script=script)


@pytest.mark.parametrize(
    ("is_streamed", "index"),
    [(False, None), (True, lambda place: place), (True, lambda place: 0), (True, lambda place: None)],
)
def test_the_share_of_calls_that_name_a_tool_and_fit_its_schema(is_streamed, index):
    answers = [
        [[("weather", GOOD), ("weather", GOOD), ("now", "")]],
        [[("weather", WRONG_TYPE), ("weather", GOOD)]],
        [[("climate", GOOD)]],
        [[("weather", '{"city": "Os')]],
        [[("now", "[]")]],
        [[("weather", "{}")]],
        ["I call none, as the finish reason claims", "tool_calls"],
        ["I call none"],
    ]
    with answering(answers, index=index) as server:
        measured = run(
            server, Given([asked()] * 8), metrics=METRICS, request={"stream": is_streamed}, concurrency=1
        )
    assert measured.metrics["tool_call_validity"] == 4 / 10
    assert [each["tool_call_validity"] for each in measured.scores.values()] == [1, 0.5, 0, 0, 0, 0, 0]
    assert "json_validity" not in measured.metrics


@pytest.mark.parametrize(("form", "share"), [(FORMAT, 2 / 7), ({"type": "json_object"}, 3 / 7)])
def test_the_share_of_answers_that_fit_the_response_format(form, share):
    texts = [
        GOOD,
        f"<think>So.</think>\n{GOOD}",
        WRONG_TYPE,
        f"```json\n{GOOD}\n```",
        "[]",
        '{"city": "a", "t": NaN}',
        "[" * 10**5,
    ]
    with answering([[text] for text in texts]) as server:
        request = {"extra_body": {"response_format": form}}
        measured = run(
            server, Given([Request("Where?", 20)] * 7), ChatClient(), metrics=METRICS, request=request
        )
    assert measured.metrics["json_validity"] == share


def test_what_the_users_own_limit_cut_off_is_left_out():
    with answering([[GOOD], ['{"city": "O', "length"], [WRONG_TYPE]]) as server:
        request = {"extra_body": {"response_format": FORMAT}}
        measured = run(server, Given([Request("Where?", 20)] * 3), metrics=METRICS, request=request)
    assert measured.metrics["json_validity"] == 0.5
    assert "leave out 1 of 3 tool calls and JSON answers, as they were cut off" in notes(measured)


def test_a_later_turn_has_the_tools_of_the_first():
    later = Request(Chat([{"role": "user", "content": "And now?"}]), 20, continues=True)
    with answering([[[("weather", GOOD)]]]) as server:
        measured = run(server, Given([Session([asked(), later])]), metrics=METRICS)
    assert [each["tool_call_validity"] for each in measured.scores.values()] == [1, 1]


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(
    ("api", "client"), [(MessagesApi, MessagesClient()), (ResponsesApi, ResponsesClient())]
)
def test_calls_are_read_on_the_other_routes(api, client, is_streamed):
    given = Given([asked(), asked(CITY | {"required": ["day"]})])
    with api(Answer(calls=True)) as server:
        measured = run(server, given, client, metrics=METRICS, request={"stream": is_streamed})
    assert measured.records[0].choices[0].tool_calls == [("weather", GOOD)]
    assert measured.metrics["tool_call_validity"] == 0.5


def test_a_schema_is_never_fetched_from_where_it_points():
    async def schema(request):
        fetched.append(request.path)
        return web.json_response(CITY)

    fetched = []
    with ScriptedServer(elsewhere=schema) as home, answering([[[("weather", GOOD)]]]) as server:
        measured = run(server, Given([asked({"$ref": f"{home.url}/city.json"})]), metrics=METRICS)
    assert fetched == []
    assert "has a $ref that leads outside it" in notes(measured)


def test_a_wrong_schema_costs_only_its_own_calls():
    wrong = json.loads(json.dumps(CITY).replace("string", "text"))
    with answering([[[("weather", GOOD)]]]) as server:
        measured = run(server, Given([asked(wrong), asked()]), metrics=METRICS)
    assert measured.scores == {1: {"tool_call_validity": 1}}
    assert "cannot read their schema at $.properties.city.type" in notes(measured)


def test_it_joins_only_loads_whose_answers_can_be_valid():
    assert Validity().suits_load([Request("a", 1), asked()])
    assert not Validity().suits_load([Request("a", 1)])
    assert not Validity().suits_load([replace(asked(), options=RequestOptions(ignore_eos=True))])
