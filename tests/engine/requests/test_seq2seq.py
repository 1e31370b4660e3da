"""Requests for encoder-decoders, on both cores, against what transformers' `generate` gives."""

import asyncio
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig

from inferlab.engine import LLM, EngineOptions, Reader, RequestError, SetupError
from inferlab.engine.requests import generation_config
from support.models import SHARED_DATA
from support.seq2seq import (
    CONTEXT,
    SUMMARIZER,
    T5_SMALL,
    VOCAB_SIZE,
    Seq2SeqReference,
    sentence,
    write_seq2seq,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic", "ignore:Recommended")

SOURCES = [sentence(words, words) for words in (2, 9, 20)]


def load(model, core="builtin"):
    return LLM(model, EngineOptions(device="cpu", dtype="float32", cache_gb=0.05), core=core)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return write_seq2seq(tmp_path_factory.mktemp("bart"), **SUMMARIZER)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return write_seq2seq(tmp_path_factory.mktemp("t5"), "flan-t5")


@pytest.fixture(scope="module")
def loaded():
    """Each model once on each core, and its reference."""
    engines, references = {}, {}

    def get(model, core="builtin"):
        engines[model, core] = engines.get((model, core)) or load(model, core)
        references[model] = references.get(model) or Seq2SeqReference(model)
        return engines[model, core], references[model]

    yield get
    for llm in engines.values():
        llm.close()


def assert_as_transformers(llm, reference, fields, settings=None, sources=SOURCES):
    """All sources go in one request. A request takes transformers' own names too."""
    settings = fields if settings is None else settings
    outputs = llm.generate(sources, **fields)
    expected = [pair for source in sources for pair in reference.generate(source, **settings)]
    assert [reference.without_eos(one.token_ids) for one in outputs] == [ids for ids, _ in expected]
    scores = [score and pytest.approx(score, abs=1e-4, rel=1e-5) for _, score in expected]
    assert [one.score for one in outputs] == scores
    return outputs


def random_settings(generator, likely):
    choices = {
        "num_beams": [1, 2, 3, 6],
        "length_penalty": [1.0, 0.0, 2.0, -0.5],
        "early_stopping": [False, True, "never"],
        "no_repeat_ngram_size": [0, 0, 1, 2, 3],
        "repetition_penalty": [1.0, 1.0, 1.6, 0.7],
        "bad_words_ids": [None, [likely[:1], [1]], [likely[:2], likely[1:4], [0, likely[0]]]],
        "renormalize_logits": [False, True],
        "min_length": [0, 0, 5],
        "max_length": [2, 3, 12, 30],
        "forced_bos_token_id": [None, 7],
        "forced_eos_token_id": [None, 1],
    }
    return {name: value for name, own in choices.items() if (value := generator.choice(own)) is not None}


@pytest.mark.parametrize("core", ["builtin", "transformers"])
def test_every_setting_gives_what_transformers_does(t5, loaded, core):
    (llm, reference), generator, reasons = loaded(t5, core), random.Random(0), Counter()
    ((likely, _),) = reference.generate(SOURCES[1], min_length=6)
    for _ in range(40 if core == "builtin" else 15):
        settings = random_settings(generator, likely)
        settings["min_length"] = min(settings["min_length"], settings["max_length"])
        n = 1 if settings["max_length"] < 12 else generator.randint(1, settings["num_beams"])
        outputs = assert_as_transformers(
            llm, reference, settings | {"n": n}, settings | {"num_return_sequences": n}
        )
        reasons.update((one.finish_reason, one.score is None) for one in outputs)
    assert len(reasons) == 4  # beams and greedy answers have both ended and been cut


@pytest.mark.parametrize("core", ["builtin", "transformers"])
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({}, {}),
        ({"temperature": 0}, {}),
        ({"use_beam_search": True}, {}),
        ({"beam_width": 1}, {"num_beams": 1}),
        ({"do_sample": False, "temperature": 2.0}, {}),
        ({"num_beams": 1, "do_sample": True, "top_k": 1, "logit_bias": {5: 0}}, {"num_beams": 1}),
        ({"num_return_sequences": 2}, {"num_return_sequences": 2}),
        ({"use_beam_search": False}, {"num_beams": 1}),
        ({"use_beam_search": True, "n": 3, "temperature": 1}, {"num_beams": 3, "num_return_sequences": 3}),
        (
            {"beam_width": 5, "max_tokens": 25, "min_tokens": 0},
            {"num_beams": 5, "max_length": 26, "min_length": 0},
        ),
        ({"max_tokens": 20, "min_tokens": 17}, {"max_length": 21, "min_length": 18}),
    ],
    ids=str,
)
def test_what_a_request_leaves_unset_is_the_checkpoints(bart, loaded, core, fields, settings):
    llm, reference = loaded(bart, core)
    assert (llm.setup.encoder_decoder, llm.setup.beam_width) == (True, 4)
    assert_as_transformers(llm, reference, fields, settings)


def test_with_no_length_anywhere_an_answer_has_transformers_20_tokens(t5, loaded):
    assert len(loaded(t5)[0].generate(SOURCES[0], ignore_eos=True)[0].token_ids) == 20


def test_a_checkpoint_may_choose_its_eos_and_how_many_answers_come_back(tmp_path):
    likely = Seq2SeqReference(write_seq2seq(tmp_path)).generate(SOURCES[0], num_beams=3)[0][0][0]
    model = write_seq2seq(tmp_path, num_beams=3, num_return_sequences=3, eos_token_id=likely)
    with load(model) as llm:
        assert len(assert_as_transformers(llm, Seq2SeqReference(model), {})) == 3 * len(SOURCES)
        assert len(llm.generate(SOURCES[0], beam_width=1)) == 1


def test_older_checkpoints_have_their_defaults_in_the_models_config(bart, loaded, tmp_path):
    folder = Path(write_seq2seq(tmp_path))
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | SUMMARIZER)
    )
    with load(str(folder)) as llm:
        assert_as_transformers(llm, loaded(bart)[1], {})


@pytest.mark.parametrize("width", [1, 4])
def test_an_answer_whose_eos_was_forced_was_cut_and_a_forced_first_token_is_certain(bart, loaded, width):
    (cut,) = loaded(bart)[0].generate(SOURCES[0], beam_width=width, max_tokens=4, logprobs=1)
    assert (cut.finish_reason, cut.token_ids[0], cut.logprobs[0].logprob) == ("length", 0, 0)
    (endless,) = loaded(bart)[0].generate(SOURCES[0], beam_width=width, max_tokens=4, ignore_eos=True)
    assert len(endless.token_ids) == 4


def test_a_temperature_asks_for_samples_which_follow_the_rules(bart, loaded):
    (llm, reference), count = loaded(bart), 1000
    outputs = llm.generate(SOURCES[1], temperature=0.5, n=count, max_tokens=3, seed=0)
    logits = reference.logprobs(outputs[0].prompt_token_ids, [2, 0])[-1].clone()
    logits[2] = -torch.inf  # the checkpoint's min_length
    counts, expected = Counter(one.token_ids[1] for one in outputs), (logits / 0.5).softmax(-1)
    assert 2 not in counts and {one.score for one in outputs} == {None}
    for share, token in zip(*(part.tolist() for part in expected.topk(5)), strict=True):
        assert counts[token] == pytest.approx(count * share, abs=4 * (count * share) ** 0.5)


def test_a_stream_joins_to_the_whole_answer(bart, loaded):
    llm, _ = loaded(bart)

    async def deltas():
        return [delta async for delta in llm.stream(prompt=SOURCES[2], beam_width=1)]

    (whole,), parts = llm.generate(SOURCES[2], beam_width=1), asyncio.run(deltas())
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert "".join(part.text for part in parts) == whole.text


@pytest.mark.parametrize("core", ["builtin", "transformers"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_search_as_wide_as_its_catalog_ranks_as_scoring_every_item_does(request, loaded, family, core):
    (llm, reference), generator = loaded(request.getfixturevalue(family), core), random.Random(0)
    items = [
        list(item)
        for item in {(*generator.choices(range(4, 9), k=generator.randint(1, 5)),) for _ in range(40)}
    ]
    found = llm.generate(
        SOURCES[1], structured_outputs={"choice": items}, beam_width=len(items), n=len(items)
    )
    source, eos, forced = found[0].prompt_token_ids, reference.config.eos_token_id, [0] * (family == "bart")
    sums = [reference.sum_of(source, [*item, eos], forced) for item in items]
    assert [one.item for one in found] == sorted(range(len(items)), key=lambda item: -sums[item])
    assert [one.score for one in found] == pytest.approx(sorted(sums, reverse=True), abs=2e-4)
    assert [one.token_ids for one in found] == [items[one.item] for one in found]


def test_a_long_source_is_refused_or_loses_its_end_as_asked(t5, loaded):
    (llm, reference), long = loaded(t5), sentence(200)
    with pytest.raises(
        RequestError, match=rf"context length of the encoder, {CONTEXT}.*truncate_prompt_tokens"
    ):
        llm.generate(long)
    for keep, side in ((-1, None), (20, None), (20, "left")):
        (output,) = llm.generate(
            long, truncate_prompt_tokens=keep, truncation_side=side, max_tokens=CONTEXT - 1
        )
        reference.tokenizer.truncation_side = side or "right"
        cut = reference.tokenizer(long, truncation=True, max_length=CONTEXT if keep == -1 else keep)
        assert output.prompt_token_ids == cut.input_ids


@pytest.mark.parametrize(
    ("family", "languages", "start", "forced"),
    [
        ("mt5", {}, None, None),
        ("mbart", {"src_lang": "de_DE", "tgt_lang": "ro_RO"}, "ro_RO", None),
        ("mbart-50", {"src_lang": "de_DE", "tgt_lang": "ro_RO"}, None, "ro_RO"),
        ("nllb", {"src_lang": "deu_Latn", "tgt_lang": "ron_Latn"}, None, "ron_Latn"),
        ("m2m100", {"src_lang": "de", "tgt_lang": "ro"}, None, "__ro__"),
        ("marian", {"tgt_lang": "spa"}, None, None),
    ],
)
def test_each_family_is_told_its_languages_as_transformers_does(tmp_path, family, languages, start, forced):
    model = write_seq2seq(tmp_path, family, num_beams=3)
    reference, text = Seq2SeqReference(model), f"{SOURCES[1]}  Ka… ☃"
    tokenizer = reference.tokenizer
    if "src_lang" in languages:
        tokenizer.src_lang = languages["src_lang"]
    source = tokenizer(f">>spa<< {text}" if family == "marian" else text).input_ids
    named = {"decoder_start_token_id": start, "forced_bos_token_id": forced}
    settings = {name: tokenizer.convert_tokens_to_ids(token) for name, token in named.items() if token}
    pieces = set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)
    ordinary = {one for one in pieces if "__" not in tokenizer.convert_ids_to_tokens(one)}
    only_text = {
        "bad_words_ids": [[one] for one in range(VOCAB_SIZE) if one not in ordinary],
        "min_length": 9,
    }
    ((ids, _),) = reference.generate(source, **settings, **only_text)
    with load(model) as llm:
        (output,) = llm.generate(text, **languages, **only_text)
        assert (output.prompt_token_ids, output.token_ids) == (source, ids)
        assert (
            output.text.strip()
            == tokenizer.decode(ids[bool(forced) :], skip_special_tokens=True).strip()
            != ""
        )
        (item,) = llm.generate(text, structured_outputs={"choice": ["ta ve"]}, **languages)
        assert (item.text, llm.tokenize(prompt=text, **languages)) == ("ta ve", source)
        if family == "marian":
            assert item.token_ids == tokenizer(text_target="ta ve", add_special_tokens=False).input_ids
            with pytest.raises(RequestError, match="'xx' is none"):
                llm.generate(f">>xx<< {text}")
        with pytest.raises(
            RequestError, match=r"'xx' is none.*Send one of " if languages else "takes no tgt_lang"
        ):
            llm.generate(text, tgt_lang="xx")
        if forced or start:
            with pytest.raises(RequestError, match=r"needs tgt_lang\. Send one of"):
                llm.generate(text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": CONTEXT}, f"may be {CONTEXT - 1}"),
        ({"num_beams": 4, "beam_width": 1}, "num_beams means beam_width=4, and beam_width is 1"),
        ({"max_length": 4, "max_tokens": 4}, "max_length means max_tokens=3"),
        ({"min_new_tokens": 4, "stop": "ka"}, "min_tokens cannot be used with stop"),
        ({"eos_token_id": 5}, "Send stop_token_ids"),
        ({"decoder_input_ids": [2, 5]}, "decoder_input_ids is not supported"),
        ({"structured_outputs": {"choice": ["ka", "ka猫"]}}, "item 1 .* no token spells"),
        ({"echo": True}, "echo is for models that continue"),
        ({"num_beam_groups": 2}, "num_beam_groups is not supported"),
        ({"temperature": 1, "typical_p": 0.5}, "typical_p is not supported"),
        ({"do_sample": True}, "do_sample in a beam search"),
        ({"bad_words_ids": [[VOCAB_SIZE]]}, "bad_words_ids holds id"),
        ({"bad_words_ids": [[]]}, "bad_words_ids.0"),
        ({"forced_bos_token_id": VOCAB_SIZE}, "forced_bos_token_id holds id"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"temperature": "hot"}, "temperature"),
        ({"presence_penalty": 1}, "presence_penalty cannot be used with use_beam_search"),
        (
            {"structured_outputs": {"choice": ["ka"]}, "no_repeat_ngram_size": 2},
            "cannot be used with a catalog",
        ),
        ({"num_beam": 2}, "Did you mean num_beams"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_followed_is_refused_by_name(bart, loaded, fields, message):
    with pytest.raises(RequestError, match=message):
        loaded(bart)[0].generate("ka", **fields)


def test_a_chat_is_told_what_to_send(bart, loaded):
    with pytest.raises(RequestError, match=r"no chat template.*/v1/completions"):
        loaded(bart)[0].chat([{"role": "user", "content": "ka"}])


def test_a_decoder_only_model_refuses_the_fields_that_it_would_ignore(model):
    with load(model) as llm:
        assert llm.generate("a", early_stopping=False, max_tokens=1)
        with pytest.raises(RequestError, match="no_repeat_ngram_size is only for encoder-decoder"):
            llm.generate("a", no_repeat_ngram_size=3)


@pytest.mark.parametrize(
    "key",
    [{"encoder_no_repeat_ngram_size": 3}, {"do_sample": True, "typical_p": 0.5}, {"num_beams": 0}],
    ids=str,
)
def test_a_checkpoint_whose_defaults_cannot_be_followed_is_refused_by_name(tmp_path, key):
    with pytest.raises(SetupError, match=rf"generation_config\.json.*{[*key][-1]}"):
        load(write_seq2seq(tmp_path, **key))


def test_each_of_transformers_settings_is_followed_or_refused_or_changes_no_answer():
    harmless = """use_mtp use_cache cache_implementation cache_config max_cache_len remove_invalid_values
        return_dict_in_generate pad_token_id bos_token_id is_assistant
        prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind speculation_type compile_config
        disable_compile continuous_batching_config low_memory prefill_chunk_size transformers_version"""
    known = set(generation_config.FOLLOWED)
    known |= {*generation_config.NOT_FOLLOWED, *generation_config.NOT_FOLLOWED_IN_SAMPLING, *harmless.split()}
    keys = {
        key
        for key in vars(GenerationConfig())
        if not key.startswith(("_", "output_")) and "assistant" not in key
    }
    assert keys <= known


@pytest.mark.parametrize("core", ["builtin", "transformers"])
@pytest.mark.parametrize("width", [1, 4])
def test_a_reader_gives_the_scores_that_generate_chose_by(bart, loaded, core, width):
    _, reference = loaded(bart)
    source, fields = (
        reference.tokenizer(SOURCES[1]).input_ids,
        {"num_beams": width, "repetition_penalty": 1.5},
    )
    found = reference.model.generate(
        torch.tensor([source]), return_dict_in_generate=True, output_scores=True, **fields
    )
    ids, beams = found.sequences[0, 1:].tolist(), found.beam_indices[0].tolist() if width > 1 else [0] * 99
    expected = torch.stack([step[beam] for step, beam in zip(found.scores[: len(ids)], beams, strict=False)])
    with Reader(bart, "cpu", core) as reader:
        ruled = torch.stack(
            [torch.from_numpy(one.ruled) for one in reader.answer_logprobs(source, ids, fields)]
        )
    if width == 1:
        ruled, expected = ruled.log_softmax(-1), expected.log_softmax(-1)
    torch.testing.assert_close(ruled, expected, atol=2e-4, rtol=0)


@pytest.mark.model
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the shared data")
def test_t5_small_translates_as_in_transformers():
    lines = (SHARED_DATA / "ntrex" / "newstest2019-src.eng.txt").read_text().splitlines()[:3]
    reference, sources = (
        Seq2SeqReference(T5_SMALL),
        [f"translate English to German: {line}" for line in lines],
    )
    with load(T5_SMALL) as llm:
        for width in (1, 4):
            outputs = assert_as_transformers(
                llm, reference, {"num_beams": width, "max_length": 80}, sources=sources
            )
            ids = [output.token_ids for output in outputs]
            assert [one.text for one in outputs] == reference.tokenizer.batch_decode(
                ids, skip_special_tokens=True
            )
            for stop, text in ((" ", "Das"), (" Das", "Das Haus ist klein."), ("Das H", "")):
                house = "translate English to German: The house is small."
                found = llm.generate(house, num_beams=width, stop=stop, logprobs=0)[0]
                assert found.text == text
        offsets = [token.text_offset for token in llm.generate(house, logprobs=0)[0].logprobs]
        assert offsets[:3] == [0, len("Das"), len("Das Haus")]
