"""What start-up does when a GPU's kernels or graphs fail, with stand-ins that do."""

import gc
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inferlab.engine import LLM, EngineOptions, SetupError
from inferlab.engine.backends.choice import choose_backend
from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.jobs import Beams, Job
from support.core import answer, engine_on, prompt_of, small_engine
from support.kernels import shape_with
from support.models import write_model
from support.stand_in_cuda import NOT_PERMITTED, StandInGraph, stand_in_for_graphs

JOB = Job(0, prompt_of(35), 4, Beams(), 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("wide"), hidden_size=512, head_dim=64)


@pytest.fixture
def with_graphs(monkeypatch):
    stand_in_for_graphs(monkeypatch, pytest.importorskip("triton.runtime.interpreter"))


class Kernels(PlainBackend):
    """Right, but it reads the batch back, which no capture allows."""

    name, queues_ahead = "kernels", True


class WithoutTrails(Kernels):
    def attend(self, queries, cache, batch):
        return super().attend(queries, cache, replace(batch, trail_lengths=0 * batch.trail_lengths))


class ShortSighted(Kernels):
    def attend(self, queries, cache, batch):
        return super().attend(queries, cache, replace(batch, visible=batch.visible.clamp(max=64)))


class Forgetful(Kernels):
    def inherit_trails(self, trails, seats, parents, steps):
        super().inherit_trails(trails, seats, seats.roll(1), steps)


class Unbuildable(Kernels):
    def gate(self, gate_up):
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
        (Forgetful, "other answers"),
        (Unbuildable, "no C compiler"),
    ],
)
def test_kernels_that_are_wrong_here_give_way_to_the_twins_loudly(
    model, monkeypatch, with_graphs, broken, cause
):
    assert_warns_and_answers(engine_on(broken, model, monkeypatch, trial=True), model, "plain", cause)


@pytest.mark.parametrize("trial", [True, False], ids=["in the trial", "only with the whole model"])
def test_a_spoilt_capture_costs_only_the_graphs_and_names_its_first_error(
    model, monkeypatch, with_graphs, trial
):
    engine = engine_on(Kernels, model, monkeypatch, trial=trial)
    assert_warns_and_answers(engine, model, "kernels", NOT_PERMITTED)
    assert StandInGraph.capturing is None and gc.isenabled()


def test_graphs_that_replay_nothing_are_found_out(model, monkeypatch, with_graphs):
    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(StandInGraph, name, lambda *_, **__: None)
    assert_warns_and_answers(
        engine_on(Kernels, model, monkeypatch, trial=True), model, "kernels", "other answers"
    )


def test_a_dead_context_is_a_setup_error_with_the_first_fault_and_the_way_out(model, monkeypatch, caplog):
    class Context(TorchDispatchMode):
        is_dead = False

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if Context.is_dead:
                raise RuntimeError("CUDA error: unspecified launch failure")
            return operator(*args, **kwargs or {})

    class Trespassing(Kernels):
        def gate(self, gate_up):
            Context.is_dead = True
            raise RuntimeError("an illegal memory access")

    with Context(), pytest.raises(SetupError, match=r"illegal memory access.*engine\.kernels=plain"):
        engine_on(Trespassing, model, monkeypatch, trial=True)
    assert "illegal memory access" in caplog.text


def test_a_card_before_ampere_gets_the_twins_and_a_note(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    backend, (note,) = choose_backend("auto", shape_with(), torch.device("cuda"), torch.float16)
    assert backend.name == "plain"
    assert "8.0" in note and "7.5" in note


@pytest.mark.parametrize("core", ["builtin", "transformers"])
def test_cudnn_attention_is_turned_off(monkeypatch, core):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "stand-in")
    torch.backends.cuda.enable_cudnn_sdp(True)
    with pytest.raises(SetupError, match=r"config\.json"):
        LLM(".", EngineOptions(device="cuda", dtype="float16"), core=core)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
