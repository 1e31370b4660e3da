"""Generated text, whole and streamed, against the tokenizer's own decoding."""

import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from inferlab.engine.requests.stop_checker import StopFinder
from support.models import END_ID
from support.scripted_core import scripted
from support.serving import COMPLETIONS, serving


class Speaker:
    def __init__(self, server, core, tokenizer):
        self.server, self.core, self.tokenizer = server, core, tokenizer

    def ids(self, text):
        """The ids of `text` as it follows other text."""
        before = self.tokenizer.encode("x\n", add_special_tokens=False)
        return self.tokenizer.encode("x\n" + text, add_special_tokens=False)[len(before) :]

    def say(self, script, **fields):
        """The whole choice, and the streamed pieces, which must join to its text."""
        self.core.script = self.ids(script) if isinstance(script, str) else script
        body = {"prompt": "the cat", "max_tokens": 200, "return_token_ids": True, **fields}
        (choice,) = self.server.ok(COMPLETIONS, body)["choices"]
        chunks = [chunk["choices"][0] for chunk in self.server.stream(COMPLETIONS, body)]
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
        assert [token for chunk in chunks for token in chunk["token_ids"]] == choice["token_ids"]
        assert chunks[-1]["finish_reason"] == choice["finish_reason"]
        return choice, [chunk["text"] for chunk in chunks]


@pytest.fixture(scope="module", params=["tiny_model", "sentencepiece_model"])
def speaker(request):
    model = request.getfixturevalue(request.param)
    with scripted(model) as (llm, core), serving(llm) as server:
        yield Speaker(server, core, AutoTokenizer.from_pretrained(model))


def test_a_character_split_across_tokens_is_streamed_whole(speaker):
    assert speaker.say("é🙂!")[1] == ["", "é", "", "", "", "🙂", "!"]


def test_an_unfinished_character_ends_as_one_replacement(speaker):
    assert speaker.say("a🙂", max_tokens=3)[0]["text"] == "a\ufffd"


@pytest.mark.parametrize("answer", [" sat", "sat", "  sat", "\n sat", " "])
@pytest.mark.parametrize("prompt", ["the cat", "the cat "])
def test_a_leading_space_after_the_prompt_is_neither_lost_nor_doubled(speaker, prompt, answer):
    assert speaker.say(answer, prompt=prompt)[0]["text"] == answer
    for given in (prompt, speaker.tokenizer.encode(prompt)):
        echoed = speaker.say(answer, prompt=given, echo=True)[0]["text"]
        whole = speaker.tokenizer.encode(prompt) + speaker.ids(answer)
        assert echoed == (prompt + answer if given is prompt else speaker.tokenizer.decode(whole))


def test_random_text_comes_back_as_it_was(speaker):
    rng = random.Random(0)
    for _ in range(30):
        text = "".join(
            rng.choices([" ", " the", "a", " .", "\n", "é", "日本", "🙂", "\ufffd", "'s", "\0"], k=20)
        )
        assert speaker.say(text)[0]["text"] == text


def test_random_bytes_read_as_the_byte_level_tokenizer_reads_them(tiny_model):
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(tiny_model)
    with scripted(tiny_model) as (llm, core):
        for skip in (True, False) * 20:
            core.script = rng.choices(range(280), k=60)
            (output,) = llm.generate("a", max_tokens=60, ignore_eos=True, skip_special_tokens=skip)
            assert output.text == tokenizer.decode(core.script, skip_special_tokens=skip)


def test_an_id_that_only_the_model_has_adds_no_text(sentencepiece_model):
    with scripted(sentencepiece_model) as (llm, core):
        core.script = [511, *llm.tokenize(prompt="cat", add_special_tokens=False)]
        (output,) = llm.generate([510], echo=True)
    assert (output.text, output.token_ids) == (" cat", core.script)


def test_a_stop_string_across_tokens_never_shows(speaker):
    choice, pieces = speaker.say("aXYbXYZc", stop="XYZ")
    assert pieces == ["a", "", "", "XYb", "", "", ""]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "XYZ")
    assert choice["token_ids"] == speaker.ids("aXYbXYZ")


def test_a_stop_string_at_the_very_end_is_a_stop(speaker):
    choice, _ = speaker.say("abXYc", stop="XY", max_tokens=4)
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


@pytest.mark.parametrize(("script", "reason"), [([], "length"), ([END_ID], "stop")])
def test_the_start_of_a_stop_string_that_never_completes_is_given_back(speaker, script, reason):
    choice, _ = speaker.say(speaker.ids("abX") + script, stop="XY")
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("abX", reason, None)


def test_stop_strings_cut_where_a_reader_would_first_see_one(speaker):
    rng, alphabet = random.Random(1), ["a", "c", "t", " ", " cat", "é"]
    for _ in range(80):
        text = "".join(rng.choices(alphabet, k=12))
        stops = ["".join(rng.choices(alphabet, k=rng.randint(1, 3))) for _ in range(2)]
        include = rng.random() < 0.5
        expected = text
        for end in range(len(text) + 1):
            if seen := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[:end] if include else text[: end - max(map(len, seen))]
                break
        assert speaker.say(text, stop=stops, include_stop_str_in_output=include)[0]["text"] == expected


def test_stop_strings_wait_for_min_tokens(speaker):
    assert speaker.say("aXbXc", stop="X", min_tokens=2)[0]["text"] == "aXb"


def test_a_stop_id_is_in_the_ids_and_in_the_text_only_on_request(speaker):
    (stop,) = speaker.ids("X")
    choice, _ = speaker.say("aXb", stop_token_ids=[stop])
    assert (choice["text"], choice["token_ids"], choice["stop_reason"]) == ("a", speaker.ids("aX"), stop)
    assert speaker.say("aXb", stop_token_ids=[stop], include_stop_str_in_output=True)[0]["text"] == "aX"


@pytest.mark.parametrize("seed", range(20))
def test_a_beams_candidates_finish_it_where_a_search_of_the_whole_text_would(seed):
    rng = random.Random(seed)

    def text(shortest, longest):
        return "".join(rng.choices("abé", k=rng.randint(shortest, longest)))

    pieces = {token_id: text(0, 4).encode() for token_id in range(40)} | {40: b"\xc3", 41: b"\xa9a"}
    stops = [text(3, 7) for _ in range(rng.randint(1, 8))]

    def holds_a_stop(ids):
        return any(stop.encode() in b"".join(pieces[token_id] for token_id in ids) for stop in stops)

    beams = [beam for _ in range(300) if not holds_a_stop(beam := rng.choices(range(42), k=3))]
    candidates = [rng.sample(range(42), 20) for _ in beams]
    expected = [
        [holds_a_stop([*beam, one]) for one in row] for beam, row in zip(beams, candidates, strict=True)
    ]
    assert StopFinder(pieces, stops).finishing(np.array(beams), np.array(candidates)).tolist() == expected
    assert any(map(any, expected))
