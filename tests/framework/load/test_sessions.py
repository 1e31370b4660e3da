"""Sessions against a scripted server. Where time is virtual, it is exact."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from inferlab import Chat, Request, Session, Tokenizer
from inferlab.plugins import ChatClient, CompletionsClient, PromptsDataset, RandomDataset
from support.measuring import alarms, notes, reasons, run
from support.models import CHAT_TEMPLATE, SMOLLM, generated_tokenizer, write_llama2_tokenizer
from support.scripted_server import DONE, ScriptedServer, delta, event, stream, usage


def said(role, content):
    return {"role": role, "content": content}


@dataclass(frozen=True)
class Chats:
    """Turn t of session s asks "s t"."""

    sessions: int
    turns: int
    delay_s: float | None = None

    def requests(self, context):
        for number in range(self.sessions):
            chats = [Chat([said("user", f"{number} {turn}")]) for turn in range(self.turns)]
            yield Session(
                [Request(c, 2, continues=turn > 0, delay_s=self.delay_s) for turn, c in enumerate(chats)]
            )


def question(body):
    return body["messages"][-1]["content"]


def echoing(**options):
    """Its answer to a question is "<question><question>", in 0.11 s."""
    return ScriptedServer(0.1, 0.01, token_of=lambda body: f"<{question(body)}>", **options)


def by_session(measured):
    sessions = defaultdict(list)
    for record in measured.records:
        sessions[record.request.session].append(record)
    return list(sessions.values())


def gaps_s(measured):
    return [b.sent_s - a.finished_s for turns in by_session(measured) for a, b in pairwise(turns)]


def most_under_way(measured):
    spans = [(turns[0].sent_s, turns[-1].finished_s) for turns in by_session(measured)]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


@pytest.mark.parametrize("workers", [1, 2])
def test_every_turn_holds_the_answers_that_came_and_users_are_capped(workers):
    with echoing(virtual_time=workers == 1) as server:
        measured = run(server, Chats(7, 3), ChatClient(), concurrency=3, think_time_s=0.05, workers=workers)
    for body in server.bodies:
        number, turn = question(body).split()
        asked = [f"{number} {earlier}" for earlier in range(int(turn))]
        history = [m for q in asked for m in (said("user", q), said("assistant", f"<{q}>" * 2))]
        assert body["messages"][:-1] == history
    assert (len(server.bodies), most_under_way(measured), measured.metrics["sessions_completed"]) == (
        21,
        3,
        7,
    )
    pairs = {
        (question(b).split()[0], h["X-Session-ID"])
        for b, h in zip(server.bodies, server.headers, strict=True)
    }
    assert len(pairs) == len({header for _, header in pairs}) == 7
    rows = [record.row() for record in measured.records]
    assert [(r["index"], r["id"], r["session"], r["turn"]) for r in rows] == [
        (n, n // 3, n // 3, n % 3) for n in range(21)
    ]


@pytest.mark.parametrize(
    ("own_s", "set_s", "gap_s"), [(None, None, 0), (0.7, None, 0.7), (0.7, 0, 0), (0.7, 2, 2)]
)
def test_a_turn_leaves_at_its_think_time(own_s, set_s, gap_s):
    with echoing(virtual_time=True) as server:
        measured = run(
            server, Chats(4, 3, own_s), ChatClient(), concurrency=2, think_time_s=set_s, window="all"
        )
    assert gaps_s(measured) == pytest.approx([gap_s] * 8, abs=1e-6)
    assert measured.metrics["mean_session_s"] == pytest.approx(3 * 0.11 + 2 * gap_s)
    assert alarms(measured) == {}


def test_think_times_are_drawn_evenly_from_a_range():
    with echoing(virtual_time=True) as server:
        drawn_s = sorted(gaps_s(run(server, Chats(50, 3), ChatClient(), concurrency=50, think_time_s=(1, 2))))
    assert drawn_s[::33] == pytest.approx([1, 1.33, 1.67, 2], abs=0.15)


def test_a_rate_begins_sessions_and_their_piling_up_is_no_growing_queue():
    with echoing(virtual_time=True) as server:
        measured = run(server, Chats(100, 5), ChatClient(), rate=10, burstiness=1e9, think_time_s=1)
        short = run(server, Chats(40, 5), ChatClient(), rate=10, burstiness=1e9, think_time_s=1)
    assert "only 0 of 40 sessions had ended" in alarms(short)["load_not_reached"]
    assert [turns[0].sent_s for turns in by_session(measured)] == pytest.approx(
        [n / 10 for n in range(100)], abs=1e-3
    )
    assert alarms(measured) == {}


def test_no_turn_starts_after_the_duration_and_a_thinking_user_keeps_the_slot():
    with echoing(virtual_time=True) as server:
        measured = run(server, Chats(9, 4), ChatClient(), concurrency=2, think_time_s=1, duration_s=2)
    assert [measured.metrics[name] for name in ("completed", "sessions_completed", "turns_not_sent")] == [
        4,
        0,
        4,
    ]
    assert measured.metrics["duration"] < 2


def test_a_failed_turn_ends_its_own_session_alone():
    async def fail_once(request, body):
        return web.Response(status=500) if question(body) == "1 1" else None

    with echoing(script=fail_once, virtual_time=True) as server:
        measured = run(server, Chats(3, 4), ChatClient(), duration_s=20)
    assert "ran out" in alarms(measured)["load_not_reached"]
    metrics = measured.metrics
    assert [metrics[name] for name in ("completed", "failed", "turns_not_sent", "sessions_completed")] == [
        9,
        1,
        2,
        2,
    ]


def test_a_turn_that_the_template_refuses_costs_no_records(tmp_path):
    tokenizer = generated_tokenizer(512)
    refusal = "{% if messages[-1].content == '1 1' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.chat_template = refusal + CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    with ScriptedServer() as server:
        records = run(server, Chats(2, 2), ChatClient(), tokenizer=str(tmp_path)).records
    assert [record.expected_prompt_tokens is None for record in records] == [False, False, False, True]


def test_a_character_that_came_in_halves_goes_back_whole(tiny_model):
    halves = [
        b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % half for half in (rb"\ud83d", rb"\ude00")
    ]
    with ScriptedServer(script=lambda request, body: stream(request, *halves, delta("stop"), DONE)) as server:
        run(server, Chats(1, 2), ChatClient(), tokenizer=tiny_model)
    assert server.bodies[1]["messages"][1] == said("assistant", "😀")


def test_a_tool_call_in_a_live_history_is_noted():
    call = delta("tool_calls", tool_calls=[{"function": {"name": "tide", "arguments": "{}"}}])
    with ScriptedServer(script=lambda request, body: stream(request, call, DONE)) as server:
        assert "1 answers were tool calls" in notes(run(server, Chats(1, 2), ChatClient()))


def test_a_cache_is_not_blamed_for_what_truncation_moved(tiny_model):
    async def cut_and_reuse_nothing(request, body):
        counts = usage(min(len(body["prompt"]), 98), 2, 0)
        return web.json_response({"choices": [{"text": " a a", "finish_reason": "length"}], "usage": counts})

    with ScriptedServer(card={"max_model_len": 100}, script=cut_and_reuse_nothing) as server:
        dataset = RandomDataset(2, 90, 2, turns=4)
        measured = run(server, dataset, tokenizer=tiny_model, request={"truncate_prompt_tokens": -1})
    assert (measured.metrics["completed"], "cache_miss" in notes(measured)) == (8, False)


def test_users_who_are_thinking_do_not_outlast_a_dead_server():
    async def die_at_the_third(request, body):
        if question(body) == "2 0":
            await server.die()

    with ScriptedServer(script=die_at_the_third) as server:
        measured = run(server, Chats(4, 2), ChatClient(), rate=2, burstiness=1e9, think_time_s=3600)
    assert "stopped answering" in measured.failure


@pytest.mark.parametrize(
    "pieces",
    [
        [delta(reasoning_content="hm"), delta("stop", content="yes")],
        [delta("stop", content="<think>hm</think>\n\nyes")],
    ],
)
def test_reasoning_is_not_sent_back(pieces):
    with ScriptedServer(script=lambda request, body: stream(request, *pieces, DONE)) as server:
        run(server, Chats(1, 2), ChatClient())
    assert server.bodies[1]["messages"][1] == said("assistant", "yes")


def test_a_text_grows_by_the_answer_and_the_next_question():
    session = Session([Request("0 0", 2), Request("0 1", 2, continues=True)])
    with ScriptedServer() as server:
        run(server, SimpleNamespace(requests=lambda context: [session]), CompletionsClient())
    assert [body["prompt"] for body in server.bodies] == ["0 0", "0 0 a a\n\n0 1"]


@pytest.mark.parametrize("gives_ids", [True, False])
def test_made_up_ids_grow_by_the_answers_own_ids_where_they_are_given(tiny_model, gives_ids):
    async def answer(request, body):
        ids = {"token_ids": [7, 8]} if gives_ids and body.get("return_token_ids") else {}
        choices = [{"text": " a b", "finish_reason": "length", **ids}]
        return web.json_response({"choices": choices, "usage": usage(len(body["prompt"]), 2)})

    with ScriptedServer(script=answer) as server:
        measured = run(
            server, RandomDataset(2, 10, 2, prefix_len=5, turns=3), tokenizer=tiny_model, concurrency=1
        )
    first, second, third, other, *_ = (body["prompt"] for body in server.bodies)
    answer_ids = [7, 8] if gives_ids else Tokenizer(tiny_model).encode(" a b")
    assert (second[:17], third[:29], other[:5]) == (first + answer_ids, second + answer_ids, first[:5])
    assert [record.expected_prompt_tokens for record in measured.records] == [15, 27, 39] * 2


@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()])
def test_a_turn_that_outgrows_the_context_ends_its_session_unless_it_is_truncated(tiny_model, client):
    tokenizer, dataset = AutoTokenizer.from_pretrained(tiny_model), RandomDataset(2, 80, 2, turns=4)
    with ScriptedServer(card={"max_model_len": 230}, tokenizer=tokenizer) as server:
        measured = run(server, dataset, client, tokenizer=tiny_model)
        cut = run(server, dataset, client, tokenizer=tiny_model, request={"truncate_prompt_tokens": 200})
    assert (measured.metrics["completed"], measured.metrics["turns_not_sent"], reasons(measured)) == (
        4,
        4,
        set(),
    )
    assert "the first at turn 2 of id 0" in alarms(measured)["outgrown"]
    assert (cut.metrics["completed"], reasons(cut)) == (8, set())


@dataclass(frozen=True)
class Agent:
    def requests(self, context):
        def ask(name, delay_s=None):
            return Request(name, 2, delay_s=delay_s)

        subagent = Session([ask("sub 1", 0.5), ask("sub 2", 3)])
        return [Session([ask("main 1"), subagent, ask("main 2", 1)]), ask("next")]


def test_a_subagent_runs_beside_its_parent_and_keeps_the_slot():
    with ScriptedServer(0.09, 0.01, virtual_time=True) as server:
        measured = run(server, Agent(), concurrency=1)
    sent_s = {record.request.prompt: record.sent_s for record in measured.records}
    assert sent_s == pytest.approx(
        {"main 1": 0, "sub 1": 0.6, "main 2": 1.1, "sub 2": 3.7, "next": 3.8}, abs=1e-6
    )


@pytest.mark.parametrize("caching", [True, False])
def test_the_ideal_cache_stands_beside_the_real_one(tiny_model, caching):
    async def say_none_were_cached(request, body):
        server.cache.clear()

    dataset = RandomDataset(3, 64, 16, prefix_len=32, turns=3)
    with ScriptedServer(caching=True, script=None if caching else say_none_were_cached) as server:
        measured = run(server, dataset, tokenizer=tiny_model, concurrency=1)
    # Prompts have 96, 176 and 256 tokens. An answer's last token is never read, so its block is not whole.
    ideal = (2 * 32 + 3 * (96 + 176)) / (3 * (96 + 176 + 256))
    assert measured.metrics["ideal_cache_hit_share"] == pytest.approx(ideal)
    assert measured.metrics["cache_hit_share"] == pytest.approx(ideal if caching else 0)
    assert ("cache_miss: later turns reused 0" in notes(measured), reasons(measured)) == (not caching, set())


@pytest.mark.parametrize("rewrites", [True, False])
def test_a_template_that_rewrites_earlier_turns_is_named_as_the_cause(tmp_path, rewrites):
    tokenizer = generated_tokenizer(512)
    opening = "assistant\n<think></think>" if rewrites else "assistant\n"  # as Qwen3's, with thinking off
    tokenizer.chat_template = CHAT_TEMPLATE.replace("assistant\n", opening)
    tokenizer.save_pretrained(tmp_path)

    async def cache_the_answer_too(request, body):
        ids = server._ids(body)
        hits = server._cached(ids)
        server._cached(ids + tokenizer.encode(" a" * 99))
        answer = [
            delta(content=" a" * 99),
            delta("length", content=" a"),
            event({"usage": usage(len(ids), 100, hits)}),
        ]
        return await stream(request, *answer, DONE)

    with ScriptedServer(caching=True, tokenizer=tokenizer, script=cache_the_answer_too) as server:
        measured = run(
            server, RandomDataset(2, 20, 100, turns=3), ChatClient(), tokenizer=str(tmp_path), concurrency=1
        )
    assert measured.metrics["cache_hit_share"] == pytest.approx(measured.metrics["ideal_cache_hit_share"])
    assert (notes(measured).count("cache_miss"), "the chat template rewrites" in notes(measured)) == (
        rewrites,
        rewrites,
    )


@pytest.mark.parametrize("name", [SMOLLM, "llama 2"])
@pytest.mark.model
def test_a_growing_chat_is_counted_exactly_without_encoding_its_history_again(name, tmp_path):
    if name != SMOLLM:
        write_llama2_tokenizer(name := str(tmp_path))
        (tmp_path / "chat_template.jinja").write_text(
            "{% for m in messages %}<s>{{ m.content }} </s>{% endfor %}"
        )
    ours, reference, messages, encoded = Tokenizer(name), AutoTokenizer.from_pretrained(name), [], []

    class Spy:
        def __getattr__(self, name):
            return getattr(backend, name)

        def encode_batch_fast(self, texts, **options):
            encoded.extend(texts)
            return backend.encode_batch_fast(texts, **options)

    backend, ours._backend = ours._backend, Spy()
    for turn in range(20):
        messages += [said("assistant", f"\n a{turn} ")] * bool(turn) + [said("user", f" q{turn} 猫" * 20)]
        assert (
            ours.encode_chat(messages)
            == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    assert len("".join(encoded)) < 1.1 * len(reference.apply_chat_template(messages, tokenize=False))


@dataclass(frozen=True)
class Correct:
    def measure(self, run):
        right = [r for r in run.completed if r.choices[0].answer.strip() == r.request.reference]
        return {f"{record.request.id} {record.request.row['Topic']}": 1 for record in right}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_metric_reads_each_records_request_id_and_row(tmp_path, workers):
    rows = [
        {"question_id": "q7", "prompt": "one", "answer": "a", "Topic": "x"},
        {"prompt": "two", "answer": "b", "Topic": "y"},
        {"prompt": "three", "answer": "a", "Topic": "z"},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with ScriptedServer() as server:
        measured = run(
            server,
            PromptsDataset(str(tmp_path / "rows.json"), output_len=1),
            metrics={"m": Correct()},
            workers=workers,
        )
    assert measured.metrics_by_plugin["m"] == {"q7 x": 1, "2 z": 1}


@dataclass(frozen=True)
class FanOut:
    """A slow turn runs beside two quick ones, and the last waits for all three."""

    def requests(self, context):
        turns = [
            Request("first", 1),
            Request("slow", 20, delay_s=0.5, overlaps=2),
            Request("quick", 1, delay_s=0.7),
            Request("after quick", 1, delay_s=0.3),
            Request("last", 1, delay_s=1, overlaps=1),
        ]
        return [Session(turns), Request("next", 1)]


@pytest.mark.parametrize(
    ("load", "fails", "sent_s"),
    [
        ({}, None, {"slow": 0.6, "quick": 0.8, "after quick": 1.2, "last": 3.6, "next": 3.7}),
        ({}, "slow", {"slow": 0.6, "quick": 0.8, "after quick": 1.2, "next": 1.3}),
        ({}, "quick", {"slow": 0.6, "quick": 0.8, "next": 2.6}),
        ({"duration_s": 0.7}, None, {"slow": 0.6}),
    ],
)
def test_a_turn_waits_for_all_before_it_but_those_that_overlap_it(load, fails, sent_s):
    async def fail(request, body):
        return web.Response(status=500) if body["prompt"] == fails else None

    with ScriptedServer(0.1, 0.1, script=fail, virtual_time=True) as server:
        measured = run(server, FanOut(), concurrency=1, **load)
    sent = {record.request.prompt: record.sent_s for record in measured.records}
    assert sent == pytest.approx({"first": 0, **sent_s}, abs=1e-6)
