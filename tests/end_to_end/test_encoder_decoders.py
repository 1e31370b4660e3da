"""Encoder-decoders through the server and through whole runs."""

from pathlib import Path

import openai
import pytest

from inferlab import Tokenizer, run_experiment
from inferlab.engine import LLM, EngineOptions
from inferlab.engine.models.families import describe, read_config
from inferlab.engine.peaks import model_sizes
from inferlab.results.folder import read_sweep
from support.coarse import rounded_to_4_bits
from support.seq2seq import SUMMARIZER, T5_SMALL, VOCAB_SIZE, Seq2SeqReference, sentence, write_seq2seq
from support.serving import CHAT, COMPLETIONS, serving

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("compose_once")]


def load(model, dtype="float32"):
    return LLM(str(model), EngineOptions(device="cpu", dtype=dtype, cache_gb=0.05))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """Its checkpoint forbids the ids that its tokenizer lacks, so that every token is text."""
    known = len(Tokenizer(write_seq2seq(folder := tmp_path_factory.mktemp("bart"))).pieces)
    lacking = [[token_id] for token_id in range(known, VOCAB_SIZE)]
    return write_seq2seq(folder, **SUMMARIZER, bad_words_ids=lacking, repetition_penalty=1.3)


@pytest.fixture(scope="module")
def server(bart):
    with load(bart) as llm, serving(llm) as caller:
        yield caller


def run(server, *overrides):
    Path("sources.txt").write_text("\n".join(sentence(3 + row, row) for row in range(32)))
    dataset = ["dataset=prompts", "dataset.path=sources.txt", "dataset.output_len=40", "load.concurrency=32"]
    rest = [
        "load.window=all",
        "load.warmups=0",
        "tracking.uri=null",
        "engine=remote",
        f"engine.url={server.url}",
    ]
    (point,) = read_sweep(run_experiment(None, [*dataset, *rest, *overrides])).points
    assert not point.failures
    return point


def test_openais_client_gets_the_checkpoints_own_answer_whole_and_streamed(bart, server):
    reference, source = Seq2SeqReference(bart), sentence(12)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    ((ids, _),) = reference.generate(source)
    whole = client.completions.create(model=bart, prompt=source)
    streamed = "".join(
        chunk.choices[0].text for chunk in client.completions.create(model=bart, prompt=source, stream=True)
    )
    assert whole.choices[0].text == streamed == reference.tokenizer.decode(ids, skip_special_tokens=True)
    assert whole.usage.prompt_tokens == len(reference.tokenizer(source).input_ids)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "ka"}]}, "messages"),
        (COMPLETIONS, {"prompt": "ka", "tgt_lang": "de"}, "tgt_lang"),
        (COMPLETIONS, {"prompt": sentence(200)}, "prompt"),
        (COMPLETIONS, {"prompt": "ka", "suppress_tokens": [5]}, "suppress_tokens"),
    ],
)
def test_bad_input_is_a_400_that_names_its_field(server, route, body, param):
    status, answer = server.call(route, body)
    assert (status, answer["error"]["param"]) == (400, param)


def test_a_run_records_the_checkpoints_width_unless_it_sets_one(server):
    def rows_in_a_step(*overrides):
        before, point = server.metrics(), run(server, "dataset.num_prompts=1", *overrides)
        rows, steps = (server.metrics()[name] - before[name] for name in ("decode_rows_total", "steps_total"))
        return rows / (steps - 1), point.settings["request.beam_width"]

    assert [rows_in_a_step(), rows_in_a_step("request.beam_width=1")] == [(4, 4), (1, 1)]


@pytest.fixture(scope="module")
def coarse(bart, tmp_path_factory):
    folder = rounded_to_4_bits(bart, tmp_path_factory.mktemp("coarse") / "model")
    with load(folder) as llm, serving(llm) as caller:
        yield caller


@pytest.mark.parametrize(
    ("settings", "exact"),
    [
        ("request.beam_width=1 request.logprobs=3", ("logit_margin", "kl_divergence")),
        ("request.beams_returned=1", ("beam_score_error",)),
        ("request.ignore_eos=true request.length_penalty=0.5", ("beam_score_error",)),
    ],
)
def test_fidelity_follows_the_checkpoints_rules(bart, server, coarse, settings, exact):
    more = [*settings.split(), "+metric=fidelity", f"metric.fidelity.reference={bart}"]
    same, other = run(server, *more), run(coarse, *more)
    assert (same.outcome("same_model"), other.outcome("same_model")) == ("same", "differs"), same.notes
    assert [same.mean(name) for name in exact] == pytest.approx([0] * len(exact), abs=1e-5)


def test_a_real_translator_has_a_yardstick_though_it_seldom_strays():
    enough_tokens = ["dataset.output_len=128", "request.ignore_eos=true"]
    with load(T5_SMALL) as llm, serving(llm) as translator:
        point = run(translator, *enough_tokens, "+metric=fidelity", f"metric.fidelity.reference={T5_SMALL}")
    assert point.outcome("same_model") == "same", point.notes


@pytest.mark.parametrize("family", ["flan-t5", "bart"])
def test_the_roofline_counts_the_matrices_that_transformers_has(tmp_path, family):
    model = Seq2SeqReference(write_seq2seq(tmp_path, family)).model
    matrices = {name: one.numel() for name, one in model.named_parameters() if one.ndim == 2}
    layers = {name: size for name, size in matrices.items() if (".layer" in name) and "relative" not in name}
    of_sources = (
        "encoder.block",
        "encoder.layers",
        "EncDecAttention.k",
        "EncDecAttention.v",
        "encoder_attn.k",
        "encoder_attn.v",
    )
    encoder = sum(size for name, size in layers.items() if any(part in name for part in of_sources))
    sizes = model_sizes(describe(read_config(tmp_path)))
    assert (sizes["encoder_weights"], sizes["layer_weights"]) == (encoder, sum(layers.values()) - encoder)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("family", ["mt5", "marian", "m2m100"])
def test_the_clients_tokenizer_reads_sentencepiece_files(tmp_path, family):
    theirs, ours = Seq2SeqReference(write_seq2seq(tmp_path, family)).tokenizer, Tokenizer(str(tmp_path))
    text = sentence(9)
    assert ours.encode(text) == theirs(text).input_ids
    assert (ours.decode(ours.encode(text)), ours.eos_id) == (text, theirs.eos_token_id)
