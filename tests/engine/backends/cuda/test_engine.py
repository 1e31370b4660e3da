"""Whole steps through the CUDA backend with no GPU: interpreted, and on the meta device."""

from collections import Counter
from dataclasses import fields
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.cache.attention import SELF_ATTENTION
from inferlab.engine.host.collector import no_collection
from inferlab.engine.jobs import Beams, Job, LogitRules, Sampling
from inferlab.engine.models.model import Model
from support.core import answer, engine_on, prompt_of, small_engine
from support.mixed_jobs import CATALOG_JOBS, ENDS, EVERY_SETTING, MIXED_JOBS
from support.needing_triton import import_with_triton
from support.seq2seq import write_seq2seq
from support.skipped_kernels import KERNELS, QueuedDownloads, engine_on_meta, skip_kernels
from support.stand_in_cuda import StandInGraph, stand_in_for_graphs

triton = pytest.importorskip("triton")
cuda = import_with_triton("inferlab.engine.backends.cuda.backend")
pytestmark = pytest.mark.usefixtures("triton_kernels")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are not interpreted beside a GPU")


@without_gpu
def test_replayed_kernels_give_the_cpus_answers_and_start_up_has_compiled_them_all(
    model, monkeypatch, triton_kernels
):
    jobs = [
        *MIXED_JOBS,
        *CATALOG_JOBS,
        Job(3, prompt_of(1), 2, Beams(), 1),
        Job(4, prompt_of(16), 2, Beams(), 8, logprobs=1),
        Job(5, prompt_of(8), 3),
    ]
    expected = answer(small_engine(model), *jobs)
    stand_in_for_graphs(monkeypatch, triton_kernels)
    variants = record_variants(monkeypatch, triton_kernels)
    # The interpreter is slow. The self-test records a graph for each size of step up to the second number.
    monkeypatch.setattr("inferlab.engine.core.self_test.LONG_PROMPT", 30)
    monkeypatch.setattr("inferlab.engine.core.self_test.LEAST_FOR_PROMPT_TILES", 64)
    engine = engine_on(cuda.CudaBackend, model, monkeypatch, self_test=True, max_prefill_tokens=32)
    assert engine.setup.backend == "triton+graphs"
    compiled = set(variants)
    assert {name for name, _ in compiled} == {name for names in KERNELS.values() for name in names}

    monkeypatch.setattr(Model, "forward", None)  # only replays are left
    found = answer(engine, *jobs)
    assert [found.ids(job.id) for job in jobs] == [expected.ids(job.id) for job in jobs]
    assert variants == compiled


@without_gpu
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_passes_the_self_test_and_gives_the_cpus_answers(tmp_path, monkeypatch, family):
    model, source = write_seq2seq(tmp_path, family, with_tokenizer=False), prompt_of(21, vocab_size=300)
    rules = LogitRules(no_repeat_ngram_size=1, forced_last_id=2)
    jobs = Job(0, [0], 3, Beams(), 2, source=source, rules=rules), Job(1, [0, 5], 2, source=source[:4])
    monkeypatch.setattr("inferlab.engine.core.self_test.LONG_PROMPT", 8)  # the interpreter is slow
    engine = engine_on(cuda.CudaBackend, model, monkeypatch, self_test=family == "t5")
    assert (engine.setup.backend, engine.setup.notes) == ("triton", ())
    found, expected = answer(engine, *jobs), answer(small_engine(model), *jobs)
    assert [found.ids(job.id) for job in jobs] == [expected.ids(job.id) for job in jobs]
    assert found[0][0].last.score == pytest.approx(expected[0][0].last.score, abs=1e-4)


class CountedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view or operator.__name__.startswith("to."):
            self.names[operator.__name__.partition(".")[0]] += 1
        return operator(*args, **kwargs or {})


@without_gpu
@pytest.mark.parametrize(
    "job", [Job(0, prompt_of(9), 9, Beams(), 5, ENDS), Job(0, prompt_of(9), 9, Sampling(0.7), 5)]
)
@torch.inference_mode()
def test_a_step_is_two_replays_and_three_copies(model, job, monkeypatch, triton_kernels):
    launches, replays = skip_kernels(monkeypatch), []
    stand_in_for_graphs(monkeypatch, triton_kernels)
    # Kernels that are skipped leave indices unwritten.
    monkeypatch.setattr(torch, "empty", torch.zeros)
    engine = engine_on(cuda.CudaBackend, model, monkeypatch, max_prefill_tokens=64)
    monkeypatch.setattr(StandInGraph, "replay", lambda graph: replays.append(graph))
    engine.add(job)
    engine.run(engine.schedule())
    launches.clear(), replays.clear()
    with CountedOperators() as operators:
        engine.run(engine.schedule())
    assert (len(replays), launches, operators.names) == (2, [], {"copy_": 2, "to": 1})


@torch.inference_mode()
def test_only_a_step_that_is_mostly_prompts_has_their_tiles_and_a_layer_attends_in_one_launch(
    model, monkeypatch
):
    launches, steps = skip_kernels(monkeypatch), []
    attend = cuda.CudaBackend.attend

    def watched(self, queries, cache, batch, bias):
        launches.clear()
        out = attend(self, queries, cache, batch)
        steps.append((int(batch.tiles[:, 1].max()) * self.sizes.group, batch.prompt_tiles, len(launches)))
        return out

    monkeypatch.setattr(cuda.CudaBackend, "attend", watched)
    engine = engine_on(cuda.CudaBackend, model, monkeypatch, dtype="float16", max_prefill_tokens=300)
    engine.add(Job(0, prompt_of(400), 1))
    for _ in range(2):
        engine.run(engine.schedule())
    assert steps == [(128, True, 1)] * 2 + [(64, False, 1)] * 2


def record_variants(monkeypatch, interpreter):
    """A set that gains what Triton would compile anew for: a launch's types, constants and alignments."""
    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    run, variants = interpreter.InterpretedFunction.run, set()

    @cache
    def binder_of(kernel):
        jit = triton.JITFunction(kernel.fn, **kernel.kwargs)
        return triton.runtime.jit.create_function_from_signature(jit.signature, jit.params, backend)

    def run_and_record(self, *arguments, grid, warmup, **options):
        variants.add((self.fn.__name__, repr(binder_of(self)(*arguments, **options)[1:])))
        return run(self, *arguments, grid=grid, warmup=warmup, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_and_record)
    return variants


@pytest.mark.parametrize("family", ["model", "hybrid"])
@torch.inference_mode()
def test_steps_are_queued_with_nothing_read_back_from_the_device(request, family, monkeypatch):
    model = request.getfixturevalue(family)
    launches = skip_kernels(monkeypatch)
    engine = engine_on_meta(model, monkeypatch)
    engine.add(Job(0, prompt_of(35), 9, Beams(), 5, ENDS, logprobs=1))
    engine.add(Job(1, prompt_of(9), 9, EVERY_SETTING, 2, ENDS, logprobs=2))
    engine.add(Job(2, prompt_of(9), 9))
    for job in CATALOG_JOBS:
        engine.add(job)
    with QueuedDownloads():
        # No step is finished, so the later ones are planned with no token known to the host.
        steps = [engine.run(engine.schedule()) for _ in range(4)]
        with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
            engine._runner._seats.tokens.cpu()
    assert [sum(entry.tokens for entry in one.step.entries) for one in steps] == [
        62 + 18,
        8 + 5,
        8 + 5,
        8 + 2,
    ]
    assert set.union(*launches) == {"meta"}


@torch.inference_mode()
def test_an_encoder_decoders_steps_are_queued_with_nothing_read_back_too(tmp_path, monkeypatch):
    skip_kernels(monkeypatch)
    engine = engine_on_meta(write_seq2seq(tmp_path, "marian", with_tokenizer=False), monkeypatch)
    rules = LogitRules(min_tokens=2, bad_words=((5,),), forced_last_id=2, renormalize=True)
    for job_id, search in enumerate((Beams(), Sampling())):
        engine.add(Job(job_id, [0], 4, search, 3, frozenset({2}), source=[7] * 20, rules=rules))
    with QueuedDownloads():
        assert [engine.run(engine.schedule()).decode_rows for _ in range(4)] == [0, 6, 6, 6]


@without_gpu
@torch.inference_mode()
def test_the_recurrent_operators_can_be_recorded_and_replayed(hybrid, monkeypatch):
    delta_net, kinds = PlainBackend.delta_net, set()

    def replayed(self, projected, weights, recurrence):
        cells = engine._runner._cache.memory.pages
        before, graph = cells.clone(), StandInGraph()
        with no_collection():
            graph.capture_begin(None, None)
            out = delta_net(self, projected, weights, recurrence)
            graph.capture_end()
        cells.copy_(before)
        out.fill_(torch.nan)
        graph.replay()
        kinds.update(runs.length > 1 for runs in recurrence.runs)
        return out

    jobs = Job(0, prompt_of(20), 11, Beams(), 3), Job(1, prompt_of(9), 3)
    expected, engine = (
        answer(small_engine(hybrid), *jobs),
        small_engine(hybrid, kernels="plain", cache_gb=1e-3),
    )
    monkeypatch.setattr(PlainBackend, "delta_net", replayed)
    found = answer(engine, *jobs)
    assert [found.ids(job.id) for job in jobs] == [expected.ids(job.id) for job in jobs]
    assert kinds == {True, False}


@torch.inference_mode()
def test_decode_steps_read_buffers_of_the_same_shapes_and_addresses(model, monkeypatch):
    skip_kernels(monkeypatch)
    layouts = []

    def forward(self, token_ids, context):
        caches, batch = context.metadata[SELF_ATTENTION]
        tensors = [*(getattr(batch, field.name) for field in fields(batch)), *caches]
        layouts.append([(tensor.data_ptr(), tensor.shape) for tensor in filter(torch.is_tensor, tensors)])
        return torch.zeros(len(token_ids), 64)

    monkeypatch.setattr(Model, "forward", forward)
    monkeypatch.setattr("inferlab.engine.core.search.open_beams.BeamSelector.launch", lambda *_: list)
    engine = engine_on(cuda.CudaBackend, model, monkeypatch)
    engine.add(Job(0, prompt_of(30), 40, Beams(), 5))
    engine.add(Job(1, prompt_of(9), 5))
    for _ in range(20):  # past the sample's end, and over page boundaries
        engine.step()
    assert len(layouts) == 20
    assert all(layout == layouts[1] for layout in layouts[2:])
