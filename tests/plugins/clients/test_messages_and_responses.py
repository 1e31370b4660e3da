"""The two clients against mocks of their APIs, and those mocks against the makers' own SDKs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pytest
from aiohttp import web
from pydantic import TypeAdapter

from inferlab import Chat, ConfigError, Handle, Request, Session
from inferlab.contracts.specs import ClientSpec, spec_of
from inferlab.measure.preparing import Preparer
from inferlab.measure.stand_in import StandInTokenizer
from inferlab.plugins import Cost, RemoteEngine
from inferlab.plugins.clients.headers import with_key
from inferlab.plugins.clients.messages import MessagesClient
from inferlab.plugins.clients.responses import ResponsesClient
from support.hosted_apis import FIRST_S, GAP_S, Answer, MessagesApi, ResponsesApi, named
from support.measuring import reasons, run

APIS = {"messages": (MessagesApi, MessagesClient()), "responses": (ResponsesApi, ResponsesClient())}
both = pytest.mark.parametrize("route", APIS)
THINKS_AND_CALLS = Answer(thoughts=("Let me", " see"), reasoning_tokens=9, calls=True)
QUESTION = Request("What is the weather in Oslo today, then?", 20)
SYNTHETIC = replace(QUESTION, prefers_ignore_eos=True)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALLS = [
    {
        "id": f"fn.weather:{n}",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
    }
    for n in range(2)
]
AGENT = Chat(
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "Is it cold here?"}]},
        {"role": "assistant", "content": "\n", "tool_calls": CALLS},
        *({"role": "tool", "tool_call_id": call["id"], "content": "3 degrees"} for call in CALLS),
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "Thanks."},
    ],
    [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}],
)


@dataclass(frozen=True)
class Given:
    given: list

    def requests(self, context):
        return self.given


def measured(route, *given, answer=None, owner=None, replies=(), client=None, **options):
    api, usual = APIS[route]
    with api(answer, owner=owner, replies=replies) as server:
        return run(server, Given(given or [QUESTION]), client or usual, concurrency=1, **options), server


def alarms(measurement):
    return {each.code: each.message for each in measurement.verdict.findings if each.severity != "note"}


def record_of(route, **options):
    [record] = measured(route, **options)[0].records
    return record


def seen(record):
    [choice] = record.choices
    counts = record.prompt_tokens, record.cached_tokens, record.cache_write_tokens
    return choice.text, choice.reasoning, (*counts, record.output_tokens, record.reasoning_tokens)


def plain(validated):
    """Pydantic checks an iterable only as it is read, and drops the keys that a type lacks."""
    if isinstance(validated, Mapping):
        return {key: plain(value) for key, value in validated.items()}
    is_list = isinstance(validated, Iterable) and not isinstance(validated, str)
    return list(map(plain, validated)) if is_list else validated


def words(name, count):
    return " ".join(f"{name}{number}" for number in range(count))


def said(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return Chat([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


@pytest.mark.slow
def test_anthropics_sdk_reads_the_same_answer_and_knows_every_field_that_is_sent():
    import anthropic

    request, options = Request(AGENT, 20, sampling={"stop": "END"}), {"temperature": None}
    twice = [request, request]  # so that it has marks
    with MessagesApi(THINKS_AND_CALLS, virtual_time=False) as server:
        server.LEAST_CACHED = 1
        sdk = anthropic.Anthropic(base_url=server.url, api_key="key")
        ours = [
            run(server, Given(twice), MessagesClient(), request=options | {"stream": stream}, concurrency=1)
            for stream in (False, True)
        ]
        body = server.bodies[0]
        with sdk.messages.stream(**body) as stream:
            theirs = [sdk.messages.create(**body), stream.get_final_message()]
    for measurement, message in zip(ours, theirs, strict=True):
        anthropic.types.Message.model_validate(message.to_dict())
        (thinking, text, call), usage = message.content, message.usage
        cache = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        output = usage.output_tokens, usage.output_tokens_details.thinking_tokens
        assert cache[0] > 0
        assert seen(measurement.records[1]) == (
            text.text + call.name + json.dumps(call.input),
            thinking.thinking,
            (usage.input_tokens + sum(cache), *cache, *output),
        )
    params = anthropic.types.message_create_params.MessageCreateParamsStreaming
    assert plain(TypeAdapter(params).validate_python(server.bodies[2])) == server.bodies[2]


@pytest.mark.slow
def test_openais_sdk_reads_the_same_answer_and_knows_every_field_that_is_sent():
    import openai
    from openai.types.responses import Response, response_create_params

    with ResponsesApi(THINKS_AND_CALLS, virtual_time=False) as server:
        sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key")
        ours = [
            run(server, Given([Request(AGENT, 20)]), ResponsesClient(), request={"stream": stream})
            for stream in (False, True)
        ]
        body = server.bodies[0]
        with sdk.responses.stream(**body) as stream:
            deltas = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
            theirs = [sdk.responses.create(**body), stream.get_final_response()]
    Response.model_validate(theirs[0].to_dict())
    for measurement, response in zip(ours, theirs, strict=True):
        (thinking, _, call), usage = response.output, response.usage
        cache = usage.input_tokens_details.cached_tokens, usage.input_tokens_details.cache_write_tokens
        assert response.output_text == deltas[-1]
        assert seen(measurement.records[0]) == (
            response.output_text + call.name + call.arguments,
            thinking.summary[0].text,
            (usage.input_tokens, *cache, usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
        )
    params = response_create_params.ResponseCreateParamsStreaming
    assert plain(TypeAdapter(params).validate_python(server.bodies[1])) == server.bodies[1]


def test_a_conversation_with_tools_and_an_image_becomes_anthropics_blocks():
    [body] = measured("messages", Request(AGENT, 20, sampling={"stop": "END", "top_k": 5}))[1].bodies
    ids = ["fn_weather_0", "fn_weather_1"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert body["system"] == "Be brief."
    assert body["tools"] == [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
    assert [(message["role"], message["content"]) for message in body["messages"]] == [
        ("user", [image, {"type": "text", "text": "Is it cold here?"}]),
        (
            "assistant",
            [{"type": "tool_use", "id": i, "name": "weather", "input": {"city": "Oslo"}} for i in ids],
        ),
        ("user", [{"type": "tool_result", "tool_use_id": i, "content": "3 degrees"} for i in ids]),
        ("assistant", "Yes."),
        ("user", "Thanks."),
    ]
    assert (body["stop_sequences"], body["top_k"], body["max_tokens"]) == (["END"], 5, 20)


def test_a_conversation_with_tools_becomes_openais_items_and_is_not_stored():
    [body] = measured("responses", Request(AGENT, 20))[1].bodies
    assert [(item["type"], item.get("role") or item["call_id"]) for item in body["input"]] == [
        *(("message", role) for role in ("system", "user", "assistant")),
        *((kind, call["id"]) for kind in ("function_call", "function_call_output") for call in CALLS),
        *(("message", role) for role in ("assistant", "user")),
    ]
    assert body["input"][1]["content"][0]["image_url"] == IMAGE["image_url"]["url"]
    assert (body["store"], body["tools"][0]["strict"], body["max_output_tokens"]) == (False, False, 20)


@both
def test_only_events_with_a_token_are_timed(route):
    measurement, _ = measured(route, answer=Answer(calls=True))
    [choice] = measurement.records[0].choices
    assert (len(choice.chunk_times_s), choice.finish_reason) == (6, "tool_calls")
    assert choice.calls == 'weather{"city": "Oslo"}'
    assert measurement.metrics["mean_ttft_ms"] == pytest.approx(1000 * FIRST_S, abs=2)
    assert measurement.metrics["mean_tpot_ms"] == pytest.approx(1000 * GAP_S, abs=1)
    assert not alarms(measurement)


@both
@pytest.mark.parametrize("summary", [(), (" wondering",) * 12])
def test_reasoning_that_is_hidden_or_summarized_does_not_shorten_the_time_per_token(route, summary):
    measurement, _ = measured(
        route, Request("Why?", 200), answer=Answer(thoughts=summary, reasoning_tokens=90)
    )
    assert measurement.metrics["mean_tpot_ms"] == pytest.approx(1000 * GAP_S, abs=1)
    assert measurement.metrics["mean_ttfo_ms"] == pytest.approx(
        1000 * (FIRST_S + len(summary) * GAP_S), abs=2
    )
    assert measurement.records[0].output_tokens == 93
    assert not alarms(measurement)


def message_stream(first, last, *blocks):
    deltas = (named("content_block_delta", index=0, delta={"text": piece}) for piece in (" a", " b", " c"))
    return (
        named("message_start", message={"usage": first}),
        *(named("content_block_start", index=0, content_block=block) for block in blocks),
        *deltas,
        named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 3} | last),
        named("message_stop"),
    )


def test_redacted_thinking_that_is_not_counted_apart_gives_no_time_per_token():
    reply = message_stream({"input_tokens": 8}, {"output_tokens": 19}, {"type": "redacted_thinking"})
    measurement, _ = measured("messages", replies=[reply])
    assert "mean_ttft_ms" in measurement.metrics
    assert "mean_tpot_ms" not in measurement.metrics
    assert not alarms(measurement)


@pytest.mark.parametrize(
    ("first", "last", "written"),
    [
        ({"input_tokens": 4, "cache_read_input_tokens": 96}, {}, None),  # llama.cpp and SGLang
        (  # vLLM knows what it reused only at the end
            {"input_tokens": 100},
            {"input_tokens": 0, "cache_read_input_tokens": 96, "cache_creation_input_tokens": 4},
            4,
        ),
        ({"input_tokens": 4, "cache_read_input_tokens": 96}, {"input_tokens": 0}, None),  # a gateway
    ],
)
def test_the_prompt_includes_what_the_cache_read_and_wrote(first, last, written):
    record = record_of("messages", replies=[message_stream(first, last)])
    assert (record.prompt_tokens, record.cached_tokens, record.cache_write_tokens) == (100, 96, written)


@pytest.mark.parametrize(
    ("route", "answer", "ending"),
    [
        ("messages", Answer(ending="max_tokens"), "length"),
        ("messages", Answer(ending="stop_sequence"), "stop"),
        ("messages", Answer(ending="refusal"), "the server refused to answer, with 'refusal'"),
        ("responses", Answer(), "stop"),
        ("responses", Answer(ending="max_output_tokens"), "length"),
        ("responses", Answer((" a",) * 20), "length"),  # llama.cpp calls it completed
        ("responses", Answer(ending="content_filter"), "the server refused to answer, with 'content_filter'"),
        ("responses", Answer(ending="max_messages"), "the server left the answer unfinished"),
    ],
)
def test_how_an_answer_ended(route, answer, ending):
    for stream in (True, False):
        record = record_of(route, answer=answer, request={"stream": stream})
        assert (record.error_kind or record.choices[0].finish_reason) == ending


TEXT = named("content_block_delta", index=0, delta={"text": "a"})
DELTA = named("response.output_text.delta", delta="a")
FAILED = {"status": "failed", "error": {"code": "server_error", "message": "It broke."}}


@pytest.mark.parametrize(
    ("route", "reply", "error"),
    [
        ("messages", (TEXT, named("error", error={"message": "It broke."})), "with an error: It broke."),
        ("messages", (TEXT,), "the stream ended before the answer did"),
        ("responses", (DELTA, named("error", message="It broke.")), "with an error: It broke."),
        ("responses", (DELTA, named("response.failed", response=FAILED)), "with an error: It broke."),
        ("responses", (DELTA,), "the stream ended before the answer did"),
        (
            "responses",
            (named("response.refusal.delta", delta="No."), named("response.completed", response={})),
            "with 'refusal': No.",
        ),
    ],
)
def test_a_stream_that_goes_wrong_fails_its_request_and_is_not_tried_again(route, reply, error):
    assert record_of(route, replies=[reply], retries=1).error.endswith(error)


def test_what_a_server_sends_only_at_the_end_of_a_stream_is_kept():
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    thought = {"type": "reasoning", "summary": [{"text": "Hm."}]}
    output = [thought, {"type": "message", "content": [{"text": "a"}]}, call]
    reply = (
        DELTA,
        named("response.output_item.added", item=call),
        named("response.completed", response={"output": output}),
    )
    [choice] = record_of("responses", replies=[reply]).choices
    assert (choice.text, len(choice.chunk_times_s), choice.hides_reasoning) == ("af{}", 3, True)


@pytest.mark.parametrize(
    ("route", "event"),
    [
        ("messages", named("error", error={"type": "overloaded_error", "message": "Overloaded"})),
        ("responses", named("response.failed", response={"error": {"code": "rate_limit_exceeded"}})),
    ],
)
def test_an_overload_is_tried_again_whether_it_is_a_status_or_an_event(route, event):
    record = record_of(route, replies=[web.Response(status=529), (event,)], retries=2)
    assert (record.error, record.retries) == (None, 2)


@pytest.mark.parametrize(
    ("route", "status", "message", "advice"),
    [
        (
            "responses",
            400,
            "Invalid 'max_output_tokens': below minimum value.",
            "a higher dataset.output_len",
        ),
        ("messages", 400, "max_tokens: 99999 is not allowed", "a lower dataset.output_len"),
        ("messages", 400, "`temperature` is deprecated for this model.", "request.temperature=null"),
        ("messages", 400, "system.0.cache_control: Extra inputs", "client.cache_control=false"),
        ("messages", 404, "Not found", "try client=chat"),
    ],
)
def test_a_refusal_names_the_key_to_change(route, status, message, advice):
    reply = web.json_response({"error": {"message": message}}, status=status)
    assert advice in record_of(route, replies=[reply]).error_kind


@pytest.mark.parametrize(
    ("route", "owner", "fields"),
    [
        ("messages", None, {}),
        ("messages", "llamacpp", {}),
        ("messages", "vllm", {"min_tokens": 20}),
        ("responses", None, {}),
        ("responses", "sglang", {}),
        ("responses", "llamacpp", {"ignore_eos": True}),
    ],
)
def test_by_default_eos_is_ignored_where_it_can_be_and_short_answers_get_a_warning(route, owner, fields):
    measurement, server = measured(route, SYNTHETIC, owner=owner)
    [body] = server.bodies
    assert {name: body[name] for name in ("ignore_eos", "min_tokens") if name in body} == fields
    assert ("cache_salt" in body) == (owner in ("vllm", "sglang"))
    assert measurement.request.ignore_eos == bool(fields)
    assert measurement.verdict.valid
    assert "3 tokens came of the 20" in alarms(measurement)["short_answers"]


def test_full_answers_and_those_of_real_prompts_get_no_warning():
    assert not alarms(measured("messages", SYNTHETIC, answer=Answer((" a",) * 20, ending="max_tokens"))[0])
    assert not alarms(measured("messages", QUESTION)[0])
    assert not alarms(measured("messages", SYNTHETIC, owner="vllm", request={"ignore_eos": False})[0])


def test_ignore_eos_that_the_user_set_is_refused_or_checked():
    with pytest.raises(ConfigError, match="llamacpp takes no ignore_eos at /v1/messages"):
        measured("messages", owner="llamacpp", request={"ignore_eos": True})
    measurement, server = measured("messages", request={"ignore_eos": True})
    assert server.bodies[0]["ignore_eos"]
    assert reasons(measurement) == {"short_output"}


@both
@pytest.mark.parametrize(
    "option",
    [
        {"beam_width": 2},
        {"n": 2},
        {"logprobs": 0},
        {"truncate_prompt_tokens": 9},
        {"catalog": "a"},
        {"detokenize": False},
    ],
)
def test_an_option_that_the_route_lacks_is_refused_before_any_server_is_asked(route, option):
    with pytest.raises(ConfigError, match=f"client={route} cannot send request.{next(iter(option))}"):
        run(None, Given([QUESTION]), APIS[route][1], engine=object(), request=option)


@both
def test_a_rows_field_that_the_route_lacks_is_refused_unless_it_is_left_out(route):
    rows = QUESTION, replace(QUESTION, sampling={"min_p": 0.1, "presence_penalty": 0, "top_p": 0.5})
    with pytest.raises(ConfigError, match=r"id 1 has its own min_p.*request.extra_body.min_p=null"):
        measured(route, *rows)
    body = measured(route, *rows, request={"extra_body": {"min_p": None}})[1].bodies[1]
    assert {name: body[name] for name in rows[1].sampling if name in body} == {"top_p": 0.5}


@both
def test_a_result_with_no_call_is_refused_before_the_load(route):
    with pytest.raises(ConfigError, match=r"id 1.*needs an id on each tool call"):
        measured(route, QUESTION, Request(Chat([{"role": "tool", "content": "3"}]), 20))


@both
def test_the_length_of_a_prompt_with_tools_is_only_an_estimate(route):
    client = spec_of(APIS[route][1], ClientSpec)
    preparer = Preparer(client, StandInTokenizer(), counts_text=True, is_servers_own=True, context_len=None)
    chat = said("Be brief.", "Is it cold?")
    assert not preparer.expect(Request(chat, 20)).is_estimate
    assert preparer.expect(Request(replace(chat, tools=AGENT.tools), 20)).is_estimate


def test_servers_that_cannot_take_a_load_are_known_before_it():
    def check(**facts):
        ResponsesClient().for_load(Handle("m", **facts), [Session([Request("a", 15)])], lambda each: each)

    check(url="http://127.0.0.1:8000")
    with pytest.raises(ConfigError, match="no limit under 16"):
        check(url="https://api.openai.com")
    with pytest.raises(ConfigError, match="own engine has no /v1/responses"):
        check(extensions=frozenset({"beam_width"}))


def test_the_key_goes_where_anthropic_looks_also_for_the_list_of_models(monkeypatch):
    monkeypatch.setenv("KEY", "secret-key")
    client = MessagesClient(headers={"Anthropic-Version": "2030-01-01"})
    with MessagesApi(api_key="secret-key") as server:
        measurement = run(
            server, Given([QUESTION]), client, engine=RemoteEngine(f"{server.url}/v1/messages", "KEY")
        )
    assert measurement.records[0].error is None
    assert server.headers[0]["anthropic-version"] == "2030-01-01"
    assert server.headers[0]["Authorization"] == "Bearer secret-key"  # for vLLM and SGLang
    assert "Authorization" not in with_key(client.headers, "secret-key", "https://api.anthropic.com/v1")


def cache_use(*given, **options):
    """What the server says that each request read and wrote."""
    measurement, server = measured("messages", *given, **options)
    assert all(record.error is None for record in measurement.records)
    return [(each["cache_read_input_tokens"], each["cache_creation_input_tokens"]) for each in server.usages]


def test_prompts_that_share_nothing_and_warm_ups_write_nothing_to_the_cache():
    assert cache_use(*(Request(words(name, 400), 20) for name in "ab"), warmups=1) == [(0, 0)] * 3


def test_a_shared_system_prompt_is_written_once_and_the_questions_never():
    requests = [Request(said(words("s", 300), words(name, 400)), 20) for name in "abc"]
    assert cache_use(*requests, warmups=1) == [(0, 0), (0, 300), (300, 0), (300, 0)]
    assert cache_use(*requests, client=MessagesClient(cache_control=False)) == [(0, 0)] * 3
    prices = Cost(
        usd_per_million_input=1,
        usd_per_million_output=0,
        usd_per_million_cached=0.1,
        usd_per_million_cache_write=1.25,
    )
    cost = measured("messages", *requests, metrics={"cost": prices})[0].metrics["usd_per_1k_requests"]
    assert cost == pytest.approx((3 * 400 + 300 * 1.25 + 600 * 0.1) / 3 / 1000)


def test_prefixes_that_are_shared_inside_a_text_are_read_and_the_text_stays_the_same():
    texts = [
        f"{words('all', 400)} {words(group, 300)} {words(group + n, 200)}" for n in "ab" for group in "xy"
    ]
    use = cache_use(*(Request(text, 20) for text in texts))
    for got, ideal in zip(use, [(0, 700), (400, 300), (700, 0), (700, 0)], strict=True):
        assert got == pytest.approx(ideal, abs=16)
    bodies = measured("messages", *(Request(text, 20) for text in texts))[1].bodies
    assert ["".join(block["text"] for block in body["messages"][0]["content"]) for body in bodies] == texts
    bodies = measured("messages", *(Request(text, 20) for text in texts), owner="llamacpp")[1].bodies
    assert [body["messages"][0]["content"] for body in bodies] == texts  # it would count a line break more


@pytest.mark.parametrize("is_live", [True, False])
def test_each_turn_reads_the_one_before_and_the_last_writes_nothing(is_live):
    asked = [words(f"q{turn}-", 300) for turn in range(7)]
    if is_live:
        later = (Request(Chat([{"role": "user", "content": text}]), 20, continues=True) for text in asked[1:])
        turns = [Request(said("Be brief.", asked[0]), 20), *later]
    else:
        history = [text for question in asked for text in (question, "Hello there you")]
        turns = [Request(said("Be brief.", *history[: 2 * turn + 1]), 20) for turn in range(7)]
    lengths = [302 + 303 * turn for turn in range(6)]
    warm_up, *use = cache_use(Session(turns), warmups=1)
    assert use == list(zip([0, *lengths], [302, *[303] * 5, 0], strict=True))
    assert warm_up == (0, 0)
