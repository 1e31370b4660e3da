"""Searches and samples that keep to a catalog, against scoring its items with transformers."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from inferlab.engine.baseline.core import TransformersCore
from inferlab.engine.jobs import Beams, Job, Sampling
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from support.core import answer, answers_in, catalog_job, prompt_of, small_engine
from support.models import END_ID

WIDE = Beams(widths=(1000,))


@pytest.fixture(scope="module", params=["auto", "plain", "transformers"])
def engine(request, model):
    if request.param == "transformers":
        return TransformersCore(ModelFiles(model), EngineOptions(device="cpu", dtype="float32"))
    return small_engine(model, kernels=request.param, cache_gb=0.02)


def random_items(generator):
    """From so few tokens that items repeat and start each other. One of them may be the EOS token."""
    tokens = [END_ID, *generator.sample(range(3, 512), generator.choice([1, 3, 12]))]
    count = generator.choice([1, 2, 9, 30])
    return [generator.choices(tokens, k=generator.randint(1, 5)) for _ in range(count)]


def random_search(job_id, generator, widths):
    items = random_items(generator)
    search = Beams(generator.choice([0.0, 1.0, -1.0, 2.0]), widths=widths)
    n, eos_id = min(generator.choice([1, 4, 50]), max(widths)), generator.choice([None, END_ID])
    job = catalog_job(job_id, prompt_of(generator.randint(1, 40), job_id), items, search, n, eos_id)
    if generator.random() < 0.4:
        job = replace(job, max_tokens=generator.randint(job.catalog.shortest, job.max_tokens))
    return job, items


def assert_ranked_as(found, expected, job, items):
    assert [beam.last.item for beam in found] == [item for item, _ in expected]
    assert [beam.last.score for beam in found] == pytest.approx([score for _, score in expected], rel=1e-4)
    assert all(answers_in(job, items)[tuple(beam.token_ids)] == beam.last.item for beam in found)
    assert {(beam.last.finish_reason, beam.last.choices) for beam in found} == {("stop", len(expected))}


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_search_equals_scoring_every_item(engine, reference, seed):
    generator = random.Random(seed)
    cases = [random_search(job_id, generator, (1000,)) for job_id in range(8)]
    found = answer(engine, *(job for job, _ in cases))
    for job, items in cases:
        assert_ranked_as(found[job.id], reference.every_item(job, items), job, items)


@pytest.mark.parametrize("widths", [(1,), (3,), (2, 6, 1), (1, 4)], ids=str)
def test_a_narrow_search_follows_the_rules(engine, reference, widths):
    generator = random.Random(str(widths))
    cases = [random_search(job_id, generator, widths) for job_id in range(8)]
    found = answer(engine, *(job for job, _ in cases))
    for job, items in cases:
        assert_ranked_as(found[job.id], reference.catalog_beams(job, items), job, items)


@pytest.mark.parametrize("a_step_late", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_preemption_changes_no_answer(model, reference, monkeypatch, seed, a_step_late):
    monkeypatch.setattr("inferlab.engine.core.search.beam.RESERVED_STEPS", 1)
    monkeypatch.setattr("inferlab.engine.backends.plain.PlainBackend.queues_ahead", a_step_late)
    monkeypatch.setattr("inferlab.engine.core.startup.self_test", lambda *_, graphs: None)
    generator = random.Random(seed)
    cases = [random_search(job_id, generator, (1000,)) for job_id in range(12)]
    long_items = [[first, *prompt_of(40, first)] for first in range(3, 9)]
    for job_id in (12, 13, 14):
        cases.insert(0, (catalog_job(job_id, prompt_of(9, job_id), long_items, WIDE, 6, END_ID), long_items))
    samples = [
        catalog_job(job_id, prompt_of(15), long_items, Sampling(1.0, seed=job_id), 3)
        for job_id in range(20, 24)
    ]
    engine = small_engine(model, kernels="plain", cache_gb=24 * 16 * 1024 / 2**30)
    found = answer(engine, *(job for job, _ in cases[:3]), *samples, *(job for job, _ in cases[3:]))
    assert engine.stats().preemptions > 3
    assert engine.stats().free_pages + engine.stats().cached_pages == 24
    for job, items in cases:
        assert_ranked_as(found[job.id], reference.every_item(job, items), job, items)
    undisturbed = answer(small_engine(model), *samples)
    for job in samples:
        assert (
            found.ids(job.id)
            == undisturbed.ids(job.id)
            == [long_items[one.last.item] for one in found[job.id]]
        )


def test_catalogs_mix_with_any_other_request(engine):
    generator = random.Random(0)
    items = [generator.choices(range(3, 200), k=3) for _ in range(900)]
    wide = catalog_job(0, prompt_of(20), items, Beams(widths=(150,)), 20)
    jobs = [
        wide,
        Job(1, prompt_of(9), 5, Beams(), 4),
        replace(wide, id=2, prompt=prompt_of(5, 1)),
        Job(3, prompt_of(7), 6),
        catalog_job(4, prompt_of(4), items[:50], Sampling(), eos_id=END_ID),
        catalog_job(5, prompt_of(4), items[50:], Beams(), 9, END_ID),
    ]
    together = answer(engine, *jobs)
    assert [together.ids(job.id) for job in jobs] == [answer(engine, job).ids(job.id) for job in jobs]


@pytest.mark.parametrize("seed", range(3))
def test_greedy_decoding_takes_the_likeliest_token_that_leads_to_an_item(engine, reference, seed):
    generator = random.Random(seed)
    cases = [random_search(job_id, generator, (1,)) for job_id in range(8)]
    cases = [(replace(job, search=Sampling()), items) for job, items in cases]
    found = answer(engine, *(job for job, _ in cases))
    for job, items in cases:
        answers, tokens = answers_in(job, items), ()
        while tokens not in answers:
            allowed = {one[len(tokens)] for one in answers if one[: len(tokens)] == tokens}
            logprobs = reference.logprobs([[*job.prompt, *tokens]])[0, -1]
            tokens += (max(allowed, key=lambda token: logprobs[token]),)
        (sample,) = found[job.id]
        assert (sample.token_ids, sample.last.item) == (list(tokens), answers[tokens])
        assert sample.last.finish_reason == "stop"


def test_samples_are_drawn_from_the_models_odds_among_the_allowed_tokens(engine, reference):
    items = [[5], [9], [70], [300]]
    job = catalog_job(0, prompt_of(6), items, Sampling(temperature=2.0, seed=1), 1000)
    counts = Counter(sample.last.item for sample in answer(engine, job)[0])
    odds = (reference.logprobs([job.prompt])[0, -1, [5, 9, 70, 300]] / 2).softmax(-1)
    assert [counts[item] / 1000 for item in range(4)] == pytest.approx(odds.tolist(), abs=0.05)


def test_a_step_has_rows_only_for_beams_that_are_alive(model, reference):
    engine = small_engine(model, max_batch_rows=3)
    items = [[5, 6, 7], [5, 6, 8], [9], [10, 11], [10, 12, 13, 14]]
    answer(engine, catalog_job(0, prompt_of(4), items, WIDE, 5))
    assert engine.stats().decode_rows == len([[5], [10], [5, 6], [10, 12], [10, 12, 13]])
    answer(engine, catalog_job(1, prompt_of(4), items, WIDE, 5, max_tokens=3))
    assert engine.stats().decode_rows - 5 == len([[5], [10], [5, 6]])


def test_beams_in_a_catalog_report_raw_logprobs(model, reference):
    job = catalog_job(0, prompt_of(9), [[5, 6], [5], [7, 8, 9], [7, 3]], WIDE, 4, END_ID, logprobs=3)
    for beam in answer(small_engine(model), job)[0]:
        rows = reference.logprobs([job.prompt + beam.token_ids])[0, 8:-1]
        for row, token, logprob in zip(rows, beam.token_ids, beam.logprobs, strict=True):
            assert logprob.value == pytest.approx(float(row[token]), abs=1e-4)
            assert [token for token, _ in logprob.top] == row.topk(3).indices.tolist()


@pytest.mark.parametrize(("widths", "n"), [((9,), 2), ((2, 12, 5), 4), ((6, 1), 6)], ids=str)
@pytest.mark.parametrize("stop_ids", [frozenset(), frozenset(range(0, 512, 9))], ids=["no end", "many ends"])
def test_with_no_catalog_the_widths_say_how_many_beams_live_on(engine, reference, widths, n, stop_ids):
    job = Job(0, prompt_of(11), 5, Beams(widths=widths), n, stop_ids)
    found, expected = answer(engine, job)[0], reference.beams(job)
    assert [beam.token_ids for beam in found] == [tokens for tokens, _ in expected]
    assert [beam.last.score for beam in found] == pytest.approx([score for _, score in expected], rel=1e-4)
