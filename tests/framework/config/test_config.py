import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
import yaml

from inferlab import ConfigError
from inferlab.cli import main, run
from inferlab.config.compose import Composer
from inferlab.config.options import SweepOptions
from inferlab.config.points import build_point
from inferlab.config.registry import discover
from inferlab.config.schema import defaults_of, flatten
from inferlab.config.secrets import Secrets
from inferlab.config.sources import Sources
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.sweep.identity import point_digest
from support.sweeps import ROOT


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("experiments").mkdir()


def compose(*arguments, experiment=None):
    """Each point's swept values, each point, and the notes."""
    if experiment:
        Path("experiments/mine.yaml").write_text(experiment)
    composer = Composer(discover(), ["+experiment=mine"] * bool(experiment) + list(arguments))
    composed = [composer.point(overrides) for overrides in composer.grid()]
    points = [build_point(each.config, composer.registry) for each in composed]
    return [each.swept for each in composed], points, composer.take_notes()


def test_beam_sweep_is_three_widths_with_and_without_detokenizing():
    _, points, _ = compose("+experiment=beam_sweep")
    assert [(point.request.beam_width, point.request.detokenize_candidates) for point in points] == [
        (width, detokenize) for width in (4, 20, 60) for detokenize in (True, False)
    ]
    assert {(p.seed, p.dataset.num_prompts, p.dataset.input_len, p.load.concurrency) for p in points} == {
        (12345, 8, 512, 4)
    }


@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "experiments").glob("*.yaml")))
def test_every_packaged_experiment_composes(name):
    server = ["engine.url=http://127.0.0.1:8000"] * (name == "plan")
    swept, points, _ = compose(f"+experiment={name}", *server)
    assert len({str(values) for values in swept}) == len(points) > 0


def test_an_override_replaces_a_swept_key():
    swept, points, _ = compose("+experiment=beam_sweep", "request.beam_width=2")
    assert swept == [{"request.detokenize_candidates": True}, {"request.detokenize_candidates": False}]
    assert {point.request.beam_width for point in points} == {2}


CASES = """
engine: {dtype: float32, prefix_caching: false}
hydra: {sweeper: {params: {seed: [1, 2]}}}
cases:
  ours: {dataset.input_len: "${seed}"}
  theirs: {engine: transformers, dataset: {input_len: 7}}
"""


def test_cases_are_crossed_with_the_grid_and_may_swap_a_plugin():
    swept, points, notes = compose(experiment=CASES)
    assert swept == [{"case": case, "seed": seed} for case in ("ours", "theirs") for seed in (1, 2)]
    assert [point.dataset.input_len for point in points] == [1, 2, 7, 7]
    assert [(point.engine.core, point.engine.dtype) for point in points[1:3]] == [
        ("builtin", "float32"),
        ("transformers", "float32"),
    ]
    assert notes == ["dropped the experiment's engine.prefix_caching: engine=transformers has no such option"]


def test_the_command_line_picks_a_case_and_wins_over_it():
    swept, points, _ = compose("case=theirs", "dataset.input_len=9", "seed=5", experiment=CASES)
    assert swept == [{"case": "theirs"}]
    assert (points[0].dataset.input_len, points[0].seed) == (9, 5)


NAMES = [
    "<b>",
    "=1+1",
    "a $x^{$",
    "it's",
    '"',
    "'a'",
    "a",
    "a\\",
    "a, b",
    "v1.5",
    "${seed}",
    "[0]",
    "é\n\x1b",
]


def test_any_text_is_a_cases_name():
    experiment = yaml.safe_dump(
        {"cases": {name: {"seed": n} for n, name in enumerate(NAMES)}}, sort_keys=False
    )
    swept, points, _ = compose(experiment=experiment)
    assert (swept, [p.seed for p in points]) == ([{"case": name} for name in NAMES], list(range(len(NAMES))))
    assert compose("case=a, b", experiment=experiment)[0] == [{"case": "a, b"}]
    assert compose("case=<b>,a $x^{$", experiment=experiment)[0] == [{"case": "<b>"}, {"case": "a $x^{$"}]
    assert compose("case='a, b',a", experiment=experiment)[0] == [{"case": "a, b"}, {"case": "a"}]


def test_the_command_line_makes_a_case_of_any_name():
    swept, points, _ = compose(*(f"cases.{name}.request.n={n}" for n, name in enumerate(NAMES, 1)))
    assert [(each["case"], point.request.n) for each, point in zip(swept, points, strict=True)] == [
        (name, n) for n, name in enumerate(NAMES, 1)
    ]
    assert Composer(discover(), ["baseline.case=a $x^{$"]).options.baseline == {"case": "a $x^{$"}


def test_a_name_that_yaml_would_read_as_a_value_stays_as_it_is_written():
    names = ["on", "yes", "off", "1.10", "1.1", "010", "1e3", "null"]
    lines = [
        "baseline: {case: off}",
        "load: {timeout_s: 1e3}",
        "cases:",
        *(f"  {n}: {{seed: 1}}" for n in names),
    ]
    swept, points, _ = compose("case=" + ",".join(names), experiment="\n".join(lines))
    assert ([each["case"] for each in swept], points[0].load.timeout_s) == (names, 1000)
    assert Composer(discover(), ["+experiment=mine"]).options.baseline == {"case": "off"}


def test_a_swapped_plugin_keeps_what_it_has_and_drops_the_rest_with_a_note():
    _, points, notes = compose("+experiment=beam_sweep", "dataset=prompts", "dataset.path=p.txt")
    assert (points[0].dataset.num_prompts, points[0].dataset.output_len) == (8, 32)
    assert notes == ["dropped the experiment's dataset.input_len: dataset=prompts has no such option"]


def test_a_swap_drops_what_a_case_set():
    swept, _, notes = compose(
        "dataset=prompts", "dataset.path=p.txt", "case=theirs", "seed=1", experiment=CASES
    )
    assert swept == [{"case": "theirs"}]
    assert "dropped the experiment's dataset.input_len: dataset=prompts has no such option" in notes


def test_an_experiment_sets_options_for_each_plugin_that_it_sweeps():
    _, (theirs, ours), _ = compose("+experiment=peers", "case=greedy_1", "metric.efficiency.dtype=bfloat16")
    assert (ours.engine.dtype, theirs.engine.flags["dtype"]) == ("bfloat16", "bfloat16")


def test_sglang_is_started_to_sample_as_asked():
    assert compose("engine=sglang")[1][0].engine.flags["sampling-defaults"] == "openai"


def test_an_experiment_may_spell_a_key_with_dots():
    _, (point,), _ = compose(
        experiment="request.beam_width: 4\nrequest: {top_p: 0.5}\nseed: ${request.beam_width}"
    )
    assert (point.request.beam_width, point.request.top_p, point.seed) == (4, 0.5, 4)


def test_an_experiment_saved_as_yml_is_named_as_the_cause():
    Path("experiments/other.yml").write_text("seed: 1")
    with pytest.raises(ConfigError, match=r"must be named other\.yaml"):
        compose("+experiment=other")


def test_an_experiments_name_may_be_a_number():
    Path("experiments/2030.yaml").write_text("seed: 7")
    assert compose("+experiment=2030")[1][0].seed == 7


def test_a_glob_sweeps_the_presets_that_it_matches():
    assert compose("engine=glob(*ll*)")[0] == [{"engine": name} for name in ("llamacpp", "ollama", "vllm")]


def test_a_key_that_is_given_twice_is_merged_as_in_hydra():
    _, (point,), _ = compose("request.extra_body={a:1,b:1}", "request.extra_body={b:2}")
    assert point.request.extra_body == {"a": 1, "b": 2}


def test_a_swap_drops_a_swept_key_too():
    experiment = "hydra: {sweeper: {params: {engine.prefix_caching: 'true,false'}}}"
    swept, _, notes = compose("engine=transformers", experiment=experiment)
    assert swept == [{}, {}]
    assert len(notes) == 1


def test_a_swap_excuses_neither_a_typo_nor_a_typed_key():
    with pytest.raises(ConfigError, match=r"unknown key dataset\.inptu_len"):
        compose("dataset=prompts", "dataset.path=p.txt", experiment="dataset: {inptu_len: 3}")
    with pytest.raises(ConfigError, match=r"unknown key dataset\.input_len\. .*dataset\.output_len"):
        compose("dataset=prompts", "dataset.path=p.txt", "dataset.input_len=3")


def test_metrics_are_added_or_replaced():
    experiment = "metric: {goodput: {ttft_ms: 5}}"
    assert list(compose("+metric=server", experiment=experiment)[1][0].metrics) == [
        "latency",
        "throughput",
        "goodput",
        "server",
    ]
    assert list(compose("metric=[latency]", experiment=experiment)[1][0].metrics) == ["latency"]


def test_a_preset_can_be_swept_and_the_users_own_is_found():
    Path("conf/engine").mkdir(parents=True)
    Path("conf/engine/exact.yaml").write_text("defaults: [builtin, _self_]\ndtype: float32")
    swept, points, _ = compose("engine=builtin,exact")
    assert swept == [{"engine": "builtin"}, {"engine": "exact"}]
    assert [point.engine.dtype for point in points] == ["auto", "float32"]


@pytest.mark.parametrize("path", ["données.csv", "~/a b.txt", "lr=3/p.txt", "12"])
def test_a_path_needs_no_quotes(path):
    assert compose("dataset=prompts", f"dataset.path={path}")[1][0].dataset.path == path


@pytest.mark.parametrize(
    ("arguments", "experiment", "message"),
    [
        ("request.beam_widht=4", None, "unknown key request.beam_widht. Did you mean request.beam_width?"),
        ("beam_width=4", None, "Did you mean request.beam_width?"),
        ("tracking.url=x", None, "Did you mean tracking.uri?"),
        ("dataset.foo=1", None, "The keys of dataset=random: "),
        ("engine=remot", None, "there is no engine 'remot'. Did you mean remote?"),
        ("+metric=goodpt", None, "Did you mean goodput?"),
        ("+experiment=beam_swep", None, "Did you mean beam_sweep?"),
        ("request.beam_width=4,0", None, "request.beam_width must be greater than or equal to 1"),
        ("load.concurrency=many", None, "load.concurrency must be a valid integer or 'auto'"),
        ("dataset=prompts dataset.path=absent.txt", None, "absent.txt"),
        ("repeats=1,2", None, "cannot be swept"),
        ("seed=range(100000000)", None, "1 to 10000 points"),
        ("baseline={beamwidth:1}", None, "Did you mean request.beam_width?"),
        ("oops", None, "Write KEY=VALUE"),
        ("+experiment=mine", "a: [", 'mine.yaml", line 1'),
        ("+experiment=mine", "", "must hold keys and values"),
        ("+experiment=mine", "engine: remote", "- override /engine: NAME"),
        ("+experiment=mine", "defaults: [{engine: remote}]", "- override /engine: NAME"),
        ("+experiment=mine case=thiers", CASES, "Did you mean theirs?"),
    ],
)
def test_a_wrong_config_gets_one_message_and_leaves_nothing(arguments, experiment, message, capsys):
    Path("experiments/mine.yaml").write_text(experiment or "")
    assert run(arguments.split()) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert message in error
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--base-url=hush", "For --base-url, write engine=remote engine.url=URL."),
        ("--random-input-len", "write dataset.input_len=VALUE."),
        ("--top-p", "write request.top_p=VALUE."),
        ("--repeat", "There is no key for --repeat. Did you mean repeats?"),
    ],
)
def test_another_tools_flag_is_answered_with_its_key_and_without_its_value(flag, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        run([flag])
    error = capsys.readouterr().err
    assert (advice in error, "hush" in error) == (True, False)


def test_an_engine_that_cannot_be_served_is_answered_with_those_that_can(capsys):
    assert main(["serve", "engine=vllm"]) == 2
    assert "use engine=builtin or engine=transformers\n" in capsys.readouterr().err


def test_secrets_are_hidden_wherever_a_config_can_hold_them(monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret-6")
    config = {
        "client": {"headers": {"X-Route": "Bearer secret-1"}},
        "engine": {
            "argv": ["serve", "--api-key", "secret-2", "--hf-token=secret-3", "--max-tokens", 5],
            "env": {"HF_TOKEN": "secret-4", "MAX_TOKENS": "7"},
            "api_key_env": "MY_KEY",
        },
        "tracking": {"uri": "postgresql://me:secret-5@db/mlflow"},
    }
    secrets = Secrets()
    assert secrets.hide(config) == {
        "client": {"headers": {"X-Route": "<hidden>"}},
        "engine": {
            "argv": ["serve", "--api-key", "<hidden>", "--hf-token=<hidden>", "--max-tokens", 5],
            "env": {"HF_TOKEN": "<hidden>", "MAX_TOKENS": "7"},
            "api_key_env": "MY_KEY",
        },
        "tracking": {"uri": "postgresql://me:<hidden>@db/mlflow"},
    }
    assert secrets.scrub(" ".join(f"secret-{n}" for n in range(1, 8))) == "<hidden> " * 6 + "secret-7"


def test_the_reference_names_every_key():
    reference = set(re.findall(r"`([\w.]+)", (ROOT / "docs" / "reference.md").read_text()))
    keys = set(flatten(defaults_of(SweepOptions)))
    keys |= {f"request.{field.name}" for field in fields(RequestOptions)}
    keys |= {f"load.{field.name}" for field in fields(LoadOptions)}
    for offer in discover().offers:
        if offer.package == "inferlab":
            prefix = f"metric.{offer.name}" if offer.kind == "metric" else offer.kind
            keys |= {f"{prefix}.{name}" for name in flatten(defaults_of(offer.cls))}
    assert keys - reference == set()


@pytest.mark.parametrize(
    "overrides",
    [
        "load.rate=nan",
        "load.concurrency=0",
        "seed=-1",
        "repeats=0",
        "request.top_p=0",
        "dataset.range_ratio=1",
        "dataset.range_ratio={input:0.1}",
        "dataset.num_prompts=1000000000",
        "engine.port=70000",
        "metric.latency.percentiles=[101]",
        "metric.goodput.ttft_ms=0",
        "capacity.tolerance=0",
    ],
)
def test_a_value_out_of_range_is_refused_by_its_key(overrides):
    with pytest.raises(ConfigError, match=f"^{overrides.partition('=')[0]} must be "):
        compose(overrides)


def test_hydras_resolvers_work_or_are_refused_by_name():
    _, (point,), _ = compose("dataset=prompts", "dataset.path=${hydra:runtime.cwd}/${now:%Y}.txt")
    assert re.fullmatch(rf"{re.escape(str(Path.cwd()))}/\d{{4}}\.txt", point.dataset.path)
    with pytest.raises(ConfigError, match=r"^model: \$\{hydra:runtime\.output_dir\} has no value"):
        compose("model=${hydra:runtime.output_dir}")


@pytest.mark.parametrize("key", ["engine.catalogs.shop", "request.choices_path"])
def test_a_point_is_known_by_its_catalogs_items_and_not_the_files_name(key):
    def digest(name, items):
        Path(name).write_text(items)
        composer = Composer(discover(), [f"{key}={name}"])
        config = composer.point(*composer.grid()).config
        return point_digest(build_point(config, composer.registry), config, {})

    assert digest("a.txt", "tea") == digest("b.txt", "tea") != digest("a.txt", "coffee")


def test_a_limit_may_be_on_a_percentile_with_a_decimal_point():
    Path("experiments/mine.yaml").write_text("pick.lowest: mean_e2el_ms\npick.at_most.p99.5_itl_ms: 1")
    typed = [
        "pick.at_most.p99.9_ttft_ms=2",
        "+pick.at_most.p97.5_ttft_ms=3",
        "capacity.limits.p99.9_itl_ms=4",
    ]
    composer = Composer(discover(), ["+experiment=mine", *typed])
    assert composer.options.pick.at_most == {"p99.5_itl_ms": 1, "p99.9_ttft_ms": 2, "p97.5_ttft_ms": 3}
    assert composer.options.capacity.limits == {"p99.9_itl_ms": 4}
    assert {97.5, 99.5, 99.9} <= set(composer.point([]).config["metric"]["latency"]["percentiles"])


def test_a_plugin_that_is_no_longer_installed_is_not_listed_as_a_preset(capsys):
    registry = discover()
    Sources(replace(registry, offers=[*registry.offers, replace(registry.offers[0], name="uninstalled")]))
    assert main(["plugins"]) == 0
    listed = capsys.readouterr().out
    assert ("uninstalled" in listed, "dataset presets: azure" in listed) == (False, True)
