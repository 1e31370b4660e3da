"""Qwen3.5: beams that share a recurrent state, and the snapshots that stand in for a prefix."""

import re
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText

from inferlab.engine.baseline.core import TransformersCore
from inferlab.engine.cache.pages import PagePool
from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.jobs import Beams, Job, Sampling
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from support.core import (
    Reference,
    answer,
    before_each_block,
    catalog_job,
    held_pages,
    prompt_of,
    small_engine,
)
from support.models import TINY, TINY_HYBRID, write_hybrid_model

PAGE_FLOATS = 2 * 2 * 32 * 16  # keys and values, heads, size, tokens
PAGE_GB = 4 * PAGE_FLOATS / 2**30
STATE_PAGES = 2  # two layers, each with 2 * 16 * 32 floats of matrices and 3 * 96 of inputs
ITEMS = [[5, 6], [5], [7, 8, 9], [7, 3], [9, 9, 9, 9, 4], [9, 9, 8, 9, 4]]
JOBS = [
    Job(0, prompt_of(70), 40),
    Job(1, prompt_of(70) + prompt_of(9, 1), 28, Beams(), 5),  # which folds its trails three times
    Job(2, prompt_of(2, 2), 12, Beams(), 3, frozenset(range(0, 512, 30))),
    Job(3, prompt_of(48), 19, Beams(widths=(2, 7, 3, 6)), 2),
    Job(4, prompt_of(33, 3), 20, n=3),
    catalog_job(5, prompt_of(40), ITEMS, Beams(), 4, eos_id=2),
    catalog_job(6, prompt_of(40), ITEMS, Sampling(), eos_id=2),
]


@pytest.fixture(scope="module")
def expected(hybrid):
    core = TransformersCore(ModelFiles(hybrid), EngineOptions(device="cpu", dtype="float32"))
    return {job.id: answer(core, job) for job in JOBS}


@pytest.fixture(scope="module")
def uncached(hybrid):
    return small_engine(hybrid, prefix_caching=False)


def assert_as_expected(found, expected, jobs=JOBS):
    for job in jobs:
        assert found.ids(job.id) == expected[job.id].ids(job.id)
        scores = [[one.last.score for one in answers[job.id]] for answers in (found, expected[job.id])]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def cached_tokens(engine, uncached, prompt):
    job = Job(0, prompt, 3, logprobs=0)
    (found,), (alone,) = answer(engine, job)[0], answer(uncached, job)[0]
    assert [one.value for one in found.logprobs] == pytest.approx(
        [one.value for one in alone.logprobs], abs=1e-4
    )
    return found.last.cached_tokens


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_answers_equal_transformers_alone_mixed_and_from_a_cached_prefix(hybrid, expected, kernels):
    engine = small_engine(hybrid, kernels=kernels, max_prefill_tokens=75)
    for job in JOBS:
        engine.reset_prefix_cache()
        assert_as_expected(answer(engine, job), expected, [job])
    engine.reset_prefix_cache()
    assert_as_expected(answer(engine, *JOBS), expected)
    again = answer(engine, *JOBS)
    assert_as_expected(again, expected)
    assert [again[job.id][0].last.cached_tokens for job in JOBS] == [64, 64, 0, 32, 32, 32, 32]


@pytest.mark.parametrize("job", JOBS[:2], ids=["sample", "beams"])
def test_answers_equal_transformers_after_preemption(hybrid, expected, job):
    engine, updates = small_engine(hybrid), []
    engine.add(job)
    for _ in range(15):
        updates += engine.step()
    engine._scheduler._preempt(*engine._scheduler.running, to_front=True)
    assert_as_expected(answer(engine, so_far=updates), expected, [job])


@torch.inference_mode()
def test_the_state_matters_to_the_tiny_model(hybrid):
    """Or the tests above could pass with a wrong one."""
    engine, job = small_engine(hybrid), Job(0, prompt_of(70), 1, logprobs=0)
    engine.add(job)
    _, (_, (transitions,)) = step = engine.schedule()
    right = engine.update(engine.run(step))[0].logprobs[0].value
    snapshot = transitions.parts[-1].source[0]
    engine._runner._cache.memory.pages[0, 0, 0, 16 * snapshot :][:16] = 0  # one head's matrix
    assert abs(answer(engine, job)[0][0].logprobs[0].value - right) > 1e-2


@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_with_a_vision_tower_runs_as_its_text_model(tmp_path, tied):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=TINY | TINY_HYBRID, vision_config=vision)
    config.tie_word_embeddings = tied  # and not in the text model's own config
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert {name.split(".")[1] for name in file.offset_keys()} >= {"visual", "language_model"}
    found = answer(small_engine(str(tmp_path)), Job(0, prompt_of(20), 6))
    reference = Reference(str(tmp_path), loader=AutoModelForImageTextToText)
    assert found.ids(0) == [reference.greedy(prompt_of(20), 6)]


@pytest.mark.parametrize("answered", [5, 28, 29, 30, 70])
def test_a_next_turn_reuses_all_but_a_page(hybrid, uncached, answered):
    engine = small_engine(hybrid)
    (reply,) = answer(engine, Job(0, prompt_of(100), answered)).ids(0)
    before = prompt_of(100) + reply
    assert cached_tokens(engine, uncached, [*before, 5, 6]) == (len(before) - 1) // 16 * 16


def test_a_prompt_whose_last_tokens_were_rewritten_reuses_the_page_before(hybrid, uncached):
    engine = small_engine(hybrid)
    answer(engine, Job(0, prompt_of(98), 1))
    assert cached_tokens(engine, uncached, prompt_of(94) + [5] * 20) == 80


def test_a_point_where_two_prompts_parted_serves_the_third(hybrid, uncached):
    engine = small_engine(hybrid)
    prompts = [prompt_of(85) + prompt_of(60, seed) for seed in (1, 2, 3)]
    assert [cached_tokens(engine, uncached, prompt) for prompt in prompts] == [0, 64, 80]


def test_an_answer_keeps_one_snapshot_and_the_cache_counts_it(hybrid):
    engine = small_engine(hybrid)
    answer(engine, Job(0, prompt_of(3), 200))
    assert (engine.stats().cached_pages, held_pages(engine)) == (202 // 16 + STATE_PAGES, 0)


def test_snapshots_are_evicted_like_pages(hybrid, uncached):
    engine = small_engine(hybrid, cache_gb=10 * PAGE_GB)
    seeds = (1, 1, 2, 3, 4, 1)
    assert [cached_tokens(engine, uncached, prompt_of(44, seed)) for seed in seeds] == [0, 32, 0, 0, 0, 0]


def test_a_snapshot_that_lost_one_page_is_gone():
    pool = PagePool(STATE_PAGES, keep_released=True)
    pages = pool.take(STATE_PAGES)
    pool.publish_whole(b"key", pages)
    pool.release(pages)
    assert pool.find_whole(b"key", STATE_PAGES) == pages
    pool.take(1)
    assert pool.find_whole(b"key", STATE_PAGES) == []


def test_a_new_snapshot_replaces_what_is_left_of_an_old_one():
    pool = PagePool(2 * STATE_PAGES, keep_released=True)
    pool.publish_whole(b"key", old := pool.take(STATE_PAGES))
    pool.release(old)
    new = pool.take(STATE_PAGES + 1)[:STATE_PAGES]
    pool.publish_whole(b"key", new)
    assert (pool.find_whole(b"key", STATE_PAGES), pool.cached) == (new, 0)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_read_their_prompt_once_even_if_they_start_steps_apart(hybrid, prefix_caching):
    engine = small_engine(hybrid, prefix_caching=prefix_caching, max_prefill_tokens=170)
    engine.add(Job(0, prompt_of(165), 9, Sampling(1.0), 8))
    assert len(engine.step()) == 2
    assert len(engine.step()) == 8
    assert held_pages(engine) == 10 + STATE_PAGES + 8 * (1 + STATE_PAGES)


def test_beams_hold_trails_not_states_and_a_long_search_holds_no_more_than_two_each(tmp_path):
    model = write_hybrid_model(tmp_path, linear_key_head_dim=128, linear_value_head_dim=128)
    state = 2 * (2 * 128 * 128 + 3 * 512)

    def floats_held(width, steps):
        engine = small_engine(model, cache_gb=0.05)
        engine.add(Job(0, prompt_of(30), steps + 1, Beams(), width))
        engine.step()
        return held_pages(engine) * PAGE_FLOATS

    step = 2 * 2 * (128 + 128 + 16) + PAGE_FLOATS / 16  # layers, heads, entry; keys and values
    assert floats_held(200, 8) - floats_held(20, 8) == pytest.approx(180 * (8 * step + 2 * 4 * 512), rel=0.01)
    assert floats_held(20, 900) - floats_held(10, 900) < 10 * 2.1 * state


def test_an_abort_in_the_middle_of_a_step_leaves_no_unwritten_snapshot(hybrid, uncached):
    engine = small_engine(hybrid)
    engine.add(Job(0, prompt_of(320), 2))
    assert engine.step(aborted={0}) == []
    assert engine.stats().cached_pages == 0
    assert cached_tokens(engine, uncached, prompt_of(330)) == 0


def test_an_abort_after_a_recurrent_layer_moves_no_other_state_on_twice(hybrid, uncached, monkeypatch):
    engine, job, layers = small_engine(hybrid), Job(0, prompt_of(5), 3, logprobs=0), count()
    engine.add(job)
    updates = engine.step()
    engine.add(Job(1, prompt_of(320, 1), 2))
    aborted = set()
    before_each_block(monkeypatch, lambda: next(layers) == 2 and aborted.add(1))
    updates += engine.step(aborted)
    assert aborted
    (found,), (alone,) = answer(engine, so_far=updates)[0], answer(uncached, job)[0]
    assert [one.value for one in found.logprobs] == pytest.approx(
        [one.value for one in alone.logprobs], abs=1e-4
    )


def test_a_cache_too_small_for_a_state_says_how_much_is_needed(hybrid):
    with pytest.raises(SetupError, match=r"a short request needs .* Set cache_gb to \S+ or more") as refusal:
        small_engine(hybrid, cache_gb=PAGE_GB)
    engine = small_engine(hybrid, cache_gb=float(re.search(r"cache_gb to (\S+)", str(refusal.value))[1]))
    job = Job(0, prompt_of(20), engine.room(20, None))
    for _ in range(2):
        assert len(answer(engine, job).ids(0)[0]) == 13
    with pytest.raises(RequestError, match="cache_gb"):
        engine.add(replace(job, max_tokens=14))
