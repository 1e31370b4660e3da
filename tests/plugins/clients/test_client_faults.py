"""Faults that other benchmark clients have had, each against a scripted server on a real socket.

Times are checked only from below, or against pauses far longer than any delay of a busy machine.
"""

import asyncio
import json
import random
import re
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
from aiohttp import web
from transformers import AutoTokenizer

from inferlab.plugins import ChatClient, CompletionsClient, Goodput, RandomDataset
from support.measuring import Ids, reasons, run
from support.models import SMOLLM
from support.scripted_server import DONE, ScriptedServer, delta, event, stream, text, usage

PAUSE_S = 0.3


def ending(output_tokens=3):
    return text("", "length") + event({"choices": [], "usage": usage(8, output_tokens)}) + DONE


def answered_with(*pieces, dataset=None):
    with ScriptedServer(script=lambda request, body: stream(request, *pieces), virtual_time=True) as server:
        return run(server, dataset)


def output(measurement):
    [record] = measurement.records
    assert record.error is None
    return record.choices[0].text, len(record.choices[0].chunk_times_s)


def test_a_chunk_with_only_the_role_is_not_the_first_token():
    measured = answered_with(delta(role="assistant", content=""), PAUSE_S, delta(content="a"), ending())
    assert measured.metrics["mean_ttft_ms"] >= PAUSE_S * 1000
    assert output(measured) == ("a", 1)


@pytest.mark.parametrize(
    "first",
    [
        delta(reasoning_content="hm"),
        delta(reasoning="hm"),
        delta(tool_calls=[{"index": 0, "function": {"name": "f"}}]),
        event({"choices": [{"index": 0, "text": "", "token_ids": [5]}]}),
    ],
)
def test_reasoning_tool_calls_and_ids_are_tokens(first):
    measured = answered_with(first, PAUSE_S, delta(content="a"), ending(2))
    assert output(measured)[1] == 2
    assert measured.metrics["mean_itl_ms"] > PAUSE_S * 1000 / 2


def test_an_event_split_over_reads_and_a_comment_are_understood():
    first = text("a")
    measured = answered_with(b": ping\n\n", first[:3], first[3:20], PAUSE_S, first[20:], b":\n", ending())
    assert output(measured) == ("a", 1)
    assert measured.metrics["mean_ttft_ms"] >= PAUSE_S * 1000


def test_a_character_split_over_reads_is_whole():
    first = text("猫\u2028")
    cut = first.index("猫".encode()) + 1
    assert output(answered_with(first[:cut], first[cut:], ending())) == ("猫\u2028", 1)


def test_broken_utf8_and_infinite_log_probabilities_do_not_fail_an_answer():
    first = b'data: {"choices": [{"text": "a\xe7", "logprobs": [-Infinity]}]}\n\n'
    assert output(answered_with(first, ending())) == ("a\ufffd", 1)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_the_whole_event_stream_standard_is_followed(line_end):
    two_lines = b'id: 7\nretry: 5\nevent: message\ndata: {"choices":\ndata:[{"text": "c"}]}\n\n'
    other_type = b"event: ping\ndata: alive\n\n"
    events = (b"\xef\xbb\xbf" + text("a") + text("b") + two_lines + other_type + ending()).replace(
        b"\n", line_end
    )
    cut = events.index(line_end) + 1  # between CR and LF
    assert output(answered_with(events[:cut], events[cut:100], PAUSE_S, events[100:])) == ("abc", 3)


def test_a_line_of_several_megabytes_is_read():
    assert output(answered_with(text("a" * 5_000_000), ending())) == ("a" * 5_000_000, 1)


def test_a_late_usage_chunk_is_no_token_and_adds_no_latency():
    measured = answered_with(text("a"), text("b"), 2 * PAUSE_S, ending(2))
    assert output(measured) == ("ab", 2)
    assert measured.metrics["total_output_tokens"] == 2
    assert measured.metrics["duration"] * 1000 - measured.metrics["mean_e2el_ms"] > PAUSE_S * 1000


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([text("a"), event({"error": {"message": "out of memory"}}), DONE], "out of memory"),
        ([text("a"), event({"object": "error", "message": "out of memory"}), DONE], "out of memory"),
        ([text("a"), b"event: error\ndata: out of memory\n\n", DONE], "out of memory"),
        ([text("a", "abort"), DONE], "abort"),
        ([text("a")], "ended before"),
        ([text("a"), text("b", "length")[:-1]], "ended before"),
        ([text("a"), b"data: {not json\n\n", DONE], "no JSON"),
        ([b'data: {"choices": [7]}\n\n', DONE], "AttributeError"),
        ([DONE], "no choices"),
        ([], "empty"),
    ],
)
def test_a_broken_stream_is_a_failure_with_its_cause(pieces, cause):
    measured = answered_with(*pieces)
    assert cause in measured.records[0].error
    assert cause in measured.failure


@pytest.mark.parametrize("last_bytes", [b"", b"not a chunk size\r\n"])
def test_a_connection_that_breaks_mid_stream_is_a_failure(last_bytes):
    async def script(request, body):
        response = await stream(request, text("a"))
        request.transport.write(last_bytes)
        request.transport.close()
        return response

    with ScriptedServer(script=script) as server:
        assert "connection broke" in run(server).failure
        assert len(server.bodies) == 1


def test_failed_requests_stay_out_of_the_statistics():
    async def script(request, body):
        if body["prompt"][0] % 2:
            return web.json_response({"error": {"message": "overloaded"}}, status=503)
        return None

    with ScriptedServer(ttft_s=PAUSE_S, script=script) as server:
        measured = run(server, Ids(4))
    assert [record.error for record in measured.records] == [None, "HTTP 503: overloaded"] * 2
    assert measured.metrics["mean_e2el_ms"] >= PAUSE_S * 1000 - 2
    assert [measured.metrics[name] for name in ("completed", "failed", "total_output_tokens")] == [2, 2, 6]
    assert len(server.bodies) == 4


def test_a_closed_keep_alive_connection_is_not_a_failure():
    used = set()

    async def close_when_reused(request, body):
        if request.transport in used:
            request.transport.close()
            return web.Response()
        used.add(request.transport)
        return None

    with ScriptedServer(script=close_when_reused) as server:
        measured = run(server, Ids(4), concurrency=1)
    assert measured.metrics["completed"] == 4
    assert len(server.bodies) > 4


def test_a_new_connection_that_is_dropped_is_not_retried():
    async def drop(request, body):
        request.transport.close()
        return web.Response()

    with ScriptedServer(script=drop) as server:
        measured = run(server, Ids(3), concurrency=1)
    assert all("connection broke" in record.error for record in measured.records)
    # Only the first went over a connection that had been opened ahead.
    assert [body["prompt"][0] for body in server.bodies] == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("client", "template_tokens"),
    [(CompletionsClient(), 0), (CompletionsClient("text"), 0), (ChatClient(), 30)],
)
@pytest.mark.model
def test_prompt_lengths_do_not_drift(client, template_tokens):
    with ScriptedServer(tokenizer=AutoTokenizer.from_pretrained(SMOLLM)) as server:
        measured = run(server, RandomDataset(16, 700, 1), client, tokenizer=SMOLLM)
    assert [record.prompt_tokens for record in measured.records] == [700 + template_tokens] * 16
    assert reasons(measured) == set()


def test_throughput_counts_the_tokens_received():
    metrics = answered_with(text("a"), text("b"), ending(2), dataset=Ids(output_len=100)).metrics
    assert metrics["total_output_tokens"] == 2
    assert metrics["output_throughput"] == pytest.approx(2 / metrics["duration"])


def test_a_chunk_may_hold_several_tokens():
    metrics = answered_with(text("a"), PAUSE_S, text("b c d e"), ending(5), dataset=Ids(output_len=5)).metrics
    assert metrics["total_output_tokens"] == 5
    assert metrics["mean_tpot_ms"] == pytest.approx(metrics["mean_itl_ms"] / 4)


def test_neither_the_pool_nor_the_open_file_limit_caps_concurrency():
    everyone = asyncio.Barrier(300)

    async def wait_for_everyone(request, body):
        await everyone.wait()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ScriptedServer(script=wait_for_everyone) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
        try:
            measured = run(server, Ids(300), concurrency=300)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert measured.metrics["completed"] == server.most_in_flight == 300


def test_time_queued_in_the_client_is_reported_and_counts_against_goodput():
    with ScriptedServer(ttft_s=PAUSE_S) as server:
        goodput = {"goodput": Goodput(e2el_ms=1.95 * PAUSE_S * 1000)}
        measured = run(server, Ids(times_s=(0, 0, 0)), metrics=goodput, concurrency=1)
    assert measured.metrics["mean_wait_ms"] >= PAUSE_S * 1000 - 2
    assert measured.metrics["goodput_share"] == pytest.approx(1 / 3)


@dataclass(frozen=True)
class OverworkedClient(CompletionsClient):
    def connect(self, handle, connections):
        async def hog():
            while True:
                time.sleep(0.04)
                await asyncio.sleep(0)

        object.__setattr__(self, "hog", asyncio.create_task(hog()))
        return super().connect(handle, connections)


def test_a_client_out_of_cpu_blames_itself():
    with ScriptedServer() as server:
        verdict = run(server, client=OverworkedClient()).verdict
    assert [reason.code for reason in verdict.reasons] == ["client_lag"]


def test_requests_in_flight_at_the_end_of_the_duration_finish_and_count():
    with ScriptedServer(ttft_s=2 * PAUSE_S) as server:
        measured = run(server, Ids(50), concurrency=2, duration_s=PAUSE_S)
    assert measured.metrics["completed"] == len(server.bodies) == 2
    assert measured.metrics["duration"] >= 2 * PAUSE_S - 0.002


@pytest.mark.parametrize("can_reset", [True, False])
def test_a_second_run_with_the_same_seed_finds_nothing_cached(tiny_model, can_reset):
    with ScriptedServer(caching=True, can_reset=can_reset) as server:
        for _ in range(2):
            measured = run(server, RandomDataset(4, 64, 1), tokenizer=tiny_model, warmups=2, concurrency=1)
            assert [record.cached_tokens for record in measured.records] == [0] * 4
    assert (server.bodies[2:6] == server.bodies[8:]) == can_reset


def test_a_trace_gives_the_same_prompts_in_every_process(tiny_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    rows = [{"hash_ids": ["f00d", 2**64 - 1]}, {}]
    trace.write_text(
        "\n".join(
            json.dumps({"timestamp": 0, "input_length": 600, "output_length": 1, **row}) for row in rows
        )
    )
    program = (
        f"import sys, types; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from inferlab.plugins import TimedTraceDataset; from support.measuring import run\n"
        "server = types.SimpleNamespace(url=sys.argv[1])\n"
        "run(server, TimedTraceDataset(sys.argv[2]), tokenizer=sys.argv[3], concurrency=1)"
    )
    with ScriptedServer() as server:
        for _ in range(2):
            subprocess.run([sys.executable, "-c", program, server.url, trace, tiny_model], check=True)
    assert len(server.bodies) == 4
    assert server.bodies[:2] == server.bodies[2:]


def test_a_server_that_never_answers_times_out_and_ends_the_load():
    with ScriptedServer(ttft_s=3600) as server:
        measured = run(server, Ids(1000), concurrency=1, timeout_s=0.1)
    assert "load.timeout_s=0.1" in measured.failure
    assert len(measured.records) < 10


@pytest.mark.parametrize("seed", range(20))
def test_a_chunked_body_is_the_same_wherever_its_reads_are_cut(seed):
    draw = random.Random(seed)
    # Some lines of the stream look like chunks themselves, and some chunks have an extension.
    lines = [line for n in range(12) for line in (text(f" {n}"), b"1\r\nx\r\n", b"\n")]
    chunks = [
        b"%x%s\r\n%s\r\n" % (len(line), b";a" * (draw.random() < 0.1), line) for line in (*lines, ending(12))
    ]
    wire = b"".join(chunks) + b"0\r\n\r\n"
    likely = [
        *accumulate(map(len, chunks)),
        *(place for m in re.finditer(b"1\r\nx\r\n", wire) for place in m.span()),
    ]
    cuts = sorted({0, len(wire), *draw.sample(likely, 40), *draw.sample(range(len(wire)), 6)})

    async def script(request, body):
        await stream(request)
        for start, end in pairwise(cuts):
            await asyncio.sleep(0.01)
            request.transport.write(wire[start:end])
        await asyncio.sleep(3600)

    with ScriptedServer(script=script, virtual_time=True) as server:
        measured = run(server, Ids(output_len=12))
    assert output(measured)[0] == "".join(f" {n}" for n in range(12))
