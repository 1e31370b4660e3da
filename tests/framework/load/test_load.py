import asyncio
import multiprocessing
import resource
import threading
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest
from scipy import stats

from inferlab import ConfigError, Handle, Record, RequestOptions
from inferlab.config.schema import build
from inferlab.contracts.options import LoadOptions
from inferlab.load.sender import Sender
from inferlab.measure.dry_run import check
from inferlab.measure.measurement import measure
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.plugins import ChatClient, CompletionsClient, PromptsDataset, RandomDataset, RemoteEngine
from inferlab.results.progress import _describe
from support.measuring import Ids, reasons, run
from support.scripted_server import ScriptedServer


def point(dataset, client=None, url="http://127.0.0.1:1", **fields):
    return Point(dataset, client or CompletionsClient(), RemoteEngine(url), {}, **fields)


@pytest.mark.parametrize("burstiness", [0.3, 1, 5])
def test_gaps_are_gamma_distributed(burstiness):
    load = LoadOptions(rate=20, burstiness=burstiness)
    gaps = np.diff(build_workload(point(Ids(4000), load=load), None).due_s)
    assert stats.kstest(gaps, stats.gamma(burstiness, scale=1 / 20 / burstiness).cdf).pvalue > 0.01


def test_arrivals_never_wait_for_answers():
    everyone = asyncio.Barrier(30)

    async def wait_for_everyone(request, body):
        await everyone.wait()

    with ScriptedServer(script=wait_for_everyone) as server:
        measured = run(server, Ids(30), rate=200)
    assert measured.metrics["completed"] == 30
    assert all(record.sent_s >= record.scheduled_s for record in measured.records)


def test_rows_out_of_order_are_sent_at_their_times():
    with ScriptedServer() as server:
        records = run(server, Ids(times_s=(10.4, 10.0, 10.2))).records
    assert [body["prompt"][0] for body in server.bodies] == [1, 2, 0]
    assert [record.scheduled_s for record in records] == pytest.approx([0, 0.2, 0.4])
    assert all(record.sent_s >= record.scheduled_s for record in records)


def test_a_duration_ends_a_timed_load_without_waiting_for_later_rows():
    with ScriptedServer() as server:
        assert len(run(server, Ids(times_s=(0, 0.01, 3600)), duration_s=1800).records) == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_concurrency_is_capped_and_every_request_is_sent_once(workers):
    with ScriptedServer(ttft_s=0.1) as server:
        measured = run(server, Ids(11), concurrency=3, workers=workers)
    assert server.most_in_flight == 3
    assert sorted(body["prompt"][0] for body in server.bodies) == list(range(11))
    assert [record.index for record in measured.records] == list(range(11))
    assert not multiprocessing.active_children()


class StallsAfterEachAnswer:
    @asynccontextmanager
    async def connect(self, handle, connections):
        async def send(request):
            await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(time.sleep, 0.2)
            now = time.perf_counter()
            return Record(now, now, prompt_tokens=8, output_tokens=3)

        yield send


def test_a_slot_that_the_client_left_empty_is_its_lag():
    with ScriptedServer() as server:
        measured = run(server, Ids(3), StallsAfterEachAnswer(), concurrency=1)
    assert all(record.sent_s - record.scheduled_s >= 0.2 for record in measured.records[1:])
    assert any("requests were sent" in reason.message for reason in measured.verdict.reasons)


def test_workers_share_one_schedule(tiny_model):
    with ScriptedServer() as server:
        dataset = RandomDataset(7, 20, 2, range_ratio=0.5)
        one, two = (run(server, dataset, tokenizer=tiny_model, rate=100, workers=n).records for n in (1, 2))
    assert [(r.scheduled_s, r.prompt_tokens) for r in one] == [(r.scheduled_s, r.prompt_tokens) for r in two]


def test_warm_ups_have_their_own_prompts_and_are_not_counted():
    with ScriptedServer() as server:
        measured = run(server, Ids(2, input_len=30), warmups=3)
    assert measured.metrics["completed"] == 2
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 5
    assert {len(body["prompt"]) for body in server.bodies} == {30}


def test_one_timeout_after_a_quiet_spell_does_not_end_the_load():
    async def hang_on_the_second(request, body):
        await asyncio.sleep(3600 if body["prompt"][0] == 1 else 0)

    with ScriptedServer(script=hang_on_the_second) as server:
        records = run(server, Ids(times_s=(0, 1.2, 1.8)), timeout_s=0.5).records
    assert [record.error is None for record in records] == [True, False, True]


def test_when_the_server_dies_the_load_ends_and_keeps_what_it_measured():
    async def die_at_the_fourth(request, body):
        if len(server.bodies) == 4:
            await server.die()

    with ScriptedServer(script=die_at_the_fourth) as server:
        measured = run(server, Ids(times_s=(0, 0, 0, 0, 0, 3600)), concurrency=1)
    assert measured.metrics["completed"] == 3
    assert reasons(measured) == {"errors"}
    assert "were not sent" in measured.verdict.reasons[0].message


@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupt_leaves_nothing_running(workers):
    def interrupt(done, total):
        if server.bodies:
            raise KeyboardInterrupt

    with ScriptedServer(ttft_s=3600) as server:
        threads = set(threading.enumerate())
        stuck = point(Ids(4), url=server.url, load=LoadOptions(warmups=0, workers=workers))
        with stuck.engine.start(stuck.launch(None)) as handle, pytest.raises(KeyboardInterrupt):
            measure(stuck, handle, interrupt)
        assert set(threading.enumerate()) <= threads
    assert not multiprocessing.active_children()


def test_a_caller_may_have_its_own_event_loop():
    async def notebook():
        with ScriptedServer() as server:
            return run(server)

    assert asyncio.run(notebook()).metrics["completed"] == 1


def test_a_prompt_must_fit_the_context_with_its_template_and_output(tiny_model, tmp_path):
    handle = Handle(tiny_model, context_len=100)
    (tmp_path / "long.txt").write_text("short\n" + " a" * 95)
    check(point(RandomDataset(2, 90, 10)), handle)
    check(point(RandomDataset(2, 500, 10), request=RequestOptions(truncate_prompt_tokens=90)), handle)
    check(point(RandomDataset(2, 500, 10), request=RequestOptions(truncate_prompt_tokens=-1)), handle)
    for too_long in (
        point(RandomDataset(2, 91, 10)),
        point(RandomDataset(2, 5, 10), request=RequestOptions(truncate_prompt_tokens=101)),
        point(RandomDataset(2, 90, 10), ChatClient()),
        point(PromptsDataset(str(tmp_path / "long.txt"), output_len=10)),
    ):
        with pytest.raises(ConfigError, match=r"the model's context of 100|line 2: .* 5 tokens too long"):
            check(too_long, handle)


def test_a_concurrency_past_the_hard_file_limit_is_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))
    with pytest.raises(ConfigError, match="open files"):
        check(point(Ids(500), load=LoadOptions(concurrency=500)))
    check(point(Ids(500), load=LoadOptions(concurrency=500, workers=4)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LoadOptions(rate=1, self_timed=True), "only one"),
        (lambda: build(RequestOptions, {"beam_width": 0}, "request."), "request.beam_width"),
        (lambda: RequestOptions(beam_width=2, n=2), "request.n"),
        (
            lambda: build(RequestOptions, {"truncate_prompt_tokens": 0}, "request."),
            "request.truncate_prompt_tokens",
        ),
        (lambda: check(point(Ids(), load=LoadOptions(self_timed=True))), "arrival times"),
        (lambda: check(point(Ids(), request=RequestOptions(truncation_strategy="turns"))), "client=chat"),
        (lambda: check(point(RandomDataset(), tokenizer="./no such folder")), "cannot be loaded"),
    ],
)
def test_wrong_options_are_refused_by_name(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_progress_counts_an_answer_when_it_arrives_and_not_when_it_is_read(monkeypatch):
    """A saturated client reads late. Here it reads nothing until progress has told of every answer."""
    all_told, told = threading.Event(), []

    async def lull(sender, patience_s):
        await asyncio.to_thread(all_told.wait, 60)

    def progress(tally, total):
        told.append(_describe(tally, total, 1.0, None)[1])
        if tally.answered == total:
            all_told.set()

    monkeypatch.setattr(Sender, "_lull", lull)
    with ScriptedServer() as server:
        slow = point(Ids(5), url=server.url, load=LoadOptions(warmups=0))
        with slow.engine.start(slow.launch(None)) as handle:
            measure(slow, handle, progress)
    assert "5/5, 0 failed, 0:00:00 left" in told
