"""Loads on the simulated engine. A step takes 10 ms, 0.1 ms for each prompt token and 1 ms for each row."""

import asyncio
import math
import threading
from dataclasses import dataclass, replace

import pytest

from inferlab import Chat, ConfigError, Request, Session
from inferlab.measure.measurement import measure
from inferlab.measure.point import Point
from inferlab.plugins import (
    ChatClient,
    CompletionsClient,
    Direct,
    Efficiency,
    EmbeddingsClient,
    Gauges,
    Latency,
    MessagesClient,
    Quality,
    RandomDataset,
    Replicas,
    Resources,
    ResponsesClient,
    Server,
    SglangClient,
    SimulatedEngine,
)
from inferlab.plugins.engines.simulated.virtual_time import VirtualTime
from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import PROFILE, Coverage, Limits, Profile, profile_text
from inferlab.sweep.subject import input_files
from support.measuring import Ids, notes, run

SERVER = Profile(
    identity={"model": "profiled", "server": "vllm", "context_len": "4096"},
    costs=Costs([Terms(fixed_ms=10, prompt_token_ms=0.1, decoded_token_ms=1)], request_ms=5),
)
TO_THE_END = {"ignore_eos": True}


@dataclass(frozen=True)
class Given:
    sessions: list

    def requests(self, context):
        return self.sessions


@pytest.fixture
def engine(tmp_path):
    def engine(profile=None, **options):
        (tmp_path / PROFILE).write_text(profile_text(replace(SERVER, **profile or {})))
        return SimulatedEngine(str(tmp_path), **options)

    return engine


def predict(engine, dataset, client=None, request=TO_THE_END, **options):
    return run(None, dataset, client, engine=engine, request=request, **options)


def warnings(measurement):
    return " | ".join(note.message for note in measurement.verdict.notes if note.code == "outside_profile")


@pytest.mark.parametrize(
    "client",
    [CompletionsClient(), ChatClient(), MessagesClient(), ResponsesClient(), SglangClient(), Direct()],
    ids=lambda client: type(client).__name__,
)
def test_any_client_gets_the_times_of_the_profile(engine, client):
    found = predict(
        engine(), RandomDataset(num_prompts=2, input_len=100, output_len=5), client, concurrency=1
    )
    assert found.verdict.valid and not warnings(found) and found.prediction is not None
    assert found.metrics["mean_ttft_ms"] == pytest.approx(5 + 20, abs=0.01)
    assert found.metrics["mean_tpot_ms"] == pytest.approx(11)


def test_a_year_of_sparse_traffic_takes_no_time_and_any_number_of_workers(engine):
    found = predict(engine(), Ids(input_len=100, times_s=(0, 1e6, 3.2e7)), workers=4)
    assert [record.sent_s for record in found.records] == pytest.approx([0, 1e6, 3.2e7], abs=1e-6)
    assert found.metrics["p99_ttft_ms"] == pytest.approx(25, abs=0.01)


def test_a_load_owes_nothing_to_those_before_it(engine):
    dataset = RandomDataset(num_prompts=40, input_len=64, output_len=8, range_ratio=0.5)
    point = Point(
        dataset, CompletionsClient(), engine({"accept_length": 2.0}, replicas=2), {"all": Latency()}
    )
    with point.engine.start(point.launch(None)) as handle:
        sent_before = set()
        first, second = (measure(point, handle, sent_before=sent_before) for _ in range(2))
    assert first.metrics == second.metrics and first.fingerprints == second.fingerprints


def test_the_limits_can_be_changed(engine):
    limits, dataset = {"limits": Limits(max_num_seqs=1)}, Ids(2, input_len=100, output_len=1)
    assert predict(engine(limits), dataset).metrics["mean_ttft_ms"] == pytest.approx(35, abs=0.01)
    chunked = engine(limits, max_num_seqs=2, max_num_batched_tokens=50)
    assert predict(chunked, dataset).metrics["mean_ttft_ms"] == pytest.approx(50, abs=0.01)


@pytest.mark.parametrize("tokens_per_word", [1.0, 2.5])
@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()], ids=["ids", "chat"])
def test_a_later_turn_finds_its_history_in_the_cache(engine, client, tokens_per_word):
    dataset = RandomDataset(num_prompts=1, turns=2, input_len=80, output_len=100)
    first, second = predict(engine({"tokens_per_word": tokens_per_word}), dataset, client).records
    assert first.prompt_tokens == 80 * tokens_per_word and first.output_tokens == 100
    assert second.prompt_tokens == pytest.approx(160 * tokens_per_word + 100, abs=2 * tokens_per_word)
    assert second.cached_tokens == (first.prompt_tokens + 99) // 16 * 16


@pytest.mark.model
@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()], ids=["ids", "chat"])
def test_the_profiles_tokenizer_counts_the_template_and_makes_the_answers(engine, client):
    named = engine({"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    first, second = predict(
        named, RandomDataset(num_prompts=1, turns=2, input_len=80, output_len=99), client
    ).records
    assert (first.prompt_tokens > 100) == isinstance(client, ChatClient)
    assert len(first.choices[0].token_ids) == 99
    assert second.cached_tokens == (first.prompt_tokens + 98) // 16 * 16


def test_prompts_share_a_prefix_only_from_their_first_token(engine):
    dataset = Given([Request([first, *range(100)], 1) for first in (1, 2, 1)])
    assert [r.cached_tokens for r in predict(engine(), dataset, concurrency=1).records] == [0, 0, 96]
    uncached = predict(engine(prefix_caching=False), dataset, concurrency=1)
    assert [record.cached_tokens for record in uncached.records] == [0, 0, 0]


def test_only_sticky_routing_keeps_a_conversation_on_its_cache(engine):
    def hits(routing):
        dataset = RandomDataset(num_prompts=3, turns=2, input_len=64, output_len=17)
        metrics = {"replicas": Replicas(), "server": Server()}
        found = predict(engine(replicas=2), dataset, metrics=metrics, routing=routing, concurrency=1).metrics
        assert found["server_requests"] == 6 and found["replica_0_requests"] in (3, 4)
        return found["server_cache_hits"]

    assert [hits(routing) for routing in ("round_robin", "least_busy", "sticky")] == [0, 0, 3 * 80]


def test_a_request_that_times_out_leaves_the_server(engine):
    dataset = Given([Request([1] * 100, 1000, 0.0), Request([2] * 100, 1, 0.9)])
    timed_out, waited = predict(engine(max_num_seqs=1), dataset, timeout_s=1).records
    assert "load.timeout_s" in timed_out.error
    assert waited.finished_s == pytest.approx(0.025 + 89 * 0.011 + 0.020, abs=1e-4)


def test_a_request_that_is_too_long_is_refused_or_fails(engine):
    with pytest.raises(ConfigError, match="do not fit the model's context of 64 tokens"):
        predict(engine(max_model_len=64), Ids(input_len=100))
    [record] = predict(engine(kv_cache_tokens=64), Ids(input_len=100)).records
    assert "longer than the KV cache of 64 tokens" in record.error
    [record] = predict(engine(max_model_len=64), Given([Request("the " * 100, 1)])).records
    assert "the context has 64" in record.error


@pytest.mark.parametrize(("keep", "tokens"), [(40, 40), (-1, 61)])
def test_a_truncated_prompt_costs_what_is_kept(engine, keep, tokens):
    found = predict(engine(max_model_len=64), Ids(input_len=100), request={"truncate_prompt_tokens": keep})
    assert found.verdict.valid
    assert found.metrics["mean_ttft_ms"] == pytest.approx(15 + tokens / 10, abs=0.01)


@pytest.mark.parametrize("options", [{"beam_width": 4}, {"n": 4}])
def test_beams_and_samples_are_rows_that_no_probe_has_measured(engine, options):
    found = predict(engine(), Ids(input_len=100), request=TO_THE_END | options)
    assert found.verdict.valid and "the probe measured no" in warnings(found)
    assert found.metrics["mean_e2el_ms"] == pytest.approx(25 + 2 * 14, abs=0.01)
    assert found.records[0].output_tokens == 12


def test_speculation_gives_chunks_of_several_tokens(engine):
    found = predict(engine({"accept_length": 4.0}), Ids(output_len=401), metrics={"server": Server()})
    assert found.metrics["mean_itl_ms"] == pytest.approx(11)
    assert found.metrics["mean_tpot_ms"] == pytest.approx(11 / 4)
    assert found.metrics["server_accept_length"] == pytest.approx(4)


def test_the_gauges_show_a_queue_and_explain_it(engine):
    found = predict(
        engine(max_num_seqs=2), Ids(80, output_len=20), metrics={"gauges": Gauges()}, concurrency=10
    )
    most = {series.title: max(series.values) for series in found.series}
    assert most["running requests"] == 2 and 8 <= most["waiting requests"] <= 10
    assert "slow: requests stood in the server's queue" in notes(found)


def test_metrics_of_answers_and_of_hardware_give_no_number_and_say_why(engine):
    metrics = {"quality": Quality(), "resources": Resources(), "efficiency": Efficiency()}
    found = predict(engine(), Given([Request("the", 3, reference="of")]), metrics=metrics)
    assert not any(found.metrics_by_plugin.get(name) for name in metrics) and not found.scores
    assert "no answers to judge" in notes(found) and notes(found).count("runs on no hardware") == 2


def test_an_error_joins_the_profiles_own_with_the_change_that_higher_costs_make(engine):
    doubtful = engine({"step_error": 0.03, "errors": {"mean_ttft_ms": 0.04, "p99_ttft_ms": 0.2}})
    found = predict(doubtful, Ids(3, input_len=100), concurrency=1)
    errors = found.prediction.errors
    # These are predicted as 0, so no share of them could say how much chance adds.
    assert found.metrics.keys() - errors.keys() == {"std_e2el_ms", "std_ttfo_ms", "std_ttft_ms"}
    assert errors["mean_ttft_ms"] == errors["median_ttfo_ms"] == pytest.approx(0.05, abs=1e-3)
    assert errors["p99_ttfo_ms"] == pytest.approx(math.hypot(0.2, 0.03), abs=1e-3)
    assert errors["total_input_tokens"] == 0


def test_the_error_is_far_larger_near_capacity(engine):
    def error(gap_s):  # a request takes 20 ms of the server
        doubtful = engine({"step_error": 0.05, "errors": {"mean_ttft_ms": 0.01}}, max_num_seqs=1)
        dataset = Ids(input_len=100, output_len=1, times_s=tuple(gap_s * n for n in range(100)))
        return predict(doubtful, dataset).prediction.errors["mean_ttft_ms"]

    assert error(0.04) == pytest.approx(math.hypot(0.05, 0.04), abs=1e-3)  # with the least error of a mean
    assert error(0.0201) > 1


def burst(*lengths):
    return Given([Request([first] * length, 1) for first, length in enumerate(lengths)])


def test_a_burst_is_served_in_the_order_in_which_it_was_sent(engine):
    records = predict(engine(max_num_seqs=1), burst(*[100] * 40)).records
    assert [1000 * each.finished_s for each in records] == pytest.approx(list(range(25, 825, 20)), abs=0.01)


def test_the_error_covers_another_order_of_a_burst_unless_the_server_keeps_the_order(engine):
    def found(keeps_order, *lengths):
        limits = Limits(max_num_seqs=1, keeps_order=keeps_order)
        doubtful = engine({"step_error": 0.02, "errors": {"mean_ttft_ms": 0.04}, "limits": limits})
        return predict(doubtful, burst(*lengths))

    long_first, long_last = found(False, 4000, 10), found(False, 10, 4000)
    ratio = long_last.metrics["mean_ttft_ms"] / long_first.metrics["mean_ttft_ms"]
    assert ratio == pytest.approx((16 + 426) / (415 + 426), abs=1e-3)
    assert long_first.prediction.errors["mean_ttft_ms"] == pytest.approx(1 - ratio, abs=0.02)
    assert found(True, 4000, 10).prediction.errors["mean_ttft_ms"] == pytest.approx(0.045, abs=1e-3)


def test_the_error_covers_a_server_that_begins_prompts_without_room_unless_it_is_known_not_to(engine):
    def found(reserves):
        limits = Limits(max_num_batched_tokens=500, kv_cache_tokens=2000, prefix_caching=False)
        limits = replace(limits, keeps_order=True, reserves=reserves)
        doubtful = engine({"step_error": 0.02, "errors": {"mean_e2el_ms": 0.04}, "limits": limits})
        crowded = predict(doubtful, Given([Request([1] * 1000, 100), Request([2] * 1200, 1)]))
        return crowded.metrics["mean_e2el_ms"], crowded.prediction.errors["mean_e2el_ms"]

    (careful_ms, small), (wasteful_ms, _), (unknown_ms, large) = map(found, ("prompt", "chunk", None))
    assert unknown_ms == careful_ms < wasteful_ms / 2
    assert small < 0.05 and unknown_ms * (1 + large) > wasteful_ms


def test_a_profile_with_no_measured_error_claims_none(engine):
    assert predict(engine(), Ids()).prediction.errors == {}


def test_a_load_far_past_the_probe_is_flagged_and_has_a_wider_error(engine):
    probed = {"covered": Coverage(sequence_tokens=100, sequences=2), "errors": {"mean_e2el_ms": 0.1}}
    near = predict(engine(probed), Ids(3, input_len=130))
    assert not warnings(near) and near.prediction.errors["mean_e2el_ms"] == 0.1
    far = predict(engine(probed), Ids(4, input_len=397))
    assert "400 tokens in a request (4.0 times the probe's 100) and 4 sequences in a step" in warnings(far)
    assert far.prediction.errors["mean_e2el_ms"] == 0.3


def test_a_long_memory_is_flagged_only_where_the_caches_size_is_unknown(engine):
    dataset = Given([Request([first] * 160, 1) for first in (1, 2, 3, 1)])
    probed = {"covered": Coverage(prefix_cache_tokens=100), "errors": {"mean_ttft_ms": 0.1}}
    unknown, known = (
        predict(engine(probed, kv_cache_tokens=size), dataset, metrics={"server": Server()}, concurrency=1)
        for size in (None, 1000)
    )
    assert "320 tokens cached between" in warnings(unknown) and not warnings(known)
    assert [each.prediction.errors.get("server_cache_hit_share") for each in (unknown, known)] == [None, 0.1]


def test_images_and_answers_that_would_end_by_themselves_are_flagged(engine):
    parts = [{"type": "text", "text": "the of"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    dataset = Given([Session([Request(Chat([{"role": "user", "content": parts}]), 7)])])
    found = predict(engine(), dataset, ChatClient(), request={})
    assert "no images" in warnings(found) and "its full length, 7 tokens" in warnings(found)
    assert found.records[0].prompt_tokens == 2


def test_what_cannot_be_predicted_is_refused(engine):
    with pytest.raises(ConfigError, match="cannot be predicted: it was 80% off"):
        predict(engine({"unpredictable": "it was 80% off"}), Ids())
    with pytest.raises(ConfigError, match="the model 'profiled', and this run has 'other'"):
        predict(engine(), Ids(), model="other")
    with pytest.raises(ConfigError, match="only requests that generate text"):
        predict(engine(), Ids(), EmbeddingsClient(), request={})
    with pytest.raises(ConfigError, match="cannot predict a search of a catalog"):
        predict(engine(), Ids(), request={"catalog": "shop"})
    with pytest.raises(ConfigError, match=r"needs engine\.profile"):
        SimulatedEngine()


def test_a_resumed_sweep_can_tell_it_from_the_server_and_from_another_profile(engine):
    point = Point(Ids(), CompletionsClient(), engine(), {})
    with point.engine.start(point.launch(None)) as handle:
        assert (handle.identity.server, handle.facts["profiled_server"]) == ("simulated", "vllm")
    before = input_files(point)
    engine({"step_error": 0.1})
    assert input_files(point) != before


def test_ctrl_c_ends_a_simulation(engine, monkeypatch):
    def interrupt(tally, total):
        if tally.answered:
            raise KeyboardInterrupt

    monkeypatch.setattr("inferlab.load.workers.REPORT_EVERY_S", 0)
    point, threads = Point(Ids(3000), CompletionsClient(), engine(), {}), set(threading.enumerate())
    with point.engine.start(point.launch(None)) as handle, pytest.raises(KeyboardInterrupt):
        measure(point, handle, interrupt)
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert "request_success_total 3000" not in handle.read_counters()


def test_virtual_time_stands_still_while_a_job_runs_and_passes_any_wait():
    async def waits():
        asyncio.get_running_loop().call_later(5, int)
        await asyncio.to_thread(sum, range(100_000))
        after_job_s = time.clock.now()
        await asyncio.sleep(1e9)
        before_s = time.clock.now()
        await asyncio.sleep(1e-20)
        return after_job_s, time.clock.now() > before_s

    time = VirtualTime()
    assert time.clock.run(waits()) == (pytest.approx(0), True)
