"""8-bit weights and a 16-bit cache: near to transformers' float32, and refused where they cannot run."""

import pytest
import torch

from inferlab.engine import LLM, EngineOptions, SetupError
from inferlab.engine.backends.choice import choose_dtype, choose_precision
from inferlab.engine.backends.int8 import int8_linear
from inferlab.engine.jobs import Beams, Job
from support.core import Reference, answer, prompt_of, small_engine

INT8, HALF_CACHE = {"quantization": "int8"}, {"cache_dtype": "float16"}


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", ["model", "hybrid"])
@pytest.mark.parametrize(("options", "tolerance"), [(HALF_CACHE, 0.01), (INT8 | HALF_CACHE, 0.2)])
def test_logprobs_stay_near_those_of_transformers(request, family, kernels, options, tolerance):
    folder = request.getfixturevalue(family)
    engine, reference = small_engine(folder, kernels=kernels, **options), Reference(folder)
    assert options.items() <= vars(engine.setup).items()
    jobs = Job(0, prompt_of(40), 20, Beams(), 3, logprobs=0), Job(1, prompt_of(50), 5, logprobs=0)
    found, gaps = answer(engine, *jobs), []
    for job in jobs:
        for one in found[job.id]:
            rows = reference.logprobs([job.prompt + one.token_ids])[0, len(job.prompt) - 1 :]
            triples = zip(rows, one.token_ids, one.logprobs, strict=False)
            gaps += [abs(float(row[token]) - logprob.value) for row, token, logprob in triples]
    assert 1e-5 < max(gaps) < tolerance  # above float32's rounding, so the options took effect


def test_an_outlier_among_the_inputs_leaves_the_others_their_precision():
    """Rounded as they are, beside 300, most inputs of size 1 would become 0."""
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(80, 256)
    x[:, 7], weight[:, 7] = 300, 0
    exact = x @ weight.T
    assert (int8_linear(weight, None)(x) - exact).norm() < 0.15 * exact.norm()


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
