"""The C++ kernels against their twins, at every vector width."""

import platform

import pytest
import torch

from inferlab.engine.backends.cpu.backend import CpuBackend
from inferlab.engine.backends.cpu.build import load_kernels
from inferlab.engine.jobs import Job
from support.core import answer, prompt_of, small_engine
from support.kernels import BATCHES, HEAD_LAYOUTS, Twins, shape_with

# Plain x86-64 has four lanes, as Arm's NEON does. The macro makes the compiler emulate sixteen.
TARGETS = [
    "-march=native",
    *(["-march=x86-64", "-D__AVX512F__ -O0"] if platform.machine() == "x86_64" else []),
]


@pytest.fixture(scope="module", params=TARGETS)
def kernels(request):
    return load_kernels([request.param])


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def twins(request, kernels):
    return lambda *layout: Twins(CpuBackend(shape_with(*layout), torch.device("cpu"), request.param, kernels))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_linear_layers_agree_at_every_tile_height(twins, stored):
    pair = twins()
    for inputs, outputs, has_bias in [(96, 70, True), (2500, 33, False)]:
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored)
        bias = torch.randn(outputs) if has_bias else None
        layer, plain_layer = pair.backend.linear(weight, bias), pair.plain.linear(weight, bias)
        for rows in [*range(1, 15), 131]:
            x, plain_x = pair.random(rows, inputs)
            pair.assert_close(layer(x), plain_layer(plain_x))


@pytest.mark.parametrize("tokens", [1, 40])
def test_norm_and_gate_agree(twins, tokens):
    twins().check_rows(tokens)


@pytest.mark.parametrize("layout", HEAD_LAYOUTS)
@pytest.mark.parametrize("name", BATCHES)
def test_attention_agrees(twins, name, layout):
    twins(*layout).check_attention(BATCHES[name], head_norms=layout[2] == 128)


@pytest.mark.parametrize(("vocab_size", "counts"), [(300, [2, 300, 40]), (49_153, [120, 2, 2048])])
def test_candidates_agree(twins, vocab_size, counts):
    twins().check_candidates(vocab_size, counts)


def test_a_machine_without_a_compiler_runs_and_is_told(model, reference, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    engine = small_engine(model)
    assert engine.setup.backend == "plain"
    assert "slower" in engine.setup.notes[0]
    assert "C++17 compiler" in engine.setup.notes[0]
    assert answer(engine, Job(0, prompt_of(9), 5)).ids(0) == [reference.greedy(prompt_of(9), 5)]
