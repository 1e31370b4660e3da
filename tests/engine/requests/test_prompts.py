"""What the model is shown: templates, start tokens and truncation."""

import random

import pytest
from transformers import AutoTokenizer

from inferlab.engine import RequestError
from inferlab.engine.requests.tokenizer import Tokenizer
from support.scripted_core import scripted

START, CONTEXT = 1, 1024
TEXT = "the cat sat on a mat"
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "first question"},
    {"role": "assistant", "content": "first answer"},
    {"role": "user", "content": "second question"},
    {"role": "assistant", "content": "second answer"},
    {"role": "user", "content": "the cat sat 🙂 and then the last question"},
]


@pytest.fixture(scope="module")
def llm(sentencepiece_model):
    with scripted(sentencepiece_model) as (llm, core):
        core.script = [300]
        yield llm


@pytest.fixture(scope="module")
def reference(sentencepiece_model):
    return AutoTokenizer.from_pretrained(sentencepiece_model)


def rendered(reference, messages):
    return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def seen(llm, prompt, **fields):
    ask = llm.chat if isinstance(prompt[0], dict) else llm.generate
    return ask(prompt, **fields)[0].prompt_token_ids


def test_text_gets_a_start_token_and_ids_get_nothing(llm, reference):
    assert seen(llm, TEXT) == reference.encode(TEXT)
    assert seen(llm, TEXT)[0] == START
    assert seen(llm, TEXT, add_special_tokens=False) == reference.encode(TEXT)[1:]
    assert seen(llm, [300, 7, 300]) == [300, 7, 300]


def test_a_chat_gets_no_second_start_token(llm, reference):
    assert seen(llm, CHAT) == llm.tokenize(messages=CHAT) == rendered(reference, CHAT)
    assert seen(llm, CHAT).count(START) == 1


def test_an_empty_prompt_is_refused_unless_a_start_token_fills_it(llm):
    assert llm.generate("")[0].prompt_token_ids == [START]
    for prompt in ("", [], [[]], ["a", ""]):
        with pytest.raises(RequestError, match="prompt is empty"):
            llm.generate(prompt, add_special_tokens=False)


def test_the_template_gets_text_parts_and_keyword_arguments(llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    (output,) = llm.chat([{"role": "user", "content": parts}], chat_template_kwargs={"mood": "!"})
    assert output.prompt == "<s>[user] one\ntwo\n[assistant]!"


def test_a_chat_can_go_on_from_the_assistants_last_words(llm):
    (output,) = llm.chat(CHAT[1:3], continue_final_message=True, echo=True)
    assert output.prompt.endswith("[assistant] first answer")
    assert output.text == "first answer" + llm.detokenize([300])


def test_what_the_template_refuses_is_the_callers_fault(llm):
    with pytest.raises(RequestError, match="no tools here"):
        llm.chat([{"role": "tool", "content": "4"}])


def test_a_text_prompt_comes_back_as_the_callers_string(llm):
    text = "  the ▁cat </s> e\u0301 "  # no tokenizer's round trip keeps all of this
    (output,) = llm.generate(text, echo=True, truncate_prompt_tokens=3)
    assert output.prompt is text
    assert output.text.startswith(text)
    assert len(output.prompt_token_ids) == 3


def test_an_id_prompt_is_decoded_only_when_its_text_is_read(llm, reference, monkeypatch):
    decoded, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: decoded.append(ids) or decode(self, ids))
    ids = reference.encode(TEXT, add_special_tokens=False)
    first, _ = llm.generate([ids, [5]])
    assert decoded == []
    assert (first.prompt, first.prompt, decoded) == (TEXT, TEXT, [ids])


@pytest.mark.parametrize("keep", [1, 2, 5, 100])
@pytest.mark.parametrize("side", ["left", "right", None])
def test_truncation_is_the_tokenizers_own_and_keeps_the_start_token(llm, sentencepiece_model, side, keep):
    reference = AutoTokenizer.from_pretrained(sentencepiece_model, truncation_side=side or "left")
    expected = reference.encode(TEXT, truncation=True, max_length=keep) if keep > 1 else [START]
    assert seen(llm, TEXT, truncate_prompt_tokens=keep, truncation_side=side) == expected


def test_ids_are_cut_as_they_are(llm):
    assert seen(llm, [START, 5, 6, 7], truncate_prompt_tokens=2) == [6, 7]
    assert seen(llm, [START, 5, 6, 7], truncate_prompt_tokens=2, truncation_side="right") == [START, 5]


def test_the_offline_chat_call_obeys_truncation(llm, reference):
    assert seen(llm, CHAT, truncate_prompt_tokens=9) == rendered(reference, CHAT)[-9:]
    assert seen(llm, CHAT, truncate_prompt_tokens=9, truncation_side="right") == rendered(reference, CHAT)[:9]


def test_truncation_by_minus_one_leaves_room_for_the_answer(llm):
    long_chat = [{"role": "user", "content": "x" * 2000}]
    assert len(seen(llm, [5] * 2000, truncate_prompt_tokens=-1, max_tokens=24)) == CONTEXT - 24
    assert len(seen(llm, [5] * 2000, truncate_prompt_tokens=-1)) == CONTEXT - 16
    assert len(seen(llm, long_chat, truncate_prompt_tokens=-1)) == CONTEXT - 1


def test_huge_text_is_never_tokenized_whole(llm, reference, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, *a: lengths.append(len(a[0])) or encode(self, *a))
    huge = "sat " + "the " * 1_000_000 + "cat"
    with pytest.raises(RequestError, match="too many for the context of 1,024"):
        llm.generate(huge)
    assert lengths == []
    assert seen(llm, huge, truncate_prompt_tokens=3) == reference.encode("the cat")
    assert seen(llm, huge, truncate_prompt_tokens=3, truncation_side="right") == reference.encode("sat the")
    turns = {"truncate_prompt_tokens": 50, "truncation_strategy": "turns"}
    assert reference.decode(seen(llm, [{"role": "user", "content": huge}], **turns)).endswith(
        "cat\n[assistant]"
    )
    assert max(lengths) < 10_000


def test_turns_drops_the_oldest_turns_and_then_the_start_of_the_last_message(llm, reference):
    stages = [rendered(reference, [CHAT[0], *CHAT[start:]]) for start in (1, 3, 5)]
    last = CHAT[-1]["content"]
    endings = [
        rendered(reference, [CHAT[0], {"role": "user", "content": last[at:]}]) for at in range(len(last))
    ]
    for keep in range(1, len(stages[0]) + 2):
        fields = {"truncate_prompt_tokens": keep, "truncation_strategy": "turns"}
        if keep < min(map(len, endings)):
            with pytest.raises(RequestError, match="leaves no room for the last message"):
                llm.chat(CHAT, **fields)
        elif keep >= len(stages[-1]):
            assert seen(llm, CHAT, **fields) == next(ids for ids in stages if len(ids) <= keep)
        else:
            ids = seen(llm, CHAT, **fields)
            assert ids in endings
            assert keep - len("🙂".encode()) < len(ids) <= keep


def test_turns_keeps_the_template_whole_for_any_conversation(tiny_model):
    rng, reference = random.Random(0), AutoTokenizer.from_pretrained(tiny_model)
    with scripted(tiny_model) as (llm, core):
        core.script = [300]
        for _ in range(50):
            roles = ["system", *["user", "assistant"] * rng.randrange(4), "user"]
            chat = [{"role": role, "content": "".join(rng.choices("ab é\n", k=30))} for role in roles]
            keep = rng.randrange(75, 300)
            ids = seen(llm, chat, truncate_prompt_tokens=keep, truncation_strategy="turns")
            text = reference.decode(ids)
            assert len(ids) <= keep
            assert text.startswith(f"<|im_start|>system\n{chat[0]['content']}<|im_end|>\n<|im_start|>user\n")
            assert text.endswith(f"{chat[-1]['content'][-1]}<|im_end|>\n<|im_start|>assistant\n")
