"""Whole plans, in virtual time, with a profile that is written from the test server's settings."""

import json
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web

from inferlab import ConfigError, cli
from inferlab.results.folder import read_point
from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import Limits, Profile, profile_text
from inferlab.sweep.plan.fleets import Fleets
from support.batching import Settings
from support.batching_server import BatchingServer, batching_fleet
from support.planning import plan, worst_of_fleet
from support.scripted_server import ScriptedServer

SERVER = Settings(max_running=4, step_s=0.01, prompt_token_s=2e-4, decode_token_s=1e-3, caches_answers=True)
PROFILE = Profile(
    identity={"model": "scripted"},
    costs=Costs([Terms(fixed_ms=10, prompt_token_ms=0.2, decoded_token_ms=1)]),
    limits=Limits(max_num_seqs=4, max_num_batched_tokens=2048),
    step_error=0.02,
    errors={"mean_e2el_ms": 0.02, "p90_ttft_ms": 0.03},
)
# A request takes 20 ms of prefill and 4 steps, or 33 ms of a replica whose batches are full.
RATE = ["load.rate=40", "dataset.input_len=100", "dataset.output_len=4", "load.duration_s=3"]
LIMIT = "plan.limits.p90_ttft_ms=100"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    def planned(*overrides, server=None, profile=PROFILE, with_headroom=False):
        if not with_headroom:  # it takes half of a plan's simulations
            monkeypatch.setattr(Fleets, "headroom", lambda fleets, replicas: 0.0)
        (tmp_path / "profile.yaml").write_text(profile_text(profile))
        url = [f"engine.url={server.url}"] if server else []
        return plan(tmp_path / "out", f"plan.profile={tmp_path / 'profile.yaml'}", *url, *overrides)

    return planned


@pytest.fixture
def bursty(tmp_path):
    """Ten quiet seconds, but for one that has a third of the requests."""
    draw = np.random.default_rng(0)
    times_ms = np.sort(np.concatenate([draw.uniform(0, 10_000, 100), draw.uniform(6000, 7000, 50)]))
    rows = (
        {"timestamp": round(ms), "input_length": int(draw.integers(50, 150)), "output_length": 4}
        for ms in times_ms
    )
    (tmp_path / "trace.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return ["dataset=timed_trace", f"dataset.path={tmp_path / 'trace.jsonl'}"]


def test_the_answer_is_the_fewest_that_a_real_fleet_needs_in_its_worst_window(planned, bursty):
    keys = *bursty, LIMIT, "plan.window_s=1", "plan.usd_per_hour=2.5", "plan.spare=1"
    with BatchingServer(SERVER, virtual_time=True) as server:
        answer, sentences = planned(*keys, server=server)
        sent = len(server.bodies)
        assert planned(*keys, server=server) == (answer, sentences)
        assert len(server.bodies) == sent > 10, "the same folder resumes, and sends nothing again"

    def real(replicas, window_s):
        return worst_of_fleet(SERVER, replicas, bursty, ["p90_ttft_ms"], window_s)["p90_ttft_ms"]

    needed = answer.needed
    assert needed >= 2
    assert real(needed, window_s=1) <= 100 < real(needed - 1, window_s=1)
    assert answer.monthly_usd == 730 * 2.5 * (needed + 1)
    assert sentences.startswith(
        f"You need {needed + 1} replicas ({needed} and 1 spare), at {answer.monthly_usd:,.0f} USD"
    )
    figures = answer.confirmations[0].figures["p90_ttft_ms"]
    assert answer.status == "confirmed"
    assert figures.measured == pytest.approx(figures.predicted, rel=0.05)


def test_a_slower_server_is_fitted_again_and_needs_more(planned, tmp_path):
    alone, _ = planned(*RATE, LIMIT)
    with BatchingServer(replace(SERVER, prompt_token_s=4e-4), virtual_time=True) as server:
        answer, sentences = planned(*RATE, LIMIT, server=server)
    first, second = (each.figures["mean_e2el_ms"] for each in answer.confirmations)
    assert first.measured > 1.3 * first.predicted
    assert second.measured == pytest.approx(second.predicted, rel=0.1)
    assert answer.needed > alone.needed
    assert (alone.status, "fitted again" in sentences) == ("unconfirmed", True)
    assert (tmp_path / "profile.yaml").read_text() == profile_text(PROFILE)


def test_a_server_that_refuses_the_replay_gets_no_number(planned):
    async def refuse(request, body):
        return web.json_response({"error": {"message": "slow down"}}, status=429)

    with ScriptedServer(script=refuse, virtual_time=True) as server:
        answer, sentences = planned(*RATE, LIMIT, server=server)
    assert (answer.status, answer.replicas) == ("disagreed", None)
    assert "cannot be predicted" in sentences


def test_later_turns_are_replayed_whole_and_find_their_history_cached(planned, tmp_path):
    users = "load.concurrency=8 load.think_time_s=0.5 load.duration_s=7 load.routing=sticky dataset.turns=4"
    keys = (
        *users.split(),
        "dataset.input_len=200",
        "dataset.output_len=3",
        "plan.window_s=1",
    )
    with BatchingServer(SERVER, virtual_time=True, can_reset=False) as server:
        answer, _ = planned(*keys, "plan.limits.p90_ttft_ms=400", server=server)
    measured = read_point(tmp_path / "out" / answer.confirmations[0].measured, {})
    later = [row for row in measured.requests(0) if row["in_window"] and row["prompt_tokens"] > 400]
    assert len(later) > 3
    assert all(190 <= row["prompt_tokens"] - row["cached_tokens"] <= 260 for row in later)
    assert any(row["id"] == "warming" for row in measured.requests(0))
    assert answer.status == "confirmed"


def test_a_queue_that_grows_counts_although_the_limit_does_not_see_it(planned):
    answer, sentences = planned(*RATE, "load.rate=50", "plan.limits.p90_tpot_ms=1000", with_headroom=True)
    assert answer.needed == 2  # 50 requests/s of 33 ms each
    assert "With 1, the queue keeps growing" in sentences
    assert 0.1 < answer.headroom < 0.5


def test_a_limit_that_requests_miss_alone_is_met_by_no_fleet(planned):
    answer, sentences = planned(*RATE, "plan.limits.p90_ttft_ms=25")
    assert (answer.status, answer.replicas) == ("unreachable", None)
    assert "No number of replicas can meet the limits" in sentences
    assert "p90_ttft_ms of 30.0" in sentences  # a step of 10 ms, and 100 tokens of 0.2 ms


def test_an_unpredictable_server_ends_with_its_error_and_a_failing_status(tmp_path, capsys):
    (tmp_path / "profile.yaml").write_text(profile_text(replace(PROFILE, unpredictable="it was off by 60%")))
    keys = f"plan.profile={tmp_path}", f"output_dir={tmp_path / 'out'}", "tracking.uri=null"
    assert cli.run(["+experiment=plan", *RATE, LIMIT, *keys]) == 1
    assert (
        "cannot be predicted, so there is no number of replicas: it was off by 60%" in capsys.readouterr().out
    )
    assert json.loads((tmp_path / "out" / "sweep.json").read_text())["plans"][0]["replicas"] is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (RATE, "a plan needs a limit"),
        ([LIMIT], "a plan needs the traffic"),
        ([*RATE, LIMIT, "load.concurrency=8"], "would hold the queue in the client"),
        ([*RATE, "capacity.limits.p90_tft_ms=1"], "plan.limits.p90_tft_ms.*Did you mean p90_ttft_ms"),
        ([*RATE, "plan.limits.output_throughput=1"], "more of this one is better"),
        ([*RATE, LIMIT], "the profile is of the model 'scripted', and the server has 'other'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(planned, keys, message):
    with ScriptedServer(model="other") as server, pytest.raises(ConfigError, match=message):
        planned(*keys, server=server)
    assert not server.bodies


def test_a_fleet_is_not_taken_for_one_replica(planned):
    with batching_fleet([SERVER] * 2) as servers, pytest.raises(ConfigError, match="Name a single server"):
        planned(*RATE, LIMIT, f"engine.url={json.dumps([server.url for server in servers])}")
