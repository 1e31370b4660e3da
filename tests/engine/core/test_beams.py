"""Beam search against a plain reading of its rules on transformers' forward pass."""

from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from inferlab.engine.jobs import Beams, Job, Sampling
from support.core import Reference, answer, beam_score, prompt_of, small_engine
from support.models import SMOLLM

COMMON_ENDS = frozenset(range(0, 512, 9))


@pytest.fixture(scope="module", params=["auto", "plain"])
def engine(request, model):
    return small_engine(model, kernels=request.param, cache_gb=0.02)


def assert_like_reference(found, expected):
    assert [beam.token_ids for beam in found] == [tokens for tokens, _ in expected]
    assert [beam.last.score for beam in found] == pytest.approx([score for _, score in expected], rel=1e-4)


@pytest.mark.parametrize("width", [1, 2, 7, 40])
@pytest.mark.parametrize("stop_ids", [frozenset(), COMMON_ENDS], ids=["no end", "many ends"])
def test_beams_follow_the_rules(engine, reference, width, stop_ids):
    job = Job(0, prompt_of(21, width), 9, Beams(), width, stop_ids)
    assert_like_reference(answer(engine, job)[0], reference.beams(job))


@pytest.mark.parametrize("width", [2, 7, 40])
def test_with_no_end_token_beams_are_those_of_transformers_own_search(engine, reference, width):
    job = Job(0, prompt_of(21, width), 9, Beams(length_penalty=0), width)
    assert_like_reference(answer(engine, job)[0], reference.own_beams(job.prompt, width, 9))


def test_smollms_beams_are_those_of_transformers_own_search():
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode("The three largest rivers of Europe are")
    found = answer(small_engine(SMOLLM, cache_gb=0.05), Job(0, prompt, 8, Beams(length_penalty=0), 6))[0]
    assert_like_reference(found, Reference(SMOLLM).own_beams(prompt, 6, 8))


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 0.5, 2.0])
def test_a_search_stops_once_no_beam_can_enter_and_gives_the_whole_searchs_answer(
    engine, reference, length_penalty
):
    job = Job(0, prompt_of(60), 20, Beams(length_penalty), 4, COMMON_ENDS)

    def is_decided(live, pool):
        """Even if the best live beam lost nothing more, at whatever length it ended."""
        scores = sorted((beam_score(job, *beam) for beam in pool), reverse=True)
        tokens, total = live[0]
        hopes = [total / (60 + length) ** length_penalty for length in range(len(tokens), 21)]
        return len(scores) >= 4 and max(hopes) < scores[3]

    needed = 1 + [is_decided(*step) for step in reference.beam_steps(job)].index(True)
    steps = engine.stats().steps
    assert_like_reference(answer(engine, job)[0], reference.beams(job))
    assert engine.stats().steps - steps == needed < 20


def test_a_search_wider_than_one_block_of_logits_follows_the_rules(engine, reference):
    job = Job(0, prompt_of(4), 3, Beams(), 130, COMMON_ENDS)
    assert_like_reference(answer(engine, job)[0], reference.beams(job))


def test_an_ignored_end_token_in_the_last_place_adds_no_length(engine, reference):
    job = Job(0, prompt_of(3), 2, Beams(eos_ids=frozenset(range(0, 512, 2))), 12)
    assert_like_reference(answer(engine, job)[0], reference.beams(job))


def test_a_width_past_the_vocabulary_gives_the_beams_that_there_are(engine, reference):
    job = Job(0, prompt_of(4), 1, Beams(), 600)
    found = answer(engine, job)[0]
    assert sorted(beam.token_ids[0] for beam in found) == list(range(512))
    assert {beam.last.choices for beam in found} == {512}


def test_all_beams_may_end_on_the_first_step(engine, reference):
    job = Job(0, prompt_of(4), 8, Beams(), 3, frozenset(range(512)))
    found = answer(engine, job)[0]
    assert_like_reference(found, reference.beams(job))
    assert [beam.last.finish_reason for beam in found] == ["stop"] * 3


def test_beams_are_the_same_alone_and_in_a_mixed_batch(engine):
    jobs = [
        Job(0, prompt_of(40), 12, Beams(), 20, COMMON_ENDS),
        Job(1, prompt_of(3), 30, Sampling(temperature=1.0, seed=1), 2),
        Job(2, prompt_of(17, 1), 6, Beams(), 3),
    ]
    together = answer(engine, *jobs)
    assert [together.ids(job.id) for job in jobs] == [answer(engine, job).ids(job.id) for job in jobs]


def test_a_stop_checker_sees_twice_the_width_for_each_beam_and_changes_nothing(engine):
    seen = []
    job = Job(0, prompt_of(9), 4, Beams(), 3)
    checked = replace(
        job, search=Beams(stop_checker=lambda beams, candidates: seen.append((beams, candidates)))
    )
    wider = Job(1, prompt_of(9, 1), 4, Beams(), 8)
    assert answer(engine, checked, wider).ids(0) == answer(engine, job).ids(0)
    assert [[len(beam) for beam in beams] for beams, _ in seen] == [[0], [1] * 3, [2] * 3, [3] * 3]
    assert {len(row) for _, candidates in seen for row in candidates} == {6}


def test_a_stop_checker_finishes_the_candidates_that_it_marks(engine, reference):
    def finishes(tokens):
        return len(tokens) > 1 and sum(tokens[-2:]) % 7 == 0

    def stop_checker(beams, candidates):
        return [
            [finishes([*beam, token]) for token in row] for beam, row in zip(beams, candidates, strict=True)
        ]

    job = Job(0, prompt_of(9), 7, Beams(stop_checker=stop_checker), 5)
    found = answer(engine, job)[0]
    assert_like_reference(found, reference.beams(job, finishes))
    assert "stop" in {beam.last.finish_reason for beam in found}


def test_beams_report_the_logprobs_of_their_own_path(engine, reference):
    job = Job(0, prompt_of(9), 5, Beams(), 2, COMMON_ENDS, logprobs=6)
    for beam in answer(engine, job)[0]:
        rows = reference.logprobs([job.prompt + beam.token_ids])[0, 8:-1]
        for row, token, logprob in zip(rows, beam.token_ids, beam.logprobs, strict=True):
            assert logprob.value == pytest.approx(float(row[token]), abs=1e-4)
            assert [token for token, _ in logprob.top] == row.topk(6).indices.tolist()
