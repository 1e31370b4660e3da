"""The simulated scheduler, against arithmetic and against the test servers' own, which goes step by step."""

import math
import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from inferlab.simulation.costs import Costs, Terms
from inferlab.simulation.profile import Coverage, Limits, Profile
from inferlab.simulation.replay import Served, replay
from inferlab.simulation.scheduler import WAKE_S, Scheduler, Sequence
from support import batching

STEP = Terms(fixed_ms=10, prompt_token_ms=0.1, decoded_token_ms=1)


def scheduler_of(accept_length=None, step=STEP, **limits):
    costs = Costs([step])
    return Scheduler(
        Profile(identity={"model": "m"}, costs=costs, limits=Limits(**limits), accept_length=accept_length)
    )


def advance_to(scheduler, time_s):
    while scheduler.due_s <= time_s and scheduler.due_s < math.inf:
        scheduler.advance()


def times_ms(scheduler, *sequences, arrivals_s=None):
    for sequence, arrival_s in zip(sequences, arrivals_s or [-WAKE_S] * len(sequences), strict=True):
        advance_to(scheduler, arrival_s)
        scheduler.add(sequence, arrival_s)
    advance_to(scheduler, math.inf)
    return [[round(1000 * time_s, 3) for time_s in each.times_s] for each in sequences]


def test_requests_that_come_together_share_their_steps():
    assert times_ms(scheduler_of(), Sequence(100, 3), Sequence(200, 2)) == [[40, 52, 63], [40, 52]]


def cached_in_slots(*prompts, arrivals_s=None, **limits):
    """Each letter of a prompt is a block. By default they come one after another."""
    scheduler, sequences = scheduler_of(caches_in_slots=True, **limits), []
    for prompt in prompts:
        blocks = np.array([zlib.crc32(prompt[: n + 1].encode()) for n in range(len(prompt))], np.uint32)
        sequences.append(Sequence(16 * len(prompt) + 15, 1, blocks))
    times_ms(scheduler, *sequences, arrivals_s=arrivals_s or range(len(prompts)))
    return [sequence.cached_tokens // 16 for sequence in sequences]


def test_in_slots_a_prompt_overwrites_the_sequence_whose_start_it_takes():
    assert cached_in_slots("ssaa", "ssaaaa") == [0, 4]
    assert cached_in_slots("sssa", "sssb", "sssaa") == [0, 3, 3]
    assert cached_in_slots("ssaaaa", "x", "ssb", "x", "ssaaaaa") == [0, 0, 2, 1, 2]


@pytest.mark.parametrize("later", ["sssaa", "sssbb"])
def test_of_sequences_that_ended_together_a_prompt_takes_its_own(later):
    assert cached_in_slots("sssa", "sssb", later, arrivals_s=[0, 0, 1]) == [0, 0, 4]


def test_a_sequence_that_would_lose_most_of_itself_is_kept_if_there_is_room_beside_the_slots():
    prompts = "saaaaaaa", "sbbbbbbb", "saaaaaaaa"
    assert cached_in_slots(*prompts, max_num_seqs=1) == [0, 1, 8]
    assert cached_in_slots(*prompts, max_num_seqs=1, prefix_cache_tokens=1) == [0, 1, 1]
    assert cached_in_slots(*prompts, max_num_seqs=2, prefix_cache_tokens=1) == [0, 1, 8]


def test_a_server_may_take_one_prompt_a_step():
    assert times_ms(scheduler_of(max_num_prefills=1), Sequence(100, 2), Sequence(100, 1)) == [[20, 41], [41]]


def test_a_server_that_reserves_answers_admits_only_what_will_fit_to_its_end():
    eager, cautious = (scheduler_of(kv_cache_tokens=400, reserves=each) for each in ("prompt", "answer"))
    assert times_ms(eager, Sequence(100, 150), Sequence(100, 150))[1][0] == 30
    assert times_ms(cautious, Sequence(100, 150), Sequence(100, 150))[1][0] == 20 + 149 * 11 + 20
    assert eager.counters["num_preemptions"] and not cautious.counters["num_preemptions"]


@pytest.mark.parametrize(("keeps_order", "firsts_ms"), [(True, [111, 122]), (False, [121.01, 11.01])])
def test_a_short_prompt_overtakes_a_long_one_only_if_the_server_reads_them_side_by_side(
    keeps_order, firsts_ms
):
    costs, limits = Costs([STEP], request_token_ms=0.001), Limits(keeps_order=keeps_order)
    load = [Served(0, 1000, 0, 1, [1]), Served(0, 10, 0, 1, [2])]
    modelled = replay(Profile(identity={"model": "m"}, costs=costs, limits=limits), load)[0]
    assert [1000 * each.first_s for each in modelled] == pytest.approx(firsts_ms, abs=0.01)


def test_a_long_prompt_is_chunked_beside_the_decoding():
    scheduler = scheduler_of(max_num_batched_tokens=101)
    # The steps hold 100 + 1, 1 + 100 and 1 + 100 tokens.
    assert times_ms(scheduler, Sequence(100, 3), Sequence(201, 1)) == [[20.1, 41.1, 62.1], [62.1]]


def test_with_prefill_first_a_prompt_stalls_the_decoding():
    sequences = Sequence(100, 3), Sequence(100, 1)
    found = times_ms(scheduler_of(prefill_first=True), *sequences, arrivals_s=[-WAKE_S, 0.025])
    assert found == [[20, 31, 62], [51]]


def test_a_request_waits_for_a_seat():
    assert times_ms(scheduler_of(max_num_seqs=1), Sequence(100, 2), Sequence(100, 1)) == [[20, 31], [51]]


def test_beams_share_their_prompt_and_decode_each():
    assert times_ms(scheduler_of(), Sequence(100, 2, rows=4)) == [[20, 34]]


def test_speculation_takes_fewer_steps():
    assert times_ms(scheduler_of(accept_length=2.5), Sequence(100, 6)) == [[20, 31, 42]]


def test_a_cached_prompt_computes_only_its_last_block():
    first, again = (Sequence(160, 1, np.arange(10, dtype=np.uint32)) for _ in range(2))
    assert times_ms(scheduler_of(), first, again, arrivals_s=[-WAKE_S, 1 - WAKE_S]) == [[26], [1011.6]]
    assert (first.cached_tokens, again.cached_tokens) == (0, 144)


def test_an_abort_frees_its_seat_after_the_step_under_way():
    scheduler, endless, waiting = scheduler_of(max_num_seqs=1), Sequence(100, 1000), Sequence(100, 1)
    for each in (endless, waiting):
        scheduler.add(each, -WAKE_S)
    advance_to(scheduler, 0.035)
    assert scheduler.gauges == (1, 1, None)
    scheduler.abort(endless, 0.035)
    advance_to(scheduler, math.inf)
    assert waiting.times_s == pytest.approx([0.042 + 0.020])


def test_its_peaks_are_the_most_that_was_asked_of_it():
    times_ms(scheduler := scheduler_of(max_num_batched_tokens=250), Sequence(100, 9), Sequence(200, 5))
    assert replace(scheduler.take_peaks(), kv_cache_tokens=0) == Coverage(205, 2, 250, requests_a_minute=2)
    assert scheduler.take_peaks() == Coverage()


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="longer than the KV cache of 100 tokens"):
        scheduler_of(kv_cache_tokens=100).add(Sequence(90, 11), 0)


def random_load(seed):
    """Times, ids and output lengths. Prompts begin with one of a few prefixes."""
    chance, time_s = random.Random(seed), 0.0
    for number in range(300):
        ids = [chance.randrange(6)] * chance.randint(0, 300) + [10 + number] * chance.randint(20, 400)
        yield (time_s := time_s + chance.expovariate(14)), ids, chance.randint(1, 80)


def step_by_step(settings, load):
    """The times of each request's tokens, and the counters."""
    scheduler, now_s = batching.Scheduler(settings), 0.0
    due = [(time_s, batching.Sequence.of(ids, output_len)) for time_s, ids, output_len in load]
    times_s = {sequence: [] for _, sequence in due}
    while due or not scheduler.is_idle:
        now_s = max(now_s, due[0][0] + WAKE_S) if scheduler.is_idle and due[0][0] > now_s else now_s
        while due and due[0][0] <= now_s:
            scheduler.add(due.pop(0)[1])
        step = scheduler.step()
        now_s += step.cost_s
        for sequence in step.emitted:
            times_s[sequence].append(now_s)
    return list(times_s.values()), scheduler.counters


@pytest.mark.parametrize(
    ("theirs", "ours", "tolerance"),
    [
        ({}, {}, 1e-6),
        ({"token_budget": 128}, {}, 1e-6),
        ({"max_running": 8}, {}, 1e-6),
        ({"prefix_caching": False}, {"prefix_caching": False}, 1e-6),
        ({"prefill_first": True}, {"prefill_first": True}, 1e-6),
        ({"token_budget": 256, "chunked_prefill": False}, {"chunked_prefill": False}, 1e-6),
        # That one rounds each sequence up to whole blocks, and so has a little less room.
        ({"kv_tokens": 4000}, {}, 0.1),
    ],
)
def test_it_agrees_with_a_scheduler_that_takes_every_step(theirs, ours, tolerance):
    settings, load = batching.Settings(context_token_s=2e-7, attention_s=1e-8, **theirs), list(random_load(0))
    expected_s, counters = step_by_step(settings, load)
    step = Terms(8, attention_pair_ms=1e-5, decoded_token_ms=0.1, context_token_ms=2e-4)
    step = replace(step, prompt_token_ms=0.06 + 1e-5 / 2)  # there, a token also attends to itself
    scheduler = scheduler_of(
        step=step,
        max_num_seqs=settings.max_running,
        max_num_batched_tokens=settings.token_budget,
        kv_cache_tokens=settings.kv_tokens,
        caches_answers=False,
        **ours,
    )
    sequences = [
        Sequence(len(ids), tokens, np.array(batching.Sequence.of(ids, 0).hashes, np.int64).astype(np.uint32))
        for _, ids, tokens in load
    ]
    arrivals_s = [time_s for time_s, _, _ in load]
    times_ms(scheduler, *sequences, arrivals_s=arrivals_s)

    assert [len(each.times_s) for each in sequences] == list(map(len, expected_s))
    for token in (0, -1):
        found = np.subtract([each.times_s[token] for each in sequences], arrivals_s)
        expected = np.subtract([each[token] for each in expected_s], arrivals_s)
        assert found.mean() == pytest.approx(expected.mean(), rel=tolerance)
        assert np.percentile(found, 90) == pytest.approx(np.percentile(expected, 90), rel=4 * tolerance)
    assert scheduler.counters["prefix_cache_hits"] == pytest.approx(
        counters["prefix_cache_hits"], rel=tolerance
    )
    assert bool(scheduler.counters["num_preemptions"]) == bool(counters["num_preemptions"])


@pytest.mark.parametrize("seed", range(4))
def test_under_preemptions_and_aborts_every_request_ends_and_gives_its_room_back(seed):
    chance, aborted, sequences = random.Random(seed), set(), []
    scheduler = scheduler_of(kv_cache_tokens=1500, max_num_batched_tokens=200, lookahead_steps=seed % 2)
    for time_s, ids, tokens in random_load(seed):
        advance_to(scheduler, time_s)
        blocks = np.array(batching.Sequence.of(ids, 0).hashes, np.int64).astype(np.uint32)
        sequences.append(Sequence(len(ids), tokens, blocks, rows=chance.choice([1, 1, 3])))
        scheduler.add(sequences[-1], time_s)
        if chance.random() < 0.3:
            aborted.add(victim := chance.choice(sequences[-150:]))
            scheduler.abort(victim, time_s)
        assert scheduler.gauges[2] <= 1
    advance_to(scheduler, math.inf)
    assert scheduler.counters["num_preemptions"]
    assert all(len(each.times_s) == each.output_tokens for each in sequences if each not in aborted)
    assert scheduler.gauges == (0, 0, 0)
