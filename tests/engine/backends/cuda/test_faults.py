"""What start-up does when a GPU's kernels or graphs fail, with stand-ins that do."""

import gc
import sysconfig
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inferlab.engine.backends.choice import choose_backend
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.baseline.core import TransformersCore
from inferlab.engine.core import startup
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import Beams, Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from support.core import answer, engine_on, prompt_of, small_engine
from support.kernels import shape_with
from support.models import write_model
from support.needing_triton import import_with_triton
from support.stand_in_cuda import NOT_PERMITTED, StandInGraph, stand_in_for_graphs

JOB = Job(0, prompt_of(35), 4, Beams(), 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("wide"), hidden_size=512, head_dim=64)


@pytest.fixture
def with_graphs(monkeypatch):
    stand_in_for_graphs(monkeypatch, import_with_triton("triton.runtime.interpreter"))


class Kernels(PlainBackend):
    """Right, but it reads the batch back, which no capture allows."""

    name, queues_ahead = "kernels", True


class WithoutTrails(Kernels):
    def attend(self, queries, cache, batch, bias):
        return super().attend(queries, cache, replace(batch, trail_lengths=0 * batch.trail_lengths))


class ShortSighted(Kernels):
    def attend(self, queries, cache, batch, bias):
        return super().attend(queries, cache, replace(batch, visible=batch.visible.clamp(max=64)))


class WrongInPromptTiles(Kernels):
    """Only in the larger tiles for prompts, and only past the first block of keys."""

    prompt_tile_tokens = 512

    def attend(self, queries, cache, batch, bias):
        visible = batch.visible.clamp(max=64) if batch.prompt_tiles else batch.visible
        return super().attend(queries, cache, replace(batch, visible=visible))


class WrongInFullTiles(Kernels):
    """Only one row is wrong, in tiles of the usual size that a prompt fills."""

    tile_tokens, prompt_tile_tokens = 32, 64

    def attend(self, queries, cache, batch, bias):
        out = super().attend(queries, cache, batch)
        for first, count, _ in batch.tiles[: int(batch.tile_count)].tolist():
            if count == 32 and not batch.prompt_tiles:
                out[first + 20] = 0
        return out


class Forgetful(Kernels):
    def inherit_trails(self, trails, seats, parents, steps):
        super().inherit_trails(trails, seats, seats.roll(1), steps)


class Unbuildable(Kernels):
    def activate(self, inputs, activation):
        raise RuntimeError("no C compiler")


def assert_warns_and_answers(engine, model, backend, cause):
    (note,) = engine.setup.notes
    assert note.startswith("WARNING") and cause in note
    assert engine.setup.backend == backend
    assert answer(engine, JOB).ids(0) == answer(small_engine(model), JOB).ids(0)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (WithoutTrails, "other answers"),
        (ShortSighted, "other answers"),
        (WrongInPromptTiles, "other answers"),
        (WrongInFullTiles, "other answers"),
        (Forgetful, "other answers"),
        (Unbuildable, "no C compiler"),
    ],
)
def test_kernels_that_are_wrong_here_give_way_to_the_reference_loudly(
    model, monkeypatch, with_graphs, broken, cause
):
    assert_warns_and_answers(engine_on(broken, model, monkeypatch, self_test=True), model, "plain", cause)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_kernels_that_only_round_otherwise_pass_the_self_test(model, monkeypatch, dtype):
    class Exact(Kernels):
        def attend(self, queries, cache, batch, bias):
            plain = PlainBackend(self.sizes, self.device, torch.float32)
            return plain.attend(queries.float(), cache, batch).to(self.dtype)

    engine = engine_on(Exact, model, monkeypatch, self_test=True, dtype=dtype)
    assert (engine.setup.backend, engine.setup.notes) == ("kernels", ())


@pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are not interpreted beside a GPU")
@pytest.mark.parametrize(("wrong_from", "backend"), [(2, "triton-unpipelined"), (1, "plain")])
def test_wrong_kernels_are_tried_without_pipelining_before_they_are_given_up(
    tiny_model, monkeypatch, wrong_from, backend
):
    cuda, tried = import_with_triton("inferlab.engine.backends.cuda.backend"), []

    class Miscompiled:
        def __getitem__(self, grid):
            return self.launch

        def launch(self, queries, cache, out, *_, num_stages, MERGE_STAGES, **__):
            tried.append(max(num_stages, MERGE_STAGES))
            out.fill_(tried[-1] < wrong_from)

    # The interpreter is slow, so the reference does the work, and the kernel only says whether it may.
    attend = cuda.CudaBackend.attend
    monkeypatch.setattr(cuda.attention, "attend", Miscompiled())
    for name in vars(cuda.CudaBackend).keys() & vars(PlainBackend).keys() - {"name", "queues_ahead"}:
        if not name.startswith("_"):
            monkeypatch.delattr(cuda.CudaBackend, name)
    monkeypatch.setattr(cuda.CudaBackend, "attend", lambda *a: attend(*a) * PlainBackend.attend(*a))

    engine = engine_on(cuda.CudaBackend, tiny_model, monkeypatch, self_test=True)
    assert list(dict.fromkeys(tried)) == [3, 1]
    assert_warns_and_answers(engine, tiny_model, backend, "other answers")


@pytest.mark.parametrize("lacking", ["a C compiler", "Python.h", None])
def test_the_warning_names_what_triton_lacks_to_build_its_launcher(model, monkeypatch, tmp_path, lacking):
    build = import_with_triton("triton.runtime.build")

    class Launching(Kernels):
        def activate(self, inputs, activation):
            build._build("launcher", str(tmp_path / "launcher.c"), str(tmp_path), [], [], [], [])
            raise RuntimeError("some other fault")

    (tmp_path / "launcher.c").write_text("#include <Python.h>")
    expected = answer(small_engine(model, kernels="plain"), JOB).ids(0)
    monkeypatch.delenv("CC", raising=False)
    if lacking == "a C compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif lacking:
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    engine = engine_on(Launching, model, monkeypatch, self_test=True)
    (note,) = engine.setup.notes
    named = [tool for tool in ("a C compiler", "Python.h") if f"Triton needs {tool}" in note]
    assert (named, "some other fault" in note) == ([lacking] if lacking else [], not lacking)
    assert answer(engine, JOB).ids(0) == expected


@pytest.mark.parametrize("self_test", [True, False], ids=["in the self-test", "only with the whole model"])
def test_a_spoilt_capture_costs_only_the_graphs_and_names_its_first_error(
    model, monkeypatch, with_graphs, self_test
):
    engine = engine_on(Kernels, model, monkeypatch, self_test=self_test)
    assert_warns_and_answers(engine, model, "kernels", NOT_PERMITTED)
    assert StandInGraph.capturing is None and gc.isenabled()


def test_graphs_that_replay_nothing_are_found_out(model, monkeypatch, with_graphs):
    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(StandInGraph, name, lambda *_, **__: None)
    assert_warns_and_answers(
        engine_on(Kernels, model, monkeypatch, self_test=True), model, "kernels", "other answers"
    )


def test_a_dead_context_is_a_setup_error_with_the_first_fault_and_the_way_out(model, monkeypatch, caplog):
    class Context(TorchDispatchMode):
        is_dead = False

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if Context.is_dead:
                raise RuntimeError("CUDA error: unspecified launch failure")
            return operator(*args, **kwargs or {})

    class Trespassing(Kernels):
        def activate(self, inputs, activation):
            Context.is_dead = True
            raise RuntimeError("an illegal memory access")

    with Context(), pytest.raises(SetupError, match=r"illegal memory access.*engine\.kernels=plain"):
        engine_on(Trespassing, model, monkeypatch, self_test=True)
    assert "illegal memory access" in caplog.text


def test_a_card_before_ampere_gets_the_reference_and_a_note(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    backend, (note,) = choose_backend("auto", shape_with(), torch.device("cuda"), torch.float16)
    assert backend.name == "plain"
    assert "8.0" in note and "7.5" in note


@pytest.mark.parametrize("core", [startup.start, TransformersCore])
def test_cudnn_attention_is_turned_off(monkeypatch, core):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "stand-in")
    torch.backends.cuda.enable_cudnn_sdp(True)
    with pytest.raises(SetupError, match=r"config\.json"):
        core(ModelFiles("."), EngineOptions(device="cuda", dtype="float16"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
