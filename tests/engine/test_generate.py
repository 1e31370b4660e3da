"""Faults that other engines have had, on both cores, against transformers' forward pass."""

import asyncio
import json
import math
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferlab.engine import LLM, EngineOptions, EngineStopped, RequestError
from inferlab.engine.requests.tokenizer import Pieces, Tokenizer
from support.serving import until

OPTIONS = EngineOptions(device="cpu", dtype="float32")
PROMPT = [300, 301, 302, 303]
CONTEXT = 1024
BEAMS = {"use_beam_search": True, "n": 4, "max_tokens": 6}


@pytest.fixture(scope="module", params=["builtin", "transformers"])
def core(request):
    return request.param


@pytest.fixture(scope="module")
def llm(tiny_model, core):
    with LLM(tiny_model, OPTIONS, core=core) as llm:
        yield llm


@pytest.fixture(scope="module")
def logprobs_of(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def ids_of(outputs):
    return [output.token_ids for output in outputs]


def test_echo_with_no_new_tokens_scores_the_prompt(llm, logprobs_of, reference):
    (output,) = llm.generate(PROMPT, echo=True, max_tokens=0, logprobs=2)
    expected = logprobs_of(PROMPT)
    assert (output.text, output.token_ids, output.finish_reason) == (reference.decode(PROMPT), [], "length")
    assert [token.id for token in output.logprobs] == PROMPT
    assert output.logprobs[0].logprob is None
    for place, token in enumerate(output.logprobs[1:]):
        assert token.logprob == pytest.approx(expected[place, token.id].item(), abs=1e-4)
        assert [other.id for other in token.top] == expected[place].topk(2).indices.tolist()


def test_logprobs_are_raw_whatever_the_sampling(llm, logprobs_of):
    for output in llm.generate(PROMPT, n=2, max_tokens=5, logprobs=0, temperature=3, repetition_penalty=2):
        expected = logprobs_of(PROMPT + output.token_ids)[len(PROMPT) - 1 :]
        values = [expected[place, token].item() for place, token in enumerate(output.token_ids)]
        assert [token.logprob for token in output.logprobs] == pytest.approx(values, abs=1e-4)


def test_a_prompt_of_exactly_the_context_length_can_be_scored_but_not_continued(llm, logprobs_of):
    prompt = [place % 509 for place in range(CONTEXT)]
    _, *scored = llm.generate(prompt, echo=True, max_tokens=0, logprobs=0)[0].logprobs
    expected = logprobs_of(prompt)[range(CONTEXT - 1), prompt[1:]].tolist()
    assert [token.logprob for token in scored] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(RequestError, match="1024 prompt tokens plus max_tokens=1 exceed"):
        llm.generate([5] * CONTEXT, max_tokens=1)
    assert len(llm.generate([5] * (CONTEXT - 1), max_tokens=1)[0].token_ids) == 1


def test_truncation_to_exactly_the_context_length(llm):
    fields = {"truncate_prompt_tokens": CONTEXT}
    assert llm.generate(PROMPT, **fields)[0].prompt_token_ids == PROMPT
    assert len(llm.generate([5] * 2000, echo=True, max_tokens=0, **fields)[0].prompt_token_ids) == CONTEXT
    with pytest.raises(RequestError, match="truncate_prompt_tokens=-1"):
        llm.chat([{"role": "user", "content": "x" * 2000}], **fields)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-300}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}],
)
def test_a_tiny_temperature_or_a_tight_cut_is_greedy_and_never_nan(llm, fields):
    # At its ninth token two logits are 2e-5 apart, which a temperature of 1e-5 rightly still samples from.
    (output,) = llm.generate(PROMPT, logprobs=1, max_tokens=8, **fields)
    assert output.token_ids == llm.generate(PROMPT, temperature=0, max_tokens=8)[0].token_ids
    assert all(math.isfinite(token.logprob) for token in output.logprobs)


def test_a_seed_gives_the_same_samples_in_any_company(llm):
    alone = ids_of(llm.generate(PROMPT, seed=-7, n=3))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda seed: ids_of(llm.generate(PROMPT, seed=seed, n=3)), [1, -7, None, -7]))
    assert answers[1] == answers[3] == alone != answers[0]
    assert len(set(map(tuple, alone))) == 3


@pytest.mark.parametrize("fields", [{"temperature": 0, "repetition_penalty": 1.5}, BEAMS])
def test_prompts_of_different_lengths_answer_together_as_alone(llm, fields):
    prompts = [PROMPT, [7], list(range(40, 70))]
    alone = [ids for prompt in prompts for ids in ids_of(llm.generate(prompt, **fields))]
    assert ids_of(llm.generate(prompts, **fields)) == alone


def test_min_tokens_holds_off_the_end_token(llm):
    (output,) = llm.generate(PROMPT, logit_bias={2: 100}, min_tokens=3, temperature=0)
    assert (len(output.token_ids), output.token_ids[-1], output.finish_reason) == (4, 2, "stop")


def test_a_stop_string_ends_only_its_own_sample(llm):
    fields = {"n": 6, "seed": 3, "max_tokens": 12, "ignore_eos": True}
    free = [output.text for output in llm.generate(PROMPT, **fields)]
    stopped = llm.generate(PROMPT, stop=" f", **fields)
    assert [output.text for output in stopped] == [text.partition(" f")[0] for text in free]
    assert {output.finish_reason for output in stopped} == {"stop", "length"}


def test_a_sample_that_meets_a_stop_string_takes_no_more_steps(llm):
    before = llm.parts.loop.stats.steps
    (output,) = llm.generate(PROMPT, logit_bias={300: 100}, stop=" ", max_tokens=1000)
    llm.generate(PROMPT, max_tokens=1)  # so that the figures below are from after the stop
    until(lambda: llm.parts.loop.stats.running == 0)
    assert output.finish_reason == "stop"
    assert llm.parts.loop.stats.steps - before < 1000


def test_a_bias_past_100_counts_as_100(llm, logprobs_of):
    likeliest, second = logprobs_of(PROMPT)[-1].topk(2).indices.tolist()
    (output,) = llm.generate(PROMPT, logit_bias={likeliest: 100, second: 1000}, temperature=0, max_tokens=1)
    assert output.token_ids == [likeliest]


def test_a_checkpoints_own_sampling_defaults_never_apply(llm, tiny_model, core, tmp_path):
    (expected,) = llm.generate(PROMPT, temperature=0)
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": expected.token_ids}))
    with LLM(str(folder), OPTIONS, core=core) as other:
        assert other.generate(PROMPT, temperature=0)[0].token_ids == expected.token_ids


def test_each_of_a_models_end_tokens_ends_an_answer(tiny_model, core, tmp_path):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    for name, ids in (("config.json", 50), ("generation_config.json", [60, 70])):
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | {"eos_token_id": ids})
        )
    with LLM(str(folder), OPTIONS, core=core) as llm:
        for end in (2, 50, 60, 70):  # the first is the tokenizer's
            (output,) = llm.generate(PROMPT, logit_bias={end: 100})
            assert (output.token_ids, output.text, output.finish_reason) == ([end], "", "stop")
            assert llm.generate(PROMPT, logit_bias={end: 100}, ignore_eos=True)[0].token_ids == [end] * 16
        # Every token is a candidate, and this penalty puts the shorter beams first.
        fields = {"use_beam_search": True, "n": 256, "max_tokens": 1, "length_penalty": -10}
        beams = llm.generate(PROMPT, include_stop_str_in_output=True, **fields)
        assert sorted(beam.token_ids[0] for beam in beams if beam.finish_reason == "stop") == [2, 50, 60, 70]


def test_all_beams_may_end_on_the_first_step(llm, logprobs_of):
    fields = {**BEAMS, "stop_token_ids": list(range(512))}
    best = logprobs_of(PROMPT)[-1].topk(4)
    beams = llm.generate(PROMPT, **fields)
    assert [(beam.text, beam.token_ids, beam.finish_reason) for beam in beams] == [("", [], "stop")] * 4
    assert [beam.score for beam in beams] == pytest.approx((best.values / len(PROMPT)).tolist(), abs=1e-4)
    kept = llm.generate(PROMPT, include_stop_str_in_output=True, **fields)
    assert ids_of(kept) == best.indices[:, None].tolist()


def test_a_width_past_the_vocabulary_gives_each_beam_once(tiny_model):
    with LLM(tiny_model, OPTIONS) as llm:
        beams = llm.generate(PROMPT, use_beam_search=True, n=600, max_tokens=1, ignore_eos=True)
    assert sorted(ids_of(beams)) == [[token] for token in range(512)]


def test_beams_do_not_run_past_a_stop_string(llm, reference, logprobs_of):
    prompt = next(
        [token] for token in range(300, 512) if llm.generate([token], **BEAMS)[0].text[:10].isascii()
    )
    best = llm.generate(prompt, **BEAMS)[0].token_ids[:3]
    stop = reference.decode(best[1:])
    beams = llm.generate(prompt, stop=stop, **BEAMS)
    assert not any(stop in beam.text for beam in beams)
    (stopped,) = [beam for beam in beams if beam.token_ids == best]
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (
        reference.decode(best[:1]),
        "stop",
        stop,
    )
    # It was ranked as three tokens long, so the search itself ended it.
    total = logprobs_of(prompt + best)[range(3), best].sum().item()
    assert stopped.score == pytest.approx(total / 4, abs=1e-4)


def test_beams_show_special_tokens_only_on_request(llm):
    fields = {"use_beam_search": True, "n": 256, "max_tokens": 1, "ignore_eos": True}
    prompts = [[token] for token in range(300, 304)]
    assert not any("<|" in beam.text for beam in llm.generate(prompts, **fields))
    assert any("<|" in beam.text for beam in llm.generate(prompts, skip_special_tokens=False, **fields))


def test_detokenize_candidates_decodes_each_one_and_changes_nothing(llm, monkeypatch):
    decoded, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: decoded.append(ids) or decode(self, ids))
    plain = llm.generate(PROMPT, ignore_eos=True, **BEAMS)
    assert decoded == []
    assert llm.generate(PROMPT, ignore_eos=True, detokenize_candidates=True, **BEAMS) == plain
    assert list(map(len, decoded)) == [1] * (1 + 5 * 4) * 8  # one beam, then four, with eight candidates each


def test_the_step_loop_leaves_a_wide_searchs_candidates_to_the_caller(llm, monkeypatch):
    threads = []
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: threads.append(threading.current_thread()))
    fields = {**BEAMS, "n": 200, "max_tokens": 3, "ignore_eos": True}
    assert llm.generate(PROMPT, detokenize_candidates=True, **fields) == llm.generate(PROMPT, **fields)
    assert len(threads) == (1 + 2 * 200) * 400
    assert threads.count(threading.current_thread()) == 2 * (200 * 400 - 2**14)


def test_a_step_that_runs_out_of_memory_fails_its_request_and_no_later_one(llm, monkeypatch):
    prompt = list(range(100, 200))
    expected = llm.generate(prompt, temperature=0)[0].token_ids
    llm.reset_prefix_cache()
    llm.generate([7] * 500, max_tokens=1)  # so that no page happens to hold the prompt's keys
    llm.reset_prefix_cache()
    with monkeypatch.context() as patch:
        for owner, name in ((torch.Tensor, "index_select"), (torch.nn.functional, "embedding")):
            patch.setattr(owner, name, lambda *_: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(MemoryError, match="cache_gb"):
            llm.generate(prompt)
    assert llm.generate(prompt, temperature=0)[0].token_ids == expected


def test_with_no_file_descriptor_left_the_engine_still_answers(llm, monkeypatch):
    expected = llm.generate(PROMPT, temperature=0)
    monkeypatch.setattr("inferlab.engine.backends.threads.LOOK_EVERY_S", 0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
    try:
        found = llm.generate(PROMPT, temperature=0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == expected


def test_without_detokenizing_nothing_is_decoded(llm, monkeypatch):
    monkeypatch.delattr(Tokenizer, "decode")
    monkeypatch.setattr(Pieces, "__getitem__", None, raising=False)
    for fields in ({"logprobs": 3, "echo": True, "max_tokens": 6}, BEAMS):
        for output in llm.generate(PROMPT, detokenize=False, ignore_eos=True, **fields):
            assert (output.text, len(output.token_ids)) == ("", 6)


def test_a_stream_joins_to_the_whole_and_closing_it_aborts(llm):
    async def read():
        pieces = [piece async for piece in llm.stream(prompt=PROMPT, temperature=0)]
        endless = llm.stream(prompt=PROMPT, n=50, max_tokens=1000, ignore_eos=True)
        await anext(endless)
        await endless.aclose()
        return pieces

    before = llm.parts.loop.stats.steps
    assert "".join(piece.text for piece in asyncio.run(read())) == llm.generate(PROMPT, temperature=0)[0].text
    until(lambda: llm.parts.loop.stats.running == 0)
    assert llm.parts.loop.stats.steps - before < 1000


def test_in_python_a_misspelt_field_or_a_lone_surrogate_is_an_error(llm):
    with pytest.raises(RequestError, match="Did you mean max_tokens"):
        llm.generate("a", max_token=3)
    for prompt, fields in (("\ud800", {}), ("a", {"stop": "\ud800", **BEAMS})):
        with pytest.raises(RequestError, match=r"(?i)unicode"):
            llm.generate(prompt, **fields)
    with pytest.raises(RequestError, match="finite"):
        llm.generate("a", temperature=math.nan)


def test_closing_the_engine_ends_what_is_unfinished(tiny_model, core):
    with ThreadPoolExecutor(1) as pool:
        with LLM(tiny_model, OPTIONS, core=core) as llm:
            answer = pool.submit(llm.generate, PROMPT, n=100, max_tokens=1000, ignore_eos=True)
            until(lambda: llm.parts.loop.stats.running)
        assert isinstance(answer.exception(), EngineStopped)
    with pytest.raises(EngineStopped, match="shut down"):
        llm.generate(PROMPT)
