"""A server's counters: over labels and replicas, and what they say of speculation."""

import asyncio
import time
from dataclasses import replace

import pytest
from aiohttp import web

from inferlab import Handle, Launch
from inferlab.plugins import RemoteEngine, Server
from inferlab.plugins.engines import attaching, prometheus
from inferlab.plugins.metrics.counters import growth
from support.batching import Settings
from support.batching_server import BatchingServer, batching_fleet
from support.measuring import Ids, notes, run
from support.scripted_server import ScriptedServer


def attach(server):
    return attaching.attach(server.url, Launch("", None), None)


def showing(*pages):
    """A handle that gives these pages, one for each reading."""
    return Handle("model", read_counters=iter(pages).__next__)


def grown(*replicas):
    with growth(replace(showing(), replicas=replicas)) as counters:  # the fleet's own page is a router's
        pass
    return counters


def test_replicas_are_summed_with_counters_that_appear_late():
    one = showing(
        "sglang:prompt_tokens_total 5", "sglang:prompt_tokens_total 15\nsglang:cached_tokens_total 4"
    )
    other = showing("", "sglang:prompt_tokens_total 20")
    assert grown(one, other) == {"prompt_tokens": 30, "cached_tokens": 4}


@pytest.mark.parametrize(
    "pages",
    [
        ("<html>gone</html>", "vllm:prompt_tokens_total 9"),
        ("vllm:prompt_tokens_total 9", "<html>gone</html>"),
        ("vllm:prompt_tokens_total 9", "vllm:prompt_tokens_total 2"),
        ("", ""),
    ],
)
def test_a_replica_that_is_unread_or_restarted_leaves_no_partial_sum(pages):
    assert grown(showing("vllm:prompt_tokens_total 0", "vllm:prompt_tokens_total 7"), showing(*pages)) == {}


def test_of_different_programs_only_the_common_counters_are_summed():
    vllm = showing("", "vllm:prompt_tokens_total 7\nvllm:prefix_cache_hits_total 3")
    assert grown(vllm, showing("", "sglang:prompt_tokens_total 5")) == {"prompt_tokens": 12}


def test_ranks_and_priorities_count_once_and_shares_are_averaged():
    lines = [
        f'sglang:{name}{{dp_rank="{dp}",tp_rank="{tp}",pp_rank="{pp}",priority="{priority}"}} {values[dp]}'
        for name, priority, values in [
            ("num_running_reqs", "", (3, 5)),
            ("num_running_reqs", "1", (2, 5)),
            ("token_usage", "", (0.2, 0.6)),
            ("num_retracted_requests_total", "", (1, 2)),
            ("num_requests_total", "1", (4, 4)),
            ("num_requests_total", "2", (1, 1)),
        ]
        for dp, tp, pp in [(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 2, 0), (1, 3, 0)]
    ]
    page = prometheus.parse("\n".join([*lines, "sglang:fwd_occupancy NaN"]))
    assert page.gauges == {"num_running_reqs": 8, "token_usage": pytest.approx(0.4)}
    assert page.counters == {"num_retracted_requests": 3, "num_requests": 10}


@pytest.mark.parametrize("program", ["vllm", "sglang"])
@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_a_fresh_server_is_known_to_speculate_or_not(program, draft_tokens):
    with BatchingServer(Settings(draft_tokens=draft_tokens), program=program) as server:
        handle = attach(server)
    assert (handle.speculates, handle.may_have_gauges) == (bool(draft_tokens), True)


@pytest.mark.parametrize(
    ("drafts", "slot", "speculates"), [(0, False, False), (0, True, True), (5, None, True), (0, None, False)]
)
def test_llamacpp_lists_drafts_at_zero_so_its_slots_decide(drafts, slot, speculates):
    async def slots(request):
        if request.path != "/slots" or slot is None:
            raise web.HTTPNotImplemented
        return web.json_response([{"id": 0, "speculative": slot}])

    page = f"llamacpp:spec_decode_num_drafts_total {drafts}\n"
    with ScriptedServer(card={"owned_by": "llamacpp"}, metrics=lambda _: page, elsewhere=slots) as server:
        assert attach(server).speculates == speculates


def test_counters_that_hang_cost_one_short_wait():
    async def hang(request):
        await asyncio.sleep(600 * (request.path == "/metrics"))
        raise web.HTTPNotFound

    with ScriptedServer(elsewhere=hang) as server:
        began_s = time.monotonic()
        handle = attach(server)
        assert time.monotonic() - began_s < 5
    assert not (handle.speculates or handle.may_have_gauges)


@pytest.mark.parametrize("program", ["vllm", "sglang"])
@pytest.mark.parametrize(("acceptance", "output_len"), [(1.0, 100), (1.0, 101), (0.7, 32)])
def test_the_accept_length_is_within_2_percent_of_the_truth(program, acceptance, output_len):
    drafting = Settings(draft_tokens=3, acceptance=acceptance)
    with BatchingServer(drafting, program=program, virtual_time=True) as server:
        measured = run(server, Ids(12, output_len=output_len), metrics={"server": Server()}, concurrency=12)
    truth = 4 if acceptance == 1 else server.scheduler.accept_length
    assert measured.metrics["server_accept_length"] == pytest.approx(truth, rel=0.02)
    assert {record.output_tokens for record in measured.records} == {output_len}


@pytest.mark.parametrize("program", ["vllm", "sglang"])
def test_the_accept_length_is_of_the_replicas_that_speculate(program):
    drafting = Settings(draft_tokens=4, acceptance=0.7, kv_tokens=256)
    with batching_fleet([drafting, Settings()], program=program) as servers:
        engine = RemoteEngine([server.url for server in servers])
        measured = run(
            None, Ids(16, output_len=60), engine=engine, metrics={"server": Server()}, concurrency=16
        )
    counters = servers[0].scheduler.counters
    yielded = counters["decoded_tokens" if program == "vllm" else "generation_tokens"]
    assert measured.metrics["server_accept_length"] == pytest.approx(yielded / counters["decodes"])
    assert measured.metrics["server_preemptions"] == servers[0].scheduler.counters["num_preemptions"] > 0
    assert measured.metrics["server_output_tokens"] == 16 * 60


@pytest.mark.parametrize(("draft_tokens", "output_len"), [(0, 8), (2, 1)])
def test_there_is_no_accept_length_without_a_draft(draft_tokens, output_len):
    with BatchingServer(Settings(draft_tokens=draft_tokens), virtual_time=True) as server:
        measured = run(server, Ids(2, output_len=output_len), metrics={"server": Server()})
    assert "server_accept_length" not in measured.metrics
    assert ("no accept length" in notes(measured)) == bool(draft_tokens)
