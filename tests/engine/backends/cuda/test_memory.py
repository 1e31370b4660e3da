"""How a GPU's memory is shared between a step and the cache, with stand-ins for the card."""

from weakref import WeakKeyDictionary

import pytest
import torch
from gpu_check.shapes import QWEN3_8B
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.core import startup
from inferlab.engine.core.reserve import StepSize
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import PAGE_TOKENS, Beams, Job, Sampling
from inferlab.engine.models.families import describe
from inferlab.engine.options import EngineOptions
from support.core import small_engine
from support.models import QWEN3_5_0_8B
from support.skipped_kernels import QueuedDownloads, cuda, engine_on_meta, skip_kernels

GIB = 2**30
WEIGHTS_GIB, CONTEXT_GIB = 15.3, 0.5  # Qwen3-8B's in bfloat16, and CUDA's own


def shared_on(card_gib, monkeypatch, **options):
    """Qwen3-8B's largest step, and the GiB of its cache and of what is left beside the weights."""
    shape, free_gib = (
        describe(AutoConfig.for_model("qwen3", **QWEN3_8B)),
        card_gib - WEIGHTS_GIB - CONTEXT_GIB,
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free_gib * GIB), card_gib * GIB))
    backend = PlainBackend(shape, torch.device("cuda"), torch.bfloat16)
    backend.logit_rows = cuda.CudaBackend.logit_rows
    step, pages = startup._share_memory(shape, backend, EngineOptions(**options))
    return step, pages * PAGE_TOKENS * 144 * 2**10 / GIB, free_gib  # a token takes 144 KiB


@pytest.mark.parametrize(
    ("card_gib", "least_share"), [(22, 0.5), (24, 0.6), (32, 0.7), (48, 0.75), (80, 0.8)]
)
def test_an_8b_models_cache_gets_most_of_what_its_weights_leave(card_gib, least_share, monkeypatch):
    _, cache_gib, free_gib = shared_on(card_gib, monkeypatch)
    assert least_share < cache_gib / free_gib < 0.9


def test_only_a_small_card_has_smaller_steps_and_the_users_setting_stands(monkeypatch):
    assert shared_on(80, monkeypatch)[0] == StepSize(1280, 4096, 1024)
    assert shared_on(24, monkeypatch)[0] == StepSize(1280, 1024, 256)
    assert shared_on(24, monkeypatch, max_prefill_tokens=8192)[0] == StepSize(1280, 8192, 256)


class PeakMemory(QueuedDownloads):
    """Counts the bytes of the tensors that are made on the meta device, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = super().__torch_dispatch__(operator, types, args, kwargs)
        made = self.storages(out) - self.storages((args, kwargs))
        self.live |= {storage: storage.nbytes() for storage in made}
        self.peak = max(self.peak, sum(self.live.values()))
        return out

    def storages(self, values):
        return {one.untyped_storage() for one in tree_leaves(values) if torch.is_tensor(one) and one.is_meta}


@pytest.mark.parametrize(
    ("family", "sizes", "step"),
    [
        ("qwen3", QWEN3_8B, StepSize(1280, 1024, 256)),
        ("qwen3", QWEN3_8B, StepSize(1280, 16_384, 1024)),
        ("qwen3_5_text", QWEN3_5_0_8B | {"vocab_size": 512}, StepSize(256, 1024, 256)),
    ],
    ids=["small", "large", "recurrent"],
)
@torch.inference_mode()
def test_the_reserve_holds_the_largest_steps(family, sizes, step, tmp_path, monkeypatch):
    layers = ["linear_attention", "full_attention"] if family != "qwen3" else ["full_attention"]
    config = AutoConfig.for_model(family, **sizes | {"num_hidden_layers": len(layers), "layer_types": layers})
    config.max_position_embeddings = 20_000
    config.save_pretrained(tmp_path)
    skip_kernels(monkeypatch)
    monkeypatch.setattr(startup, "_share_memory", lambda *_: (step, 50_000))
    monkeypatch.setattr(
        startup,
        "random_weights",
        lambda _, dtype, tied: lambda _, size: torch.empty(size, dtype=dtype, device="meta"),
    )
    engine = engine_on_meta(tmp_path, monkeypatch, dtype="bfloat16", weights="random")

    def peak_of(*jobs):
        for job in jobs:
            engine.add(job)
        with PeakMemory() as memory:
            for _ in range(2):
                engine.run(engine.schedule())
        for job in jobs:
            engine.end(job.id)
        return memory.peak

    prompt = peak_of(Job(0, [1] * (step.prefill_tokens + 1), 1))
    beams = peak_of(Job(1, [2], 2, Beams(), step.rows))
    filtered = peak_of(Job(2, [3], 2, Sampling(0.7, top_p=0.9), 128 if family == "qwen3" else 1, logprobs=1))
    # Prompts and beams have graphs, whose memory stays taken. A recurrent model has none.
    needed = max(prompt, beams) * (family == "qwen3") + max(prompt, beams, filtered)
    assert needed < step.working_bytes(engine._runner.config, torch.bfloat16) < 3 * needed


def test_a_cache_that_the_allocator_refuses_names_the_setting(model, monkeypatch):
    def refuse(self, size):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(PlainBackend, "zeroed_cache", refuse)
    with pytest.raises(SetupError, match=r"ran out of memory at start-up\. Lower cache_gb"):
        small_engine(model, kernels="plain")
