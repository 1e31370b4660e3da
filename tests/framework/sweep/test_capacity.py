"""The capacity search, in virtual time, against servers whose truth is known."""

import asyncio
import random
import re
from dataclasses import replace

import pytest
from aiohttp import web

from inferlab import ConfigError
from inferlab.measure.point import Question
from inferlab.plugins import RandomDataset
from support.batching import Settings
from support.batching_server import BatchingServer, Shortcut
from support.batching_truth import Lengths, capacity
from support.measuring import Ids, Overworked, Words, run
from support.scripted_server import ScriptedServer
from support.searching import search

pytestmark = pytest.mark.slow
FREE = Settings(step_s=0.002, prompt_token_s=0, decode_token_s=0)  # any number of requests take no longer
ONE_TOKEN = RandomDataset(input_len=4, output_len=1)


def ceiling(rate):
    return replace(FREE, max_running=1, step_s=1 / rate)


@pytest.fixture
def searched(tiny_model):
    def searched(settings, limits, dataset=ONE_TOKEN, *, delay_s=lambda request: 0, load=None, **capacity):
        with BatchingServer(settings, virtual_time=True) as server:
            client, keys = Shortcut(server, delay_s), {"limits": limits, **capacity}
            return search(server, dataset, client, keys, tokenizer=tiny_model, **load or {})

    return searched


def test_the_capacity_of_a_batching_server_is_near_the_truth(searched):
    settings, lengths = Settings(max_running=8, step_s=0.002), Lengths(64, 8, 0.5)
    limits = {"p90_ttft_ms": 100}
    truth = capacity(settings, lengths, limits, requests=20_000, low=100, high=200)
    found = searched(settings, limits, RandomDataset(**vars(lengths)), min_rate=64)
    assert 100 < truth < 200
    assert 0.85 * truth <= found.capacity <= 1.05 * truth
    assert truth < float(re.search(r"Failed at ([\d.]+) requests/s", found.sentence)[1])


def test_a_ceiling_is_never_overstated_however_loose_the_limit(searched):
    found = searched(ceiling(35), {"p90_ttft_ms": 60_000}, min_rate=29.34, max_rate=45.25)
    assert 32 <= found.capacity <= 35
    best = max(rate for rate, trial in found.trials.items() if trial.decision.outcome == "sustained")
    assert found.capacity <= found.trials[best].metrics["request_throughput"]
    assert "Failed at 36.44 requests/s: the queue grew" in found.sentence


def test_no_rate_meets_a_limit_that_rare_slow_answers_miss_at_any_rate(searched):
    chance = random.Random(0)
    found = searched(
        FREE,
        {"p99_ttft_ms": 100},
        delay_s=lambda _: 0.5 * (chance.random() < 0.02),
        min_rate=1,
        max_rate=4096,
    )
    assert found.sentence.startswith("Capacity: no rate meets the limit")
    assert len(found.trials) <= 3


def test_the_search_goes_on_down_while_misses_are_due_to_the_load(searched):
    # Every request misses at the first rates, and most still do at the next.
    found = searched(
        ceiling(200), {"p90_ttft_ms": 6}, load={"duration_s": 60}, min_rate=8, max_rate=100_000, tolerance=0.5
    )
    assert (
        14 < float(re.search(r"(\S+) requests/s sustained", found.sentence)[1]) < 26
    )  # a tenth of the requests wait over 1 ms at about 24 a second


def test_trials_that_are_plainly_over_or_under_end_early(searched):
    under = searched(FREE, {"p90_ttft_ms": 1000}, min_rate=4, max_rate=64)
    assert re.fullmatch(
        r"Capacity: at least \S+ requests/s sustained. Raise capacity.max_rate.", under.sentence
    )
    assert under.took_s < 20 * len(under.trials)
    over = searched(ceiling(2), {"p90_ttft_ms": 1000}, min_rate=32, max_rate=64)
    assert max(trial.size for trial in over.trials.values()) <= 32
    assert re.match(r"Capacity: no rate that was tried meets .* Lower capacity.min_rate", over.sentence)


@pytest.mark.parametrize(
    ("dataset", "load", "key"),
    [
        (replace(ONE_TOKEN, num_prompts=50), {}, "dataset.num_prompts"),
        (ONE_TOKEN, {"duration_s": 1}, "load.duration_s"),
    ],
)
def test_undecided_does_not_pass_and_names_the_key_to_raise(searched, dataset, load, key):
    found = searched(FREE, {"p99_ttft_ms": 100}, dataset, load=load, min_rate=32, max_rate=128)
    assert re.match(rf"Capacity: unknown. .* too few to bound p99\S*: raise {key}", found.sentence)


def test_a_duration_too_short_for_low_rates_sends_the_search_up(searched):
    found = searched(FREE, {"p99_ttft_ms": 100}, load={"duration_s": 2})
    assert found.sentence.startswith("Capacity: at least 2")
    assert found.trials[8].decision.outcome == "starved"


def test_users_are_searched_in_their_steady_state(searched):
    """Each takes a turn of 10 ms, so 10 users wait 100 ms and 11 wait 110."""
    found = searched(
        ceiling(100), {"p90_e2el_ms": 105}, over="concurrency", max_concurrency=64, tolerance=0.01
    )
    assert found.sentence.startswith(
        "Capacity: 10 users sustained (100 requests/s served). Failed at 11 users"
    )


def test_a_rate_of_sessions_is_named_so(searched):
    dataset = replace(ONE_TOKEN, turns=2)
    found = searched(ceiling(100), {"p90_ttft_ms": 200}, dataset, min_rate=20, max_rate=180, tolerance=1)
    assert re.match(
        r"Capacity: 34.64 sessions/s sustained \(\S+ requests/s served\). Failed at 60 ", found.sentence
    )


def test_a_rate_with_failed_requests_is_too_high():
    async def refuse_when_busy(request, body):
        return web.Response(status=429) if server.in_flight > 3 else None

    with ScriptedServer(0.1, script=refuse_when_busy, virtual_time=True) as server:
        found = search(
            server, Ids(500), None, {"limits": {"mean_e2el_ms": 500}, "min_rate": 64, "tolerance": 1}
        )
    assert re.search(r"Failed at 128 requests/s: \d of 8 requests failed", found.sentence)


def test_a_verdict_that_no_load_would_change_ends_the_search():
    with ScriptedServer(0.01, virtual_time=True) as server:
        keys = {"limits": {"mean_e2el_ms": 500}}
        found = search(server, Ids(500), None, keys, request={"beam_width": 2, "beams_returned": 1})
    assert found.sentence == "Capacity: unknown. At 8 requests/s, the point is invalid (ignored_setting)."


def test_a_later_look_sends_new_prompts_to_a_cache_that_cannot_be_emptied():
    with ScriptedServer(0.01, can_reset=False, virtual_time=True) as server:
        trial = run(server, Words(900), rate=50, question=Question(None, {"mean_e2el_ms": 500}))
    assert trial.decision.outcome == "sustained"
    assert len(server.bodies) == len({body["prompt"] for body in server.bodies}) > len(trial.records)


def test_a_limit_on_no_metric_is_an_error(searched):
    with pytest.raises(ConfigError, match="Did you mean mean_e2el_ms"):
        searched(FREE, {"mean_e2e_ms": 500})


def test_a_client_that_falls_behind_is_given_more_workers(monkeypatch):
    monkeypatch.setattr("inferlab.measure.measurement.usable_cores", lambda: {0, 1})
    with ScriptedServer() as server:
        trial = run(server, Ids(500), Overworked(), rate=1000, question=Question(None, {"mean_e2el_ms": 500}))
    assert (trial.load.workers, trial.decision.outcome) == (2, "client")


def test_where_the_client_is_the_limit_the_answer_is_at_least(monkeypatch, searched):
    monkeypatch.setattr("inferlab.measure.measurement._more_workers", lambda *_: None)  # they need real time
    send, free_s = Shortcut._send, 0.0

    async def send_500_a_second(client, request):
        nonlocal free_s
        free_s = max(free_s + 0.002, client.server.clock.now())
        await asyncio.sleep(free_s - client.server.clock.now())
        return await send(client, request)

    monkeypatch.setattr(Shortcut, "_send", send_500_a_second)
    found = searched(FREE, {"p90_ttft_ms": 100}, min_rate=10, max_rate=4000, tolerance=4)
    assert re.fullmatch(
        r"Capacity: at least \S+ requests/s sustained. Not tested at 894.4 requests/s: the client .*",
        found.sentence,
    )


def test_a_file_too_short_for_the_percentile_ends_the_search_at_once(searched):
    found = searched(FREE, {"p99_ttft_ms": 100}, replace(ONE_TOKEN, num_prompts=200))
    assert found.sentence.startswith("Capacity: unknown. At 8 requests/s, 200 requests are too few")
    assert len(found.trials) == 1


def test_a_range_is_called_too_short_only_if_its_end_was_sustained(searched):
    limits, keys = {"p90_ttft_ms": 1000}, {"min_rate": 10, "tolerance": 1}
    assert "sustained. Failed at 45 requests/s" in searched(ceiling(35), limits, max_rate=45, **keys).sentence
    short = searched(ceiling(35), limits, max_rate=20, **keys)
    assert max(short.trials) == 20
    assert short.sentence.endswith("Raise capacity.max_rate.")


def test_the_search_looks_above_a_load_that_had_too_few_requests_to_show_a_level_queue(searched):
    chance, load = random.Random(0), {"duration_s": 30}
    found = searched(
        FREE,
        {"p90_e2el_ms": 20_000},
        delay_s=lambda _: chance.uniform(1, 3),
        load=load,
        max_rate=32,
        tolerance=0.3,
    )
    assert found.trials[2.828].decision.outcome == "near"
    assert found.sentence == "Capacity: at least 32 requests/s sustained. Raise capacity.max_rate."


def test_a_bunch_of_arrivals_in_a_short_load_is_no_growing_queue(searched):
    found = searched(ceiling(35), {"p90_ttft_ms": 1000}, replace(ONE_TOKEN, num_prompts=40))
    assert all(rate > 35 for rate, trial in found.trials.items() if trial.decision.outcome == "failed")


@pytest.mark.parametrize(
    ("limits", "answer"),
    [({}, "unknown. Undecided at .* set load.max_error_share"), ({"error_share": 0.05}, "at least")],
)
def test_an_error_that_comes_at_any_load_is_not_the_servers_ceiling(limits, answer):
    async def fail_now_and_then(request, body):
        return web.Response(status=503) if body["prompt"][0] == 200 else None

    with ScriptedServer(0.01, script=fail_now_and_then, virtual_time=True) as server:
        keys = {"limits": {"mean_e2el_ms": 500, **limits}, "min_rate": 30, "max_rate": 32}
        assert re.match(f"Capacity: {answer}", search(server, Ids(400), None, keys).sentence)


def test_each_trial_takes_rows_that_the_cache_does_not_hold():
    with ScriptedServer(0.01, can_reset=False, virtual_time=True) as server:
        keys = {"limits": {"mean_e2el_ms": 500}, "min_rate": 4, "max_rate": 16, "tolerance": 0.5}
        found = search(server, Words(900), None, keys, sent_before=set())
    assert list(found.trials) == [8, 11.31, 16]
    assert found.sentence.endswith("Raise capacity.max_rate.")


def test_no_load_can_bound_the_slowest_answer(searched):
    with pytest.raises(ConfigError, match=r"Limit a percentile such as p99\.9"):
        searched(FREE, {"p100_ttft_ms": 100})
