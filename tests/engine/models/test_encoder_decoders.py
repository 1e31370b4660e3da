"""Each encoder-decoder family's forward pass and checkpoint, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inferlab.engine import models
from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import Beams, Job
from inferlab.engine.models.families import families
from support.core import answer, prompt_of, small_engine
from support.seq2seq import CONTEXT, FAMILIES, VOCAB_SIZE, Seq2SeqReference, write_seq2seq

SOURCES = [prompt_of(length, length, VOCAB_SIZE) for length in (70, 1, 33)]


def logprobs_along(engine, prompt):
    """For each source: the decoder's ids, and all log-probabilities after each, from prefill and decoding."""
    jobs = [
        Job(n, prompt, 3, logprobs=VOCAB_SIZE, score_prompt=True, source=one) for n, one in enumerate(SOURCES)
    ]
    answers = answer(engine, *jobs)
    for (found,) in (answers[job.id] for job in jobs):
        rows = [
            [value for _, value in sorted(row.top)] for row in found.first.prompt_logprobs + found.logprobs
        ]
        yield prompt + found.token_ids[:-1], torch.tensor(rows)


def assert_agrees(model, engine, reference=None, tolerance=2e-4):
    reference = reference or Seq2SeqReference(model)
    for source, (ids, found) in zip(
        SOURCES, logprobs_along(engine, prompt_of(40, 0, VOCAB_SIZE)), strict=True
    ):
        torch.testing.assert_close(found, reference.logprobs(source, ids), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"nllb"}))
def test_logits_agree_with_transformers(tmp_path, family):
    model = write_seq2seq(tmp_path, family)
    reference = Seq2SeqReference(model)
    for kernels, backend in (("auto", "cpu"), ("plain", "plain")):
        engine = small_engine(model, kernels=kernels, max_prefill_tokens=110)
        assert engine.setup.backend == backend
        assert_agrees(model, engine, reference)


@pytest.mark.parametrize("family", ["flan-t5", "bart"])
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"cache_dtype": "float16"}], ids=str
)
def test_fewer_bits_stay_close_to_float32(tmp_path, family, options):
    model = write_seq2seq(tmp_path, family)
    reference, engine = Seq2SeqReference(model), small_engine(model, **options)
    assert engine.setup.backend == "cpu"
    for beam in answer(engine, Job(0, [5], 25, Beams(), 3, logprobs=VOCAB_SIZE, source=SOURCES[0]))[0]:
        found = torch.tensor([[value for _, value in sorted(row.top)] for row in beam.logprobs])
        exact = reference.logprobs(SOURCES[0], [5, *beam.token_ids[:-1]])
        assert 0 < (exact.exp() * (exact - found)).sum(dim=-1).abs().mean() < 0.02


def test_a_bart_that_was_saved_without_its_head_loads(tmp_path):
    """As facebook/bart-base was."""
    path = Path(write_seq2seq(tmp_path)) / "model.safetensors"
    tensors = {name: one for name, one in load_file(path).items() if name.startswith("model.")}
    base = {name.removeprefix("model."): one for name, one in tensors.items() if "embed_tokens" not in name}
    save_file(base, path, metadata={"format": "pt"})
    assert_agrees(str(tmp_path), small_engine(str(tmp_path)))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bin_file_runs_no_code(tmp_path):
    path = Path(write_seq2seq(tmp_path, "mt5")) / "pytorch_model.bin"
    torch.save(torch.load(path) | {"extra": Trap(tmp_path / "sprung")}, path)
    with pytest.raises(SetupError, match="hold code beside their tensors"):
        small_engine(str(tmp_path))
    assert not (tmp_path / "sprung").exists()


def test_a_t5_may_be_given_a_longer_context_and_a_bart_may_not(tmp_path):
    t5, bart = write_seq2seq(tmp_path / "t5", "t5"), write_seq2seq(tmp_path / "bart")
    assert [small_engine(t5, max_model_len=asked).setup.context_len for asked in (None, 999)] == [
        CONTEXT,
        999,
    ]
    with pytest.raises(SetupError, match=f"context is {CONTEXT}"):
        small_engine(bart, max_model_len=999)


def test_a_t5_is_refused_in_float16(tmp_path):
    with pytest.raises(SetupError, match="overflow float16"):
        small_engine(write_seq2seq(tmp_path, "t5"), dtype="float16")


@pytest.mark.parametrize(
    ("family", "changes", "lacking"),
    [
        ("bart", {"encoder_attention_heads": 1}, "another number of heads.*engine=transformers"),
        ("bart", {"is_encoder_decoder": False}, "'bart' with no encoder.*engine=transformers"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "another vocabulary"),
    ],
)
def test_a_variant_that_the_layers_lack_is_refused(tmp_path, family, changes, lacking):
    config = Path(write_seq2seq(tmp_path, family)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SetupError, match=lacking):
        small_engine(str(tmp_path))


def test_the_manuals_family_is_one_file_and_agrees_with_transformers(tmp_path, monkeypatch, request):
    page = (Path(__file__).parents[3] / "docs" / "engine.md").read_text()
    (tmp_path / "pegasus.py").write_text(page.split("```python\n")[1].partition("```")[0])
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    monkeypatch.setitem(FAMILIES, "pegasus", ("pegasus", *FAMILIES["mbart"][1:]))
    families.cache_clear()
    request.addfinalizer(families.cache_clear)
    model = write_seq2seq(tmp_path / "model", "pegasus")
    assert_agrees(model, small_engine(model))


def test_the_core_names_no_family_and_no_kind_of_cache():
    words = [*families(), "attention", "recurrent", "delta", "trail", "snapshot"]
    for path in (Path(models.__file__).parents[1] / "core").rglob("*.py"):
        assert [word for word in words if word in path.read_text().lower()] == [], path
