"""Sampling against transformers' own logits processors, and against arithmetic."""

import gc
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from inferlab.engine.core.search.sampler import filtered_weights
from inferlab.engine.jobs import Job, Sampling
from support.core import answer, prompt_of, small_engine

PROMPT = prompt_of(40)


@pytest.fixture(scope="module")
def engine(model):
    return small_engine(model, cache_gb=0.05)


def expected_probabilities(logits, sampling):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, logits[None])
    logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k or logits.shape[1])(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits)[0].softmax(dim=-1)


def test_filters_agree_row_by_row_in_one_batch():
    settings = [
        Sampling(0.7),
        Sampling(1.0, top_k=5),
        Sampling(1.3, top_p=0.6),
        Sampling(0.5, min_p=0.1),
        Sampling(2.0, top_p=0.8, top_k=30, min_p=0.01),
        Sampling(1.0, top_p=1e-300),
    ]
    logits = 3 * torch.randn(len(settings), 200, generator=torch.Generator().manual_seed(0))
    for weights, row, sampling in zip(filtered_weights(logits, settings), logits, settings, strict=True):
        torch.testing.assert_close(weights / weights.sum(), expected_probabilities(row, sampling))


def test_draws_follow_the_distribution(engine, reference):
    sampling = Sampling(1.5, top_k=8, seed=3)
    expected = expected_probabilities(reference.logprobs([[5, 6]])[0, -1].double(), sampling)
    counts = Counter(ids[0] for ids in answer(engine, Job(0, [5, 6], 1, sampling, 1000)).ids(0))
    allowed = expected.nonzero()[:, 0].tolist()
    assert set(counts) <= set(allowed)
    assert chisquare([counts[token] for token in allowed], 1000 * expected[allowed].numpy()).pvalue > 0.001


def test_a_seed_fixes_the_answers_and_no_seed_does_not(engine):
    def draw(seed):
        return answer(engine, Job(0, PROMPT, 8, Sampling(1.0, seed=seed), 3)).ids(0)

    assert draw(-7) == draw(-7) != draw(7)
    assert len({tuple(ids) for ids in draw(7)}) == 3
    assert draw(None) != draw(None)


@pytest.mark.parametrize("temperature", [0.0, 1e-300, 1e-5])
def test_a_tiny_temperature_is_greedy(engine, reference, temperature):
    assert answer(engine, Job(0, PROMPT, 6, Sampling(temperature))).ids(0) == [reference.greedy(PROMPT, 6)]


def test_penalties_and_bias_agree_with_their_definitions(engine, reference):
    bias = {7: 6.0, 9: 5.0}

    def adjust(logits, generated):
        for token, value in bias.items():
            logits[token] += value
        logits = RepetitionPenaltyLogitsProcessor(1.2)(torch.tensor([PROMPT + generated]), logits[None])[0]
        for token, count in Counter(generated).items():
            logits[token] -= 0.4 * count + 0.3
        return logits

    sampling = Sampling(presence_penalty=0.3, frequency_penalty=0.4, repetition_penalty=1.2, logit_bias=bias)
    expected = reference.greedy(PROMPT, 30, adjust)
    assert 1 < expected.count(7) < 20
    assert answer(engine, Job(0, PROMPT, 30, sampling)).ids(0) == [expected]


def test_no_end_token_comes_before_min_tokens(engine):
    job = Job(0, PROMPT, 9, Sampling(min_tokens=4, logit_bias={2: 100.0}), stop_ids=frozenset({2}))
    (found,) = answer(engine, job)[0]
    assert found.token_ids.index(2) == 4 == len(found.token_ids) - 1
    assert found.last.finish_reason == "stop"


def test_logprobs_are_the_raw_ones(engine, reference):
    (found,) = answer(engine, Job(0, PROMPT, 3, Sampling(0.5, seed=0, logit_bias={7: 100.0}), logprobs=0))[0]
    expected = reference.logprobs([[*PROMPT, 7, 7]])[0, -3:, 7].tolist()
    assert [logprob.value for logprob in found.logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_cached_prompt_can_be_scored_with_nothing_generated(engine, reference):
    prompt = prompt_of(1024)
    answer(engine, Job(0, prompt[:500], 1))
    (found,) = answer(engine, Job(1, prompt, 0, logprobs=0, score_prompt=True))[1]
    expected = reference.logprobs([prompt])[0, range(1023), prompt[1:]].tolist()
    assert [logprob.value for logprob in found.first.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    assert (found.token_ids, found.last.finish_reason) == ([], "length")


def test_penalties_keep_nothing_of_the_vocabularys_size_for_each_sample(engine):
    def tensor_bytes():
        tensors = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_cpu]
        return sum(
            {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values()
        )

    def held_after_a_step(sampling):
        for job_id in range(300):
            engine.add(Job(job_id, [5], 3, sampling, 2, request="one"))
        engine.step()
        assert engine.stats().running == 600
        gc.collect()
        held = tensor_bytes()
        answer(engine)
        return held

    without = held_after_a_step(Sampling(1.0))  # the backend keeps its last pass's buffers
    sampling = Sampling(1.0, repetition_penalty=1.2, logit_bias=dict.fromkeys(range(512), 0.5))
    assert held_after_a_step(sampling) - without < 600 * 512 / 10
