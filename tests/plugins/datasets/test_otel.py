"""OpenTelemetry's spans, read and replayed. Where time is virtual, it is exact."""

import json
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import orjson
import pytest

from inferlab import Chat, ConfigError, DatasetContext, Handle, Tokenizer
from inferlab.plugins import ChatClient, MessagesClient, OtelDataset, ResponsesClient
from support.measuring import reasons, run
from support.models import CHAT_TEMPLATE, SHARED_DATA, generated_tokenizer
from support.spans import (
    WatchingServer,
    calls_in,
    key_values,
    lateness_s,
    otlp_line,
    overlapping,
    random_graph,
    span,
)

RECORDED = Path(__file__).with_name("recorded")  # by benchmarks/record_otel.py
CALL = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(content):
    return {"type": "text", "content": content}


HISTORY = [
    said("system", "You plan trips by boat."),
    said("user", "When can I leave Brest?"),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", "High water is at noon.", tool_call_id="call_1"),
]


@pytest.fixture
def file(tmp_path):
    def write(*spans):
        (tmp_path / "spans.jsonl").write_text(
            "".join(s if isinstance(s, str) else otlp_line(s) for s in spans)
        )
        return str(tmp_path / "spans.jsonl")

    return write


@pytest.fixture
def read(file, context):
    """The requests of all conversations."""

    def requests(*spans, context=context, **options):
        return [
            turn
            for session in OtelDataset(file(*spans), **options).requests(context)
            for turn in session.turns
        ]

    return requests


def lengths(requests):
    return [(len(request.prompt), request.output_len) for request in requests]


def shared(one, other):
    pairs = zip(one.prompt, other.prompt, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def seen_in_order(server):
    return dict(enumerate(sorted((began_s, ended_s) for _, began_s, ended_s in server.seen)))


@pytest.mark.parametrize("path", sorted(RECORDED.iterdir()), ids=lambda path: path.stem)
def test_what_the_openai_instrumentation_wrote_is_replayed_in_its_order(path, tiny_model):
    with WatchingServer(0.05, 0.05, virtual_time=True) as server:
        measured = run(server, OtelDataset(str(path)), tokenizer=tiny_model)
    calls, seen = dict(enumerate(calls_in(path))), seen_in_order(server)
    assert lateness_s(calls, seen) == pytest.approx([0] * 5, abs=1e-5)
    assert (overlapping(seen), measured.metrics["sessions_completed"]) == ({(2, 3)}, 1)
    assert [(body["max_tokens"], body["ignore_eos"]) for body in server.bodies] == [
        (n, True) for n in (3, 4, 12, 5, 6)
    ]
    if "without_content" in path.name:
        assert [len(body["prompt"]) for body in server.bodies] == [40, 80, 120, 120, 160]
    else:
        assert [len(body["messages"]) for body in server.bodies] == [2, 4, 6, 6, 8]
        assert server.bodies[1]["messages"] == HISTORY


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the public traces are not here")
@pytest.mark.parametrize(
    ("name", "count", "together"),
    [("simple_chain", 3, set()), ("fan_in_dependencies", 4, {(1, 2)}), ("prefix_sharing_example", 7, set())],
)
def test_inference_perfs_examples_are_replayed_in_their_order(name, count, together):
    path = SHARED_DATA / "otel" / f"{name}.json"
    with WatchingServer(0.9, virtual_time=True) as server:
        run(server, OtelDataset(str(path), output_len=1))
    seen = seen_in_order(server)
    assert lateness_s(dict(enumerate(calls_in(path))), seen) == pytest.approx([0] * count, abs=1e-5)
    assert overlapping(seen) == together
    spans = sorted(json.loads(path.read_text())["spans"], key=lambda each: each["start_time"])
    recorded = [json.loads(each["attributes"]["gen_ai.input.messages"]) for each in spans]
    assert [body["messages"] for body in server.bodies] == recorded


@pytest.mark.parametrize("seed", range(3))
def test_a_call_waits_for_exactly_those_that_had_ended_and_for_its_pause(file, tiny_model, seed):
    lines, calls = random_graph(seed, 20)
    with WatchingServer(0.01, 0.02, virtual_time=True) as server:
        measured = run(server, OtelDataset(file(lines)), tokenizer=tiny_model)
    seen = {body["max_tokens"]: times_s for body, *times_s in server.seen}
    assert lateness_s(calls, seen) == pytest.approx([0] * 20, abs=1e-5)
    assert reasons(measured) == set()


def test_think_time_replaces_pauses_and_keeps_calls_together(file, tiny_model):
    times_s = [(0, 2), (0.05, 2), (3, 5), (4, 5), (9, 10)]
    path = file(*(span(str(n), *each, (8, 1)) for n, each in enumerate(times_s)))
    with WatchingServer(0.1, virtual_time=True) as server:
        measured = run(server, OtelDataset(path), tokenizer=tiny_model, think_time_s=(0.5, 1))
    first, beside, left, right, last = (record.sent_s for record in measured.records)
    assert (first, beside, left) == pytest.approx((0, 0.05, right), abs=1e-6)
    assert 0.65 <= left <= 1.15 and 0.6 <= last - left <= 1.1


def test_calls_side_by_side_keep_their_offsets_when_their_conversation_waits_for_a_slot(file, tiny_model):
    path = file(
        span("a", 0, 1, (8, 1), traceId="first"), span("b", 0.1, 1, (8, 1)), span("c", 0.3, 1, (8, 1))
    )
    with WatchingServer(1, virtual_time=True) as server:
        measured = run(server, OtelDataset(path), tokenizer=tiny_model, concurrency=1)
    assert [record.sent_s for record in measured.records] == pytest.approx([0, 1, 1.2], abs=1e-6)


def test_long_pauses_are_cut_within_and_between_conversations(read, told):
    spans = (
        span("a", 0, 1, (8, 1)),
        span("b", 3601, 3602, (8, 1)),
        span("c", 90_000, 90_001, (8, 1), traceId="2"),
    )
    times_s = [(r.arrival_s, r.delay_s) for r in read(*spans, time_scale=0.5)]
    assert times_s == [(0, 0), (None, 30), (pytest.approx(61), 0)]
    assert "1 of the pauses were cut to dataset.max_delay_s=60" in told
    assert [r.arrival_s or r.delay_s for r in read(*spans, max_delay_s=None)] == pytest.approx(
        [0, 3600, 90_000]
    )


def test_a_conversation_is_its_id_on_any_span_above_or_else_its_trace(read):
    spans = [
        span("late", 8, 9, (8, 1), {"conversation.id": "x"}, traceId="2"),
        span("inner", 1, 2, (8, 2), parentSpanId="agent"),
        span("agent", 0, 9, (99, 99), {"conversation.id": "x"}, operation="invoke_agent"),
        span("other", 2, 3, (8, 3), {"conversation.id": "y"}),
        span("alone", 3, 4, (8, 4), traceId="3"),
    ]
    assert [(r.id, r.output_len) for r in read(*spans)] == [("x", 2), ("x", 1), ("y", 3), ("3", 4)]
    assert [r.id for r in read(*spans, num_prompts=2)] == ["x", "x", "y"]


def test_only_leaf_calls_count_and_each_once(read, told):
    twin = {"response.id": "answer"}
    old = {"usage.prompt_tokens": 40, "usage.completion_tokens": 4, "llm.request.type": "chat"}
    requests = read(
        span("framework", 0, 3, (10, 1)),
        span("http", 0, 3, operation=None, parentSpanId="framework"),
        span("refused", 0, 1, parentSpanId="http", status={"code": 2}),
        *[span("sdk", 1, 3, parentSpanId="http")] * 2,
        span("next turn", 4, 5, (20, 2), parentSpanId="sdk"),
        otlp_line(span("outer twin", 6, 9, (30, 3), twin), scope="framework"),
        span("inner twin", 7, 8, attributes=twin),
        span("old", 10, 11, attributes=old, operation=None),
        span("cached", 12, 13, (5, 5), {"usage.cache_read_input_tokens": 45}),
        span("counted", 14, 15, (60, 6), {"usage.cache_read.input_tokens": 45}),
        span("vectors", 0, 1, (9, 0), operation="embeddings"),
        span("sums", 0, 9, (99, 9), operation="run_graph"),
        span("tool", 0, 0, operation="execute_tool", startTimeUnixNano=None),
        json.dumps({"resourceMetrics": [{}]}),
    )
    assert lengths(requests) == [(10 * n, n) for n in range(1, 7)]
    assert [request.delay_s for request in requests] == pytest.approx([0, 1, 2, 2, 1, 1])
    assert "1 call, from line 3, span refused on: left out, as they had failed" in told[0]


@pytest.mark.parametrize("made_of", ["ids", "prose"])
def test_a_longer_prompt_extends_the_one_before_it_and_no_others_share(read, told, made_of):
    scout = {"agent.name": "scout"}
    first, scouting, left, right, joined, compacted, grown, stranger = read(
        span("first", 0, 1, (100, 1)),
        span("scouting", 1, 2, (30, 1), scout),
        span("left", 2, 3, (150, 1)),
        span("right", 2, 4, (160, 1)),
        span("joined", 4, 5, (200, 1)),
        span("compacted", 5, 6, (50, 1)),
        span("grown", 6, 7, (300, 1)),
        span("stranger", 1, 2, (400, 1), traceId="other"),
        text=made_of,
    )
    pairs = (first, left), (left, right), (right, joined), (compacted, grown)
    assert [shared(*pair) for pair in pairs] == [100, 100, 160, 50]
    assert [shared(first, each) for each in (scouting, compacted, stranger)] == [0, 0, 0]
    assert "8 calls, from line 1, span first on: the text is synthetic" in told[0]


def numbered(prefix, items):
    return {f"{prefix}.{n}.{key}": value for n, item in enumerate(items) for key, value in item.items()}


PARTS = [
    {"role": "user", "parts": [text("When can I leave Brest?")]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": "Hm."},
            {"type": "tool_call", "id": "call_1", "name": "tide", "arguments": {"port": "Brest"}},
        ],
    },
    {
        "role": "user",
        "parts": [{"type": "tool_call_response", "id": "call_1", "result": HISTORY[3]["content"]}],
    },
]
NEW = {
    "input.messages": PARTS,
    "system_instructions": [text("You plan trips by boat.")],
    "tool.definitions": [{"type": "function", **TOOL["function"]}, {"type": "web_search", "name": "web"}],
}
FLAT_CALL = {"role": "assistant"} | numbered("tool_calls", [{"id": "call_1", **CALL["function"]}])
FUNCTIONS = numbered("llm.request.functions", [{"name": "tide", "parameters": json.dumps(SCHEMA)}])
EVENTS = [{"name": f"gen_ai.{m['role']}.message", "attributes": key_values(m)} for m in HISTORY]


@pytest.mark.parametrize(
    ("attributes", "events"),
    [
        (NEW, []),
        ({name: json.dumps(value) for name, value in NEW.items()}, []),
        (NEW | {"input.messages": json.dumps(HISTORY), "tool.definitions": [json.dumps(TOOL)]}, []),
        (numbered("prompt", [*HISTORY[:2], FLAT_CALL, HISTORY[3]]) | FUNCTIONS, []),
        (FUNCTIONS, EVENTS),
        (
            FUNCTIONS,
            [
                {
                    "name": "gen_ai.content.prompt",
                    "attributes": key_values({"gen_ai.prompt": json.dumps(HISTORY)}),
                }
            ],
        ),
    ],
    ids=["structured", "in strings", "as sent", "numbered", "events", "one event"],
)
def test_every_convention_gives_the_same_conversation(read, attributes, events):
    [request] = read(span("a", 0, 1, (50, 7), attributes | {"request.temperature": 0.7}, events=events))
    assert (request.prompt, request.output_len, request.sampling) == (
        Chat(HISTORY, [TOOL]),
        7,
        {"temperature": 0.7},
    )


def test_logs_in_a_file_of_their_own_count_once_in_any_order(tmp_path, context):
    *spans, logs = (RECORDED / "old_with_logs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "a_logs.json").write_text(logs * 2)
    (tmp_path / "b.jsonl").write_text("".join(spans[::-2]))
    (tmp_path / "c.jsonl").write_text("".join(spans[:-1]))
    assert OtelDataset(str(tmp_path)).requests(context) == OtelDataset(
        str(RECORDED / "old_with_logs.jsonl")
    ).requests(context)


def test_messages_are_put_in_the_order_that_strict_servers_demand(read):
    broken = CALL | {"id": "b", "function": {"name": "tide", "arguments": "{port"}}
    given = [
        *(said("developer", "Be brief."), said("system", "Be kind.")),
        *(said("tool", "noon", tool_call_id="lost"), said("user", "So?"), said("system", "It is late.")),
        *(said("assistant", "Wait."), said("assistant", "", tool_calls=[broken])),
        said("tool", {"error": 1}, tool_call_id="b"),
    ]
    [request] = read(span("a", 0, 1, (50, 7), {"input.messages": json.dumps(given)}))
    mended = broken | {"function": {"name": "tide", "arguments": '{"input": "{port"}'}}
    assert request.prompt.messages == [
        said("system", "Be brief.\n\nBe kind."),
        said("user", "noon\n\nSo?\n\nIt is late."),
        said("assistant", "Wait.", tool_calls=[mended]),
        said("tool", '{"error": 1}', tool_call_id="b"),
    ]


@pytest.mark.parametrize(
    ("tools", "is_known", "template", "as_text"),
    [
        ("auto", True, CHAT_TEMPLATE, True),
        ("auto", True, "{{ tools }}" + CHAT_TEMPLATE, True),
        ("auto", True, "{{ tools }} {{ messages }}", False),
        ("auto", False, CHAT_TEMPLATE, False),
        ("text", False, CHAT_TEMPLATE, True),
    ],
    ids=["no place", "no place for calls", "a place", "another server", "asked for"],
)
def test_tools_become_text_for_a_server_that_would_refuse_them(
    read, tmp_path, tools, is_known, template, as_text
):
    tokenizer = generated_tokenizer(512)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    context = DatasetContext(0, Tokenizer(str(tmp_path)), is_servers_template=is_known)
    [request] = read(span("a", 0, 1, (50, 7), NEW), context=context, tools=tools)
    plain = [
        said("system", f"{json.dumps([TOOL])}\n\nYou plan trips by boat."),
        HISTORY[1],
        said("assistant", 'tide({"port": "Brest"})'),
        said("user", "High water is at noon."),
    ]
    assert request.prompt == (Chat(plain) if as_text else Chat(HISTORY, [TOOL]))


def asking(*parts):
    return {"input.messages": [{"role": "user", "parts": list(parts)}]}


def test_an_image_is_sent_if_the_span_holds_it(read):
    blob = {"type": "blob", "modality": "image", "mime_type": "image/gif", "content": "R0lG"}
    [request] = read(span("a", 0, 1, (50, 7), asking(text("What?"), blob)))
    image = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lG"}}
    assert request.prompt.messages == [said("user", [{"type": "text", "text": "What?"}, image])]


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ({"input.messages": json.dumps(HISTORY)[:70]}, {}),
        ({"input.messages": "[REDACTED]"}, {}),
        (numbered("prompt", HISTORY[:2]), {"droppedAttributesCount": 9}),
        (asking({"type": "uri", "modality": "image", "uri": "https://example.invalid/a.png"}), {}),
        (asking({"type": "image_url", "image_url": {"url": "a.png"}}), {}),
        (asking({"type": "blob", "modality": "audio", "content": "AAAA"}), {}),
    ],
)
def test_messages_that_cannot_be_sent_whole_become_synthetic_beside_those_that_can(
    read, told, attributes, fields
):
    whole, other = read(
        span("a", 0, 1, (9, 1), asking(text("Hi"))), span("b", 1, 2, (50, 7), attributes, **fields)
    )
    assert (whole.prompt.messages, lengths([other])) == ([said("user", "Hi")], [(50, 7)])
    assert told[0].startswith("1 call, from line 2, span b on: the recorded messages were not used")


def test_half_a_surrogate_pair_anywhere_leaves_a_call_that_can_be_sent_and_stored(read):
    half = "\ud83d"
    call = {"type": "tool_call", "id": "a", "name": "tide", "arguments": '{"port": "\\ud83d"}'}
    kinds = [
        asking({"type": "blob", "modality": "image", "content": half}),
        asking(text("Hi")) | {"tool.definitions": [{"name": "tide", "description": half}]},
        {"input.messages": [said("user", "Hi"), {"role": "assistant", "parts": [call | {"id": half}]}]},
        {"input.messages": [said("user", "Hi"), {"role": "assistant", "parts": [call]}]},
    ]
    spans = (span(f"{n}{half}", n, n + 1, (9, 1), k | {"conversation.id": half}) for n, k in enumerate(kinds))
    *synthetic, recorded = read(*spans)
    assert (lengths(synthetic), recorded.id) == ([(9, 1)] * 3, "\\ud83d")
    arguments = recorded.prompt.messages[1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(arguments) == {"input": call["arguments"]}


@pytest.mark.parametrize(
    "client", [ChatClient(), MessagesClient(), ResponsesClient()], ids=["chat", "messages", "responses"]
)
def test_a_tools_nulls_and_huge_numbers_are_sent(read, context, client):
    schema = {"type": "object", "properties": {"port": {"maximum": 2**70, "default": None}}}
    call = CALL | {"function": {"name": "tide", "arguments": json.dumps({"port": 2**70})}}
    given = {
        "input.messages": json.dumps([*HISTORY[:2], said("assistant", None, tool_calls=[call]), HISTORY[3]]),
        "tool.definitions": json.dumps([{"name": "tide", "description": None, "parameters": schema}]),
    }
    [request] = read(span("a", 0, 1, (50, 7), given))
    body = orjson.loads(orjson.dumps(client.body(Handle("m"), client.prepare(request, context.tokenizer))))
    tool = body["tools"][0].get("function", body["tools"][0])
    assert tool.get("parameters", tool.get("input_schema")) == schema and "description" not in tool


@pytest.mark.parametrize("content", [asking(text("Hi")), {}], ids=["recorded", "synthetic"])
def test_a_call_keeps_its_sampling_unless_no_server_would_take_it(read, content):
    given = [(0, 0), ("0.5", 0.9), (-1.0, 2.0)]
    spans = (
        span(
            f"s{n}", n, n + 1, (9, 1), content | {"request.temperature": temperature, "request.top_p": top_p}
        )
        for n, (temperature, top_p) in enumerate(given)
    )
    assert [r.sampling for r in read(*spans)] == [{"temperature": 0}, {"temperature": 0.5, "top_p": 0.9}, {}]


def test_a_system_prompt_by_itself_is_the_message_that_anthropic_demands(read):
    [request] = read(span("a", 0, 1, (9, 1), {"input.messages": HISTORY[:1]}))
    body = MessagesClient().body(Handle("m"), request)
    assert (body["system"], body["messages"]) == (None, [said("user", HISTORY[0]["content"])])


def test_parameters_that_are_no_schema_are_refused_for_anthropics_route(read):
    tools = {"tool.definitions": [{"name": "tide", "parameters": ["port"]}]}
    [request] = read(span("a", 0, 1, (9, 1), asking(text("Hi")) | tools))
    with pytest.raises(ConfigError, match=r"id trace: .* only a JSON schema"):
        MessagesClient().check_request(Handle("m"), request)


def test_missing_lengths_come_from_the_answer_or_from_the_other_calls(read, context, told):
    answer = "High water is at noon, so leave an hour before."
    requests = read(
        span("counted", 0, 1, (9, 2)),
        span("longer", 1, 2, (9, 500)),
        span(
            "answered",
            2,
            3,
            attributes=asking(text("When?"))
            | {"output.messages": [{"role": "assistant", "parts": [text(answer)]}]},
        ),
        span("unknown", 3, 4, (9, None), {"request.max_tokens": 4096}),
        span("limited", 4, 5, (9, None), {"request.max_tokens": 3}),
        span("nothing", 5, 6),
    )
    tokens = len(context.tokenizer.encode(answer, add_special_tokens=False))
    assert [request.output_len for request in requests] == [2, 500, tokens, tokens, 3]
    assert told[0].startswith("1 call, from line 6, span nothing on: left out")


def test_synthetic_messages_hold_no_recorded_text_even_without_usage(read, context):
    [request] = read(span("a", 0, 1, attributes=asking(text("A secret."))), messages="synthetic")
    assert lengths([request]) == [(len(context.tokenizer.encode("A secret.", add_special_tokens=False)), 128)]


def test_options_choose_and_shrink_the_calls(read, told):
    spans = (
        span("a", 0, 1, (400, 40), asking(text("abcdefgh")) | {"request.model": "large"}),
        span("b", 1, 2, (800, 80), {"request.model": "small"}),
    )
    recorded, synthetic = read(*spans, length_scale=0.25)
    assert (recorded.prompt.messages, recorded.output_len, lengths([synthetic])) == (
        [said("user", "ab")],
        10,
        [(200, 20)],
    )
    assert "2 models (large, small)" in told[0] and "set dataset.messages=synthetic" in told[1]
    assert lengths(read(*spans, messages="synthetic", recorded_model="large", output_len=3)) == [(400, 3)]
    with pytest.raises(ConfigError, match="no call to 'tiny', only to large, small"):
        read(*spans, recorded_model="tiny")


def test_a_call_too_long_for_the_model_is_refused_skipped_or_cut(read, context):
    def excess(request):
        return max(0, len(request.prompt.as_text()) + request.output_len - 60)

    small = replace(context, context_len=60, excess=excess)
    chat = span("chat", 1, 2, (90, 4), {"input.messages": json.dumps(HISTORY)})
    spans = span("a", 0, 1, (9, 1)), chat, span("ids", 2, 3, (90, 4)), span("z", 4, 5, (9, 2))
    with pytest.raises(ConfigError, match=r"line 2, span chat: .* too long"):
        read(*spans, context=small)
    assert [(r.output_len, r.delay_s) for r in read(*spans, context=small, overflow="skip")] == [
        (1, 0),
        (2, 3),
    ]
    _, turns, ids, _ = read(*spans, context=small, overflow="truncate")
    assert (turns.prompt.messages, lengths([ids])) == (HISTORY[:2], [(56, 4)])


def test_a_trace_may_be_deeper_than_pythons_stack(read):
    chain = [span(f"s{n}", n, n + 1, (9, 1), parentSpanId=f"s{n - 1}") for n in reversed(range(1100))]
    fan_out = [span(f"w{n}", 1100, 1101, (9, 1), parentSpanId="s1099") for n in range(100)]
    assert [request.overlaps for request in read(otlp_line(*chain, *fan_out))] == [0] * 1100 + [
        *range(99, -1, -1)
    ]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([span("t", 0, 1, operation="execute_tool")], "no model call among its 1 spans, .* line 1, span t"),
        ([span("a", 0, 1, (9, 1), endTimeUnixNano=None)], "span a, field 'endTimeUnixNano': it is missing"),
        (
            [span("a", 0, 1, (9, 1), startTimeUnixNano="0")],
            "span a, field 'startTimeUnixNano': it is missing",
        ),
        ([span("a", 0, 1, (9, 1), endTimeUnixNano="noon")], "span a, .* must be nanoseconds"),
        ([span("a", 2, 1, (9, 1))], "span a: its end time lies before"),
        ([span("a", 0, 1, parentSpanId="b"), span("b", 0, 1, parentSpanId="a")], "line 1, span a, .* cycle"),
        ([span("a", 0, 1, ("many", 1))], "span a, field 'gen_ai.usage.input_tokens': it must be a whole"),
        ([span("a", 0, 1, attributes={"input.messages": '[{"ro'})], "span a, .* it is not JSON"),
        ([span("a", 0, 1)], "span a, .* no call can be replayed"),
        ([span("a", 0, 1, status={"code": "STATUS_CODE_ERROR"})], "span a, .* and so did every other"),
        ([span("a", 0, 1) | {"attributes": [7]}], "line 1: a span is malformed"),
        (['{"prompt": "Hi"}\n'], "line 1: it holds no spans"),
        ([otlp_line(span("a", 0, 1, (9, 1))), '{"resourceSpans": [{"sco'], "line 2 is not JSON"),
    ],
)
def test_bad_spans_get_a_message_with_the_file_and_the_span(read, spans, message):
    with pytest.raises(ConfigError, match=rf"spans\.jsonl.*{message}"):
        read(*spans)
