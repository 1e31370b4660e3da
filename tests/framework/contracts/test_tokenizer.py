"""The client's light tokenizer, against transformers' own."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from inferlab import ConfigError, Request, Tokenizer
from inferlab.plugins import ChatClient, CompletionsClient
from support.models import SMOLLM

pytestmark = pytest.mark.model
GPT2 = "distilbert/distilgpt2"
TEXTS = ["", " In 2024, 1234567 猫 🐈\n\n\tdon't  stop ", "<|im_end|><|endoftext|>x", "steps:\n\n1.  2"]


@pytest.fixture(scope="module", params=[SMOLLM, GPT2, "tiny"])
def pair(request, tiny_model):
    name = tiny_model if request.param == "tiny" else request.param
    return Tokenizer(name), AutoTokenizer.from_pretrained(name)


def test_it_encodes_as_transformers_does(pair):
    ours, reference = pair
    assert [ours.encode(text) for text in TEXTS] == [reference.encode(text) for text in TEXTS]
    assert ours.vocab_size == reference.vocab_size
    assert not set(ours.ordinary_ids) & set(reference.all_special_ids)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(text=st.text(" \n\t\r12a'sé猫.:\u0301", max_size=12))
def test_it_splits_any_text_as_transformers_does(pair, text):
    ours, reference = pair
    assert ours.encode(text) == reference.encode(text)


def test_it_renders_a_chat_as_transformers_does(pair):
    ours, reference = pair
    messages = [{"role": role, "content": TEXTS[1]} for role in ("user", "assistant", "user")]
    if reference.chat_template is None:
        with pytest.raises(ConfigError, match="no chat template"):
            ours.encode_chat(messages)
    else:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(places=st.lists(st.integers(0, 300) | st.integers(0, 50_000), min_size=1, max_size=60))
def test_any_ids_become_text_of_exactly_their_length(pair, places):
    ours, reference = pair
    request = Request([ours.ordinary_ids[place % len(ours.ordinary_ids)] for place in places], 1)
    assert len(reference.encode(CompletionsClient("text").prepare(request, ours).prompt)) == len(places)
    if reference.chat_template:

        def count(messages):
            return len(reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

        template = count([{"role": "user", "content": "x"}]) - 1
        assert count(ChatClient().prepare(request, ours).prompt.messages) == len(places) + template


def test_a_folder_with_only_vocab_and_merges_works(tmp_path):
    reference = AutoTokenizer.from_pretrained(GPT2)
    reference.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer(str(tmp_path)).encode(TEXTS[1]) == reference.encode(TEXTS[1])


def test_a_damaged_file_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot be loaded"):
        Tokenizer(str(folder)).encode("a")
