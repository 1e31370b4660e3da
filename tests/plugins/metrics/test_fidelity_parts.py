"""The parts of `+metric=fidelity` that need no model to run."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inferlab import Chat, Choice, Handle, Request, RequestOptions, TokenLogprobs
from inferlab.plugins import ChatClient, CompletionsClient, MessagesClient, SglangClient
from inferlab.plugins.clients.tokens import read_logprobs
from inferlab.plugins.metrics.fidelity import judgement
from inferlab.plugins.metrics.fidelity.answers import Answer
from inferlab.plugins.metrics.fidelity.reading import Reading, Scored, read
from inferlab.plugins.metrics.fidelity.references import Distribution
from inferlab.plugins.metrics.fidelity.sampling import Sampling
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary
from inferlab.plugins.metrics.fidelity.yardstick import Yardstick
from support.models import generated_tokenizer, write_llama2_tokenizer

LIMITS = judgement.Limits(Yardstick(margin=0.001, logit_variance=0.002, disagreements=100), multiple=10)
ANSWER = Answer(0, "0", [3], [], 0)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    generated_tokenizer(512).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Vocabulary(str(folder))


class Table:
    """A reference whose distribution goes by the last token's text alone."""

    def __init__(self, vocabulary, likely):
        self._vocabulary, self._likely = vocabulary, likely

    def read(self, answer):
        prompt, tokens, start = answer.prompt, answer.tokens, answer.start
        for before in [prompt[-1], *tokens[:-1]][start:]:
            logprobs = np.full(len(self._vocabulary), -20, np.float32)
            for piece, logprob in self._likely.get(self._vocabulary.piece(before), {}).items():
                logprobs[self._vocabulary.id_of(piece)] = logprob
            yield Distribution(logprobs)


def margins_of_text(vocabulary, likely, text, count):
    ids, certain, is_miscounted = vocabulary.tokens_of(Choice(text, finish_reason="length"), count)
    prompt = [vocabulary.id_of(":")]
    answer = Answer(0, "0", prompt, ids, certain, is_from_text=True, is_miscounted=is_miscounted)
    return [round(token.margin, 3) for token in read(answer, Table(vocabulary, likely), vocabulary).tokens]


@pytest.mark.parametrize(
    ("likely", "text", "count", "margins"),
    [
        # The server sent " a" and "b", which encode to " ab".
        ({":": {"x": 0}, "x": {" a": 0, " ab": -5}}, "x ab.", 4, [0, 0]),
        # The same, where rounding overturned a near tie. The reading must not go on to the full stop.
        ({":": {"x": 0}, "x": {" a": -0.01, " ab": 0}, " ab": {"!": 0}}, "x ab.", 4, [0, 0]),
        # With the count that the text encodes to, that full stop is the server's own fault.
        ({":": {"x": 0}, "x": {" a": -0.01, " ab": 0}, " ab": {"!": 0}}, "x ab.", 3, [0, 0, 20]),
        # A stop string cut the last token.
        ({":": {"x": 0}, "x": {" ab": 0}}, "x a", 2, [0, 0]),
        # The server stripped the space that the answer began with, or a line break.
        ({":": {" a": 0}, " a": {"x": 0}}, "ax", 2, [0, 0]),
        ({":": {"\n": 0}, "\n": {"y": 0}, "y": {"x": 0}}, "yx.", 4, [0, 0, 0]),
        # With the count that the text encodes to, no line break is missing.
        ({":": {"\n": 0}, "y": {"x": 0}}, "yx", 2, [20, 0]),
        # A special token leaves no text.
        ({":": {"x": 0}, "x": {"<|im_start|>": 0}}, "xy", 3, [0]),
    ],
)
def test_another_spelling_of_the_same_text_has_no_margin(vocabulary, likely, text, count, margins):
    assert margins_of_text(vocabulary, likely, text, count) == margins


def test_a_sample_past_an_eos_is_read_only_until_one_may_be_hidden(vocabulary):
    likely = {":": {"x": 0}, "x": {"y": -0.3, "<|im_end|>": -1.4}}
    prompt, *tokens = map(vocabulary.id_of, ":xqz")
    answer = Answer(0, "0", [prompt], tokens, 0, Sampling(1.0), is_from_text=True, endless=3)
    assert len(read(answer, Table(vocabulary, likely), vocabulary).tokens) == 1


def test_a_streams_chunks_are_its_tokens_only_if_the_count_agrees(vocabulary):
    choice = Choice(" abé", chunk_ends=[2, 3, 4], finish_reason="length")
    ids, certain, _ = vocabulary.tokens_of(choice, 4)
    assert ([vocabulary.piece(token) for token in ids[:2]], len(ids), certain) == ([" a", "b"], 4, 2)
    ids, certain, _ = vocabulary.tokens_of(choice, 3)
    assert (vocabulary.piece(ids[0]), certain) == (" ab", 0)


@pytest.mark.parametrize("text", [" a b", "a b", "\n a", "  é"])
def test_sentencepiece_adds_no_space_to_an_answer(tmp_path, text):
    write_llama2_tokenizer(tmp_path)
    vocabulary = Vocabulary(str(tmp_path))
    ids = vocabulary.tokens_of(Choice(text), None).ids
    assert (
        vocabulary.tokenizer.decode(vocabulary.tokenizer.encode("x", add_special_tokens=False) + ids)
        == "x" + text
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_filters_allow_what_those_of_transformers_do(seed):
    draw = np.random.default_rng(seed)
    sampling = Sampling(
        *(draw.choice(each).item() for each in ([0.5, 1, 1.4], [0, 0.05], [0, 7, 60], [1, 0.9, 0.4]))
    )
    logprobs = torch.tensor(3 * draw.normal(size=(1, 300)), dtype=torch.float32).log_softmax(-1)
    scores = logprobs
    warpers = [TemperatureLogitsWarper(float(sampling.temperature)), MinPLogitsWarper(sampling.min_p)]
    for warper in [*warpers, TopKLogitsWarper(sampling.top_k or 300), TopPLogitsWarper(sampling.top_p)]:
        scores = warper(None, scores)
    own = logprobs[0].numpy()
    assert (own >= sampling.least_allowed(own)).tolist() == scores[0].isfinite().tolist()


def greedy_test(margins, close_calls=True):
    rows = ([Scored(0, 0, 0, 0, margin, close_calls) for margin in row] for row in margins)
    (test,) = judgement.tests_of([Reading(ANSWER, row) for row in rows], LIMITS)
    return test


def test_a_model_at_the_limit_is_seldom_called_the_same_or_different():
    draw = np.random.default_rng(0)

    def at_the_limit():
        rates = draw.gamma(2, 0.025, size=(16, 1))  # requests differ in how often they disagree
        return greedy_test((draw.random((16, 60)) < rates) * draw.exponential(0.2, (16, 60))).is_same

    outcomes = [at_the_limit() for _ in range(300)]
    assert outcomes.count(True) <= 10
    assert outcomes.count(False) <= 10


def test_agreement_is_no_evidence_without_close_calls_or_with_few_requests():
    assert greedy_test(np.zeros((8, 20))).is_same is True
    assert greedy_test(np.zeros((32, 500)), close_calls=False).is_same is None
    assert greedy_test(np.zeros((7, 500))).is_same is None
    assert greedy_test(np.zeros((1, 500))).tokens_needed >= 8 * 500


def test_one_answer_of_nonsense_among_many_sound_ones_differs():
    margins = np.zeros((32, 125))
    margins[5] = 20
    assert greedy_test(margins).is_same is False


@pytest.mark.parametrize(
    ("server", "sent"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        (None, {"frequency_penalty": 0, "presence_penalty": 0}),
    ],
)
def test_no_sampling_setting_is_left_to_the_server(server, sent):
    handle = Handle("m", facts={"server": server} if server else {})
    plain = Request("a", 4, options=RequestOptions(temperature=None))
    kept = replace(plain, keeps_tokens=True)
    body = CompletionsClient().body(handle, kept)
    assert body.items() >= ({"temperature": 1, "top_p": 1, "return_token_ids": True} | sent).items()
    assert ("top_k" in body) == bool(server)  # a hosted API refuses it
    assert not CompletionsClient().body(handle, plain).keys() & {"temperature", "top_p", *sent}
    own = replace(kept, options=RequestOptions(temperature=0.5, top_p=0.9), sampling={"top_k": 5})
    chat = replace(own, prompt=Chat([{"role": "user", "content": "a"}]))
    bodies = [client.body(handle, chat) for client in (ChatClient(), MessagesClient())]
    for body in [*bodies, SglangClient().body(handle, own)["sampling_params"]]:
        assert (body["temperature"], body["top_p"], body["top_k"]) == (0.5, 0.9, 5)


def test_logprobs_are_read_in_each_servers_form():
    chat = {
        "content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "token_id:7", "logprob": -0.5}]}]
    }
    llamacpp = {
        "content": [
            {"id": 3, "token": "", "logprob": -2, "top_logprobs": [{"id": 4, "token": "b", "logprob": -1}]}
        ]
    }
    completion = {
        "tokens": ["c", "token_id:9"],
        "token_logprobs": [-3, -math.inf],
        "top_logprobs": [{"c": -3}, None],
    }
    assert list(read_logprobs([chat, llamacpp, completion])) == [
        TokenLogprobs("a", -1, {7: -0.5}),
        TokenLogprobs(3, -2, {4: -1}),
        TokenLogprobs("c", -3, {"c": -3}),
        TokenLogprobs(9, -math.inf, {}),
    ]


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.6, top_k=2), Sampling(1.5, top_p=0.7)])
def test_the_references_own_samples_have_no_excess_and_the_stated_variance(vocabulary, sampling):
    likely = {"x": math.log(0.5), "y": math.log(0.3), "z": math.log(0.2)}
    allowed = dict(list(likely.items())[: 3 if sampling == Sampling(1.0) else 2])
    chances = np.exp(np.array(list(allowed.values())) / sampling.temperature)
    chances /= chances.sum()
    tokens = [vocabulary.id_of(piece) for piece in allowed]
    answer = Answer(0, "0", tokens[:1], tokens, len(tokens), sampling)
    scored = read(answer, Table(vocabulary, dict.fromkeys(likely, likely)), vocabulary).tokens
    excesses = np.array([token.excess for token in scored])
    assert chances @ excesses == pytest.approx(0, abs=1e-4)
    assert scored[0].variance == pytest.approx(chances @ excesses**2, abs=1e-3)
