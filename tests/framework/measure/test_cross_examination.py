"""What servers really do, each with the right figure or finding. Times are virtual, and so exact."""

import asyncio
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
from aiohttp import web

from inferlab import Request
from inferlab.measure.machine import usable_cores
from inferlab.plugins import CommandEngine, CompletionsClient, Goodput, RemoteEngine, Resources
from support.measuring import Ids, Words, alarms, notes, reasons, run
from support.scripted_server import DONE, ScriptedServer, delta, event, stream, text, usage
from support.sweeps import SERVER

STREAM_FIGURES = {"mean_ttft_ms", "mean_ttfo_ms", "mean_itl_ms", "mean_tpot_ms"}


def counted(output_tokens, **details):
    counts = usage(8, output_tokens) | {"completion_tokens_details": details}
    return event({"choices": [], "usage": counts}) + DONE


def streaming(*pieces, output_len, gap_s=0.1, **options):
    """One request, whose answer is `pieces`, each `gap_s` after the last."""

    async def script(request, body):
        response = await stream(request)
        for piece in pieces:
            await asyncio.sleep(gap_s)
            await response.write(piece)
        return response

    with ScriptedServer(script=script, virtual_time=True) as server:
        return run(server, Ids(output_len=output_len), **options)


def latencies(measured):
    return [pytest.approx(measured.metrics[f"mean_{name}_ms"]) for name in ("ttft", "tpot", "e2el")]


def serving_in_turn(service_s):
    """One request at a time."""
    free_s = 0.0

    def ttft_s():
        nonlocal free_s
        free_s = max(free_s, server.clock.now()) + service_s
        return free_s - server.clock.now()

    server = ScriptedServer(ttft_s, 0.01, virtual_time=True)
    return server


@pytest.mark.parametrize("texts", ["       abc", "abc       ", " a   b  c "])
@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("ends_apart", [False, True])
def test_a_token_with_no_text_is_a_token(texts, is_chat, ends_apart):
    def chunk(piece, finish_reason=None):
        return delta(finish_reason, content=piece.strip()) if is_chat else text(piece.strip(), finish_reason)

    pieces = list(map(chunk, texts))
    pieces[0] = delta(role="assistant", content="") * is_chat + pieces[0]
    pieces[-1:] = [pieces[-1], chunk("", "length")] if ends_apart else [chunk(texts[-1], "length")]
    measured = streaming(*pieces, counted(10), output_len=10)
    assert (latencies(measured), alarms(measured)) == ([100, 100, 1000], {})


def test_hidden_reasoning_is_counted_and_is_no_part_of_tpot():
    measured = streaming(*[delta(content="a")] * 8, counted(32, reasoning_tokens=24), output_len=32)
    assert (latencies(measured), alarms(measured)) == ([100, 100, 800], {})
    assert (measured.metrics["reasoning_tokens"], measured.metrics["total_output_tokens"]) == (24, 32)


@pytest.mark.parametrize(
    "thinking",
    [
        [delta(reasoning_content="hm")] * 3,
        [delta(reasoning="hm", content="")] * 3,
        [delta(content="<think>"), delta(content="hm"), delta(content="</think>\n")],
        [delta(content="hm"), delta(content="hm"), delta(content="</think>")],
    ],
)
def test_ttfo_is_the_time_to_the_answer_proper(thinking):
    measured = streaming(*thinking, delta(content="a"), delta(content="b"), counted(5), output_len=5)
    assert (latencies(measured), measured.metrics["mean_ttfo_ms"]) == ([100, 100, 500], pytest.approx(400))


@pytest.mark.parametrize("answer", [text(" a") * 16, text(" a" * 16)], ids=["buffered", "one chunk"])
def test_a_stream_that_came_in_one_piece_has_no_times_of_tokens(answer):
    goodput = {"goodput": Goodput(tpot_ms=1)}
    measured = streaming(answer + counted(16), output_len=16, gap_s=0.8, metrics=goodput)
    assert measured.metrics["mean_e2el_ms"] == pytest.approx(800)
    assert not measured.metrics.keys() & {*STREAM_FIGURES, "goodput_share"}
    assert alarms(measured).keys() == {"buffered"}


@pytest.mark.parametrize("opening", [delta(role="assistant"), delta(role="assistant", content=""), text("")])
def test_a_stream_with_no_token_and_no_finish_reason_has_failed(opening):
    assert "no token and no finish reason" in streaming(opening, DONE, output_len=3).failure


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize(("claimed", "finding"), [(0, "missing or zero"), (32, "usage_mismatch")])
def test_usage_is_held_against_what_came(claimed, finding, has_tokenizer, tiny_model):
    tokenizer = tiny_model if has_tokenizer else None
    measured = streaming(text(" a"), text(" b", "stop"), counted(claimed), output_len=32, tokenizer=tokenizer)
    assert measured.metrics.get("total_output_tokens") == (2 if has_tokenizer else None)
    assert ("output_throughput" in measured.metrics) == has_tokenizer
    assert finding in notes(measured)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_short_answer_is_seen_without_usage(has_tokenizer, tiny_model):
    options = {"request": {"ignore_eos": True}, "tokenizer": tiny_model if has_tokenizer else None}
    measured = streaming(text(" a"), text(" b"), text(" c", "stop"), DONE, output_len=32, **options)
    assert alarms(measured).keys() == {"short_output"}


def twice(server, **options):
    sent_before = set()
    return [run(server, Words(4), sent_before=sent_before, **options) for _ in range(2)]


@pytest.mark.parametrize(("owner", "cache"), [("vllm", "auto"), ("sglang", "auto"), ("someone", "salt")])
def test_a_cache_that_cannot_be_emptied_gets_a_new_salt_each_time(owner, cache):
    with ScriptedServer(can_reset=False, card={"owned_by": owner}) as server:
        _, second = twice(server, engine=RemoteEngine(server.url, cache=cache))
    assert [len({body["cache_salt"] for body in part}) for part in (server.bodies, server.bodies[4:])] == [
        2,
        1,
    ]
    assert reasons(second) == set()


@pytest.mark.parametrize("says", [None, {"error": "Unexpected endpoint"}, {"status": "ok"}])
def test_without_a_salt_or_a_true_reset_prompts_sent_again_are_invalid(says):
    async def answer_any_route(request):
        return web.json_response(says)

    with ScriptedServer(can_reset=False, elsewhere=says and answer_any_route) as server:
        first, second = twice(server)
        _, uncached = twice(server, engine=RemoteEngine(server.url, cache="none"))
    assert (reasons(first), reasons(second), reasons(uncached)) == (set(), {"cache_contamination"}, set())
    assert not any("cache_salt" in body for body in server.bodies)


def test_a_rate_past_the_servers_is_a_growing_queue_and_one_below_it_is_not():
    with serving_in_turn(0.1) as server:
        too_high, fine = (run(server, Ids(100), rate=rate, burstiness=100) for rate in (20, 8))
    assert too_high.verdict.valid
    offered, served = re.search(r"(\S+) requests/s were offered and (\S+) served", notes(too_high)).groups()
    assert (float(offered), float(served)) == (pytest.approx(20, rel=0.03), 10)
    assert alarms(too_high).keys() == {"queue_grew"}
    assert alarms(fine) == {}


def test_a_wait_for_a_slot_is_in_the_table():
    with ScriptedServer(ttft_s=2.5, itl_s=0.05, virtual_time=True) as server:
        measured = run(server, Ids(times_s=[n / 20 for n in range(10)]), concurrency=2)
    assert measured.metrics["mean_e2el_ms"] == pytest.approx(2600)
    assert measured.metrics["mean_wait_ms"] == pytest.approx(5000)
    assert "mean_wait_ms" in measured.headline
    assert "waited 5,000 ms" in alarms(measured)["slot_wait"]


@pytest.mark.parametrize(("count", "concurrency"), [(8, 1), (24, 4), (200, 16)])
def test_a_server_that_becomes_four_times_slower_gets_both_halves(count, concurrency):
    def ttft_s():
        return 0.1 if len(server.bodies) <= count // 2 else 0.4

    with ScriptedServer(ttft_s, virtual_time=True) as server:
        measured = run(server, Ids(count, output_len=1), concurrency=concurrency)
    assert "100 ms in the load's first part and 400 ms in its second" in alarms(measured)["unsteady"]


@pytest.mark.parametrize(
    ("load", "message"),
    [({"concurrency": 256}, "load.concurrency is 256"), ({"duration_s": 60}, "load.duration_s is 60")],
)
def test_a_load_that_was_never_reached_is_named(load, message):
    with ScriptedServer(0.1, 0.01, virtual_time=True) as server:
        assert message in alarms(run(server, Ids(4), **load))["load_not_reached"]
        assert alarms(run(server, Ids(2))) == {}  # nobody asked for the default of four


@pytest.mark.parametrize("works", [True, False])
def test_other_processes_are_a_finding_if_the_engine_needs_their_cores(tmp_path, monkeypatch, works):
    monkeypatch.chdir(tmp_path)
    # Hashing lets go of the GIL, so each of these threads would use a core.
    work = "import hashlib, os, threading\nfor _ in range(os.cpu_count()):\n"
    work += "    threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha1', b'', b'', 10**9)).start()\n"
    engine = CommandEngine(
        [sys.executable, "-c", SERVER.replace("with Scr", work * works + "with Scr"), "{port}", 1.5]
    )
    with ExitStack() as stack:
        for _ in usable_cores():
            stack.callback((hog := subprocess.Popen([sys.executable, "-c", "while True: pass"])).wait)
            stack.callback(hog.kill)
        measured = run(None, engine=engine, log_path=tmp_path / "log")
    assert ("other processes took" in alarms(measured).get("busy_machine", "")) == works


@pytest.mark.parametrize("rate", [None, 1000])
def test_workers_keep_every_slot_busy(rate):
    all_slots = asyncio.Barrier(3)

    async def answer_in_threes(request, body):
        await all_slots.wait()

    with ScriptedServer(script=answer_in_threes) as server:
        measured = run(server, Ids(12), concurrency=3, workers=2, rate=rate, timeout_s=60)
    assert (measured.metrics["completed"], server.most_in_flight) == (12, 3)


@dataclass(frozen=True)
class Watching:
    """Notes when its watch begins and ends."""

    name: str
    events: list
    samples: bool = False

    @contextmanager
    def watch(self, handle):
        self.events.append(self.name)
        yield
        self.events.append(self.name)

    def measure(self, run):
        return {}


@pytest.mark.parametrize("name", ["a", "z"])
@pytest.mark.parametrize("order", [1, -1])
def test_what_one_metric_does_first_is_not_in_anothers_figures(name, order):
    events = []
    sampling = Watching("resources", events, samples=Resources().samples)
    with ScriptedServer() as server:
        run(server, metrics=dict([("resources", sampling), (name, Watching(name, events))][::order]))
    assert events == [name, "resources", "resources", name]


@dataclass(frozen=True)
class LateOnce(CompletionsClient):
    """Is held up for 28 ms before one request."""

    def connect(self, handle, connections):
        loop = asyncio.get_running_loop()

        def stall():
            loop._selector.now_s += 0.028

        loop.call_later(1.499, stall)
        return super().connect(handle, connections)


def test_one_late_send_among_twelve_is_no_lag():
    with ScriptedServer(0.1, 0.439 / 2, virtual_time=True) as server:
        measured = run(server, Ids(times_s=[n / 2 for n in range(12)]), LateOnce())
    assert max(r.sent_s - r.scheduled_s for r in measured.records) == pytest.approx(0.027)
    assert alarms(measured) == {}


@pytest.mark.parametrize(("n", "codes"), [(2, set()), (1, {"cache_contamination"})])
def test_a_server_may_count_a_prompt_as_cached_for_its_own_further_choices(n, codes):
    async def as_sglang(request, body):
        choices = [{"index": index, "text": "a b c", "finish_reason": "length"} for index in range(n)]
        return web.json_response({"choices": choices, "usage": usage(64, 3 * n, cached_tokens=63)})

    with ScriptedServer(script=as_sglang, card={"owned_by": "sglang"}) as server:
        assert reasons(run(server, Ids(input_len=64), request={"n": n, "stream": False})) == codes


def answering_by_number(pieces_of, dataset):
    """`pieces_of(number)` is that request's stream, with pauses in it."""

    async def script(request, body):
        return await stream(request, *pieces_of(body["prompt"][0]))

    with ScriptedServer(script=script, virtual_time=True) as server:
        return run(server, dataset, window="all")


def test_an_answer_of_one_word_and_an_end_token_is_not_buffered():
    def pieces_of(number):
        tokens = 20 if number % 4 == 0 else 1
        return [0.1, *[text(" a")] * tokens, text("", "stop"), counted(tokens + 1)]

    measured = answering_by_number(pieces_of, Ids(12, output_len=32))
    assert (latencies(measured)[:2], alarms(measured)) == ([100, 5], {})


def test_answers_that_were_all_hidden_reasoning_do_not_drop_out_unseen():
    def pieces_of(number):
        thought = [2.0, delta("length", role="assistant"), counted(32, reasoning_tokens=32)]
        return thought if number % 4 else [0.2, delta("stop", content="a"), counted(1)]

    measured = answering_by_number(pieces_of, Ids(12, output_len=32))
    assert "9 of 12 answers streamed no token" in alarms(measured)["no_token"]


def test_a_stand_in_tokenizer_does_not_overrule_the_servers_count(tiny_model):
    async def in_chinese(request, body):
        choices = [{"text": "猫" * 52, "finish_reason": "length"}]
        return web.json_response({"choices": choices, "usage": usage(8, 32)})

    with ScriptedServer(script=in_chinese) as server:
        measured = run(server, Ids(output_len=32), request={"stream": False}, tokenizer=tiny_model)
    assert (measured.metrics["total_output_tokens"], reasons(measured)) == (32, set())


def test_a_servers_own_cap_is_not_rounded_up_to_the_length_asked_for(tiny_model):
    options = {"request": {"ignore_eos": True}, "tokenizer": tiny_model}
    measured = streaming(*[text(" a")] * 24, text(" a", "length"), DONE, output_len=32, **options)
    assert (measured.metrics["total_output_tokens"], reasons(measured)) == (25, {"short_output"})


@dataclass(frozen=True)
class Lengths:
    lengths: list

    def requests(self, context):
        return [Request([number] * length, 1) for number, length in enumerate(self.lengths)]


@pytest.mark.parametrize("seed", range(5))
def test_a_slowdown_is_seen_among_prompts_of_any_length_and_longer_prompts_are_none(seed):
    lengths = (np.random.default_rng(seed).lognormal(4, 0.9, 80) + 1).astype(int).tolist()

    def pieces_of(number):
        return [
            0.1 if number < 40 else 0.4,
            text(" a", "length"),
            event({"usage": usage(lengths[number], 1)}),
            DONE,
        ]

    assert alarms(answering_by_number(pieces_of, Lengths(lengths))).keys() == {"unsteady"}
    lengths[40:] = [4 * length for length in lengths[:40]]
    assert alarms(answering_by_number(pieces_of, Lengths(lengths))) == {}
