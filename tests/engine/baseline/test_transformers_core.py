"""The transformers core on architectures other than Llama's, and what it refuses."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from inferlab.engine import LLM, EngineOptions, RequestError, SetupError
from support.models import write_model
from support.serving import CHAT, COMPLETIONS, serving

OPTIONS = EngineOptions(device="cpu", dtype="float32")
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen35"), "qwen3_5_text", **HYBRID)


@torch.inference_mode()
def plain_beams(model, prompt, width, steps):
    """The protocol's search with no EOS token, by whole forward passes. Width 1 is greedy."""
    beams, sums = torch.tensor([prompt]), torch.zeros(1)
    for _ in range(steps):
        totals = sums[:, None] + model(beams, use_cache=False).logits[:, -1].log_softmax(-1)
        sums, places = totals.flatten().topk(width)
        beams = torch.cat([beams[places // totals.shape[1]], (places % totals.shape[1])[:, None]], dim=1)
    return beams[:, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "qwen35"])
def test_other_architectures_answer_as_their_forward_pass(name, qwen35):
    name = qwen35 if name == "qwen35" else name
    model, prompts = AutoModelForCausalLM.from_pretrained(name), [[464, 379, 286, 318], [340, 373]]
    with LLM(name, OPTIONS, core="transformers") as llm, serving(llm) as server:
        assert server.ok("/v1/models")["data"][0]["setup"]["backend"] == "transformers"
        for width, beams in ((1, False), (1, True), (3, True)):
            body = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
            body |= {"n": width, "use_beam_search": beams, "return_token_ids": True}
            expected = [ids for prompt in prompts for ids in plain_beams(model, prompt, width, 4)]
            assert [choice["token_ids"] for choice in server.ok(COMPLETIONS, body)["choices"]] == expected

        status, answer = server.call(CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1})
        assert status == 200 if name == qwen35 else "no chat template" in answer["error"]["message"]


def test_the_builtin_core_points_to_it():
    with pytest.raises(SetupError, match="engine=transformers"):
        LLM("distilbert/distilgpt2", OPTIONS)


def test_it_refuses_by_name_what_it_cannot_do(tiny_model):
    with LLM(tiny_model, EngineOptions(device="cpu", cache_gb=0.001), core="transformers") as llm:
        for param, fields in (
            ("presence_penalty", {"presence_penalty": 1}),
            ("frequency_penalty", {"frequency_penalty": 1}),
            ("logprobs", {"use_beam_search": True, "n": 2, "logprobs": 1}),
            ("n", {"use_beam_search": True, "n": 600}),
            ("max_tokens", {"n": 100, "max_tokens": 1000}),
        ):
            with pytest.raises(RequestError, match=param) as caught:
                llm.generate("a", **fields)
            assert caught.value.param == param


def test_random_weights_need_only_a_config(tmp_path):
    model = write_model(tmp_path, with_weights=False)
    with pytest.raises(SetupError, match="weights=random"):
        LLM(model, OPTIONS, core="transformers")
    with LLM(
        model, EngineOptions(device="cpu", dtype="bfloat16", weights="random"), core="transformers"
    ) as llm:
        assert (llm.setup.dtype, llm.setup.weights) == ("bfloat16", "random")
        assert len(llm.generate("a", ignore_eos=True)[0].token_ids) == 16


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    write_model(tmp_path)
    write_model(tmp_path, with_weights=False, num_hidden_layers=3)
    with pytest.raises(SetupError, match=r"lacks model\.layers\.2"):
        LLM(str(tmp_path), OPTIONS, core="transformers")


@pytest.mark.parametrize("core", ["builtin", "transformers"])
def test_a_folder_with_no_tokenizer_or_no_causal_model_is_a_setup_error(tmp_path, core):
    model = write_model(tmp_path)
    for path in [*tmp_path.glob("tokenizer*")]:
        path.unlink()
    with pytest.raises(SetupError, match="tokenizer"):
        LLM(model, OPTIONS, core=core)
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(SetupError, match=r"vit|ViT"):
        LLM(model, OPTIONS, core=core)
