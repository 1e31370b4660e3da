"""The Triton kernels against their references: on a GPU, or else in Triton's interpreter."""

import random
from collections import Counter

import pytest
import torch

from support.kernels import BATCHES, HEAD_LAYOUTS, Comparison, batch_of, far_cache, shape_with
from support.needing_triton import import_with_triton

cuda = import_with_triton("inferlab.engine.backends.cuda.backend")
tiling = import_with_triton("inferlab.engine.backends.cuda.tiling")
pytestmark = pytest.mark.usefixtures("triton_kernels")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
WHOLE_LAYOUTS = [(16, 8, 128), (32, 8, 64), (16, 8, 256)]  # with as many key-value heads as models have
MANY_BLOCKS = [("prompt", 1500, 130), ("beams", 40, 40, 30), ("sample", 700)]


def compared(dtype, *layout):
    return Comparison(cuda.CudaBackend(shape_with(*layout), DEVICE, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_and_gate_agree(dtype):
    compared(dtype).check_rows(5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", HEAD_LAYOUTS)
def test_attention_agrees_on_a_ragged_batch(layout, dtype):
    compared(dtype, *layout).check_attention(BATCHES["ragged"], head_norms=layout[2] == 128)


@pytest.mark.parametrize("name", ["ragged", "beams on long trails"])
def test_attention_with_a_relative_bias_agrees(name):
    compared(torch.float32, 2, 2, 64).check_attention(BATCHES[name], head_norms=False, relative=True)


@pytest.mark.parametrize("name", sorted(BATCHES.keys() - {"ragged"}))
def test_attention_agrees_on_split_keys_and_wide_beams(name):
    compared(torch.float32, 2, 1, 128).check_attention(BATCHES[name], head_norms=False)


@pytest.mark.parametrize("layout", [(2, 1, 128), (7, 1, 32)])
@pytest.mark.parametrize("generation", [None] if DEVICE.type == "cuda" else [8, 9])
def test_attention_agrees_with_the_tiles_for_prompts(layout, generation, monkeypatch):
    if generation:
        monkeypatch.setattr(cuda, "card_of", lambda device: tiling.Card(generation, processors=8))
    pair, on_hopper = compared(torch.float16, *layout), cuda.card_of(DEVICE).generation == 9
    assert pair.backend.prompt_tile_tokens == (128 // layout[0] if on_hopper else None)
    pair.check_attention([("prompt", 100, 150), *BATCHES["ragged"][3:]], head_norms=False, prompt_tiles=True)


@pytest.mark.parametrize("prompt_tiles", [False, True])
@pytest.mark.parametrize(
    ("backend", "dtype", "layout"),
    [
        (cuda.CudaBackend, torch.float16, (2, 1, 128)),
        *(
            pytest.param(backend, dtype, layout, marks=pytest.mark.gpu)
            for backend in (cuda.CudaBackend, cuda.UnpipelinedBackend)
            for dtype in (torch.float16, torch.bfloat16)
            for layout in WHOLE_LAYOUTS
        ),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_attention_agrees_over_many_blocks_of_keys(backend, dtype, layout, prompt_tiles):
    Comparison(backend(shape_with(*layout), DEVICE, dtype)).check_attention(
        MANY_BLOCKS, True, None, prompt_tiles
    )


@pytest.fixture
def key_loops(triton_kernels, monkeypatch):
    """Each loop over keys is noted, as (program, its kind of slots, keys, keys in a block), and not run."""
    if triton_kernels is None:
        pytest.skip("only the interpreter's programs can be watched")
    loops = []

    def note(softmax, query, keys, values, slots_of, table, span, seen, relative, REACH, block):
        start, end = (bound.handle.data.item() for bound in span)
        loops.append((triton_kernels.interpreter_builder.grid_idx, slots_of, max(end - start, 0), int(block)))
        return softmax

    monkeypatch.setattr(cuda.attention, "_attend_to", note)
    monkeypatch.setattr(cuda.attention, "_merge", lambda *_: None)
    return loops


@pytest.mark.parametrize("prompt_tiles", [False, True])
@pytest.mark.parametrize("layout", WHOLE_LAYOUTS, ids=str)
def test_on_132_processors_those_blocks_outlast_the_pipeline(layout, prompt_tiles, key_loops, monkeypatch):
    heads, kv_heads, head_dim = layout
    # All key-value heads do the same, so one is watched, on as many programs as it would have.
    programs, h100 = tiling.Tiling.programs, tiling.Card(9, processors=132)
    monkeypatch.setattr(tiling.Tiling, "programs", lambda self, _: programs(self, h100) // kv_heads)
    backend = compared(torch.float16, heads // kv_heads, 1, head_dim).backend
    batch = batch_of(MANY_BLOCKS, backend, prompt_tiles=prompt_tiles)
    queries = torch.zeros(len(batch.slots), heads // kv_heads, head_dim).half()
    backend.attend(queries, torch.zeros(2, 1, 16, head_dim).half(), batch)
    outlasting = {slots_of for _, slots_of, keys, block in key_loops if keys > backend.most_stages * block}
    assert outlasting == {cuda.attention._page_slots, cuda.attention._trail_slots}


@pytest.mark.parametrize(
    ("sequences", "longest"), [(1, 8000), (2, 3000), (9, 8000), (20, 600), (64, 8000), (64, 60)]
)
def test_no_program_gets_twice_its_share_of_uneven_sequences(sequences, longest, key_loops, monkeypatch):
    programs = 33  # that an H100 has for each of Qwen3-1.7B's key-value heads
    monkeypatch.setattr(tiling.Tiling, "programs", lambda *_: programs)
    backend = compared(torch.float16, 2, 1, 128).backend
    generator = random.Random(sequences)
    lengths = [1 + int(longest ** generator.random()) for _ in range(sequences - 1)] + [longest]
    batch = batch_of([("sample", length - 1) for length in lengths], backend, pages=4000)
    backend.attend(torch.zeros(sequences, 2, 128).half(), torch.zeros(2, 1, 16, 128).half(), batch)
    keys_of = sum((Counter({program: keys}) for program, _, keys, _ in key_loops), Counter())
    assert keys_of.total() == sum(lengths)
    # Runs are whole blocks of 32 keys, which counts where the share is under two of them.
    share = sum(lengths) / programs
    assert max(keys_of.values()) <= (2 * share if share >= 64 else 96)


@pytest.mark.parametrize("dtype", DTYPES)
def test_at_temperature_0_the_first_of_the_likeliest_tokens_is_drawn(dtype):
    pair = compared(dtype)
    logits, plain_logits = (tensor.round() for tensor in pair.random(3, 2500))
    logits[2, -1] = plain_logits[2, -1] = 9
    found = pair.backend.draw(logits, torch.zeros(3).double().to(DEVICE), torch.tensor(1, device=DEVICE))
    assert found.tolist() == plain_logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("side", ["backend", "plain"])
def test_tokens_are_drawn_as_often_as_the_softmax_says(side, monkeypatch):
    monkeypatch.setattr(cuda, "DRAW_BLOCK", 4)
    backend, draws = getattr(compared(torch.float32), side), 100
    logits = torch.tensor([0, 4, -torch.inf, 0, 2, 3], device=backend.device)
    temperatures = torch.full((draws,), 2.0, dtype=torch.float64, device=backend.device)
    seed = torch.tensor(2**62 + 1, device=backend.device)
    counts = backend.draw(logits.repeat(draws, 1), temperatures, seed).bincount(minlength=6)
    expected = draws * (logits / 2).softmax(0)
    assert ((counts - expected).abs() <= 2.5 * expected.sqrt()).all()
    assert not torch.equal(*(backend.draw(logits.repeat(9, 1), temperatures[:9], seed + n) for n in (1, 2)))


@pytest.mark.parametrize(("beams", "steps"), [(5, 0), (300, 70)])
def test_inherited_trails_agree(beams, steps):
    compared(torch.float32).check_inherit_trails(beams, steps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "counts"), [(300, [2, 300, 40]), (151_936, [120, 2, 400])])
def test_candidates_agree(vocab_size, counts, dtype):
    compared(dtype).check_candidates(vocab_size, counts)


@pytest.mark.parametrize(
    ("searches", "most"),
    [
        ([(1, 1, []), (4, 4, [0, 3]), (1, 20, [5]), (60, 60, [1])], 120),
        ([(200, 200, [7])], 400),
        ([(1, 30, [0, 1]), (2, 2, list(range(10)))], 10),
    ],
)
def test_selected_beams_agree(searches, most):
    compared(torch.float32).check_select_beams(searches, most)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "fan_out", "most"), [(300, 12, 9), (5000, 2500, 600)])
def test_continuations_agree(vocab_size, fan_out, most, dtype):
    compared(dtype).check_continuations(vocab_size, fan_out, most)


def test_offsets_into_the_cache_may_pass_32_bits(tmp_path):
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    pair = compared(torch.float16, 2, 1, 128)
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
    pair = compared(torch.float32, 7, 1, 32)
    pair.check_rows(5)
    for name in ("ragged", "one long sample", "few beams on a long prompt", "beams on long trails"):
        pair.check_attention(BATCHES[name], head_norms=True)
    pair.check_candidates(9000, [40, 0, 2, 300])
    pair.check_inherit_trails(20, 11)
    pair.check_continuations(300, 40, 20)
    pair.check_select_beams([(0, 3, []), (1, 1, []), (4, 4, [0, 3]), (2, 0, []), (1, 20, [5])], 40)
