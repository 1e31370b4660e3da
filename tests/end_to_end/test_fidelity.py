"""`+metric=fidelity` through whole runs, with a tiny model whose every token is text."""

import itertools
import json
import shutil
import string
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferlab import ConfigError, cli, run_experiment
from inferlab.engine import LLM, EngineOptions
from inferlab.plugins.metrics.fidelity import auditing, references
from inferlab.results.folder import read_sweep
from inferlab.sweep.run import run_sweep
from support.coarse import rounded_to_4_bits
from support.impostors import drops_half, impostor, samples_at
from support.models import END_ID, generated_tokenizer, write_model
from support.scripted_server import ScriptedServer
from support.serving import serving
from support.sweeps import mlflow_runs

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("compose_once")]

LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
SMALL_CACHE = {"device": "cpu", "cache_gb": 0.05}
SAMPLED = "request.temperature=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("letters"))
    generated_tokenizer(512, LETTERS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, EngineOptions(dtype="float32", **SMALL_CACHE)) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def narrow(model):
    with LLM(model, EngineOptions(dtype="bfloat16", **SMALL_CACHE)) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def coarse(model, tmp_path_factory):
    folder = rounded_to_4_bits(model, tmp_path_factory.mktemp("coarse") / "model")
    with LLM(str(folder), EngineOptions(dtype="float32", **SMALL_CACHE)) as loaded:
        yield loaded


@pytest.fixture
def load(model):
    """Overrides for 32 prompts of 5 to 98 words, and answers of 64 tokens."""
    words = itertools.cycle(f"{a}{b}" for a in "abcdefg" for b in "hijklmnopqrst")
    lines = (" ".join(itertools.islice(words, 5 + 3 * row)) for row in range(32))
    Path("prompts.txt").write_text("\n".join(lines))
    dataset = ["dataset=prompts", "dataset.path=prompts.txt", "dataset.output_len=64"]
    rest = ["load.concurrency=32", "load.window=all", "load.warmups=0", "tracking.uri=null"]
    return [*dataset, *rest, "+metric=fidelity", f"metric.fidelity.reference={model}"]


def at(server):
    return ["engine=remote", f"engine.url={server.url}"]


def judge(server, load, *more):
    (point,) = read_sweep(run_experiment(None, [*load, *at(server), *more])).points
    assert not point.failures
    return point


def said(point):
    return " ".join(map(str, point.notes))


def kept(point):
    return json.loads((point.folder / "0" / "kept" / "fidelity").read_text())["answers"]


@pytest.mark.parametrize("client", ["completions", "chat"])
def test_the_metrics_are_those_of_a_plain_computation_with_transformers(model, coarse, load, client):
    with serving(coarse) as server:
        point = judge(server, load, "request.logprobs=5", f"client={client}")
    reference, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    margins, divergences, sums = [], [], []
    for text in Path("prompts.txt").read_text().splitlines():
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        prompt = chat["input_ids"] if client == "chat" else tokenizer.encode(text)
        (output,) = coarse.generate(prompt, max_tokens=64, temperature=0, logprobs=5)
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        own = [float(row.max() - row[token]) for row, token in zip(logits, output.token_ids, strict=True)]
        margins, sums = margins + own, [*sums, (sum(own), len(own))]
        for row, token in zip(logits.double().softmax(dim=-1), output.logprobs, strict=True):
            ours, theirs = (
                row[[each.id for each in token.top]],
                torch.tensor([each.logprob for each in token.top]),
            )
            ours, theirs = (torch.cat([p, 1 - p.sum()[None]]) for p in (ours, theirs.double().exp()))
            divergences.append(float((ours * (ours / theirs).log()).sum()))
    assert point.mean("fidelity_tokens") == len(margins)
    assert point.mean("top1_agreement") == pytest.approx(margins.count(0) / len(margins))
    mean = sum(margins) / len(margins)
    assert point.mean("logit_margin") == pytest.approx(mean, rel=1e-4)
    assert point.mean("kl_divergence") == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    # The standard error of a ratio over clusters, times Student's t with 31 degrees of freedom.
    error = (32 / 31 * sum((total - mean * count) ** 2 for total, count in sums)) ** 0.5 / len(margins)
    assert point.margin("logit_margin") == pytest.approx(2.0395 * error, rel=1e-3)
    assert point.outcome("same_model") == "differs"
    assert "All tokens differ" in said(point)


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "client=chat request.stream=false request.ignore_eos=true",
        "request.extra_body.min_tokens=64",
        "request.truncate_prompt_tokens=9",
        f"{SAMPLED} request.n=2",
        "request.temperature=0.8 request.top_p=0.8 request.extra_body.top_k=30 request.extra_body.min_p=0.02",
        "request.beam_width=3 request.length_penalty=2",
        "request.beam_width=3 request.logprobs=0",
    ],
)
def test_bfloat16_is_the_same_model_and_4_bits_are_not(narrow, coarse, load, settings):
    more = [*settings.split(), "request.extra_body.seed=1"]
    if "temperature" in settings:  # samples tell less
        more += ["dataset.output_len=400", "metric.fidelity.max_tokens=12000"]
    for each, outcome in ((narrow, "same"), (coarse, "differs")):
        with serving(each) as server:
            point = judge(server, load, *more)
        assert point.outcome("same_model") == outcome, said(point)


def test_beams_in_a_catalog_are_judged_by_their_scores(narrow, coarse, load):
    Path("items.txt").write_text("\n".join(f"{a} {b} {a}{b}" for a in "abcdef" for b in "ghijk"))
    for each, outcome in ((narrow, "same"), (coarse, "differs")):
        with serving(each) as server:
            point = judge(server, load, "request.beam_width=3", "request.choices_path=items.txt")
        assert point.outcome("same_model") == outcome, said(point)
        assert point.mean("logit_margin") is None


@pytest.mark.parametrize(
    "settings",
    ["", "request.stream=false", "request.extra_body.stop=[a,b]", "request.ignore_eos=true client=chat"],
)
def test_text_that_encodes_to_other_tokens_is_no_difference(model, llm, load, settings):
    with impostor(llm, model) as server:
        point = judge(server, load, *settings.split())
    outputs = llm.generate([each["prompt"] for each in kept(point)], max_tokens=64, temperature=0)
    assert any(llm.tokenize(prompt=each.text)[:9] != each.token_ids[:9] for each in outputs)
    assert point.mean("fidelity_tokens") > 150
    assert point.mean("logit_margin") < 1e-6
    assert point.outcome("same_model") != "differs"


def test_a_server_may_ban_the_eos_that_it_is_to_ignore(model, llm, load):
    def bans(fields):
        return fields | {"logit_bias": {END_ID: -100, 0: -100, 1: -100}}

    with impostor(llm, model, bans) as server:
        point = judge(server, load, "request.ignore_eos=true")
    assert any(
        END_ID in llm.generate(each["prompt"], max_tokens=64, temperature=0)[0].token_ids
        for each in kept(point)
    )
    assert (point.mean("fidelity_tokens"), point.mean("top1_agreement")) == (32 * 64, 1)


def test_requests_do_not_share_a_seed_and_a_rerun_has_the_same_ones(model, llm, load):
    with impostor(llm, model) as server:
        for _ in range(2):
            judge(server, load, SAMPLED, "request.extra_body.seed=1", "dataset.output_len=2")
    seeds = [body["seed"] for body in server.bodies]
    assert len(set(seeds)) == 32
    assert set(seeds[:32]) == set(seeds[32:])


def test_a_later_turn_is_read_with_its_whole_conversation(llm, load):
    rows = ({"turns": [f"ask {a}", f"then {a}", "and so"]} for a in string.ascii_lowercase[:12])
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    load = [each for each in load if "dataset.path" not in each]
    with serving(llm) as server:
        point = judge(server, load, "dataset.path=chats.jsonl", "dataset.sessions=true", "client=chat")
    assert [len(each["prompt"]) for each in sorted(kept(point), key=lambda each: each["index"])] == [
        row["prompt_tokens"] for row in point.requests(0)
    ]
    assert (point.outcome("same_model"), point.mean("top1_agreement")) == ("same", 1)


def cuts_long_prompts(fields):
    return drops_half(fields) if len(fields["prompt"]) > 70 else fields


def garbles_a_few(fields):
    return fields | ({"temperature": 5, "seed": 0} if len(fields["prompt"]) % 7 == 0 else {})


@pytest.mark.parametrize(
    ("alter", "settings", "cause"),
    [
        (cuts_long_prompts, [], "Only long contexts differ"),
        (garbles_a_few, [], "answers differ (id "),
        (samples_at(0.7), [SAMPLED], "The tokens are too likely"),
        (lambda fields: fields | {"top_k": 40}, [SAMPLED], "The tokens are too likely"),
    ],
)
def test_it_says_what_can_be_told_of_a_difference(model, llm, load, alter, settings, cause):
    with impostor(llm, model, lambda fields: alter({"seed": len(fields["prompt"])} | fields)) as server:
        point = judge(server, load, *settings)
    assert point.outcome("same_model") == "differs"
    assert cause in said(point)


def test_sound_answers_do_not_vouch_for_empty_ones(model, llm, load):
    def overflows(fields):
        return fields | ({"logit_bias": {0: 100}} if len(fields["prompt"]) % 4 == 0 else {})

    with impostor(llm, model, overflows) as server:
        point = judge(server, load)
    assert (point.outcome("same_model"), point.mean("top1_agreement")) == ("undecided", 1)
    assert "many are empty or broken" in said(point)


def test_another_template_shows_in_the_prompts_tokens(model, load, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("<|im_start|>{{ messages[0].content }}")
    with LLM(str(other), EngineOptions(**SMALL_CACHE)) as llm, serving(llm) as server:
        point = judge(server, load, "client=chat")
    assert "The prompt's tokens differ in 32 requests" in said(point)
    assert "they part at token 2" in said(point)
    report = (point.folder.parent / "report.html").read_text()
    (worst, *_) = point.results[0].listings[0].rows
    assert "The tokens that the reference expected least" in report
    assert f"<td>{worst[-1]}</td>" in report
    assert "ah ai aj" not in report


def test_too_few_tokens_are_undecided_and_the_number_that_it_names_decides(llm, load):
    with serving(llm) as server:
        few = judge(
            server,
            load,
            "metric.fidelity.max_tokens=40",
            "pick.lowest=mean_e2el_ms",
            "pick.at_least.same_model=1",
        )
        assert (few.outcome("same_model"), few.mean("top1_agreement")) == ("undecided", 1)
        assert few.mean("fidelity_tokens") <= 40
        assert "same_model" not in few.results[0].metrics
        summary = (few.folder.parent / "summary.md").read_text()
        assert "Nothing is picked, as same_model is undecided" in summary
        needed = said(few).partition("takes about ")[2].partition(" ")[0].replace(",", "")
        assert judge(server, load, f"metric.fidelity.max_tokens={needed}").outcome("same_model") == "same"


def test_long_answers_are_sampled_at_both_ends(llm, load):
    with serving(llm) as server:
        point = judge(server, load, "request.ignore_eos=true", "metric.fidelity.max_tokens=640")
    assert point.mean("fidelity_tokens") == 640
    assert (
        sorted((each.get("start", 0), len(each["tokens"])) for each in kept(point))
        == [(0, 20)] * 16 + [(44, 64)] * 16
    )


@pytest.mark.parametrize("settings", [[], [SAMPLED, "request.extra_body.seed=1", "dataset.output_len=400"]])
def test_a_server_can_be_the_reference(llm, narrow, coarse, load, settings):
    with serving(llm) as reference, serving(narrow) as true, serving(coarse) as other:
        by_url = [
            *load[:-1],
            f"metric.fidelity.reference={reference.url}",
            "metric.fidelity.max_tokens=12000",
        ]
        assert judge(true, by_url, *settings).outcome("same_model") == "same"
        point = judge(other, by_url, *settings)
        assert point.outcome("same_model") == "differs"
        if not settings:
            assert point.mean("logit_margin") == pytest.approx(
                judge(other, load).mean("logit_margin"), rel=1e-4
            )


def test_the_pick_and_the_gate_go_by_the_judgement(llm, narrow, coarse, load, capsys):
    with serving(llm) as exact, serving(narrow) as true, serving(coarse) as other:
        urls = f"engine.url={true.url},{other.url}"
        pick = ["pick.highest=logit_margin", "pick.at_least.same_model=1"]
        sweep = read_sweep(run_experiment(None, [*load, "engine=remote", urls, *pick]))
        before, unknown = judge(exact, load).folder, judge(exact, load, "metric.fidelity.max_tokens=9").folder
    assert (
        f"Pick engine.url={true.url}: it is the only valid point with the judgement 'same'"
        in (sweep.folder / "summary.md").read_text()
    )
    same, different = (point.folder for point in sweep.points)

    def gate(a, b, limit):
        capsys.readouterr()
        return cli.main(["compare", str(a), str(b), "--fail-if-worse", limit])

    assert gate(before, same, "same_model=0") == 0
    assert gate(before, different, "1000") == 1
    assert "B's same_model is 'differs', where A's is 'same'" in capsys.readouterr().out
    assert gate(different, different, "same_model=0") == 1
    assert gate(before, unknown, "same_model=0") == 1
    assert gate(unknown, unknown, "same_model=0") == 2
    assert gate(different, same, "same_model=0") == 0
    assert gate(same, different, "logit_margin=100") == 1


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_scoring_that_ends_early_keeps_the_timings_and_resumes(
    model, llm, load, tracked, uri, monkeypatch, fault
):
    reads, read = itertools.count(), auditing.read

    def failing(*arguments):
        if next(reads) == 40:
            raise fault
        return read(*arguments)

    with impostor(llm, model) as server:
        command = [*(each for each in load if "tracking" not in each), *at(server), *tracked]
        command += ["client=completions,chat", "output_dir=out"]
        monkeypatch.setattr(auditing, "read", failing)
        if fault is KeyboardInterrupt:
            with pytest.raises(KeyboardInterrupt):
                run_sweep(command)
        else:
            assert run_sweep(command).exit_status == 1
        before, sent = read_sweep(Path("out")).points, len(server.bodies)
        assert [point.outcome("same_model") for point in before] == ["same", "undecided"]
        assert "not_scored" in [warning.code for warning in before[1].warnings]
        assert run_sweep([*command, "metric.fidelity.device=cpu"]).exit_status == 0
        assert len(server.bodies) == sent
    after = read_sweep(Path("out")).points
    assert [point.outcome("same_model") for point in after] == ["same", "same"]
    assert [point.mean("mean_e2el_ms") for point in after] == [point.mean("mean_e2el_ms") for point in before]
    assert "not_scored" not in said(after[1])
    _, runs = mlflow_runs(uri, "out")
    assert [run.data.metrics["same_model"] for run in runs] == [1, 1]
    stored = [
        file.name for run in runs for file in Path(run.info.artifact_uri.removeprefix("file://")).rglob("*")
    ]
    assert "requests.jsonl" in stored
    assert "fidelity" not in stored  # it holds the prompts


def test_the_reference_is_loaded_once_after_the_engine_has_stopped(model, load, monkeypatch):
    import inferlab.engine

    events, reader, close = [], inferlab.engine.Reader, LLM.close
    monkeypatch.setattr(
        inferlab.engine, "Reader", lambda *args: events.append("loaded") or reader(*args), raising=False
    )
    monkeypatch.setattr(LLM, "close", lambda self: events.append("stopped") or close(self))
    own = [
        f"model={model}",
        "client=direct",
        "engine.cache_gb=0.05",
        "request.ignore_eos=true,false",
        "repeats=2",
    ]
    sweep = read_sweep(run_experiment(None, [*load[:-1], *own]))
    assert [point.outcome("same_model") for point in sweep.points] == ["same", "same"]
    assert events[-2:] == ["stopped", "loaded"]
    assert events.count("loaded") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            "request.extra_body.repetition_penalty=1.1",
            "cannot follow repetition_penalty.*repetition_penalty=1",
        ),
        ("request.extra_body.temperature=null", "must know the temperature"),
        ("request.catalog=shop", "only in a beam search"),
        ("client=embeddings", "scores answers to text"),
        ("capacity.limits.logit_margin=0.1", "no search can go by logit_margin"),
        ("pick.lowest=kl_divergence", "request.logprobs of 1 or more"),
    ],
)
def test_what_a_reference_cannot_follow_is_refused_by_name(load, server, settings, message):
    with pytest.raises(ConfigError, match=message):
        run_experiment(None, [*load, *at(server), *settings.split()])
    assert not server.bodies


def test_a_reference_that_cannot_serve_is_refused_before_the_load(model, tiny_model, load, tmp_path):
    huge = write_model(tmp_path / "huge", with_weights=False, hidden_size=2**17, intermediate_size=2**20)

    def refusal(server, *more):
        with pytest.raises(ConfigError) as error:
            run_experiment(None, [*load[:-1], *at(server), *more])
        return str(error.value)

    with ScriptedServer(model=model) as server, ScriptedServer(model=model) as without_logprobs:
        assert "another vocabulary" in refusal(server, f"metric.fidelity.reference={tiny_model}")
        assert "GiB in float32, and cpu has" in refusal(server, f"metric.fidelity.reference={huge}")
        assert "gives no logprobs of a prompt" in refusal(
            server, f"metric.fidelity.reference={without_logprobs.url}"
        )
        assert not server.bodies
    with ScriptedServer(model="/models/small.gguf") as server:
        assert "GGUF file as its reference. Set metric.fidelity.reference" in refusal(server)
        assert not server.bodies


def test_a_server_that_names_no_tokenizer_is_asked_for_its_tokens(model, load):
    async def tokenize(request):
        from aiohttp import web

        return web.json_response({"tokens": [5, 6, 7]} if request.path == "/tokenize" else {})

    with ScriptedServer(
        model="/models/other.gguf", card={"owned_by": "llamacpp"}, elsewhere=tokenize
    ) as server:
        with pytest.raises(ConfigError, match="another vocabulary than the server"):
            run_experiment(None, [*load, *at(server)])
        assert not server.bodies


def test_an_architecture_that_the_built_in_engine_lacks_is_its_own_reference(load, tmp_path, capsys):
    other = write_model(tmp_path / "other", "gemma", tie_word_embeddings=False)
    own = [f"model={other}", "engine=transformers", "client=direct", "engine.dtype=float32"]
    (point,) = read_sweep(run_experiment(None, [*load[:-1], *own])).points
    assert (point.outcome("same_model"), point.mean("top1_agreement")) == (
        "same",
        pytest.approx(1, abs=0.002),
    )
    assert "measuring the yardstick" in capsys.readouterr().err


def test_the_yardstick_is_measured_once(llm, load, monkeypatch, tmp_path):
    calls, generate = [], references.LocalModel.generate
    monkeypatch.setattr(references.LocalModel, "generate", lambda *args: calls.append(1) or generate(*args))
    monkeypatch.setattr(
        "inferlab.plugins.metrics.fidelity.yardstick.TOPICS", ("a", "b", "c", str(tmp_path)[-20:])
    )
    monkeypatch.setattr("inferlab.plugins.metrics.fidelity.yardstick.version", lambda name: str(tmp_path))
    with serving(llm) as server:
        first, second = (judge(server, load).mean("bfloat16_margin") for _ in range(2))
    assert len(calls) == 1
    assert 0 < first == second < 0.01
