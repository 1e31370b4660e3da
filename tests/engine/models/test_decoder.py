"""The forward pass against transformers', and what it says of models that it cannot load."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferlab.engine.errors import SetupError
from inferlab.engine.jobs import Beams, Job, Sampling
from support.core import Reference, answer, prompt_of, small_engine
from support.models import SMOLLM, TINY_HYBRID, write_model

SCALED = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
OTHER_RECURRENT_SIZES = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 48,
    "linear_conv_kernel_dim": 3,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.5, **SCALED},
    "max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama with GELU": ("llama", {"hidden_act": "gelu"}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}, "max_position_embeddings": 64}),
    "qwen3": ("qwen3", {"attention_bias": True, "num_key_value_heads": 1, "vocab_size": 515}),
    "qwen3.5": ("qwen3_5_text", TINY_HYBRID),
    "qwen3.5 with other sizes": ("qwen3_5_text", TINY_HYBRID | OTHER_RECURRENT_SIZES),
}
TEXT = "Rivers begin in the hills, gather rain from many small streams, and at last they reach the sea. " * 2


def all_logprobs(engine, prompt, generated=4):
    """The tokens, and every token's log-probability at each place, from prefill and then from decoding."""
    job = Job(0, prompt, generated, logprobs=engine.setup.vocab_size, score_prompt=True)
    (found,) = answer(engine, job)[0]
    rows = [[value for _, value in sorted(row.top)] for row in found.first.prompt_logprobs + found.logprobs]
    return prompt + found.token_ids, torch.tensor(rows)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_with_transformers(tmp_path, variant, kernels):
    model_type, shape = VARIANTS[variant]
    model = write_model(tmp_path, model_type, **shape)
    engine = small_engine(model, kernels=kernels, max_prefill_tokens=23)
    assert engine.setup.backend == {"auto": "cpu", "plain": "plain"}[kernels]
    tokens, found = all_logprobs(engine, prompt_of(50))
    torch.testing.assert_close(found, Reference(model).logprobs([tokens])[0, :-1], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def smollm_reference():
    return Reference(SMOLLM)


def test_smollm_logits_agree_with_transformers(smollm_reference):
    prompt = AutoTokenizer.from_pretrained(SMOLLM)(TEXT).input_ids
    tokens, found = all_logprobs(small_engine(SMOLLM), prompt)
    torch.testing.assert_close(found, smollm_reference.logprobs([tokens])[0, :-1], atol=5e-4, rtol=0)


def test_bfloat16_stays_close_to_float32(smollm_reference):
    prompt = AutoTokenizer.from_pretrained(SMOLLM)(TEXT).input_ids
    tokens, found = all_logprobs(small_engine(SMOLLM, dtype="bfloat16"), prompt)
    exact = smollm_reference.logprobs([tokens])[0, :-1]
    divergence = (exact.exp() * (exact - found)).sum(dim=-1)
    assert divergence.mean() < 0.005
    assert divergence.max() < 0.05


def test_sharded_weights_load_like_a_single_file(tmp_path, model, reference):
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    found = answer(small_engine(str(tmp_path)), Job(0, prompt_of(9), 4))
    assert found.ids(0) == [reference.greedy(prompt_of(9), 4)]


def test_random_weights_need_only_the_config_and_are_the_same_each_time(tmp_path):
    model = write_model(tmp_path, with_weights=False)
    engines = [small_engine(model, weights="random") for _ in range(2)]
    assert engines[0].setup.weights == "random"
    assert torch.equal(*[all_logprobs(engine, [5, 6])[1] for engine in engines])


def test_a_sliding_window_bounds_the_context(tmp_path):
    assert small_engine(write_model(tmp_path, "mistral", sliding_window=40)).setup.context_len == 40


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'.*engine=transformers"),
        ({"model_type": "qwen3_5_moe", "text_config": {"num_experts": 8}}, "mixture-of-experts.*qwen3_5_moe"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized.*engine=transformers"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"intermediate_size": 128}, r"gate_proj.weight .* size \(96, 64\)"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.q_proj.bias"),
        ({"hidden_size": "wide"}, "config.json cannot be read"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(tmp_path, changes, message):
    config = Path(write_model(tmp_path)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SetupError, match=message):
        small_engine(str(tmp_path))


def test_a_cut_off_checkpoint_is_refused(tmp_path):
    weights = Path(write_model(tmp_path)) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SetupError, match="cannot be read"):
        small_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "CUDA GPUs.*device=cpu"),
        ({"device": "tpu"}, "device must be"),
        ({"cache_gb": 1e6}, "Lower cache_gb"),
        ({"cache_gb": 1e-9}, "no room for a cache"),
        ({"max_model_len": 5000}, "context is 1024"),
        ({"max_batch_rows": 0}, "max_batch_rows must be"),
    ],
)
def test_options_that_cannot_be_met_name_the_setting(model, options, message):
    with pytest.raises(SetupError, match=message):
        small_engine(model, **options)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_model_that_gives_nan_still_ends_its_jobs(tmp_path, kernels):
    path = Path(write_model(tmp_path)) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"model.norm.weight": torch.full((64,), torch.nan)}, path)
    jobs = Job(0, [5], 3, Beams(), n=3), Job(1, [5], 3, Sampling(temperature=1.0, top_p=0.5))
    found = answer(small_engine(str(tmp_path), kernels=kernels), *jobs)
    assert [found[job.id][0].last.finish_reason for job in jobs] == ["stop", "length"]
