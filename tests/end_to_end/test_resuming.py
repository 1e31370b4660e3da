"""A resumed sweep keeps a measurement only if it is of the same thing, and loses none."""

import json
import os
import resource
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import pytest
from aiohttp import web

import inferlab
from inferlab import Handle, InputFile
from inferlab.cli import main, run
from inferlab.contracts.tokenizer import load_tokenizer
from inferlab.plugins import CompletionsClient
from inferlab.sweep.environment import installed_versions
from support.scripted_server import ScriptedServer
from support.sweeps import files_holding, mlflow_runs, read_results

pytestmark = pytest.mark.usefixtures("compose_once")


def stored_files():
    return {file: file.read_bytes() for file in Path("out").glob("*/[0-9]*/*")}


def models():
    return [result["config"]["model"] for result in read_results("out")]


def verdicts():
    table = inferlab.load_results("out")
    return table["reasons"].where(table["verdict"] == "invalid", table["verdict"]).tolist()


def requests_of(server, *arguments):
    server.bodies.clear()
    assert run(arguments) == 0
    return len(server.bodies)


def test_another_model_behind_the_url_is_measured_again_beside_the_old(remote, server, tracked, uri, capsys):
    assert requests_of(server, *remote, *tracked, "load.concurrency=1") == 3
    before, sweep = stored_files(), [*remote, *tracked, "load.concurrency=1,2"]
    server.card["id"] = "another"
    assert requests_of(server, *sweep) == 6
    said = capsys.readouterr().err
    assert "model was scripted and is now another" in said
    assert "Already measured" not in said
    assert (models(), before.items() < stored_files().items()) == (["another"] * 2, True)
    children = sorted((c.data.params["model"], c.data.tags["repeats"]) for c in mlflow_runs(uri, "out")[1])
    assert children == [("another", "1"), ("another", "1"), ("scripted", "1")]

    assert requests_of(server, *sweep, "tracking.uri=null") == 0
    server.card["id"] = "scripted"
    assert (requests_of(server, *sweep, "tracking.uri=null"), models()) == (3, ["scripted"] * 2)


@pytest.mark.parametrize(
    ("change", "requests"),
    [
        ({"owned_by": "sglang"}, 3),
        ({"max_model_len": 4096}, 3),
        ({"setup": {"quantization": "int8"}}, 3),
        ({"created": 17, "setup": {"threads": 3}}, 0),
    ],
)
def test_a_server_that_serves_the_same_name_in_another_way_is_another(remote, server, change, requests):
    assert requests_of(server, *remote) == 3
    server.card |= change
    assert requests_of(server, *remote) == requests


def as_release_0_2_stored_it(**engine):
    result = json.loads((file := next(Path("out").glob("*/0/result.json"))).read_text())
    del result["inputs"]
    result["environment"]["engine"] = engine
    file.write_text(json.dumps(result))


@pytest.mark.parametrize(
    ("row", "option", "why"),
    [
        ({"prompt": "one"}, "client=completions", None),
        (
            {"prompt": "one", "a": "a"},
            "+metric=quality dataset.reference_column=a",
            "marked answers by other rules",
        ),
        ({"messages": [{"role": "user", "content": "one"}]}, "client=chat", None),
        ({"messages": [{"role": "user", "content": "one"}]}, "client=completions", "rows otherwise"),
    ],
)
def test_what_an_earlier_release_did_otherwise_is_measured_again(
    remote, server, tiny_model, row, option, why, capsys
):
    Path("rows.jsonl").write_text(json.dumps(row))
    server.card["id"] = tiny_model  # so that its tokenizer is known only once the server has been asked
    sweep = [*remote, "dataset.path=rows.jsonl", *option.split()]
    assert run(sweep) == 0
    as_release_0_2_stored_it()
    assert requests_of(server, *sweep) == bool(why)
    assert (why or "Already measured") in capsys.readouterr().err


def test_what_an_earlier_release_did_not_ask_a_server_is_no_change(remote, server):
    server.card |= {"owned_by": "sglang", "max_model_len": 4096, "root": "some/weights"}
    assert run(remote) == 0
    as_release_0_2_stored_it(context_len=4096, server="sglang")
    server.card["setup"] = {"dtype": "float16"}
    assert requests_of(server, *remote) == 0
    server.card["id"] = "another"
    assert requests_of(server, *remote) == 3


def test_the_results_of_a_server_that_is_gone_are_kept_and_not_mixed(small, capsys):
    async def refuse_one(request, body):
        return web.Response(status=503) if body["prompt"].startswith("one") else None

    with ScriptedServer() as server:
        remote = [*small, "engine=remote", f"engine.url={server.url}"]
        assert run([*remote, "seed=1,2"]) == 0
        server.card["id"], server.script = "another", refuse_one
        assert run([*remote, "seed=1"]) == 0
    assert (run([*remote, "seed=1"]), models(), verdicts()) == (0, ["another"], ["errors"])
    assert "could not say what it serves" in capsys.readouterr().err
    assert (run([*remote, "seed=1,2"]), verdicts()) == (1, ["errors", "failed"])


def test_a_new_model_that_fails_is_not_replaced_by_the_old_ones_results(remote, server):
    async def refuse(request, body):
        return web.Response(status=500)

    assert run(remote) == 0
    server.card["id"], server.script = "another", refuse
    assert (run(remote), verdicts()) == (1, ["failed"])


@pytest.fixture
def program(server, monkeypatch):
    """What the engines that a run starts say of themselves, and a list of their starts."""
    facts, starts = {"version": "1.0"}, []

    def start(engine, launch):
        starts.append(engine)
        return nullcontext(Handle(launch.model, url=server.url, facts=dict(facts), cache="none"))

    for engine in ("CommandEngine", "Builtin"):
        monkeypatch.setattr(f"inferlab.plugins.{engine}.start", start)
    return facts, starts


def test_a_program_is_started_once_to_tell_its_version(small, server, program):
    facts, starts = program
    sweep = [*small, "model=m", "engine=command", 'engine.argv=[serve,"{port}"]', "engine.flags.size=1,2,3"]
    assert (requests_of(server, *sweep), len(starts)) == (9, 3)
    assert (requests_of(server, *sweep), len(starts)) == (0, 4)
    facts["version"] = "2.0"
    assert requests_of(server, *sweep, "engine.flags.size=1") == 3
    assert requests_of(server, *sweep) == 6
    assert [result["environment"]["engine"]["version"] for result in read_results("out")] == ["2.0"] * 3


def test_our_own_version_counts_for_our_own_engine_alone(small, remote, server, program, monkeypatch):
    own = [*small, "model=m"]
    assert [requests_of(server, *each) for each in (own, remote, own)] == [3, 3, 0]
    assert len(program[1]) == 1
    upgraded = installed_versions() | {"inferlab": "99.0"}
    monkeypatch.setattr("inferlab.sweep.environment.installed_version", upgraded.get)
    assert [requests_of(server, *each) for each in (own, remote, own)] == [3, 0, 0]


def test_an_engine_that_turns_out_to_be_another_has_all_its_points_measured_again(small, server, program):
    assert requests_of(server, *small, "model=m", "seed=1") == 3
    program[0]["device_name"] = "a GPU"
    assert requests_of(server, *small, "model=m", "seed=1,2") == 6
    assert [result["environment"]["engine"]["device_name"] for result in read_results("out")] == ["a GPU"] * 2


@pytest.mark.parametrize("is_named", [True, False], ids=["by the config", "by the server alone"])
def test_a_model_folder_is_known_by_its_files(remote, server, tiny_model, is_named, capsys):
    weights = shutil.copytree(tiny_model, Path("model")) / "model.safetensors"
    server.card["id"] = "model"
    sweep = [*remote, *["model=model"] * is_named]
    assert requests_of(server, *sweep) == 3
    os.utime(weights, (1, 1))
    assert requests_of(server, *sweep) == 0
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(weights, (1, 1))
    assert requests_of(server, *sweep) == 3
    assert "the files of model have changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "key"),
    [
        ('engine.argv=[serve,"{port}","${oc.env:WEIGHTS}"]', "engine.argv"),
        ('engine.argv=[serve,"{port}","--weights=runs/lr=0.1/step-2000"]', "engine.argv"),
        ('engine.flags.draft-model="runs/lr=0.1/step-2000"', "engine.flags.draft-model"),
    ],
)
def test_a_model_that_only_the_command_names_is_known_by_its_files(
    small, server, program, option, key, monkeypatch, capsys
):
    (folder := Path("runs/lr=0.1/step-2000")).mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    monkeypatch.setenv("WEIGHTS", str(folder))
    program[0].update({"root": str(folder)} if "oc.env" in option else {})
    sweep = [*small, "engine=command", 'engine.argv=[serve,"{port}"]', option, "engine.flags.size=1,2"]
    assert [requests_of(server, *sweep) for _ in range(2)] == [6, 0]
    (folder / "model.safetensors").write_text("trained further")
    assert requests_of(server, *sweep) == 6
    assert f"the files of {key} have changed" in capsys.readouterr().err


def test_a_variable_that_a_server_repeats_as_its_weights_is_not_stored(small, server, program, monkeypatch):
    monkeypatch.setenv("CUSTOMER", "mirabelle")
    program[0]["root"] = "/models/mirabelle"
    sweep = [*small, "engine=command", 'engine.argv=[serve,"{port}","/models/${oc.env:CUSTOMER}"]']
    assert [requests_of(server, *sweep) for _ in range(2)] == [3, 0]
    assert read_results("out")[0]["environment"]["engine"]["root"] == "/models/<hidden>"
    assert files_holding("mirabelle", "out") == []


def test_a_signed_address_of_the_weights_is_neither_shown_nor_a_change(remote, server, capsys):
    def requests_with(weights, secret):
        server.card["root"] = f"https://me:{secret}@store.example/{weights}?X-Amz-Signature={secret}x"
        return requests_of(server, *remote)

    counts = [requests_with(*each) for each in (("a", "MadeUp1"), ("a", "MadeUp2"), ("b", "MadeUp3"))]
    assert (counts, files_holding("MadeUp", "out")) == ([3, 0, 3], [])
    said = capsys.readouterr().err
    assert ("is now https://me:<hidden>@store.example/b?" in said, "MadeUp" in said) == (True, False)


def test_a_hosted_models_name_may_begin_with_a_tilde(remote, server):
    server.card["id"] = "~maker/latest"
    assert [requests_of(server, *remote, "model=~maker/latest") for _ in range(2)] == [3, 0]


def test_a_large_model_is_known_by_its_size_and_time(small, server, program):
    with Path("large.gguf").open("wb") as sparse:
        sparse.truncate(2**30)
    assert [requests_of(server, *small, "model=large.gguf") for _ in range(2)] == [3, 0]
    os.utime("large.gguf", (1, 1))
    assert requests_of(server, *small, "model=large.gguf") == 3


def test_a_hub_model_is_known_by_its_revision(small, server, program, monkeypatch):
    def fetch(commit):
        for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
            (path := Path("hub/models--some--model", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return requests_of(server, *small, "model=some/model")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    assert [fetch(digit * 40) for digit in "1121"] == [3, 0, 3, 0]


@dataclass(frozen=True)
class Rubric:
    source: InputFile | None = None


@dataclass(frozen=True)
class Judge:
    rules_path: str | None = None
    rubrics: list[Rubric] = field(default_factory=list)

    def measure(self, run):
        return {"score": 1.0}


@dataclass(frozen=True)
class Adapted:
    url: str = ""
    adapters: dict[str, InputFile] = field(default_factory=dict)

    def start(self, launch):
        return nullcontext(Handle("adapted", url=self.url, cache="none"))


@dataclass(frozen=True)
class Grammatical(CompletionsClient):
    grammar: InputFile | None = None


@pytest.mark.parametrize(
    "option",
    [
        "engine.adapters.first=inputs",
        "client.grammar=inputs/text",
        "metric.goodput.rules_path=inputs/text",
        "metric.goodput.rubrics=[{source:inputs/text}]",
    ],
)
def test_any_plugins_input_file_counts(remote, server, option, monkeypatch, capsys):
    for name, plugin in {"RemoteEngine": Adapted, "CompletionsClient": Grammatical, "Goodput": Judge}.items():
        monkeypatch.setattr(f"inferlab.plugins.{name}", plugin)

    def measured(text):
        Path("inputs/text").write_text(text)
        return requests_of(server, *remote, "client=completions", option)

    Path("inputs").mkdir()
    assert [measured(text) for text in ("old", "old", "new")] == [3, 0, 3]
    assert f"the files of {option.partition('=')[0]}" in capsys.readouterr().err


def test_a_repeat_that_errors_made_invalid_is_measured_again(remote, server, tracked, uri, capsys):
    async def refuse_the_fifth(request, body):
        return web.Response(status=503) if len(server.bodies) == 5 else None

    sweep, server.script = [*remote, *tracked, "repeats=2"], refuse_the_fifth
    assert (requests_of(server, *sweep), verdicts()) == (6, ["errors"])
    invalid = next(Path("out").glob("*/1/requests.jsonl")).read_bytes()
    assert (requests_of(server, *sweep), verdicts()) == (3, ["valid"])
    assert "as it was invalid (errors)" in capsys.readouterr().err
    assert next(Path("out").glob("*/tried/1/1/requests.jsonl")).read_bytes() == invalid
    (child,) = mlflow_runs(uri, "out")[1]
    assert (child.data.tags["verdict"], child.data.metrics["failed"]) == ("valid", 0)


def test_mlflow_shows_no_agreement_that_no_longer_holds(remote, server, tracked, uri):
    def agreements(baseline):
        assert run([*remote, *tracked, "+metric=quality", "dataset.output_len=2,3", baseline]) == 0
        children = sorted(mlflow_runs(uri, "out")[1], key=lambda child: child.info.run_name)
        return [str(child.data.metrics["agreement"]) for child in children]

    assert agreements("baseline={dataset.output_len:2}") == ["1.0", "0.0"]
    assert agreements("baseline={dataset.output_len:3}") == ["0.0", "1.0"]
    assert agreements("baseline={seed:5}") == ["nan", "nan"]


def test_an_interleaved_resume_checks_the_first_point_before_it_measures_the_second(
    remote, server, monkeypatch
):
    sweep = [*remote, "seed=1,2", "repeats=2", "interleave=true"]
    assert run([*sweep, "seed=1", "repeats=1"]) == 0
    checked = []
    monkeypatch.setattr("inferlab.sweep.point_runner.check", lambda point, handle: checked.append(point.seed))
    assert (requests_of(server, *sweep), checked) == (9, [1])


@dataclass(frozen=True)
class Uptime:
    better: ClassVar = {"uptime_s": "higher"}

    def measure(self, run):
        return {"uptime_s": 1.0, "pause_s": 2.0}


def test_a_result_still_lists_the_directions_that_a_name_does_not_give(remote, monkeypatch):
    monkeypatch.setattr("inferlab.plugins.Goodput", Uptime)
    assert run([*remote, "metric=goodput"]) == 0
    better = read_results("out")[0]["better"]
    assert (better["uptime_s"], "pause_s" in better) == ("higher", False)


@pytest.fixture
def stubborn(small):
    """Overrides for a server whose cache cannot be emptied."""
    with ScriptedServer(can_reset=False) as server:
        yield [*small, "engine=remote", f"engine.url={server.url}"]


def forget_fingerprints():
    """Leaves the requests as release 0.2.0 stored them."""
    for file in Path("out").glob("*/*/requests.jsonl"):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        rows = [{k: v for k, v in row.items() if k not in ("fingerprint", "question")} for row in rows]
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize("meanwhile", [lambda: None, forget_fingerprints], ids=["stored", "release 0.2.0"])
def test_prompts_sent_again_contaminate_a_resumed_sweep_as_they_do_one_command(stubborn, meanwhile):
    assert run([*stubborn, "load.concurrency=2,3"]) == 0
    at_once = verdicts()
    shutil.rmtree("out")
    assert run([*stubborn, "load.concurrency=2"]) == 0
    meanwhile()
    assert run([*stubborn, "load.concurrency=2,3"]) == 0
    assert verdicts() == at_once == ["valid", "cache_contamination"]

    Path("others.txt").write_text("ten\neleven\n")
    assert (run([*stubborn, "dataset.path=others.txt"]), verdicts()) == (0, ["valid"])
    with ScriptedServer(can_reset=False) as other:
        assert (run([*stubborn, f"engine.url={other.url}"]), verdicts()) == (0, ["valid"])


def test_the_prompts_of_a_load_that_was_cut_short_count_as_sent(stubborn, monkeypatch):
    def press_ctrl_c(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("inferlab.measure.measurement.judge", press_ctrl_c)
        assert [run(stubborn), run([*stubborn, "output_dir=null"])] == [130, 130]
    assert not Path("outputs").exists()
    assert (run(stubborn), verdicts()) == (0, ["cache_contamination"])


AGREEING = ["+metric=quality", "load.concurrency=1,2", "baseline={load.concurrency:1}"]


@pytest.fixture
def synthetic(tiny_model):
    sizes = ["dataset.num_prompts=3", "dataset.input_len=8", "dataset.output_len=2", "load.warmups=0"]
    return ["engine=remote", f"tokenizer={tiny_model}", *sizes, "output_dir=out", "tracking.uri=null"]


def test_synthetic_prompts_that_differ_between_points_get_no_agreement(synthetic, capsys):
    pick = ["pick.lowest=mean_e2el_ms", "pick.at_least.agreement=0.5"]
    with ScriptedServer(can_reset=False, token_of=lambda body: f" {body['prompt']}") as server:
        assert run([*synthetic, f"engine.url={server.url}", *AGREEING, *pick]) == 0
    table = inferlab.load_results("out")
    assert ("agreement" in table, table["picked"].any()) == (False, False)
    assert "there is no agreement, as 3 of 3 prompts are not the baseline's" in capsys.readouterr().out
    assert "agreement" not in inferlab.load_results(Path("out", table["point"][0]))
    assert main(["compare", "out", "--fail-if-worse", "agreement=5"]) == 2

    forget_fingerprints()
    assert main(["report", "out"]) == 0
    assert "there is no agreement, as an earlier release" in capsys.readouterr().out


def test_synthetic_prompts_agree_under_one_seed_and_not_under_another(synthetic, server):
    sweep = [*synthetic, f"engine.url={server.url}", "+metric=quality", "dataset.turns=2"]
    assert run([*sweep, "client=completions,chat", "baseline={client:chat}"]) == 0
    assert inferlab.load_results("out")["agreement"].tolist() == [1, 1]
    assert run([*sweep, "seed=0,1", "baseline={seed:0}"]) == 0
    assert "agreement" not in inferlab.load_results("out")


@pytest.mark.parametrize(
    ("key", "values", "agrees"),
    [
        ("request.truncate_prompt_tokens", "9,1", True),
        ("request.extra_body.cache_salt", "a,b", True),
        ("dataset.system", "kind,curt", True),
        ("dataset.path", "rows.jsonl,wider.jsonl", True),
        ("dataset.path", "rows.jsonl,others.jsonl", False),
        ("dataset.column", "prompt,other", False),
    ],
)
def test_a_files_questions_agree_in_any_form_but_not_with_other_questions(remote, key, values, agrees):
    Path("rows.jsonl").write_text('{"prompt": "one two", "other": "three four"}')
    Path("wider.jsonl").write_text('{"prompt": "one two", "other": "three four", "note": "new"}')
    Path("others.jsonl").write_text('{"prompt": "five six", "other": "three four"}')
    sweep = ["dataset.path=rows.jsonl", f"{key}={values}", f"baseline={{{key}:{values.partition(',')[0]}}}"]
    assert run([*remote, "client=chat", "+metric=quality", *sweep]) == 0
    assert list(inferlab.load_results("out").get("agreement", [])) == [1, 1] * agrees


@pytest.mark.parametrize("name", ["summary.md", "report.html", "charts/trade-off.svg", "sweep.json"])
def test_a_folder_with_a_users_own_files_is_refused(remote, server, name, capsys):
    (own := Path("out", name)).parent.mkdir(parents=True)
    own.write_text("mine")
    assert (run(remote), own.read_text(), server.bodies) == (2, "mine", [])
    assert name in capsys.readouterr().err
    own.rename("out/notes.txt")
    assert (run(remote), Path("out/notes.txt").read_text()) == (0, "mine")


@pytest.mark.parametrize("name", ["summary.csv", "report.html"])
def test_a_report_on_a_full_disk_leaves_the_old_files_and_names_one(remote, name, capsys):
    def files():
        return {file: file.read_bytes() for file in Path("out").iterdir() if file.is_file()}

    assert run(remote) == 0
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out", name).stat().st_size - 1, limits[1]))
    try:
        status = main(["report", "out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, files()) == (1, before)
    assert f"error: {Path('out', name).resolve()}: File too large" in capsys.readouterr().err


def test_any_engine_may_name_the_packages_that_it_is_made_of(small, server, program, monkeypatch):
    monkeypatch.setattr("inferlab.plugins.Builtin.version_packages", ["its-own"])

    def requests_with(version):
        monkeypatch.setattr("inferlab.sweep.environment.installed_version", {"its-own": version}.get)
        return requests_of(server, *small, "model=m")

    assert [requests_with(version) for version in "112"] == [3, 0, 3]


def test_repeats_of_common_words_are_not_mixed_with_those_of_real_tokens(small, tiny_model):
    with ScriptedServer(model="weights") as server:
        sweep = [*small[3:], "engine=remote", f"engine.url={server.url}", "dataset.num_prompts=2"]
        Path("weights").mkdir()  # with no tokenizer in it
        assert [requests_of(server, *sweep, f"repeats={repeats}") for repeats in (1, 2)] == [2, 2]
        assert {type(body["prompt"]) for body in server.bodies} == {str}

        shutil.copytree(tiny_model, "weights", dirs_exist_ok=True)
        load_tokenizer.cache_clear()  # as in a new process
        assert requests_of(server, *sweep, "repeats=3") == 3 * 2
        assert {type(body["prompt"]) for body in server.bodies} == {list}
