"""Checkpoints as they are published, against what transformers makes of the same files."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inferlab.engine import EngineOptions
from inferlab.engine.baseline.core import TransformersCore
from inferlab.engine.jobs import Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.models.weights import checkpoint_weights
from support.core import Reference, answer, prompt_of, small_engine
from support.models import TINY_HYBRID, write_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SLIDING, FULL = "sliding_attention", "full_attention"


def published(folder, model_type, /, **changes):
    """The changes go into config.json as a model's card tells its users to make them."""
    path = Path(write_model(folder, model_type)) / "config.json"
    config = json.loads(path.read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    path.write_text(json.dumps(config | changes))
    return str(folder)


def assert_agrees_with_transformers(engine, model, length):
    prompt = prompt_of(length - 2)
    (found,) = answer(engine, Job(0, prompt, 2, logprobs=0, score_prompt=True))[0]
    ids = prompt + found.token_ids
    expected = Reference(model).logprobs([ids])[0, range(length - 1), ids[1:]].tolist()
    logprobs = found.first.prompt_logprobs + found.logprobs
    assert [logprob.value for logprob in logprobs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("model_type", "changes", "context_len"),
    [
        ("qwen2", {"max_position_embeddings": 32, "rope_scaling": YARN}, 128),
        ("qwen3", {"max_position_embeddings": 40, "rope_scaling": YARN}, 128),
        ("llama", {"max_position_embeddings": 128, "rope_scaling": YARN}, 128),
        ("llama", {"max_position_embeddings": 32, "rope_scaling": {"type": "yarn", "factor": 2.0}}, 64),
        ("llama", {"max_position_embeddings": 32, "rope_scaling": {"type": "linear", "factor": 2.0}}, 64),
        ("llama", {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, 32),
        ("mistral", {"max_position_embeddings": 32, "rope_scaling": YARN, "sliding_window": 48}, 48),
    ],
)
def test_rope_scaling_extends_the_context_by_its_factor(tmp_path, model_type, changes, context_len):
    engine = small_engine(model := published(tmp_path, model_type, **changes))
    assert engine.setup.context_len == context_len
    assert_agrees_with_transformers(engine, model, context_len)


def test_the_transformers_core_has_the_extended_context_too(tmp_path):
    model = published(tmp_path, "qwen2", max_position_embeddings=32, rope_scaling=YARN)
    engine = TransformersCore(ModelFiles(model), EngineOptions(device="cpu", dtype="float32"))
    assert engine.setup.context_len == 128
    assert_agrees_with_transformers(engine, model, 128)


@pytest.mark.parametrize(
    ("changes", "context_len"),
    [
        ({}, 40),
        ({"layer_types": None}, 40),
        ({"layer_types": [FULL, SLIDING]}, 40),
        ({"layer_types": [FULL, SLIDING], "model_type": "ministral"}, 40),
        ({"layer_types": [FULL, FULL]}, 64),
    ],
    ids=str,
)
def test_a_mistral_runs_with_or_without_layer_types(tmp_path, changes, context_len):
    model = published(tmp_path, "mistral", sliding_window=40, max_position_embeddings=64, **changes)
    engine = small_engine(model)
    assert engine.setup.context_len == context_len
    assert_agrees_with_transformers(engine, model, context_len)


@pytest.mark.parametrize("saved", ["another head", "the same head", "only the head"])
@pytest.mark.parametrize(("model_type", "shape"), [("llama", {}), ("qwen3_5_text", TINY_HYBRID)])
def test_a_tied_model_uses_the_head_that_was_saved(tmp_path, model_type, shape, saved):
    path = Path(write_model(tmp_path, model_type, tie_word_embeddings=True, **shape)) / "model.safetensors"
    tensors = load_file(path)
    (name,) = (name for name in tensors if "embed_tokens" in name)
    embedding = tensors.pop(name) if saved == "only the head" else tensors[name]
    head = torch.roll(embedding, int(saved == "another head"), 0)
    save_file(tensors | {"lm_head.weight": head}, path, metadata={"format": "pt"})
    engine = small_engine(model := str(tmp_path))
    assert_agrees_with_transformers(engine, model, 12)
    weights = checkpoint_weights(tmp_path, torch.device("cpu"), names := engine._runner.config.tied)
    first, second = (weights(name, head.shape) for name in names)
    assert (first is second) == (saved != "another head")
