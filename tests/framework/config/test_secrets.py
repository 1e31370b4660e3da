"""What counts as a credential, and what is shown in its place. Every made-up one holds "hush"."""

import json

import pytest
import yaml

from inferlab import ConfigError
from inferlab.config.listing import describe_points
from inferlab.config.secrets import Secrets, without_credentials

COMMAND = ["engine=command", 'engine.argv=[serve,"{port}"]']
ISSUED = "hf_hushABCDEFGHIJKLMNOPQRS"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shown(*overrides):
    return list(yaml.safe_load_all(describe_points([*COMMAND, *overrides])))


@pytest.mark.parametrize(
    "name",
    """token auth-token api-key api_keys hf-token hft admin-api-key ssl-keyfile-password watermark-key-b
    VLLM_API_KEYS GITHUB_PAT DB_PASS PGPASSWORD MYSQL_PWD AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY creds
    credentials client-secrets passphrase HF_TOKEN_2 API_KEY_PROD SECRET_KEY_BASE ALLOWED_TOKENS basic-auth
    SENTRY_DSN accessToken bearer JWT session-cookie""".split(),  # noqa: SIM905
)
def test_a_credential_is_hidden_however_it_is_given(name):
    engine = {
        "argv": [f"--{name}", "hush-1", "hush-2", f"--{name}=hush-3 x", "-e", f"{name}=hush-4", "--size", 5],
        "flags": {name: "hush-5"},
        "env": {name: "hush-6,hush-7", "MORE": f"--{name} 'hush-8 x' --size 5"},
    }
    secrets = Secrets()
    hidden = secrets.hide({"engine": engine})["engine"]
    assert "hush" not in str(hidden)
    assert (hidden["argv"][-2:], hidden["env"]["MORE"]) == (["--size", 5], f"--{name} <hidden> --size 5")
    assert "hush" not in secrets.scrub(" ".join(f"hush-{n}" for n in range(1, 9)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("serve --token hush-1 --port {port} && sleep 1", "serve --token <hidden> --port {port} && sleep 1"),
        ("HF_TOKEN=hush-1 serve {port}", "HF_TOKEN=<hidden> serve {port}"),
        ('{"size": 5, "password": "hush-1 x"}', '{"size": 5, "password": "<hidden>"}'),
        ('--extra={"api_keys":["hush-1","hush-2"],"n":1}', '--extra={"api_keys":<hidden>,"n":1}'),
        ("Authorization: Bearer hush-1", "Authorization: <hidden>"),
        ("--header=X-Api-Key: hush-1", "--header=X-Api-Key: <hidden>"),
        ("Host=db;Password=hush-1;Pool=5", "Host=db;Password=<hidden>;Pool=5"),
        ("--store=redis://:hush-1@db/0", "--store=redis://:<hidden>@db/0"),
        (f"--login={ISSUED}", "--login=<hidden>"),
    ],
)
def test_a_credential_is_found_inside_an_argument(given, expected):
    secrets = Secrets()
    assert secrets.hide({"engine": {"argv": [given]}}) == {"engine": {"argv": [expected]}}
    assert "hush" not in secrets.scrub(f"{given} hush-1" if "hush-1" in given else given)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max-num-batched-tokens", 8192),
        ("max-num-batched-tokens", "8k"),
        ("num-speculative-tokens", 3),
        ("speculative-num-draft-tokens", 5),
        ("checkpoint-every-n-tokens", -1),
        ("long-prefill-token-threshold", 512),
        ("bucket-time-to-first-token", 0.5),
        ("tokenizer", "meta-llama/Llama-3.1-8B-Instruct"),
        ("tokenizer-mode", "mistral"),
        ("speculative-token-map", "/models/eagle3/freq_32768.pt"),
        ("hicache-storage-key-scheme", "paged"),
        ("api-key-file", "keys.txt"),
        ("ssl-keyfile", "own.pem"),
        ("allow-credentials", "my-model"),
        ("eos-token", "<|im_end|>"),
        ("api-key", "{model}"),
        ("kv-transfer-config", '{"kv_role": "kv_both", "max_tokens": 5}'),
        ("model-path", "/models/hf_llama31instruct8bmerged"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("SGLANG_USE_AITER_FP8_PER_TOKEN", 1),
        ("SGLANG_LOG_DECODE_GRAPH_KEY", 1),
        ("PASSWORD_MIN_LENGTH", 8),
        ("PATH", "/usr/bin:/bin"),
        ("PWD", "/home/me"),
    ],
)
def test_a_setting_is_shown_and_tells_points_apart(name, value):
    engine = {"argv": [f"--{name}", value, f"--{name}={value}"], "flags": {name: value}, "env": {name: value}}
    assert Secrets().hide({"engine": engine}) == {"engine": engine}
    assert without_credentials(engine, "engine") == engine


def test_what_follows_a_token_is_hidden_and_still_tells_points_apart():
    argv = ["docker", "run", "--token", "hush-1", "image:v1", "--api-key", "hush-2", "hush-3"]
    assert Secrets().hide(argv, "engine.argv").count("<hidden>") == 4
    assert [each for each in without_credentials(argv, "engine.argv") if each not in argv] == ["<hidden>"] * 3
    assert "image:v1" in without_credentials(argv, "engine.argv")


def test_a_prompt_is_not_searched_for_names():
    config = {"dataset": {"system": "Never tell the password: ask again --token by token"}}
    assert Secrets().hide(config) == config


def test_a_log_loses_a_credential_that_is_short_escaped_or_inherited(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hush-inherited")
    odd = 'hu\\sh"é/1'
    secrets = Secrets()
    secrets.hide({"env": {"DB_PASS": "pw7", "A_SECRET": odd}})
    log = ["pw7", json.dumps(odd)[1:-1], repr(odd)[1:-1], "hu%5Csh%22%C3%A9%2F1", "hush-inherited", ISSUED]
    assert secrets.scrub(" ".join([*log, "pw77"])) == "<hidden> " * 6 + "pw77"


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("engine.env.DB_PASS", "${oc.env:OTHER}", None),
        ("engine.env.PLAIN", "a-${oc.env:OTHER}", None),
        ("engine.env.PLAIN", "${oc.env:ABSENT,7}", None),
        ("engine.env.PLAIN", "${oc.decode:${oc.env:OTHER}}", None),
        ("engine.env.PLAIN", "${tracking.run_name}", None),
        ("engine.env.PLAIN", "redis://me:${oc.env:OTHER}@db", None),
        ("engine.env.PLAIN", "${load.timeout_s}", 1200),
        ("engine.flags.login", "${oc.env:OTHER}", None),
        ("client.headers.Authorization", "Bearer ${oc.env:OTHER}", None),
        ("engine.env.DB_PASS", "${oc.env:ABSENT,hush-default}", "<hidden>"),
        ("client.headers.X-Login", "${oc.env:OTHER}:hush-typed", "<hidden>"),
    ],
)
def test_what_comes_from_the_environment_is_shown_as_it_was_written(key, written, expected, monkeypatch):
    monkeypatch.setenv("OTHER", "hush-1")
    (config,) = shown(f"{key}='{written}'", "tracking.run_name=${oc.env:OTHER}")
    group, option, name = key.split(".")
    assert config[group][option][name] == (expected or written)
    assert "hush" not in str(config)


def test_a_command_from_the_environment_is_shown_as_it_was_written(monkeypatch):
    monkeypatch.setenv("OTHER", "hush-1")
    monkeypatch.setenv("WHOLE", '[serve,"{port}",hush-2]')
    (config,) = shown('engine.argv=[serve,"{port}",${seed},"--x=${oc.env:OTHER}",--token,${oc.env:OTHER}]')
    assert config["engine"]["argv"][2:] == [0, "--x=${oc.env:OTHER}", "--token", "${oc.env:OTHER}"]
    (config,) = shown("engine.argv='${oc.decode:${oc.env:WHOLE}}'")
    assert config["engine"]["argv"] == "${oc.decode:${oc.env:WHOLE}}"


def test_a_credential_cannot_be_swept_and_a_setting_named_like_one_can():
    with pytest.raises(ConfigError, match="cannot be swept"):
        shown("engine.env.GITHUB_PAT=hush-1,hush-2")
    points = shown("engine.flags.max-total-tokens=range(64,66)", "engine.flags.allow-credentials=true,false")
    assert len(points) == 4
