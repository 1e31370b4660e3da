"""Sharing, admission, preemption and fairness: none of them may change an answer or lose a page."""

import random
import tracemalloc
from dataclasses import replace
from itertools import count

import pytest
import torch

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.core import scheduler
from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import Beams, Job, Sampling, StepOutOfMemory
from inferlab.engine.models.model import Model
from support.core import Answers, answer, before_each_block, held_pages, prompt_of, small_engine
from support.seeds import seeds

PAGE_GB = 2 * 2 * 2 * 32 * 16 * 4 / 2**30  # of the tiny model: keys and values, layers, heads, size, tokens


def random_job(generator, job_id):
    stem = prompt_of(generator.choice([0, 16, 40]), seed=generator.randrange(2))
    prompt = stem + prompt_of(generator.randint(1, 30), seed=generator.randrange(4))
    stop_ids = generator.choice([frozenset(), frozenset(range(0, 512, 100))])
    job = Job(job_id, prompt, generator.choice([1, 5, 20, 90]), stop_ids=stop_ids)
    if generator.random() < 0.5:
        stop_checker = generator.choice([None, None, lambda beams, candidates: None])
        return replace(
            job,
            search=Beams(stop_checker=stop_checker),
            n=generator.randint(1, 4 if job.max_tokens > 20 else 12),
        )
    sampling = Sampling(
        generator.choice([0.0, 1.0]), seed=job_id, frequency_penalty=generator.choice([0, 0.5])
    )
    return replace(job, search=sampling, n=generator.randint(1, 6), score_prompt=generator.random() < 0.2)


@pytest.fixture(scope="module")
def roomy_engine(model):
    return small_engine(model, prefix_caching=False)


@pytest.fixture(scope="module", params=["model", "hybrid"])
def family(request):
    """A tiny model, and an engine that gives its answers alone."""
    model = request.getfixturevalue(request.param)
    return model, small_engine(model, prefix_caching=False)


@pytest.mark.parametrize("seed", seeds(0, 1, 6, 7, out_of=8))
def test_random_traffic_gets_the_answers_given_alone(family, monkeypatch, seed):
    model, roomy_engine = family
    generator = random.Random(seed)
    jobs = [random_job(generator, job_id) for job_id in range(30)]
    jobs.insert(20, Job(30, prompt_of(15), 70, Sampling(1.0, seed=0), 12))  # which outgrows the cache
    alone = {job.id: answer(roomy_engine, job).ids(job.id) for job in jobs}
    # Odd seeds take results a step late, as a GPU does.
    monkeypatch.setattr(PlainBackend, "queues_ahead", bool(seed % 2))
    limits = {"cache_gb": 28 * PAGE_GB, "max_batch_rows": 20, "max_prefill_tokens": 24}
    engine = small_engine(model, kernels="plain" if seed % 2 else "auto", prefix_caching=seed < 6, **limits)

    answers, arriving, aborted = Answers(), list(jobs), set()
    while arriving or engine.busy():
        if arriving and generator.random() < 0.3:
            engine.add(arriving.pop())
        if len(arriving) < len(jobs) and generator.random() < 0.02:
            aborted.add(victim := generator.choice(jobs[len(arriving) :]).id)
            engine.end(victim)
        if generator.random() < 0.01:
            engine.reset_prefix_cache()
        answers.add(engine.step())

    for job in jobs:
        if job.id not in aborted:
            assert answers.ids(job.id) == alone[job.id]
            assert (
                not job.score_prompt or len(answers[job.id][0].first.prompt_logprobs) == len(job.prompt) - 1
            )
    assert aborted
    assert engine.stats().preemptions > 0
    assert held_pages(engine) == 0


@pytest.mark.parametrize("seed", seeds(0, 1, out_of=8))
def test_large_requests_that_pause_leave_mid_step_or_run_out_of_memory_change_no_other_answer(
    family, monkeypatch, seed
):
    model, roomy_engine = family
    generator, requests = random.Random(seed), [object() for _ in range(8)]
    jobs = [replace(random_job(generator, n), request=generator.choice(requests)) for n in range(30)]
    jobs = [
        job if isinstance(job.search, Beams) or job.max_tokens > 5 else replace(job, n=40) for job in jobs
    ]
    alone = {job.id: answer(roomy_engine, job).ids(job.id) for job in jobs}
    monkeypatch.setattr(PlainBackend, "queues_ahead", bool(seed % 2))
    monkeypatch.setattr(scheduler, "LEAST_SHARE_ROWS", 4)
    monkeypatch.setattr(scheduler, "TURN", 8)
    limits = {"cache_gb": 40 * PAGE_GB, "max_batch_rows": 20, "max_prefill_tokens": 24}
    engine = small_engine(model, kernels="plain" if seed % 2 else "auto", **limits)
    answers, arriving, lost, paused = Answers(), list(jobs), set(), set()

    def abort_or_fail_sometimes():
        running = list(engine._scheduler.running)
        if running and generator.random() < 0.005:
            aborted.add(generator.choice(running).job.id)
        if next(layers) in failing_layers:
            raise torch.OutOfMemoryError("CUDA out of memory")

    aborted, layers, failing_layers, failures = set(), count(), generator.sample(range(150), 2), 0
    before_each_block(monkeypatch, abort_or_fail_sometimes)
    while arriving or paused or engine.busy():
        if arriving and generator.random() < 0.3:
            engine.add(arriving.pop())
        if generator.random() < 0.1:
            request = generator.choice(requests)
            paused = paused ^ {request} if arriving else paused - {request}
            engine.pause(request, request in paused)
        try:
            answers.add(engine.step(aborted))
        except StepOutOfMemory as failure:
            lost |= failure.job_ids
            failures += 1
        while aborted:  # as the step loop does
            lost.add(victim := aborted.pop())
            engine.end(victim)

    assert {job.id: answers.ids(job.id) for job in jobs if job.id not in lost} == {
        job_id: ids for job_id, ids in alone.items() if job_id not in lost
    }
    assert failures == 2
    assert len(lost) < 20
    assert engine.stats().preemptions > 0
    assert held_pages(engine) == engine.stats().running == engine.stats().waiting == 0


def test_a_preempted_beam_search_starts_over_and_gives_the_same_answer(model, roomy_engine):
    jobs = [Job(job_id, prompt_of(10, job_id), 70, Beams(), 4) for job_id in range(2)]
    engine = small_engine(model, cache_gb=22 * PAGE_GB)
    found = answer(engine, *jobs)
    assert engine.stats().preemptions == 1
    assert found.ids(1) == answer(roomy_engine, jobs[1]).ids(1)


@pytest.mark.parametrize("search", [Sampling(), Beams()], ids=["sample", "beams"])
@pytest.mark.parametrize(
    ("second", "cached"), [(prompt_of(70) + [5] * 20, 64), (prompt_of(96), 80), ([5], 0)]
)
def test_a_prefix_is_reused_in_whole_pages_short_of_the_last_token(
    model, roomy_engine, search, second, cached
):
    engine = small_engine(model)
    answer(engine, Job(0, prompt_of(96), 2, search, 2))
    job = Job(1, second, 5, search, 2)
    found = answer(engine, job)
    assert [choice.last.cached_tokens for choice in found[1]] == [cached, cached]
    assert found.ids(1) == answer(roomy_engine, job).ids(1)


def test_an_answer_is_cached_for_the_next_turn(model):
    engine = small_engine(model)
    (reply,) = answer(engine, Job(0, prompt_of(10), 30)).ids(0)
    assert answer(engine, Job(1, prompt_of(10) + reply, 1))[1][0].last.cached_tokens == 32


def test_the_least_recently_used_prompt_is_evicted_first(model):
    engine = small_engine(model, cache_gb=8 * PAGE_GB)

    def cached(seed):
        return answer(engine, Job(0, prompt_of(49, seed), 1))[0][0].last.cached_tokens

    assert [cached(seed) for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 48, 0, 48, 16]
    engine.reset_prefix_cache()
    assert cached(2) == 0


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_share_their_prompts_pages(model, prefix_caching):
    engine = small_engine(model, prefix_caching=prefix_caching)
    engine.add(Job(0, prompt_of(165), 4, Sampling(1.0), 8))
    updates = engine.step()
    assert [update.cached_tokens for update in updates] == [0] * 8
    assert held_pages(engine) == 10 + 8


@pytest.mark.parametrize(
    ("prefix_caching", "salt", "cached"), [(True, b"", 32), (True, b"other", 0), (False, b"", 0)]
)
def test_jobs_that_run_together_share_pages_only_if_the_cache_may(model, prefix_caching, salt, cached):
    jobs = Job(0, prompt_of(40), 2), Job(1, prompt_of(40), 2, cache_salt=salt)
    found = answer(small_engine(model, prefix_caching=prefix_caching), *jobs)
    assert found[1][0].last.cached_tokens == cached


def test_beams_hold_the_prompt_once_and_only_their_own_tokens_besides(model):
    engine = small_engine(model)
    engine.add(Job(0, prompt_of(160), 9, Beams(), 200))
    engine.step()
    assert held_pages(engine) == (160 + 200 * 8) // 16


def test_a_job_that_could_never_fit_is_refused_and_one_that_just_fits_runs(model):
    engine = small_engine(model, cache_gb=10 * PAGE_GB, max_batch_rows=8)
    assert engine.room(32, 4) == 33
    assert len(answer(engine, Job(0, prompt_of(32), 33, Beams(), 4)).ids(0)[0]) == 33
    assert len(answer(engine, Job(0, prompt_of(33), 128)).ids(0)[0]) == 128
    for job in (Job(0, prompt_of(32), 34, Beams(), 4), Job(0, prompt_of(33), 129), Job(0, prompt_of(161), 0)):
        with pytest.raises(RequestError, match="cache_gb"):
            engine.add(job)
    with pytest.raises(RequestError, match="max_batch_rows is 8"):
        engine.add(Job(0, [5], 1, Beams(), 9))


def test_a_small_request_passes_wide_searches_that_wait(model):
    engine = small_engine(model, max_batch_rows=12)
    for job_id in range(5):
        engine.add(Job(job_id, [5], 10, Beams(), 10))
    engine.add(Job(9, [5], 2))
    assert [update.job_id for _ in range(2) for update in engine.step()] == [9, 9]


def test_a_stream_of_small_requests_does_not_starve_a_wide_search(model):
    engine = small_engine(model, max_batch_rows=12)
    for step in range(100):
        engine.add(Job(step, [5], 8))
        if step == 10:
            engine.add(Job(-1, [5], 3, Beams(), 12))
        if any(update.job_id == -1 for update in engine.step()):
            return
    pytest.fail("the wide search never ran")


def large_request(engine, prompts, max_tokens):
    request = object()
    for job_id, prompt in enumerate(prompts):
        engine.add(Job(job_id, prompt, max_tokens, Sampling(1.0), 1024, request=request))


def test_samples_that_wait_take_no_memory_and_those_that_run_do_not_copy_their_prompt(model):
    engine, prompts = small_engine(model, cache_gb=0.05), [prompt_of(1000, seed) for seed in range(64)]
    tracemalloc.start()
    try:
        large_request(engine, prompts, max_tokens=20)
        while engine.stats().running < 256:
            engine.step()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert engine.stats().waiting == 64
    assert held_bytes < 8 * 1000 * engine.stats().running  # what the copies alone would take
    for job_id in range(64):
        engine.end(job_id)
    assert not engine.busy() and held_pages(engine) == 0


@pytest.mark.parametrize("limits", [{"max_batch_rows": 200}, {"cache_gb": 400 * PAGE_GB}], ids=str)
@pytest.mark.parametrize("max_tokens", [1, 500])
def test_a_small_request_does_not_wait_for_a_large_one_that_fills_the_engine(model, limits, max_tokens):
    engine = small_engine(model, **limits)
    large_request(engine, [[5]] * 32, max_tokens)
    for _ in range(3):
        engine.step()
    engine.add(Job(99, prompt_of(40), 2))
    assert [update.job_id for _ in range(3) for update in engine.step()].count(99) == 2


def test_a_small_request_waits_for_one_scoring_of_a_prompt_and_not_for_each_samples(model):
    engine = small_engine(model, max_prefill_tokens=100)
    engine.add(Job(0, prompt_of(200), 0, n=100, logprobs=0, score_prompt=True))
    engine.add(Job(1, [5], 1))
    assert 1 in [update.job_id for _ in range(3) for update in engine.step()]


def test_a_paused_request_keeps_its_place_until_another_needs_it(model, roomy_engine):
    engine, answers = small_engine(model, max_batch_rows=4), Answers()
    job = Job(0, prompt_of(20), 6, Sampling(1.0, seed=0), 4)
    engine.add(job)
    answers.add(engine.step())
    engine.pause(job.request, True)
    assert (engine.busy(), engine.stats().running) == (False, 4)
    assert len(answer(engine, Job(1, [5], 3, Beams(), 3))[1]) == 3
    assert (engine.stats().running, engine.stats().waiting) == (1, 0)  # it fills no queue meanwhile
    engine.pause(job.request, False)
    while engine.busy():
        answers.add(engine.step())
    assert answers.ids(0) == answer(roomy_engine, job).ids(0)


@pytest.mark.parametrize("shares_the_prompt", [False, True])
def test_an_abort_ends_its_step_and_leaves_no_unwritten_page_behind(
    model, roomy_engine, monkeypatch, shares_the_prompt
):
    engine, passes, forward = small_engine(model), [], Model.forward
    large, small = Job(0, prompt_of(300), 2), Job(1, prompt_of(40, seed=0 if shares_the_prompt else 1), 2)
    expected = answer(roomy_engine, large, small)
    monkeypatch.setattr(Model, "forward", lambda *given: passes.append(len(given[1])) or forward(*given))
    engine.add(large)
    engine.add(small)
    (update,) = engine.step(aborted={0})
    engine.end(0)
    assert passes == ([300 + 8] if shares_the_prompt else [300 + 40, 40])
    assert update.token_ids == expected.ids(1)[0][:1]
    assert answer(engine, large).ids(0) == expected.ids(0)
