"""The server over time: what is sampled during a load, and the sentence on a slow point."""

import asyncio
import re
import time
from dataclasses import replace

import pytest
from aiohttp import web

from inferlab import Clock, Handle, Launch
from inferlab.measure.metering import automatic_metrics
from inferlab.plugins import Gauges, RemoteEngine, inferlab_metrics
from inferlab.plugins.metrics import scraping
from support.batching import Settings
from support.measuring import Ids, alarms, notes, run
from support.scripted_server import ScriptedServer
from support.slow_servers import Varied, causes, sampled, sentences
from support.sweeps import wait_until

WELL = Settings(step_s=0.02)
NARROW = replace(WELL, max_running=4)
GAUGES = "vllm:num_requests_running {}\nvllm:num_requests_waiting {}\nvllm:kv_cache_usage_perc {}\n"


def values(measurement, title, replica=None):
    return next(each.values for each in measurement.series if (each.title, each.replica) == (title, replica))


def scripted(count=10, gauges=None, **options):
    """One user's requests of half a second each."""
    with ScriptedServer(0.5, virtual_time=True, **options) as server:
        return run(server, Ids(count, output_len=1), metrics={"gauges": gauges or Gauges()}, concurrency=1)


@pytest.mark.parametrize(
    ("cause", "servers", "lengths", "program"),
    [
        ("queue", [NARROW], (100, 20), "sglang"),
        ("queue", [NARROW] * 2, (100, 20), "vllm"),
        ("cache", [Settings(kv_tokens=2560, step_s=0.04)], (600, 8), "vllm"),
        ("preemption", [replace(WELL, kv_tokens=256)], (16, 50), "sglang"),
        ("replica", [WELL, replace(WELL, max_running=1), WELL], (100, 10), "vllm"),
        ("replica", [WELL, replace(WELL, step_s=0.08), WELL], (100, 10), "sglang"),
    ],
)
def test_a_slow_server_gets_one_sentence_with_its_one_cause(cause, servers, lengths, program):
    measured = sampled(servers, Varied(64, *lengths), program, concurrency=16, window="all")
    assert causes(measured) == [cause]
    assert sentences(measured)[0].startswith("replica 1 ") == (cause == "replica")
    assert sentences(measured)[0].startswith("on every replica") == (servers == [NARROW] * 2)
    assert measured.verdict.valid


def test_the_sentence_has_the_servers_own_figures():
    measured = sampled([NARROW], Varied(96, 16, 25), concurrency=16)
    figures = re.search(r"([\d.]+) waited while ([\d.]+) ran, so waiting took (\d+)%", sentences(measured)[0])
    assert list(map(float, figures.groups())) == pytest.approx([16 - 4, 4, 100 * 12 / 16], rel=0.06)
    assert max(values(measured, "running requests")) == 4


def test_an_opening_burst_is_drawn_and_gets_no_sentence():
    measured = sampled([Settings()], Varied(48, 1500, 100, spread=0), concurrency=48)
    assert sum(waiting >= 10 for waiting in values(measured, "waiting requests")) > 10
    assert not sentences(measured)


def test_a_passing_preemption_is_drawn_and_gets_no_sentence():
    measured = sampled([replace(WELL, kv_tokens=1104)], Varied(64, 100, 40), concurrency=8, window="all")
    assert values(measured, "preemptions so far")[-1] > 0
    assert not sentences(measured)


def test_a_full_cache_that_holds_nobody_back_gets_no_sentence():
    measured = scripted(metrics=lambda server: GAUGES.format(server.in_flight, 0, 1.0))
    assert set(values(measured, "KV cache use")) == {1.0}
    assert not sentences(measured)


def test_a_lone_request_that_late_gauges_show_as_waiting_is_no_queue():
    assert not sentences(scripted(metrics=lambda server: GAUGES.format(0, server.in_flight, 0)))


def test_each_replica_has_its_series_on_the_records_time_axis():
    measured = sampled([WELL] * 2, Ids(times_s=(1, 3), output_len=50))
    for record in measured.records:
        series = next(each for each in measured.series if each.replica == record.replica)
        last_step_s = record.choices[0].chunk_times_s[-2]  # the scheduler lets go of it as that begins
        assert series.values == [record.sent_s < time_s < last_step_s for time_s in series.times_s]
        assert sum(series.values) > 5
    assert {record.replica for record in measured.records} == {0, 1}


def test_sampling_changes_no_time_and_repeats_itself():
    sampling = {"metrics": lambda server: GAUGES.format(server.in_flight, 0, 0)}
    first, second, without = (
        scripted(**sampling),
        scripted(**sampling),
        scripted(gauges=Gauges(None), **sampling),
    )
    assert first.series == second.series != without.series == []
    assert first.metrics == pytest.approx(without.metrics, abs=1e-3)


def test_a_long_load_keeps_few_readings_spread_over_all_of_it(monkeypatch):
    monkeypatch.setattr(scraping, "MOST_READINGS", 20)
    asked = []
    times_s = scripted(40, metrics=lambda server: asked.append(1) or GAUGES.format(1, 0, 0)).series[0].times_s
    assert 10 <= len(times_s) <= 20
    assert {int(time_s // 5) for time_s in times_s} == {0, 1, 2, 3}
    assert len(asked) < 80  # of 200, at the first pace


def test_readings_that_fail_or_hang_leave_gaps():
    answers = iter(["good", "good", "error", "hang", "junk", "good"])

    async def flaky(request):
        if request.path != "/metrics":
            raise web.HTTPNotFound
        answer = next(answers, "hang")
        await asyncio.sleep(600 * (answer == "hang"))
        text = "vllm:num_requests_running{ oops" if answer == "junk" else GAUGES.format(1, 0, 0)
        return web.Response(text=text, status=500 if answer == "error" else 200)

    measured = scripted(16, elsewhere=flaky)
    before, after = measured.series[0].times_s
    assert before < 1 < scraping.TIMEOUT_S < after
    assert "unanswered" in notes(measured)
    assert not alarms(measured)


@pytest.mark.parametrize("page", [None, "vllm:prompt_tokens_total 1"])
def test_a_server_without_gauges_is_asked_once_and_never_sampled(page):
    asked = []

    async def answer(request):
        asked.append(request.path)
        return web.Response(text=page, status=200 if page else 404)

    measured = scripted(elsewhere=answer)
    assert (asked.count("/metrics"), measured.series) == (1, [])
    assert "nothing was sampled" in notes(measured)


def test_it_joins_unasked_only_where_there_are_gauges():
    gauges = automatic_metrics(inferlab_metrics())["gauges"]
    for page in (None, lambda server: "llamacpp:requests_deferred 0\n"):
        with (
            ScriptedServer(metrics=page) as server,
            RemoteEngine(server.url).start(Launch("", None)) as handle,
        ):
            assert gauges.suits_engine(handle) == bool(page)


def test_an_engine_in_this_process_is_sampled_by_the_real_clock():
    pages = iter([None])  # the first reading raises
    handle = Handle("model", read_counters=lambda: next(pages, GAUGES).format(2, 3, 0.5))
    with Gauges().watch(handle) as (scraper,):
        wait_until(lambda: scraper.readings)
    assert scraper.readings[0] == scraping.Reading(
        pytest.approx(time.perf_counter(), abs=60), 2, 3, 0.5, None, None
    )


def test_a_clock_that_runs_nothing_beside_the_load_is_left_alone():
    def busy(work):
        raise RuntimeError("This event loop is already running")

    with Gauges().watch(Handle("model", read_counters=str, clock=Clock(run=busy))) as (scraper,):
        pass
    assert not scraper.readings
