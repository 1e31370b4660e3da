"""An encoder-decoder's sources: each is encoded and stored once, and never taken for another."""

import random
from dataclasses import replace

import pytest

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import Beams, EarlyStopping, Job, LogitRules, Sampling
from inferlab.engine.models.model import Model
from support.core import Answers, answer, before_each_block, held_pages, prompt_of, small_engine
from support.seeds import seeds
from support.seq2seq import VOCAB_SIZE, write_seq2seq

PAGE_GB = 2 * 2 * 3 * 32 * 16 * 4 / 2**30  # layers, keys and values, heads, size, tokens
BEAMS = Beams(early_stopping=EarlyStopping.HEURISTIC)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return write_seq2seq(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="module")
def uncached(t5):
    return small_engine(t5, prefix_caching=False)


@pytest.fixture
def encoded(monkeypatch):
    """The count of tokens in each of the encoder's passes."""
    passes, encode = [], Model._encode
    monkeypatch.setattr(
        Model, "_encode", lambda *given: passes.append(len(given[1].unread.slots)) or encode(*given)
    )
    return passes


def source_of(length, seed=0):
    return prompt_of(length, seed, VOCAB_SIZE)


def job_for(job_id, source, max_tokens=20, search=None, n=1, **fields):
    return Job(job_id, [0], max_tokens, search or Sampling(), n, source=source, **fields)


def test_sources_are_encoded_once_and_together_with_no_padding(t5, encoded):
    searches = [(BEAMS, 5), (Sampling(1.0), 7), (Sampling(), 1)]
    jobs = [job_for(n, source_of(length), 9, *searches[n]) for n, length in enumerate((3, 50, 21))]
    answer(small_engine(t5, prefix_caching=False), *jobs)
    assert encoded == [3 + 50 + 21]


def test_all_beams_read_one_copy_of_their_source(t5):
    engine = small_engine(t5)
    engine.add(job_for(0, source_of(160), 3, BEAMS, 80))
    engine.step()
    assert held_pages(engine) == 160 // 16 + 1 + 80 * 2 // 16


def test_only_an_equal_source_with_an_equal_salt_is_reused(t5, uncached, encoded):
    engine, source = small_engine(t5), source_of(40)
    jobs = [job_for(0, one, 40) for one in (source, [*source[:-1], 7], source[:32], source)]
    jobs.append(replace(jobs[0], cache_salt=b"other"))
    found = [answer(engine, job)[0][0] for job in jobs]
    assert ([one.last.cached_tokens for one in found], encoded) == ([0, 0, 0, 40, 0], [40, 40, 32, 40])
    assert [[one.token_ids] for one in found] == [answer(uncached, job).ids(0) for job in jobs]


def test_an_equal_start_of_the_decoder_is_not_reused_under_another_source(t5, uncached):
    engine = small_engine(t5)
    first, second = (Job(0, source_of(40), 1, logprobs=0, source=source_of(9, seed)) for seed in (1, 2))
    answer(engine, first)
    (found,), (alone,) = answer(engine, second)[0], answer(uncached, second)[0]
    assert (found.last.cached_tokens, found.logprobs[0].value) == (0, pytest.approx(alone.logprobs[0].value))


def test_a_source_is_read_whole_and_a_long_one_in_a_step_of_its_own(t5, encoded):
    jobs = [job_for(n, source_of(length, n)) for n, length in enumerate((10, 15, 100, 8, 30))]
    answer(small_engine(t5, max_prefill_tokens=32), *jobs)
    assert encoded == [25, 100, 8, 30]


def test_a_source_counts_against_the_cache_and_the_context(t5):
    with pytest.raises(RequestError, match=r"145 prompt tokens.*cache_gb"):
        small_engine(t5, cache_gb=10 * PAGE_GB).add(job_for(0, source_of(145), 2))
    assert answer(small_engine(t5, cache_gb=10 * PAGE_GB), job_for(0, source_of(144), 2)).ids(0)


@pytest.mark.parametrize("shares_the_source", [False, True])
def test_an_abort_leaves_no_unwritten_source_behind(t5, uncached, encoded, shares_the_source):
    engine, large = small_engine(t5), job_for(0, source_of(150))
    small = job_for(1, source_of(150) if shares_the_source else source_of(9))
    expected = answer(uncached, large, small)
    encoded.clear()
    engine.add(large)
    engine.add(small)
    assert answer(engine, so_far=engine.step(aborted={0})).ids(1) == expected.ids(1)
    assert answer(engine, large).ids(0) == expected.ids(0)
    assert encoded == ([150] if shares_the_source else [159, 9, 150])


def random_job(generator, job_id):
    rules = generator.choice([None, LogitRules(3, 1.3, 2), LogitRules(bad_words=((5,),), forced_last_id=1)])
    source = source_of(generator.choice([2, 16, 45]), generator.randrange(3))
    job = job_for(job_id, source, generator.choice([1, 6, 50]), stop_ids=frozenset({1}), rules=rules)
    if generator.random() < 0.5:
        return replace(job, search=BEAMS, n=generator.randint(1, 4))
    return replace(job, search=Sampling(generator.choice([0.0, 1.0]), seed=job_id), n=generator.randint(1, 5))


@pytest.mark.parametrize("seed", seeds(0, 1, out_of=8))
def test_random_traffic_gets_the_answers_given_alone(t5, uncached, monkeypatch, seed):
    generator, aborted, lost = random.Random(seed), set(), set()
    jobs = [random_job(generator, job_id) for job_id in range(30)]
    jobs.insert(20, job_for(30, source_of(15), 70, Sampling(1.0, seed=0), 12))  # which outgrows the cache
    alone = {job.id: answer(uncached, job).ids(job.id) for job in jobs}
    # Odd seeds take results a step late, as a GPU does.
    monkeypatch.setattr(PlainBackend, "queues_ahead", bool(seed % 2))
    limits = {"cache_gb": 24 * PAGE_GB, "max_batch_rows": 20, "max_prefill_tokens": 40}
    engine = small_engine(t5, kernels="plain" if seed % 2 else "auto", prefix_caching=seed < 6, **limits)

    def abort_sometimes():
        if generator.random() < 0.01:
            aborted.add(generator.choice(list(engine._scheduler.running)).job.id)

    before_each_block(monkeypatch, abort_sometimes)
    answers, arriving = Answers(), list(jobs)
    while arriving or engine.busy():
        if arriving and generator.random() < 0.4:
            engine.add(arriving.pop())
        answers.add(engine.step(aborted))
        while aborted:
            lost.add(victim := aborted.pop())
            engine.end(victim)

    assert {job.id: answers.ids(job.id) for job in jobs if job.id not in lost} == {
        job_id: ids for job_id, ids in alone.items() if job_id not in lost
    }
    assert 0 < len(lost) < 15
    assert engine.stats().preemptions > 0
    assert held_pages(engine) == 0
