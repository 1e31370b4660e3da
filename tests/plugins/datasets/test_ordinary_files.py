"""Prompt files and traces in the shapes that public ones have."""

import json

import pandas
import pytest

from inferlab import Chat, ConfigError, DatasetContext, Handle, Tokenizer
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.plugins import ChatClient, CompletionsClient, PromptsDataset, RemoteEngine, TimedTraceDataset
from support.measuring import run
from support.models import SHARED_DATA
from support.scripted_server import ScriptedServer
from support.sweeps import trace_preset

ORDINARY = SHARED_DATA / "ordinary"
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"id": "t1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}


@pytest.fixture
def told():
    return []


@pytest.fixture
def context(tiny_model, told):
    return DatasetContext(0, Tokenizer(tiny_model), note=told.append, announce=told.append)


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return write


def said(role, content):
    return {"role": role, "content": content}


def test_a_rows_own_length_holds_unless_one_is_set(jsonl, context):
    path = jsonl({"prompt": "a", "output_length": 2}, {"prompt": "b", "Max Tokens": "9"}, {"prompt": "c"})
    assert [request.output_len for request in PromptsDataset(path).requests(context)] == [2, 9, 128]
    assert {request.output_len for request in PromptsDataset(path, output_len=128).requests(context)} == {128}


def test_a_recorded_answer_can_give_the_length(jsonl, context):
    path = jsonl(
        {"messages": [said("user", "q"), said("assistant", " a b c")]}, {"prompt": "q", "output": " a"}
    )
    assert [r.output_len for r in PromptsDataset(path, output_len="recorded").requests(context)] == [3, 1]


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": "3", "text": "Add. 1, 2 3"}, {}, "Add.\n\n1, 2"),
        ({"q": "Why?", "n": 2}, {"template": "{{{n}}} {Q}\\n"}, "{2} Why?\n"),
        ({"instruction": "Shorten this.", "text": "A long text.", "output": "A text."}, {}, "A long text."),
        ({"instruction": "Add.", "output": "3", "prompt": "## Add.\n3"}, {}, "Add."),
        ({"prompt": "Hi", "tools": ["search"], "history": "none"}, {}, "Hi"),
        ({"q": "Which?", "choices": ["a", 4]}, {"template": "{q} {choices}"}, "Which? a\n4"),
        ({"q": "{n}", "n": 2}, {"template": "{q}"}, "{n}"),
        ({"item": {"asks": ["one", "two"]}}, {"column": "item.asks.1"}, "two"),
        ({"turns": [{"content": "Hi"}]}, {}, "Hi"),
        ({"system": "Be kind.", "prompt": "Hi"}, {}, Chat([said("system", "Be kind."), said("user", "Hi")])),
        ({"custom_id": "1", "body": {"messages": [said("user", "Hi")]}}, {}, Chat([said("user", "Hi")])),
    ],
)
def test_the_prompt_is_found_or_made(jsonl, context, row, options, prompt):
    assert [request.prompt for request in PromptsDataset(jsonl(row), **options).requests(context)] == [prompt]


def test_a_template_that_names_no_field_of_the_row_is_refused(jsonl, context):
    with pytest.raises(ConfigError, match=r"line 2, field 'b': dataset\.template names it"):
        PromptsDataset(jsonl({"a": "1", "b": "2"}, {"a": "1"}), template="{a} {b}").requests(context)


def test_tools_and_their_calls_reach_the_server(jsonl):
    history = [said("user", "When?"), said("assistant", None) | {"tool_calls": [CALL]}, said("tool", "noon")]
    with ScriptedServer() as server:
        run(
            server,
            PromptsDataset(jsonl({"messages": history, "tools": [TOOL], "max_tokens": 1})),
            ChatClient(),
        )
    history[-1]["tool_call_id"] = "t1"
    assert (server.bodies[0]["messages"], server.bodies[0]["tools"]) == (history, [TOOL])


@pytest.mark.parametrize(("outer", "stop"), [("params", "stop_sequences"), ("body", "stop")])
@pytest.mark.parametrize(
    ("options", "temperature"),
    [({}, 0.7), ({"temperature": 0.2}, 0.2), ({"extra_body": {"temperature": 0}}, 0)],
)
def test_a_batch_rows_sampling_reaches_the_server_unless_it_is_overruled(
    jsonl, outer, stop, options, temperature
):
    plain = {"messages": [said("user", "Hi")], "max_tokens": 1}
    path = jsonl({outer: plain | {"temperature": 0.7, "top_k": 5, stop: ["."]}}, {outer: plain})
    with ScriptedServer() as server:
        dataset = PromptsDataset(path, column=f"{outer}.messages")
        run(server, dataset, ChatClient(), request=options, concurrency=1)
    own, other = ([body.get(name) for name in ("temperature", "top_k", "stop")] for body in server.bodies)
    assert (own, other) == ([temperature, 5, ["."]], [options.get("temperature", 0), None, None])


def test_anthropics_blocks_read_as_openais_messages(jsonl, context):
    def text(words):
        return {"type": "text", "text": words}

    use = {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Hull"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("noon")]}
    thought = {"type": "thinking", "thinking": "A port?", "signature": "x"}
    theirs = [
        said("user", "When?"),
        said("assistant", [thought, text("I will look."), use]),
        said("user", [result, text("And tomorrow?")]),
        said("assistant", [use | {"id": "t2"}]),
        said("user", [{"type": "tool_result", "tool_use_id": "t2"}]) | {"output_length": 7},
    ]
    tool = {"name": "tide", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}}
    path = jsonl({"system": [text("Be brief.")], "messages": theirs, "tools": [tool]})
    [request] = PromptsDataset(path).requests(context)
    assert list(request.prompt.messages) == [
        said("system", "Be brief."),
        said("user", "When?"),
        said("assistant", "I will look.") | {"tool_calls": [CALL]},
        said("tool", "noon") | {"tool_call_id": "t1"},
        said("user", "And tomorrow?"),
        said("assistant", None) | {"tool_calls": [CALL | {"id": "t2"}]},
        said("tool", "") | {"tool_call_id": "t2"},
    ]
    assert (list(request.prompt.tools), request.output_len) == ([TOOL], 7)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "prompt,output_len\na,1\nb,2\nTotal,3\n\n", ["a", "b"]),
        ("a.csv", "id;prompt;output_len\n1;a;900\n2;b;900\nGRAND TOTAL:;;1.800\n", ["a", "b"]),
        ("a.csv", "prompt,output_len\nTotal,1\nb,2\n", ["Total", "b"]),
        ("a.csv", "id,prompt\n1,a\nTotal,b\n", ["a", "b"]),
        ("a.csv", "prompt\na\nTotal\n", ["a", "Total"]),
        ("a.csv", "```csv\nprompt,output_len\na,1\nTotal,1\n```\n", ["a"]),
        ("a.csv", 'prompt\n"Run this:\n```\nls\n```"\n```\n', ["Run this:\n```\nls\n```"]),
        ("a.txt", "```text\na\nb\n```\n", ["a", "b"]),
    ],
)
def test_what_stands_below_the_rows_is_no_prompt(tmp_path, context, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert [request.prompt for request in PromptsDataset(str(tmp_path / name)).requests(context)] == prompts


def test_a_field_that_is_not_sent_is_named(jsonl, context, told):
    PromptsDataset(jsonl({"prompt": "a"}, {"prompt": "b", "temperature": 1, "stop": ["."]})).requests(context)
    assert told[0].startswith("1 row, from line 2 on: not sent: temperature, stop")


def test_parquet_reads_as_json_does(jsonl, context, tmp_path):
    rows = [{"messages": [said("user", "a")], "max_tokens": 4}, {"messages": [said("user", "b")]}]
    pandas.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    one, other = (
        PromptsDataset(path).requests(context) for path in (jsonl(*rows), str(tmp_path / "rows.parquet"))
    )
    assert one == other
    assert [(r.prompt.messages, r.output_len) for r in other] == [
        (rows[0]["messages"], 4),
        (rows[1]["messages"], 128),
    ]
    assert other[0].row == rows[0]


@pytest.mark.parametrize("client", [ChatClient(), CompletionsClient()])
@pytest.mark.parametrize(("overflow", "lengths"), [("skip", 1), ("truncate", 2)])
def test_a_prompt_past_the_context_is_left_out_or_cut(jsonl, tiny_model, told, client, overflow, lengths):
    dataset = PromptsDataset(jsonl({"prompt": "a"}, {"prompt": " b" * 500}), output_len=10, overflow=overflow)
    point = Point(dataset, client, RemoteEngine("http://127.0.0.1:1"), {})
    workload = build_workload(point, Handle(tiny_model, context_len=100), note=told.append)
    tokens = [
        workload.preparer.expect(workload.preparer.as_sent(request)).tokens for request in workload.requests
    ]
    assert tokens[1:] == [90] * (lengths - 1)
    assert told[0].startswith("1 row, from line 2 on")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json"])
def test_the_first_rows_of_a_trace_are_read_without_the_rest(tmp_path, context, suffix):
    path = tmp_path / f"trace{suffix}"
    frame = pandas.DataFrame({"timestamp": range(3000), "input_length": 5, "output_length": 1})
    text = frame.to_csv() if suffix == ".csv" else frame.to_json(orient="records", lines=suffix == ".jsonl")
    path.write_bytes(text.encode() + b"\n" * 200_000 + b"\xff is never read")
    assert len(TimedTraceDataset(str(path), num_prompts=50).requests(context)) == 50


def test_a_date_with_dots_has_its_day_first(tmp_path, context):
    path = tmp_path / "t.csv"
    path.write_text("timestamp,input_length,output_length\n06.11.2023 10:00,5,1\n07.11.2023 10:00,5,1")
    assert [request.arrival_s for request in TimedTraceDataset(str(path)).requests(context)] == [0, 86400]


def test_burstgpts_failed_requests_are_left_out(tmp_path, context, told):
    path = tmp_path / "t.csv"
    path.write_text("Timestamp,Request tokens,Response tokens\n10,9,2\n11,9,0\n14,7,3")
    assert [request.arrival_s for request in trace_preset("burstgpt", path).requests(context)] == [0, 4]
    assert told == [
        "1 row, from line 3 on: left out, as a request with 0 tokens is one that failed",
        "The trace's 2 rows span 4 s. Its times are read as seconds.",
    ]


def test_they_stay_out_when_the_output_length_is_replaced(jsonl, context):
    rows = [{"timestamp": 0, "input_length": 5 + length, "output_length": length} for length in (3, 0)]
    [request] = TimedTraceDataset(jsonl(*rows), output_len=1).requests(context)
    assert (len(request.prompt), request.output_len) == (8, 1)


def test_times_with_a_fraction_are_doubted_as_milliseconds(jsonl, context, told):
    rows = [{"timestamp": time, "input_length": 5, "output_length": 1} for time in (0, 1.5)]
    TimedTraceDataset(jsonl(*rows)).requests(context)
    assert "dataset.sec_multiplier=1" in told[-1]


@pytest.mark.skipif(not ORDINARY.is_dir(), reason="the samples are not here")
def test_the_samples_of_other_tools_files_read_as_they_are_meant(context, told):
    def read(name):
        return PromptsDataset(str(ORDINARY / name)).requests(context)

    def roles(name):
        return [[message["role"] for message in request.prompt.messages] for request in read(name)]

    assert [request.output_len for request in read("lengths.jsonl")] == [3, 40, 7]
    rows = json.loads((ORDINARY / "alpaca.json").read_text())
    assert [r.prompt for r in read("alpaca.json")] == [
        f"{r['instruction']}\n\n{r['input']}".strip() for r in rows
    ]
    assert roles("context.jsonl") == [["system", "user"], ["user", "assistant", "tool"], ["user"]]
    assert [len(request.prompt.tools) for request in read("context.jsonl")] == [0, 1, 0]
    assert roles("batch.jsonl") == [["system", "user"], ["user"]]
    assert [request.output_len for request in read("batch.jsonl")] == [9, 5]
    assert told == []
    assert [request.output_len for request in read("turns.jsonl")] == [128, 6, 128]
    sessions = PromptsDataset(str(ORDINARY / "turns.jsonl"), sessions=True).requests(context)
    assert [[(r.output_len, r.delay_s) for r in each.turns] for each in sessions[1:]] == [
        [(6, None), (4, 0.5)],
        [(128, None)] * 2,
    ]

    assert [r.arrival_s for r in trace_preset("burstgpt", ORDINARY / "burst.csv").requests(context)] == [0, 3]
    assert told[-2].startswith("2 rows")
    labels = ("arrived_at", "num_prefill_tokens", "num_decode_tokens")
    TimedTraceDataset(str(ORDINARY / "seconds.csv"), None, *labels).requests(context)
    assert "span 0.0025 s. Its times are read as milliseconds" in told[-2]
    assert "with a fraction" in told[-1]
