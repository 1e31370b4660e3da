"""Checkpoints as they are published, against what transformers makes of the same files."""

import json
from pathlib import Path

import pytest

from inferlab.engine import LLM, EngineOptions
from support.core import Reference, prompt_of
from support.models import write_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SLIDING, FULL = "sliding_attention", "full_attention"


def published(folder, model_type, /, **changes):
    """The changes go into config.json as a model's card tells its users to make them."""
    path = Path(write_model(folder, model_type)) / "config.json"
    config = json.loads(path.read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    path.write_text(json.dumps(config | changes))
    return str(folder)


def started(model, core="builtin"):
    return LLM(model, EngineOptions(device="cpu", dtype="float32", cache_gb=0.01), core=core)


def assert_agrees_with_transformers(llm, length):
    prompt = prompt_of(length - 2)
    (output,) = llm.generate(prompt, max_tokens=2, ignore_eos=True, echo=True, logprobs=0, seed=0)
    ids = [token.id for token in output.logprobs]
    expected = Reference(llm.model).logprobs([ids])[0, range(length - 1), ids[1:]]
    assert [token.logprob for token in output.logprobs[1:]] == pytest.approx(expected.tolist(), abs=2e-4)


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
    with started(published(tmp_path, model_type, **changes)) as llm:
        assert llm.setup.context_len == context_len
        assert_agrees_with_transformers(llm, context_len)


def test_the_transformers_core_has_the_extended_context_too(tmp_path):
    model = published(tmp_path, "qwen2", max_position_embeddings=32, rope_scaling=YARN)
    with started(model, "transformers") as llm:
        assert llm.setup.context_len == 128
        assert_agrees_with_transformers(llm, 128)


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
    with started(model) as llm:
        assert llm.setup.context_len == context_len
        assert_agrees_with_transformers(llm, context_len)
