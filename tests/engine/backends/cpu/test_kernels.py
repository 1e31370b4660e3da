"""The C++ kernels against their references, at every vector width."""

import platform
import shutil
import subprocess
import threading
from functools import partial

import psutil
import pytest
import torch

from inferlab.engine.backends.activations import Activation
from inferlab.engine.backends.cpu.backend import CpuBackend
from inferlab.engine.backends.cpu.build import NATIVE, load_kernels
from inferlab.engine.backends.cpu.calls import Kernel
from inferlab.engine.backends.cpu.memory import Arena, Recycler
from inferlab.engine.backends.int8 import Mixing
from inferlab.engine.backends.storage import Storage
from inferlab.engine.backends.threads import torch_threads
from inferlab.engine.jobs import Beams, Job
from support.core import answer, engine_on, prompt_of, small_engine
from support.kernels import BATCHES, HEAD_LAYOUTS, Comparison, far_cache, shape_with
from support.serving import until

# Plain x86-64 has four lanes, as Arm's NEON does. The macro makes the compiler emulate sixteen.
TARGETS = {"native": NATIVE, "clang": NATIVE}
if platform.machine() == "x86_64":
    TARGETS |= {"four lanes": ["-march=x86-64"], "sixteen lanes": ["-D__AVX512F__ -O0"]}


@pytest.fixture(scope="module", params=TARGETS)
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "clang":
            patch.setenv("CXX", shutil.which("clang++") or pytest.skip("needs clang"))
        return load_kernels(TARGETS[request.param])


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def compared(request, kernels):
    return lambda *layout: Comparison(
        CpuBackend(shape_with(*layout), torch.device("cpu"), request.param, kernels=kernels)
    )


def stored_pair(kernels, storage, *layout):
    return Comparison(CpuBackend(shape_with(*layout), torch.device("cpu"), torch.float32, storage, kernels))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_linear_layers_agree_at_every_tile_height(compared, stored):
    pair = compared()
    for inputs, outputs, has_bias in [(96, 70, True), (2500, 33, False)]:
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored)
        bias = torch.randn(outputs) if has_bias else None
        layer, plain_layer = pair.backend.linear(weight, bias), pair.plain.linear(weight, bias)
        for rows in [*range(1, 15), 131]:
            x, plain_x = pair.random(rows, inputs)
            pair.assert_close(layer(x), plain_layer(plain_x))


@pytest.mark.parametrize("activation", list(Activation), ids=lambda one: one.name)
def test_a_layer_with_an_activation_agrees(compared, activation):
    pair = compared()
    weight, bias = torch.randn(320, 96) / 10, torch.randn(320) / 4
    layer, plain_layer = (
        one.activated_linear(weight, bias, activation) for one in (pair.backend, pair.plain)
    )
    for rows in (1, 40):
        x, plain_x = pair.random(rows, 96)
        pair.assert_close(layer(x), plain_layer(plain_x))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("vocab", [5, 1003])
def test_an_int8_tied_head_gives_its_best_logits_exactly(kernels, stored, vocab):
    pair = stored_pair(kernels, Storage(int8_weights=True))
    x, weight, bias = torch.randn(40, 96), torch.randn(vocab, 96).to(stored), torch.randn(vocab)
    exact = (x.double() @ weight.double().T + bias).float()
    for backend in (pair.backend, pair.plain):
        rounded = backend.linear(weight, bias)(x)
        is_best = rounded >= rounded.topk(min(8, vocab)).values[:, -1:]
        assert (rounded - exact)[is_best].abs().mean() > 0.01
        expected = torch.where(is_best, exact, rounded)
        torch.testing.assert_close(backend.tied_head(weight, bias)(x), expected, atol=1e-4, rtol=0)


def test_int8_layers_agree_at_every_tile_height(kernels):
    """Rarely an input lies so near a tie that the two round it apart, and then its row differs a little."""
    pair = stored_pair(kernels, Storage(int8_weights=True))
    kinds = [
        ("NONE", 96, 70),
        ("NONE", 1040, 33),
        ("NONE", 1152, 20),
        ("NONE", 960, 963),
        ("GATED_SILU", 64, 320),
        ("RELU", 64, 48),
    ]
    for activation, inputs, outputs in kinds:
        weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
        layers = [
            backend.activated_linear(weight, bias, Activation[activation])
            for backend in (pair.backend, pair.plain)
        ]
        batches = [torch.randn(rows, inputs) for rows in [*range(1, 15), 300]]
        batches[3][0], batches[3][1] = 0, 1
        found, expected = (torch.cat([layer(x) for x in batches]) for layer in layers)
        gaps = (found - expected).abs().amax(dim=1)
        assert gaps.quantile(0.9) < 2e-5
        assert gaps.max() < 0.03


@pytest.mark.parametrize("layout", HEAD_LAYOUTS[:2])
def test_attention_over_a_16_bit_cache_agrees(kernels, layout):
    stored_pair(kernels, Storage(float16_cache=True), *layout).check_attention(BATCHES["ragged"], True)


@pytest.mark.parametrize("tokens", [1, 40])
def test_norm_and_gate_agree(compared, tokens):
    compared().check_rows(tokens)


@pytest.mark.parametrize("layout", HEAD_LAYOUTS)
@pytest.mark.parametrize("name", BATCHES)
def test_attention_agrees(compared, name, layout):
    compared(*layout).check_attention(BATCHES[name], head_norms=layout[2] == 128)


@pytest.mark.parametrize("layout", HEAD_LAYOUTS[2:4])
@pytest.mark.parametrize("name", BATCHES)
def test_attention_with_a_relative_bias_agrees(compared, name, layout):
    compared(*layout).check_attention(BATCHES[name], head_norms=False, relative=True)


@pytest.mark.parametrize(("vocab_size", "counts"), [(300, [2, 300, 40]), (49_153, [120, 2, 2048])])
def test_candidates_agree(compared, vocab_size, counts):
    compared().check_candidates(vocab_size, counts)


def test_selected_beams_agree(kernels):
    pair = stored_pair(kernels, Storage())
    pair.check_select_beams([(1, 1, []), (4, 4, [0, 3]), (2, 0, []), (1, 20, [5]), (60, 60, [1])], 120)
    pair.check_select_beams([(1, 30, [0, 1]), (2, 2, list(range(10)))], 10)


@pytest.mark.parametrize(("vocab_size", "fan_out", "most"), [(300, 12, 9), (49_153, 9000, 1000)])
def test_continuations_agree(compared, vocab_size, fan_out, most):
    compared().check_continuations(vocab_size, fan_out, most)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.5)])
def test_recurrent_layers_agree(hybrid, kernels, monkeypatch, dtype, tolerance):
    """Rounding may choose other beams, so the reference scores those that the kernels found."""
    engine = engine_on(partial(CpuBackend, kernels=kernels), hybrid, monkeypatch, dtype=dtype)
    plain = small_engine(hybrid, kernels="plain")
    jobs = Job(0, prompt_of(40), 20, Beams(), 3, logprobs=0), Job(1, prompt_of(50), 5, logprobs=0)
    found = answer(engine, *jobs)
    for job, one in [(asked, one) for asked in jobs for one in found[asked.id]]:
        (scored,) = answer(plain, Job(0, job.prompt + one.token_ids, 0, score_prompt=True))[0]
        expected = [logprob.value for logprob in scored.first.prompt_logprobs[-job.max_tokens :]]
        assert [logprob.value for logprob in one.logprobs] == pytest.approx(expected, abs=tolerance)


def extreme_rows():
    """Rows of 128 that, once mixed, have all their size in one number, pair or group, or in every number."""
    places = [[0], [0, 1], [0, 1, 4, 5], [0, 1, 4, 5, 8, 9, 12, 13], range(16), range(0, 128, 2), range(128)]
    rows = [torch.zeros(128).index_fill(0, torch.tensor(own), 1) for own in places]
    rows += [row * torch.tensor([1, second]).repeat(64) for row in rows for second in (-1, 0.3, 0.6)]
    mixed = torch.stack(rows + [-row for row in rows])
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    # Over two blocks, the mixing is these signs and then that matrix.
    return mixed @ hadamard / 128**0.5 * Mixing.of(torch.eye(128)).gains.sign()


def check_extreme_products(kernels):
    """A sum that saturated or wrapped around would be off by far more than rounding makes it."""
    rows = extreme_rows()
    weight = torch.cat([rows, 1000 * torch.eye(128)])  # so that all inputs get the same gain
    layer = stored_pair(kernels, Storage(int8_weights=True)).backend.linear(weight, None)
    lengths = torch.outer(rows.norm(dim=1), weight.norm(dim=1))
    for size in (1e-24, 1, 1e30):
        error = (layer(rows * size) / size - rows @ weight.T) / lengths
        assert error.abs().max() < 0.016


def test_extreme_inputs_overflow_no_integer_sum(kernels):
    check_extreme_products(kernels)


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
def test_extreme_inputs_overflow_no_16_bit_sum_where_there_is_only_avx2():
    check_extreme_products(load_kernels(["-mavx2 -mfma -mf16c -O0"]))


def test_a_step_as_large_as_the_last_is_replayed_and_gives_the_same_answer(model, reference, monkeypatch):
    called, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *all, tape: called.append(call(*all, tape=tape)))
    counts = []
    for tokens in (2, 12):
        called.clear()
        found = answer(small_engine(model), Job(0, prompt_of(9), tokens))
        assert found.ids(0) == [reference.greedy(prompt_of(9), tokens)]
        counts.append(len(called))
    assert counts[1] - counts[0] == 10  # each further step calls only the output head


def test_a_results_memory_is_used_again_only_when_its_views_are_gone():
    memory = Recycler()
    with torch.inference_mode():
        view = memory.empty(8, 4)[2:]
        address = view.data_ptr()
        other = memory.empty(8, 4)
        assert other[2:].data_ptr() != address
        del view
        assert memory.empty(5, 4)[2:].data_ptr() == address


def test_an_arena_lays_tensors_end_to_end_and_starts_anew_when_it_is_full(monkeypatch):
    monkeypatch.setattr("inferlab.engine.backends.cpu.memory.ARENA_BYTES", 1024)
    arena, tensors = (
        Arena(),
        [torch.randn(5, 7).T, torch.arange(9), torch.randn(999), torch.ones(3).bfloat16()],
    )
    copies = [arena.copy_of(tensor) for tensor in tensors]
    assert all(map(torch.equal, copies, tensors))
    assert all(copy.is_contiguous() and copy.data_ptr() % 64 == 0 for copy in copies)
    assert copies[1].data_ptr() - copies[0].data_ptr() == 192


def test_offsets_into_the_cache_may_pass_32_bits(tmp_path):
    pair = Comparison(CpuBackend(shape_with(2, 1, 128), torch.device("cpu"), torch.bfloat16))
    pair.check_attention(BATCHES["ragged"], head_norms=False, far_cache=far_cache(pair.backend, tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["own threads", "borrowed threads"])
def test_far_more_threads_than_cores_change_no_result_and_end_with_their_caller(dtype):
    """Most of them have no core at any moment, and come late to work that is long done."""
    gate_up, results = torch.randn(200, 320).to(dtype), []
    with torch_threads(1):
        expected = CpuBackend(shape_with(), torch.device("cpu"), dtype).activate(
            gate_up, Activation.GATED_SILU
        )

    def work():
        with torch_threads(32):
            backend = CpuBackend(shape_with(), torch.device("cpu"), dtype)
        backend.cores.free = lambda: backend.cores.most
        with backend.threads():
            results.extend(
                torch.equal(backend.activate(gate_up, Activation.GATED_SILU), expected) for _ in range(500)
            )
        results.append(psutil.Process().num_threads() >= backend.cores.most)

    threads = psutil.Process().num_threads()
    caller = threading.Thread(target=work)
    caller.start()
    caller.join()
    assert results == [True] * 501
    until(lambda: psutil.Process().num_threads() <= threads)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads an ELF file")
def test_a_build_shares_no_scratch_memory_with_another(kernels):
    """gcc gives an inline function's variables to all libraries, whose vectors may differ in alignment."""
    listing = subprocess.check_output(["readelf", "--dyn-syms", "--wide", kernels._name], text=True)
    assert " attend\n" in listing
    assert [line for line in listing.splitlines() if " TLS " in line and " UND " not in line] == []


def test_a_kernel_that_cannot_allocate_raises_and_works_again():
    pair = Comparison(CpuBackend(shape_with(), torch.device("cpu"), torch.float32))
    with pytest.raises(MemoryError):  # room for so many candidates is reserved on each thread
        pair.backend.candidates(torch.randn(8, 50_000), torch.full((8,), 2**56), 4)
    pair.check_candidates(50_000, [4] * 8)


def test_a_tensor_that_a_kernel_would_misread_is_refused():
    backend = CpuBackend(shape_with(), torch.device("cpu"), torch.float32)
    for wrong in (torch.zeros(4, 320).double(), torch.zeros(320, 4).T):
        with pytest.raises(TypeError, match="argument 0 of activate must be contiguous"):
            backend.activate(wrong, Activation.GATED_SILU)


def wrapper(folder, script):
    """A program that stands before the compiler, as ccache does."""
    path = folder / "my wrapper"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return f"'{path}' c++"


def test_a_compiler_behind_a_wrapper_builds_with_no_openmp_no_march_and_no_cache(
    model, tmp_path, monkeypatch, caplog
):
    script = 'case "$*" in *openmp*|*-march=*|*-mcpu=*) exit 1;; esac; exec "$@" -O0'
    monkeypatch.setenv("CXX", wrapper(tmp_path, script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my wrapper"))  # a file, so not even root can use it
    assert small_engine(model).setup.backend == "cpu"
    assert "XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "Install a C++17 compiler"), ("echo 'fatal error: cmath: No such file' >&2; exit 1", "cmath")],
)
def test_a_machine_that_cannot_build_runs_and_is_told_why(
    model, reference, tmp_path, monkeypatch, script, cause
):
    monkeypatch.setenv("CXX", wrapper(tmp_path, script) if script else "no-such-compiler")
    engine = small_engine(model)
    assert engine.setup.backend == "plain"
    assert "slower" in engine.setup.notes[0]
    assert cause in engine.setup.notes[0]
    assert answer(engine, Job(0, prompt_of(9), 5)).ids(0) == [reference.greedy(prompt_of(9), 5)]
