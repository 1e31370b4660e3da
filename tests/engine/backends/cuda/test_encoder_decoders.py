"""Encoder-decoders on the GPU, against transformers on the CPU. Without a GPU, the CPU's kernels stand in."""

import pytest
import torch

from inferlab.engine.jobs import Beams, EarlyStopping, Job, LogitRules
from support.core import answer, catalog_job, prompt_of, small_engine
from support.seq2seq import VOCAB_SIZE, Seq2SeqReference, write_seq2seq

ON_GPU = torch.cuda.is_available()
SOURCES = [prompt_of(length, length, VOCAB_SIZE) for length in (150, 3, 40)]
RULES = LogitRules(min_tokens=4, repetition_penalty=1.2, no_repeat_ngram_size=2)
SETTINGS = {"min_new_tokens": 4, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module", params=["flan-t5", "bart"])
def family(request, tmp_path_factory):
    model = write_seq2seq(tmp_path_factory.mktemp("model"), request.param, with_tokenizer=False)
    return model, Seq2SeqReference(model)


def engine_under_test(model, **options):
    engine = small_engine(model, device="cuda" if ON_GPU else "cpu", **options)
    assert not ON_GPU or (engine.setup.backend, engine.setup.notes) == ("triton", ())
    return engine


def test_searches_and_greedy_answers_in_one_batch_are_those_of_transformers(family):
    model, reference = family
    start, eos = reference.config.decoder_start_token_id, reference.config.eos_token_id
    cases = [(source, width, rules) for source in SOURCES for width in (1, 5) for rules in (None, RULES)]
    jobs = [
        Job(n, [start], 30, stop_ids=frozenset({eos}), source=source, rules=rules, **_search(width))
        for n, (source, width, rules) in enumerate(cases)
    ]
    found = answer(engine_under_test(model), *jobs)
    for job, (source, width, rules) in zip(jobs, cases, strict=True):
        settings = {"num_beams": width, "max_new_tokens": 30, "forced_eos_token_id": None}
        ((ids, score),) = reference.generate(source, **settings, **SETTINGS if rules else {})
        (own,) = found[job.id]
        assert (reference.without_eos(own.token_ids), own.last.score) == (ids, pytest.approx(score, abs=2e-4))


def _search(width):
    return {"search": Beams(widths=(width,), early_stopping=EarlyStopping.HEURISTIC)} if width > 1 else {}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.5)])
def test_a_catalogs_items_have_the_scores_of_transformers(family, dtype, tolerance):
    model, reference = family
    start, items = reference.config.decoder_start_token_id, [[5, 6], [5], [7, 8, 9], [7, 3], [9, 9, 9]]
    search = Beams(length_penalty=0, early_stopping=EarlyStopping.NEVER)
    job = catalog_job(0, [start], items, search, len(items), eos_id=2, source=SOURCES[0])
    beams = answer(engine_under_test(model, dtype=dtype), job)[0]
    expected = {place: reference.sum_of(SOURCES[0], [*item, 2]) for place, item in enumerate(items)}
    assert {beam.last.item: beam.last.score for beam in beams} == pytest.approx(expected, abs=tolerance)
