"""Whole searches and samples on the GPU. Without one, the CPU's kernels stand in."""

from dataclasses import replace

import pytest
import torch

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.core.runner import Runner
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import Beams, Job
from support.core import Reference, answer, engine_on, prompt_of, small_engine
from support.mixed_jobs import CATALOG_JOBS, ENDS, EVERY_SETTING, MIXED_JOBS

ON_GPU = torch.cuda.is_available()
ROUNDING = 2e-4  # of a log-probability in float32, with room to spare


def engine_under_test(model, backend="triton+graphs", **options):
    engine = small_engine(model, device="cuda" if ON_GPU else "cpu", max_prefill_tokens=200, **options)
    assert not ON_GPU or (engine.setup.backend, engine.setup.notes) == (backend, ())
    return engine


@pytest.fixture(scope="module", params=["triton+graphs", "triton"] if ON_GPU else ["cpu"])
def engine(request, model):
    return engine_under_test(model, request.param, cuda_graphs="graphs" in request.param, cache_gb=0.05)


def assert_same_answers(engine, reference, plain, jobs):
    """Rounding may swap beams whose scores nearly tie, so each is checked by its score and its own tokens."""
    found, expected = answer(engine, *jobs), answer(plain, *jobs)
    for job in jobs:
        if not isinstance(job.search, Beams):
            assert found.ids(job.id) == expected.ids(job.id)
            continue
        scores = [beam.last.score for beam in found[job.id]]
        assert scores == pytest.approx([beam.last.score for beam in expected[job.id]], abs=ROUNDING)
        assert len(set(map(tuple, found.ids(job.id)))) == len(scores)
        known = {tuple(beam.token_ids): beam.last.score for beam in expected[job.id]}
        for tokens, score in zip(found.ids(job.id), scores, strict=True):
            if tuple(tokens) in known:
                assert score == pytest.approx(known[tuple(tokens)], abs=ROUNDING)
            else:  # it tied with the last that was kept
                assert score == pytest.approx(min(known.values()), abs=ROUNDING)
                assert score == pytest.approx(reference.sum_of(job.prompt, tokens), abs=ROUNDING)


def decisive(reference, job):
    """The job, on a prompt where no near tie decides what lives on: all that follows would depend on it."""
    prompts = (prompt_of(len(job.prompt), seed) for seed in range(100))
    return replace(job, prompt=next(one for one in prompts if closest_call(reference, one, job) > ROUNDING))


def closest_call(reference, prompt, job):
    """The least gap between the last beam that a step keeps and the first that it drops."""
    beams, sums, gaps = [prompt], torch.zeros(1), []
    for _ in range(job.max_tokens):
        totals = sums[:, None] + reference.logprobs(beams)[:, -1]
        totals[:, list(job.stop_ids)] = -torch.inf
        best, places = totals.flatten().topk(job.n + 1)
        pairs = (divmod(place, totals.shape[1]) for place in places[:-1].tolist())
        beams, sums = [[*beams[parent], token] for parent, token in pairs], best[:-1]
        gaps.append(float(best[-2] - best[-1]))
    return min(gaps)


def summed(job):
    """With no length penalty, a search's scores are sums of log-probabilities."""
    return (
        replace(job, search=replace(job.search, length_penalty=0)) if isinstance(job.search, Beams) else job
    )


def every_kind(reference, search):
    long = [decisive(reference, job) for job in (Job(3, prompt_of(700), 20), search)]
    return [summed(job) for job in (*MIXED_JOBS, *CATALOG_JOBS, *long)]


def test_the_answers_are_those_of_the_reference(engine, model, reference):
    jobs = every_kind(reference, Job(4, prompt_of(20), 6, Beams(), 200, ENDS))
    assert_same_answers(engine, reference, small_engine(model, kernels="plain"), jobs)


def test_the_answers_are_those_of_the_reference_with_recurrent_layers(hybrid):
    reference = Reference(hybrid)
    jobs = every_kind(reference, Job(4, prompt_of(20), 20, Beams(), 20))
    engine, plain = engine_under_test(hybrid, "triton"), small_engine(hybrid, kernels="plain")
    assert_same_answers(engine, reference, plain, jobs)


def test_that_comparison_allows_for_rounding_between_near_ties_and_for_no_more(model, reference, monkeypatch):
    job = summed(Job(0, prompt_of(9), 1, Beams(), 3))
    first, second = reference.logprobs([job.prompt])[0, -1].topk(2).indices

    def engine_with(lead):
        class Tied(PlainBackend):
            def candidates(self, logits, counts, most):
                logits[:, second] = logits[:, first] + lead
                return super().candidates(logits, counts, most)

        return engine_on(Tied, model, monkeypatch)

    assert answer(engine_with(1e-5), job).ids(0) != answer(engine_with(-1e-5), job).ids(0)
    assert_same_answers(engine_with(1e-5), reference, engine_with(-1e-5), [job])
    with pytest.raises(AssertionError):
        assert_same_answers(engine_with(1e-2), reference, engine_with(-1e-5), [job])


def test_a_seeded_sample_does_not_depend_on_its_batch(engine):
    job = Job(9, prompt_of(20), 12, EVERY_SETTING, 3)
    together = answer(engine, job, *MIXED_JOBS).ids(9)
    assert list(map(len, together)) == [12] * 3
    assert together == answer(engine, job).ids(9)


@pytest.mark.gpu
def test_queueing_a_step_never_waits_for_the_gpu(engine, monkeypatch):
    run = Runner.run

    def run_without_waiting(*given):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Runner, "run", run_without_waiting)
    found = answer(engine, *MIXED_JOBS[:2], *CATALOG_JOBS, Job(2, prompt_of(9), 9, EVERY_SETTING, logprobs=1))
    assert len(found.ids(2)[0]) == 9


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.5), ("float16", 0.06)])
def test_beams_in_16_bits_have_the_logprobs_that_float32_gives_them(model, reference, dtype, tolerance):
    job = Job(0, prompt_of(300), 20, Beams(), 20, logprobs=0)
    beams = answer(engine_under_test(model, dtype=dtype), job)[0]
    assert len(beams) == 20
    for beam in beams:
        expected = reference.logprobs([job.prompt + beam.token_ids])[0, range(299, 319), beam.token_ids]
        assert [logprob.value for logprob in beam.logprobs] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.gpu
def test_running_out_of_gpu_memory_at_start_up_names_the_setting(model):
    """Earlier tests leave memory with torch's allocator, which may be used again whatever the limit."""
    torch.cuda.empty_cache()
    held_gib, total_gib = torch.cuda.memory_reserved() / 2**30, torch.cuda.mem_get_info()[1] / 2**30
    torch.cuda.set_per_process_memory_fraction((held_gib + 1) / total_gib)  # enough for all but the cache
    try:
        with pytest.raises(SetupError, match=r"ran out of memory at start-up\. Lower cache_gb"):
            small_engine(model, device="cuda", cache_gb=held_gib + 1.5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
