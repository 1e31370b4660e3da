"""The server that other tests take their truth from, against arithmetic done by hand."""

import random

import pytest

from inferlab.plugins import ChatClient, RandomDataset, Server
from support.batching import Scheduler, Sequence, Settings
from support.batching_server import BatchingServer
from support.batching_truth import Lengths, closed_loop, figures, serve
from support.measuring import Words, run

COUNTING = {"step_s": 0, "prompt_token_s": 1, "decode_token_s": 1000}  # a step's cost spells out its tokens


def costs(sequences, **settings):
    scheduler, steps = Scheduler(Settings(**COUNTING, **settings)), []
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.is_idle:
        steps.append(scheduler.step().cost_s)
    assert scheduler.pool.free == scheduler.pool.total
    return steps, scheduler.counters


def test_prompts_are_chunked_to_the_budget_that_decoding_leaves():
    assert costs([Sequence(60, 3), Sequence(200, 1)], token_budget=100)[0] == [100, 1099, 1061]


def test_only_so_many_sequences_run():
    assert costs([Sequence(10, 2) for _ in range(3)], max_running=2)[0] == [20, 2000, 10, 1000]


def test_a_full_cache_preempts_the_youngest_which_is_computed_again():
    steps, counters = costs([Sequence(31, 4), Sequence(31, 4)], kv_tokens=64)
    assert steps == [62, 2000, 1000, 1000, 33, 1000]
    assert (counters["num_preemptions"], counters["generation_tokens"]) == (1, 8)


def test_whole_blocks_of_a_prefix_are_reused_until_their_room_is_needed():
    one, other = list(range(40)), list(range(100, 164))
    prompts = [(one, None), (one, None), (one, "salt"), (other[:63], None), (one, None)]
    steps, counters = costs([Sequence.of(ids, 1, salt) for ids, salt in prompts], max_running=1, kv_tokens=64)
    assert steps == [40, 8, 40, 63, 40]
    assert counters["prefix_cache_hits"] == 32


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prefill_first": True}, [100, 100, 60, 1000, 1000]),
        ({"prefill_first": True, "chunked_prefill": False}, [60, 200, 1000, 1000]),
        ({"chunked_prefill": False}, [60, 1200, 1000]),
        ({"batch_sizes": (2, 4), "prompt_multiple": 50}, [100, 2100, 2100]),
        ({"weights_s": 1050, "context_token_s": 0.5}, [1050, 1099, 1050 + 61 / 2]),
    ],
)
def test_other_policies_and_costs(settings, expected):
    assert costs([Sequence(60, 3), Sequence(200, 1)], token_budget=100, **settings)[0] == expected


def test_each_prompt_token_attends_to_all_up_to_itself():
    steps, _ = costs([Sequence(150, 1)], token_budget=100, attention_s=1)
    assert steps == [100 + sum(range(1, 101)), 50 + sum(range(101, 151))]


def test_a_request_misses_the_step_that_is_scheduled_ahead():
    scheduler = Scheduler(Settings(**COUNTING, schedules_ahead=True))
    scheduler.add(Sequence(10, 3))
    scheduler.step()
    scheduler.add(Sequence(20, 1))
    assert [scheduler.step().cost_s for _ in range(2)] == [1000, 1020]


def test_a_later_turn_finds_the_answer_in_the_cache():
    prompt, answer = list(range(20)), [7] * 30
    turns = [Sequence.of(prompt, 30, answer=answer), Sequence.of([*prompt, *answer, 8], 1)]
    assert costs(turns, max_running=1)[1]["prefix_cache_hits"] == 48


def test_the_truth_of_a_lone_user_is_the_sum_of_its_steps():
    truth = closed_loop(Settings(), 1, Lengths(1000, 11), seeds=1)
    assert truth["mean_ttft_ms"] == pytest.approx(8 + 60, abs=0.02)
    assert truth["mean_e2el_ms"] == pytest.approx(68 + 10 * 8.1, abs=0.02)


def test_a_load_that_is_sent_gives_what_was_computed(tiny_model):
    settings = Settings(token_budget=256, max_running=6, kv_tokens=640, prefix_caching=False)
    with BatchingServer(settings, virtual_time=True) as server:
        dataset, metrics = RandomDataset(40, 90, 40), {"server": Server()}
        found = run(
            server, dataset, tokenizer=tiny_model, metrics=metrics, rate=30, request={"ignore_eos": True}
        )
    served = serve(settings, [record.sent_s for record in found.records], Lengths(90, 40), random.Random(0))
    truth = figures(served)
    assert {name: found.metrics[name] for name in truth} == pytest.approx(truth, rel=1e-3)
    assert found.metrics["server_preemptions"] > 0
    assert found.metrics["server_output_tokens"] == 40 * 40


def test_it_answers_chats_whole():
    with BatchingServer(virtual_time=True) as server:
        found = run(server, Words(2, 5), ChatClient(), request={"stream": False})
    assert [record.choices[0].text for record in found.records] == [" a" * 5] * 2
