"""Mistral's Tekken tokenizers, in the engine and in the client."""

import base64
import json

import pytest
from transformers import PreTrainedTokenizerFast

import inferlab
from support.scripted_core import scripted

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
TOKENS = [*(bytes([byte]) for byte in range(256)), b"'T", b"Th", b"The"]
# An id is a rank after the special tokens. Tekken keeps the word whole, and a wrong pattern cuts off its T.
TEXT, IDS = "' 'The", [len(SPECIAL) + TOKENS.index(token) for token in (b"'", b" ", b"'", b"The")]
TEKKEN = {
    "config": {"pattern": r"\p{L}+|[^\p{L}]+", "default_num_special_tokens": len(SPECIAL)},
    "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(SPECIAL)],
    "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in TOKENS],
}


def add_a_conversion_with_a_wrong_pattern(folder):
    named = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    PreTrainedTokenizerFast.from_pretrained(folder, **named).save_pretrained(folder)
    converted = json.loads((folder / "tokenizer.json").read_bytes())
    converted["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"(?i:'t)|\p{L}+|[^\p{L}]"}
    # transformers takes only so large a vocabulary for Mistral's.
    converted["model"]["vocab"] |= {f"unused{n}": n for n in range(len(SPECIAL + TOKENS), 100_001)}
    (folder / "tokenizer.json").write_text(json.dumps(converted))


@pytest.mark.parametrize("is_converted", [False, True], ids=["alone", "beside tokenizer.json"])
def test_tekken_gives_its_own_ids_after_a_start_token(tmp_path, is_converted):
    (tmp_path / "tekken.json").write_text(json.dumps(TEKKEN))
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.43.0"}')
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    if is_converted:
        add_a_conversion_with_a_wrong_pattern(tmp_path)
    messages = [{"role": "user", "content": TEXT}]
    expected = [1, *IDS], [1, 3, *IDS, 4]

    with scripted(str(tmp_path)) as (llm, core):
        assert (llm.tokenize(prompt=TEXT), llm.tokenize(messages=messages)) == expected
        core.script = [*IDS, 2, 70]
        (output,) = llm.generate(TEXT)
        assert (output.text, output.finish_reason) == (TEXT, "stop")
    client = inferlab.Tokenizer(str(tmp_path))
    assert (client.encode(TEXT), client.encode_chat(messages)) == expected
