"""Conversations and agents' traces, read as sessions."""

import json
from dataclasses import replace

import pytest

from inferlab import ConfigError, Session
from inferlab.plugins import PromptsDataset, TimedTraceDataset, WekaDataset
from support.measuring import reasons, run
from support.models import SHARED_DATA
from support.scripted_server import ScriptedServer
from support.sweeps import trace_preset

CALL = {"id": "t1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "rows.jsonl")

    return write


def chat(*contents):
    """Each role by its content's first letter."""
    roles = {"s": "system", "q": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[content[0]], "content": content} for content in contents]


def turns(session):
    """What each turn says, and whether that continues the last."""
    return [(" ".join(str(m["content"]) for m in r.prompt.messages), r.continues) for r in session.requests()]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"turns": ["q1", "q2"]}, {}, [("q1", False), ("q2", True)]),
        ({"turns": chat("s", "q1", "q2")}, {}, [("s q1", False), ("q2", True)]),
        ({"turns": ["q1", "q2"]}, {"system": "s"}, [("s q1", False), ("q2", True)]),
        ({"messages": chat("s1", "q1", "a1", "q2", "a2")}, {"system": "s"}, [("s1 q1", False), ("q2", True)]),
        ({"messages": chat("q1", "a1", "q2")}, {"history": "recorded"}, [("q1", False), ("q1 a1 q2", False)]),
        ({"messages": chat("a0", "q1", "q2", "a1", "a2", "q3")}, {}, [("a0 q1 q2", False), ("q3", True)]),
        (
            {"messages": [*chat("q1"), {"role": "assistant", "tool_calls": [CALL]}, *chat("t1", "a1", "q2")]},
            {},
            [("q1", False), ("q1 None t1", False), ("q1 None t1 a1 q2", False)],
        ),
    ],
)
def test_a_row_has_a_turn_wherever_the_assistant_speaks_or_is_asked_to(
    jsonl, context, row, options, expected
):
    (session,) = PromptsDataset(jsonl(row), sessions=True, **options).requests(context)
    assert turns(session) == expected


def test_turns_keep_their_own_answers_and_lengths(jsonl, context):
    path = jsonl({"id": "x", "messages": chat("q1", "a b c", "q2", "a")})
    (session,) = PromptsDataset(path, sessions=True, output_len="recorded").requests(context)
    assert [(r.id, r.reference, r.output_len) for r in session.turns] == [("x", "a b c", 3), ("x", "a", 1)]


def test_without_recorded_answers_the_history_is_live_with_a_note(jsonl, context, told):
    (session,) = PromptsDataset(jsonl({"turns": ["q1", "q2"]}), sessions=True, history="recorded").requests(
        context
    )
    assert (turns(session)[1], "no answers are recorded" in told[0]) == (("q2", True), True)


def test_rows_with_one_session_id_are_one_session(jsonl, context):
    rows = [
        {"session_id": "a", "text": "q1"},
        {"session_id": "b", "messages": chat("q3")},
        {"session_id": "a", "text": "q2", "delay": 250, "output_length": 5},
        {"session_id": "b", "messages": chat("q3", "a3", "q4"), "delay": 100},
    ]
    one, other = PromptsDataset(jsonl(*rows), sessions=True, system="s").requests(context)
    assert (turns(one), turns(other)) == (
        [("s q1", False), ("q2", True)],
        [("s q3", False), ("s q3 a3 q4", False)],
    )
    assert [(r.delay_s, r.output_len) for r in (one.turns[1], other.turns[1])] == [(0.25, 5), (0.1, 128)]


@pytest.mark.parametrize(
    "rows",
    [
        [{"session_id": 1, "role": m["role"], "text": m["content"]} for m in chat("s", "q1", "a1", "q2")],
        [
            {"session_id": 1, "messages": chat("s", "q1", "a1")},
            {"session_id": "1.0", "messages": chat("s", "q2")},
        ],
        [
            {"conversation_id": 1, "system": "s", "text": "q1", "answer": "a1"},
            {"conversation_id": 1, "text": "q2"},
        ],
    ],
)
def test_rows_that_hold_only_what_is_new_make_one_conversation(jsonl, context, rows):
    (session,) = PromptsDataset(jsonl(*rows), sessions=True, history="recorded").requests(context)
    assert turns(session) == [("s q1", False), ("s q1 a1 q2", False)]
    assert session.turns[1].row == rows[-1]


@pytest.mark.parametrize(
    "row",
    [
        {"turns": ["q1", {"text": "q2", "max_tokens": 7, "timestamp": 1}], "delay": 500},
        {"messages": [*chat("q1", "a1"), chat("q2")[0] | {"delay": 500, "max_tokens": 7, "timestamp": 1}]},
    ],
)
def test_a_turn_has_its_own_fields_before_its_rows(jsonl, context, told, row):
    (session,) = PromptsDataset(jsonl(row), sessions=True).requests(context)
    assert ([r.output_len for r in session.turns], session.turns[1].delay_s) == ([128, 7], 0.5)
    assert "not sent: timestamp" in told[0]


@pytest.mark.parametrize(("label", "sent_s"), [("session_id", [0, 0, 0.35, 0]), (None, [0] * 4)])
def test_by_default_rows_with_one_session_id_wait_for_each_other_and_hold_no_history(jsonl, label, sent_s):
    rows = [
        {"session_id": "a", "text": "q0"},
        {"session_id": "b", "text": "q1"},
        {"session_id": "a", "text": "q2", "delay": 250},
        {"text": "q3"},
        {"session_id": "a", "text": "past num_prompts"},
    ]
    dataset = PromptsDataset(jsonl(*rows), num_prompts=4, output_len=2, label_session_id=label)
    with ScriptedServer(0.09, 0.01, virtual_time=True) as server:
        measured = run(server, dataset)
    assert sorted(body["prompt"] for body in server.bodies) == ["q0", "q1", "q2", "q3"]
    records = sorted(measured.records, key=lambda record: record.request.prompt)
    assert [record.sent_s for record in records] == pytest.approx(sent_s, abs=1e-6)


def test_rows_go_by_their_turn(jsonl, context):
    rows = [{"session_id": 1, "turn": turn, "text": f"q{turn}"} for turn in ("10", "9")]
    (session,) = PromptsDataset(jsonl(*rows), sessions=True).requests(context)
    assert turns(session) == [("q9", False), ("q10", True)]


def test_a_file_with_no_second_turn_says_so(jsonl, context, told):
    PromptsDataset(jsonl({"chat": 1, "text": "q"}, {"chat": 1, "text": "q"}), sessions=True).requests(context)
    assert "no row has a second turn" in told[0]


def test_a_conversation_with_no_question_is_left_out_with_its_line(jsonl, context, told):
    rows = [{"messages": chat("q", "a", "q")}, {"messages": chat("s", "a")}, {"messages": []}]
    assert len(PromptsDataset(jsonl(*rows), sessions=True).requests(context)) == 1
    assert told == ["2 rows, from line 2 on: left out, as the conversation has no question"]


def lengths(**fields):
    return {"input_length": 20, "output_length": 2, **fields}


@pytest.mark.parametrize(
    ("dataset", "row", "message"),
    [
        (PromptsDataset, {"turns": [{"text": "q"}, {"text": "q", "delay": -5}]}, "field 'delay': .*not -5"),
        (PromptsDataset, {"text": "q", "session_id": [1]}, "field 'session_id': .*not \\[1\\]"),
        (TimedTraceDataset, lengths(session_id="a", delay=-5), "field 'delay': .*not -5"),
        (TimedTraceDataset, lengths(session_id=[1]), "field 'session_id'"),
        (WekaDataset, {"requests": [{"in": 5, "out": 1, "think_time": -1}]}, "request 1, field 'think_time'"),
        (WekaDataset, {"requests": [{"in": 5, "out": 1, "hash_ids": [1, 2]}]}, "request 1, field 'hash_ids'"),
        (WekaDataset, {"id": "a"}, "field 'requests'"),
    ],
)
def test_bad_sessions_are_refused_with_their_place(jsonl, context, dataset, row, message):
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 1, {message}"):
        dataset(jsonl(row), **{"sessions": True} if dataset is PromptsDataset else {}).requests(context)


def test_aiperfs_later_rows_add_to_the_history_after_their_delay(jsonl, tiny_model):
    rows = [
        lengths(session_id="a", timestamp=0),
        lengths(session_id="b", timestamp=500),
        lengths(session_id="a", delay=2000),
    ]
    with ScriptedServer(0.09, 0.01, virtual_time=True) as server:
        measured = run(server, TimedTraceDataset(jsonl(*rows)), tokenizer=tiny_model)
    found = [(r.request.id, r.prompt_tokens, pytest.approx(r.sent_s, abs=1e-6)) for r in measured.records]
    assert found == [("a", 20, 0), ("a", 42, 2.1), ("b", 20, 0.5)]


def test_a_logs_rows_keep_their_lengths_and_times_but_wait_for_their_session(jsonl, tiny_model):
    rows = [lengths(session_id=1, timestamp=time) for time in (0, 50, 1000)]
    with ScriptedServer(0.09, 0.01, virtual_time=True) as server:
        measured = run(server, TimedTraceDataset(jsonl(*rows)), tokenizer=tiny_model)
    assert [record.prompt_tokens for record in measured.records] == [20] * 3
    assert [record.sent_s for record in measured.records] == pytest.approx([0, 0.1, 1], abs=1e-6)


def test_burstgpts_session_id_and_bailians_parent_group_rows(tmp_path, jsonl, context):
    def lengths_by_session(preset, path):
        found = trace_preset(preset, path).requests(context)
        return [[len(turn.prompt) for turn in getattr(each, "turns", [each])] for each in found]

    rows = [(0, "a", 5), (1, "", 6), (2, "", 7), (3, "a", 8), (4, "a", 9)]
    header = "Timestamp,Session ID,Request tokens,Response tokens\n"
    (tmp_path / "t.csv").write_text(header + "".join(f"{t},{id_},{n},1\n" for t, id_, n in rows))
    chats = [
        lengths(timestamp=t, chat_id=10 + t, parent_chat_id=parent, input_length=5 + t, hash_ids=[t])
        for t, parent in enumerate([-1, -1, -1, 10, 13])
    ]
    assert lengths_by_session("burstgpt", tmp_path / "t.csv") == [[5, 8, 9], [6], [7]]
    assert lengths_by_session("bailian", jsonl(*chats)) == [[5, 8, 9], [6], [7]]


def test_rows_whose_hashes_repeat_the_last_are_whole(jsonl, context):
    rows = [lengths(session_id=1, hash_ids=[4]), lengths(session_id=1, hash_ids=[4], delay=1)]
    (session,) = TimedTraceDataset(jsonl(*rows)).requests(context)
    assert [request.continues for request in session.turns] == [False, False]


def test_a_trace_is_read_one_way_and_says_which(jsonl, context, told):
    rows = [lengths(session_id=id_, timestamp=0) for id_ in "aab"] + [lengths(session_id="b", delay=1)]
    sessions = TimedTraceDataset(jsonl(*rows)).requests(context)
    assert [session.turns[1].continues for session in sessions] == [True, True]
    assert "taken for that of what it adds" in told[0]
    with pytest.raises(ConfigError, match="field 'chat': no row has it"):
        TimedTraceDataset(jsonl(*rows[:3]), label_session_id="chat").requests(context)


@pytest.mark.parametrize("fault", [{"output_length": 0}, {"input_length": 5000}])
def test_a_row_that_is_left_out_ends_its_session(jsonl, context, told, fault):
    rows = [
        lengths(session_id="a", timestamp=0, **fault),
        lengths(session_id="a", delay=1),
        lengths(session_id="b", timestamp=1),
    ]
    (request,) = TimedTraceDataset(jsonl(*rows), overflow="skip").requests(replace(context, context_len=99))
    assert (request.id, told[-1]) == (
        "b",
        "1 row, from line 2 on: left out, as an earlier turn of its session was",
    )


@pytest.mark.parametrize("fault", [{"out": 0}, {"in": 5000}])
def test_an_agent_still_waits_for_a_request_that_is_left_out(jsonl, context, fault):
    requests = [agent_request(0, 9, [], think_time=s) | own for s, own in ((0, {}), (100, fault), (1, {}))]
    requests.insert(1, {"type": "subagent", "requests": [agent_request(0, 9, [])]})
    dataset = WekaDataset(jsonl({"requests": requests}), overflow="skip", max_delay_s=None)
    (session,) = dataset.requests(replace(context, context_len=99))
    assert [(r.delay_s, r.awaits_subagents) for r in session.turns[::2]] == [(0, False), (101, True)]


def agent_request(t, tokens, hashes, **fields):
    return {"t": t, "type": "n", "in": tokens, "out": 4, "hash_ids": hashes, "api_time": 2, **fields}


def test_a_weka_trace_has_its_own_hashes_and_subagents(jsonl, context):
    subagent = {
        "t": 7,
        "type": "subagent",
        "requests": [agent_request(8, 16, [9]), agent_request(16, 16, [9])],
    }
    requests = [agent_request(0, 20, [1]), subagent, agent_request(30, 40, [1, 2], think_time=20)]
    path = jsonl(*[{"block_size": 16, "hash_id_scope": "local", "requests": requests}] * 2)
    one, other = WekaDataset(path, time_scale=0.5).requests(context)
    assert [type(turn) is Session for turn in one.turns] == [False, True, False]
    assert [(len(r.prompt), r.delay_s) for r in one.requests()] == [(20, 0), (16, 3), (16, 3), (40, 10)]
    first, last, others = one.turns[0].prompt, one.turns[2].prompt, other.turns[0].prompt
    assert (first[:16] == last[:16], first[16:20] == last[16:20], first[:16] == others[:16]) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("inner_s", "status", "sent_s"),
    [
        (1007, "completed", [0, 60.1, 65.2, 85.3, 85.4]),  # from the session's start
        (0, "completed", [0, 60.1, 60.2, 80.3, 80.4]),  # from the subagent's
        (1007, "async_launched", [0, 60.1, 65.2, 85.3, 63.2]),
    ],
)
def test_a_parent_waits_for_its_subagents_and_no_pause_is_over_a_minute(
    jsonl, tiny_model, inner_s, status, sent_s
):
    inner = [agent_request(inner_s, 9, [], think_time=0), agent_request(inner_s + 22, 9, [], think_time=20)]
    requests = [
        agent_request(0, 9, [], think_time=0),
        agent_request(1000, 9, [], think_time=998),
        {"t": 1007, "type": "subagent", "status": status, "requests": inner},
        agent_request(1040, 9, [], think_time=3),
    ]
    with ScriptedServer(0.07, 0.01, virtual_time=True) as server:
        measured = run(server, WekaDataset(jsonl({"requests": requests})), tokenizer=tiny_model)
    assert [record.sent_s for record in measured.records] == pytest.approx(sent_s, abs=1e-6)


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the public traces are not here")
def test_the_public_sessions_give_their_published_totals(context, tiny_model):
    with ScriptedServer() as server:
        dataset = WekaDataset(str(SHARED_DATA / "weka"), time_scale=0, output_len=1)
        measured = run(server, dataset, tokenizer=tiny_model)
    totals = [measured.metrics[name] for name in ("completed", "total_input_tokens", "sessions_completed")]
    assert (totals, reasons(measured)) == ([60, 2_618_513, 5], set())
    assert "dataset" not in [note.code for note in measured.verdict.notes]
    sessions = WekaDataset(str(SHARED_DATA / "weka")).requests(context)
    assert sum(request.output_len for session in sessions for request in session.requests()) == 23_846
    sessions = PromptsDataset(str(SHARED_DATA / "mt_bench_questions.jsonl"), sessions=True).requests(context)
    assert [len(session.turns) for session in sessions] == [2] * 80
