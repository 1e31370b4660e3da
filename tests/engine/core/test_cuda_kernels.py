"""The Triton kernels against their twins: on the GPU where there is one, and else in Triton's interpreter."""

import pytest
import torch

from support.kernels import BATCHES, HEAD_LAYOUTS, Twins, far_cache, shape_with

CudaBackend = pytest.importorskip("inferlab.engine.backends.cuda.backend").CudaBackend
pytestmark = pytest.mark.usefixtures("triton_kernels")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def twins(dtype, *layout):
    return Twins(CudaBackend(shape_with(*layout), DEVICE, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_and_gate_agree(dtype):
    twins(dtype).check_rows(5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", HEAD_LAYOUTS)
def test_attention_agrees_on_a_ragged_batch(layout, dtype):
    twins(dtype, *layout).check_attention(BATCHES["ragged"], head_norms=layout[2] == 128)


@pytest.mark.parametrize("name", sorted(BATCHES.keys() - {"ragged"}))
def test_attention_agrees_on_split_keys_and_wide_beams(name):
    twins(torch.float32, 2, 1, 128).check_attention(BATCHES[name], head_norms=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "counts"), [(300, [2, 300, 40]), (151_936, [120, 2, 400])])
def test_candidates_agree(vocab_size, counts, dtype):
    twins(dtype).check_candidates(vocab_size, counts)


@pytest.mark.parametrize(
    ("searches", "most"),
    [
        ([(1, 1, []), (4, 4, [0, 3]), (1, 20, [5]), (60, 60, [1])], 120),
        ([(200, 200, [7])], 400),
        ([(1, 30, [0, 1]), (2, 2, list(range(10)))], 10),
    ],
)
def test_picked_beams_agree(searches, most):
    twins(torch.float32).check_pick_beams(searches, most)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "fan_out", "most"), [(300, 12, 9), (5000, 2500, 600)])
def test_continuations_agree(vocab_size, fan_out, most, dtype):
    twins(dtype).check_continuations(vocab_size, fan_out, most)


def test_offsets_into_the_cache_may_pass_32_bits(tmp_path):
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    pair = twins(torch.float16, 2, 1, 128)
    pair.check_attention(BATCHES["ragged"], head_norms=False, far_cache=far_cache(pair.backend, tmp_path))


@pytest.fixture
def hostile_order(triton_kernels, monkeypatch):
    """Programs run last to first, and fresh memory holds NaN. A GPU promises no better."""
    if triton_kernels is None:
        pytest.skip("only the interpreter's order can be set")
    builder = triton_kernels.interpreter_builder
    set_index = builder.set_grid_idx

    def set_reversed(*index):
        set_index(*(size - 1 - at for size, at in zip(builder.grid_dim, index, strict=True)))

    monkeypatch.setattr(builder, "set_grid_idx", set_reversed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


def test_no_kernel_depends_on_the_order_of_its_programs_or_on_unwritten_memory(hostile_order):
    pair = twins(torch.float32, 7, 1, 32)
    pair.check_rows(5)
    for name in ("ragged", "one long sample", "few beams on a long prompt"):
        pair.check_attention(BATCHES[name], head_norms=True)
    pair.check_candidates(9000, [40, 2, 300])
    pair.check_continuations(300, 40, 20)
    pair.check_pick_beams([(1, 1, []), (4, 4, [0, 3]), (2, 0, []), (1, 20, [5])], 40)
