"""8-bit weights and a 16-bit cache: near to transformers' float32, and refused where they cannot run."""

import math

import pytest
import torch

from inferlab.engine import LLM, EngineOptions, SetupError
from inferlab.engine.backends.choice import choose_dtype, choose_precision
from inferlab.engine.backends.int8 import int8_linear
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.backends.storage import Storage
from inferlab.engine.jobs import Beams, Job
from inferlab.engine.models.config import HEAD
from inferlab.engine.models.families import describe, read_config
from inferlab.engine.models.model import Model
from inferlab.engine.models.weights import random_weights
from support.core import Reference, answer, prompt_of, rounded_by_rows, small_engine

INT8, HALF_CACHE = {"quantization": "int8"}, {"cache_dtype": "float16"}


def answers_of(folder, kernels, options):
    """Each answer's prompt and tokens, and all their logprobs."""
    engine = small_engine(folder, kernels=kernels, **options)
    assert options.items() <= vars(engine.setup).items()
    jobs = Job(0, prompt_of(40), 20, Beams(), 3, logprobs=0), Job(1, prompt_of(50), 60, logprobs=0)
    found = answer(engine, *jobs)
    texts = [(job.prompt, one.token_ids) for job in jobs for one in found[job.id]]
    return texts, torch.tensor([each.value for job in jobs for one in found[job.id] for each in one.logprobs])


def scored_by(reference, texts):
    rows = [reference.logprobs([prompt + tokens])[0, len(prompt) - 1 :] for prompt, tokens in texts]
    return torch.cat([own[range(len(tokens)), tokens] for own, (_, tokens) in zip(rows, texts, strict=True)])


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", ["model", "hybrid"])
def test_with_a_16_bit_cache_logprobs_stay_near_those_of_transformers(request, family, kernels):
    folder = request.getfixturevalue(family)
    texts, found = answers_of(folder, kernels, HALF_CACHE)
    gap = (found - scored_by(Reference(folder), texts)).abs().max()
    assert 1e-5 < gap < 0.01  # above float32's rounding, so the option took effect


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", ["model", "hybrid"])
def test_in_int8_logprobs_err_as_much_as_transformers_with_rounded_layers(request, family, kernels):
    """Random weights make no outliers, so mixing neither helps nor hurts."""
    folder = request.getfixturevalue(family)
    texts, found = answers_of(folder, kernels, INT8 | HALF_CACHE)
    exact, textbook = (scored_by(Reference(folder, int8), texts) for int8 in (False, True))
    assert 0.5 < (found - exact).norm() / (textbook - exact).norm() < 1.5


@pytest.mark.parametrize("is_tied", [True, False])
def test_in_int8_the_best_logit_is_exact_where_the_head_is_the_embedding(model, is_tied):
    """Any other head would have to be held twice."""
    config, cpu = describe(read_config(model)), torch.device("cpu")
    tied = (HEAD, config.decoder.embedding) if is_tied else (HEAD,)
    weights = random_weights(cpu, torch.float32, tied)
    head = Model(config, PlainBackend(config, cpu, torch.float32, Storage(int8_weights=True)), weights).head
    hidden = torch.randn(20, config.hidden_size)
    exact = hidden @ weights(HEAD, (config.vocab_size, config.hidden_size)).T
    assert torch.allclose(head(hidden).amax(dim=1), exact.amax(dim=1), atol=1e-5) == is_tied


def test_an_outlier_among_the_inputs_leaves_the_others_their_precision():
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(2000, 256)  # each output has one draw of the weights' error
    x[:, 6] = 300
    exact = x @ weight.T
    # Rounding errs by a step over the root of 12. Mixed, the inputs are near 300 / 16, and eight of them have
    # a norm of at most 179 steps. The weights reach 3.1.
    input_step, weight_step = (300 / 16 + 1) * 8**0.5 / 179, 3.1 / 127
    of_inputs, of_weights = input_step / 12**0.5 * 256**0.5, weight_step / 12**0.5 * 300
    error = (int8_linear(weight, None)(x) - exact).std()
    assert error == pytest.approx(math.hypot(of_inputs, of_weights), rel=0.1)
    assert error < (rounded_by_rows(x) @ rounded_by_rows(weight).T - exact).std() / 3


def test_inputs_with_far_larger_weights_leave_the_other_weights_their_precision():
    """t5-small's output head has such columns."""
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(80, 256)
    x[:, :4], weight[:, :4] = x[:, :4] / 50, weight[:, :4] * 50
    exact = x @ weight.T
    assert (int8_linear(weight, None)(x) - exact).std() < 0.05 * exact.std()
    assert (rounded_by_rows(x) @ rounded_by_rows(weight).T - exact).std() > 0.1 * exact.std()


def test_a_16_bit_cache_holds_twice_the_tokens(model):
    exact, half = (small_engine(model, **options).stats().total_pages for options in ({}, HALF_CACHE))
    assert half // 2 == exact


@pytest.mark.parametrize("option", [INT8, HALF_CACHE], ids=str)
def test_each_option_is_refused_by_name_where_it_cannot_run(model, option):
    asked = "=".join(*option.items())
    with pytest.raises(SetupError, match=f"{asked} is for a CPU"):
        choose_precision(EngineOptions(dtype="float32", **option), torch.device("cuda", 0))
    with pytest.raises(SetupError, match=f"{asked} computes in float32"):
        small_engine(model, dtype="bfloat16", **option)
    with pytest.raises(SetupError, match=f"{asked} needs the built-in engine"):
        LLM(model, EngineOptions(**option), core="transformers")
    with pytest.raises(SetupError, match="not 'int4'"):
        EngineOptions(**dict.fromkeys(option, "int4"))


@pytest.mark.parametrize(("has_bf16", "faster"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_takes_bfloat16_only_where_the_processor_multiplies_it(monkeypatch, has_bf16, faster):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert choose_dtype("auto", torch.device("cpu")) == faster
    assert choose_precision(EngineOptions(**INT8), torch.device("cpu"))[0] == torch.float32
