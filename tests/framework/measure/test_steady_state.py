"""Closed loops and loads that size themselves, in virtual time, against a server that batches."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web

from inferlab.contracts.options import LoadOptions
from inferlab.load.plan import Plan
from inferlab.load.workers import _split
from inferlab.measure.point import Question
from inferlab.plugins import ChatClient, Cost, EmbeddingsClient, Goodput, RandomDataset
from support.batching import Settings
from support.batching_server import BatchingServer, Shortcut
from support.batching_truth import Lengths, closed_loop
from support.measuring import Ids, alarms, notes, run
from support.scripted_server import ScriptedServer

SHORT = Lengths(64, 16)
TINY = RandomDataset(input_len=4, output_len=2)


@pytest.fixture
def measured(tiny_model):
    def measured(dataset, settings=None, **options):
        with BatchingServer(settings, virtual_time=True) as server:
            result = run(server, dataset, Shortcut(server), tokenizer=tiny_model, **{"warmups": 1} | options)
        return result, server.scheduler.counters["request_success"]

    return measured


def random(lengths, **options):
    return RandomDataset(**vars(lengths), **options)


def test_64_users_give_what_a_load_that_has_long_been_running_gives(measured):
    lengths = Lengths(1024, 128, 0.5)
    truth = closed_loop(Settings(), 64, lengths, seeds=2, cycles=12)
    steady, _ = measured(random(lengths, num_prompts=384), concurrency=64)
    for name, tolerance in {"mean_ttft_ms": 0.15, "p99_ttft_ms": 0.4, "output_throughput": 0.04}.items():
        assert steady.metrics[name] == pytest.approx(truth[name], rel=tolerance)
    assert (steady.load.window, alarms(steady)) == ("steady", {})
    assert steady.metrics["completed"] == 384 > steady.metrics["window_requests"] == len(steady.in_window)
    assert steady.metrics["total_output_tokens"] == sum(record.output_len for record in steady.records)

    whole, _ = measured(random(lengths, num_prompts=384), concurrency=64, window="all")
    assert whole.load.window == "all"
    assert whole.metrics["p99_ttft_ms"] > 5 * truth["p99_ttft_ms"]
    assert whole.metrics["request_throughput"] == pytest.approx(384 / whole.metrics["duration"])


def test_users_with_fixed_lengths_get_a_longer_load_while_they_still_drift_apart(measured):
    settings, lengths = Settings(token_budget=256, prompt_token_s=5e-4), Lengths(128, 48)
    truth = closed_loop(settings, 24, lengths, seeds=4)["mean_ttft_ms"]
    short, _ = measured(random(lengths, num_prompts=192), settings, concurrency=24)
    assert "Raise dataset.num_prompts to see where it settles" in notes(short)
    found = [measured(random(lengths), settings, concurrency=24, seed=seed)[0] for seed in range(3)]
    assert found[0].size == 4 * 192
    assert np.median([each.metrics["mean_ttft_ms"] for each in found]) == pytest.approx(truth, rel=0.15)
    assert short.metrics["mean_ttft_ms"] > 1.15 * truth


@pytest.mark.parametrize(
    ("prompts", "warmups", "stream"), [(192, 65, True), (256, 65, False), (640, 1, True)]
)
def test_throughput_does_not_depend_on_the_loads_length(tiny_model, prompts, warmups, stream):
    lengths = Lengths(64, 4)
    truth = closed_loop(Settings(), 64, lengths, seeds=2, cycles=20)
    with BatchingServer(virtual_time=True) as server:
        dataset, request = random(lengths, num_prompts=prompts), {"stream": stream}
        found = run(server, dataset, tokenizer=tiny_model, request=request, concurrency=64, warmups=1)
    for name in ("output_throughput", "mean_e2el_ms"):
        assert found.metrics[name] == pytest.approx(truth[name], rel=0.04)
    assert alarms(found) == {}
    assert len(server.bodies) == prompts + warmups


@pytest.mark.parametrize("prompts", [80, 128, 191])
def test_with_under_three_requests_for_each_user_it_says_that_it_was_a_batch_job(measured, prompts):
    found, served = measured(random(SHORT, num_prompts=prompts), concurrency=64)
    assert found.load.window == "all"
    assert "Raise dataset.num_prompts to 512" in alarms(found)["too_short"]
    assert sum(record.sent_s < 0.001 for record in found.records) == 64
    assert served == prompts + 1


def test_a_small_load_that_asked_for_no_concurrency_gets_only_a_note(measured):
    found, _ = measured(replace(TINY, num_prompts=8))
    assert alarms(found) == {}
    assert "batch_job: 8 requests for 4 users" in notes(found)


def test_users_begin_at_independent_uniformly_random_points_of_a_cycle():
    from scipy import stats

    with ScriptedServer(1.0, virtual_time=True) as server:
        records = run(server, Ids(6 * 100, output_len=1), concurrency=100).records
    seconds_s = np.array([record.sent_s for record in records[100:200]]) - 1
    assert stats.kstest(seconds_s, "uniform").pvalue > 0.01
    assert stats.kstest(100 * np.diff(seconds_s), "expon").pvalue > 0.01


def test_a_trial_round_shares_prefixes_as_the_load_does_and_none_with_it(tiny_model):
    with ScriptedServer(0.1, virtual_time=True) as server:
        run(server, RandomDataset(12, 8, 2, prefix_len=32), tokenizer=tiny_model, warmups=1)
    starts = [tuple(body["prompt"][:16]) for body in server.bodies]
    assert [len(set(part)) for part in (starts[1:5], starts[5:], starts)] == [1, 1, 3]


@pytest.mark.parametrize(("users", "prompts"), [(1, 32), (4, 32), (16, 128), (64, 512), (128, 1024)])
def test_with_nothing_else_set_every_level_is_reached_and_held(measured, users, prompts):
    found, served = measured(TINY, concurrency=users)
    assert (found.size, served, found.load.window, alarms(found)) == (prompts, prompts + 1, "steady", {})
    for record in (each for each in found.records if each.index in found.in_window):
        moment_s = record.sent_s + 1e-4
        assert sum(other.sent_s <= moment_s < other.finished_s for other in found.records) == users


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"rate": 50}])
def test_a_synthetic_load_lasts_as_long_as_its_duration(measured, load):
    found, _ = measured(TINY, duration_s=5, **load)
    assert alarms(found) == {}
    assert 4.8 < max(record.sent_s for record in found.records) < 5


def test_a_rate_that_32_requests_never_reach_gets_more_of_them(measured):
    slow = Settings(step_s=0.5, prompt_token_s=0, decode_token_s=0)
    assert (
        "Raise dataset.num_prompts"
        in alarms(measured(replace(TINY, num_prompts=32), slow, rate=40)[0])["load_not_reached"]
    )
    found, _ = measured(TINY, slow, rate=40)
    assert (found.size, alarms(found)) == (128, {})


@pytest.mark.parametrize("users", [4, 64])
def test_a_synthetic_load_is_long_enough_for_the_percentile_that_is_asked_for(measured, users):
    found, _ = measured(TINY, concurrency=users, question=Question(percent=99))
    assert found.bounds["p99_ttft_ms"].high is not None
    assert measured(TINY, concurrency=4)[0].bounds["p99_ttft_ms"].high is None


def test_goodput_and_cost_by_the_hour_are_of_the_steady_state():
    metrics = {"goodput": Goodput(e2el_ms=1001), "cost": Cost(usd_per_hour=3.6)}
    with ScriptedServer(1.0, virtual_time=True) as server:
        found = run(server, Ids(64, output_len=1), metrics=metrics, concurrency=8).metrics
    assert [found[name] for name in ("request_goodput", "goodput_share")] == pytest.approx([8, 1])
    assert found["usd_per_1k_requests"] == pytest.approx(1 / 8)


@pytest.mark.parametrize("length", [{}, {"duration_s": 30}])
def test_users_who_think_between_turns_have_a_steady_state_too(tiny_model, length):
    """A session is three answers of 0.5 s and two pauses of 2 s."""
    with ScriptedServer(0.5, virtual_time=True) as server:
        dataset = RandomDataset(96, 4, 1, turns=3)
        found = run(
            server, dataset, tokenizer=tiny_model, concurrency=12, think_time_s=2, warmups=1, **length
        )
    assert found.load.window == "steady"
    assert found.metrics["request_throughput"] == pytest.approx(12 * 3 / 5.5, rel=0.04)
    assert found.metrics["mean_session_s"] == pytest.approx(5.5)


def test_a_duration_of_under_three_cycles_is_named():
    with ScriptedServer(1.0, virtual_time=True) as server:
        found = run(server, Ids(500), concurrency=8, duration_s=2.5, warmups=1)
    assert "Raise load.duration_s" in alarms(found)["too_short"]


def test_timed_arrivals_are_measured_whole_unless_asked(measured):
    dataset = replace(TINY, num_prompts=200)
    whole, steady = (measured(dataset, rate=20, window=window)[0] for window in ("auto", "steady"))
    assert (whole.load.window, len(whole.in_window), steady.load.window) == ("all", 200, "steady")
    assert 190 < len(steady.in_window) < 200


def test_workers_share_one_ramp():
    with ScriptedServer(0.2) as server:
        found = run(server, Ids(48, output_len=1), concurrency=4, workers=2)
    assert (found.load.window, server.most_in_flight, found.metrics["completed"]) == ("steady", 4, 48)
    assert min(record.sent_s for record in found.records if record.index in found.in_window) > 0.2


@pytest.mark.parametrize(("duration_s", "window"), [(10, "all"), (40, "steady")])
def test_users_are_spread_over_a_whole_session_or_the_load_is_too_short(tiny_model, duration_s, window):
    """Turn n takes n times 0.2 s, so a session of 8 takes 7.2 s."""

    async def by_turn(request, body):
        await asyncio.sleep(0.2 * (len(body["messages"]) + 1) / 2)

    with ScriptedServer(script=by_turn, virtual_time=True) as server:
        dataset, load = RandomDataset(80, 4, 1, turns=8), {"duration_s": duration_s, "warmups": 1}
        found = run(server, dataset, ChatClient(), tokenizer=tiny_model, concurrency=8, **load)
    assert (found.load.window, "too_short" in alarms(found)) == (window, window == "all")
    if window == "steady":
        assert found.metrics["mean_e2el_ms"] == pytest.approx(900, rel=0.04)


def test_a_client_that_batches_gets_enough_prompts_for_its_requests(tiny_model):
    async def embed(request, body):
        await asyncio.sleep(0.1)
        return web.json_response(
            {"data": [{"index": n, "embedding": [1.0]} for n in range(len(body["input"]))]}
        )

    with ScriptedServer(script=embed, virtual_time=True) as server:
        found = run(server, TINY, EmbeddingsClient(batch_size=4), tokenizer=tiny_model, concurrency=8)
    assert (found.metrics["completed"], found.load.window) == (64, "steady")
    assert found.metrics["item_throughput"] == pytest.approx(320)


def test_workers_get_like_shares_of_rows_that_alternate():
    plan = Plan(None, range(400), None, 8, LoadOptions(workers=2))
    shares = [share.sessions for share in _split(plan)]
    assert sorted([*shares[0], *shares[1]]) == list(range(400))
    assert 80 < sum(place % 2 for place in shares[0]) < 120
