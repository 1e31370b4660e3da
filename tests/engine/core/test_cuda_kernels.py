"""The Triton kernels against their twins: on the GPU where there is one, and else in Triton's interpreter."""

import pytest
import torch

from support.kernels import BATCHES, HEAD_LAYOUTS, Twins, shape_with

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
