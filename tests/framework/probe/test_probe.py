"""`inferlab probe` against servers whose costs and limits only the test knows, in virtual time."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web

from inferlab import ConfigError, Record, cli
from inferlab.config.compose import Composer
from inferlab.config.registry import discover
from inferlab.probe import loads
from inferlab.probe.errors import Comparison, worst_misfit
from inferlab.probe.folder import add_loads, read_observations
from inferlab.probe.ledger import Ledger
from inferlab.probe.prober import Prober
from inferlab.probe.prompts import Ask
from inferlab.simulation.costs import Costs, Terms, Work
from inferlab.simulation.profile import Limits, Profile, read_profile
from inferlab.simulation.replay import Served, replay
from support.batching import Scheduler, Settings
from support.batching_kinds import Gateway, RateLimited
from support.batching_server import BatchingServer
from support.sweeps import files_holding

# So slow that a probe has few tokens to stream. It shows nothing of itself but its context length.
SLOW = Settings(
    token_budget=384,
    max_running=12,
    kv_tokens=6000,
    caches_answers=True,
    step_s=0.04,
    prompt_token_s=5e-4,
    decode_token_s=2e-3,
    context_token_s=2e-6,
    noise=0.02,
    request_s=0.01,
    context_len=4096,
    has_metrics=False,
    reports_cached_tokens=False,
)
QUICK = ("--seconds", "60")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served(settings=SLOW, kind=BatchingServer, **options):
    return kind(settings, virtual_time=True, **options)


def probe(server, *arguments):
    return cli.main(["probe", server.url, "--out", "profile", *arguments])


def tokens_asked(server):
    texts = (body.get("prompt") or body["messages"][0]["content"] for body in server.bodies)
    return sum(len(text.split()) for text in texts) + sum(body["max_tokens"] for body in server.bodies)


def test_it_finds_the_costs_and_limits_in_two_minutes_and_says_what_to_run_next(capsys):
    with served() as server:
        began_s = server.clock.now()
        assert probe(server) == 0
        assert server.clock.now() - began_s <= 105  # the rest is for the start and the fit
    profile, said = read_profile("profile"), capsys.readouterr().out

    limits = profile.limits
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (12, pytest.approx(384, rel=0.04))
    assert limits.kv_cache_tokens == pytest.approx(6000, rel=0.06)
    assert limits.prefix_caching and limits.caches_answers and not limits.prefill_first
    assert profile.accept_length is None and not limits.caches_in_slots
    for batch, context, prompt in [(1, 50, 0), (12, 5000, 0), (0, 0, 384), (6, 2000, 100)]:
        work = Work(decoded_tokens=batch, context_tokens=context)
        step_s = profile.costs.step_s(work.with_chunk(0, prompt) if prompt else work)
        assert step_s == pytest.approx(SLOW.cost_s(batch, context, prompt, 0), rel=0.04)
    assert 0 < profile.errors["mean_e2el_ms"] < 0.05
    assert read_observations(Path("profile")).of("repeated")

    assert "serves the model scripted, with a context of 4,096 tokens" in said
    assert float(re.search(r"decodes ([\d.]+) tokens/s", said)[1]) == pytest.approx(1 / 0.042, rel=0.04)
    assert "The knee is at 12 users" in said and "It has a prefix cache" in said
    commands = [shlex.split(line) for line in said.splitlines() if line.startswith("  run ")]
    assert len(commands) == 2
    assert Composer(discover(), commands[1][1:]).experiment == "plan"
    assert cli.run([*commands[0][1:], "tracking.uri=null"]) == 0
    assert "outside_profile" not in capsys.readouterr().out


@pytest.mark.parametrize("caches_answers", [True, False])
def test_it_finds_a_cache_that_no_load_fills_by_the_prompts_that_it_has_lost(caches_answers):
    mostly_answers = {"step_s": 0.01, "decode_token_s": 2e-4, "prompt_token_s": 2e-3, "context_len": 1024}
    with served(replace(SLOW, kv_tokens=16_000, caches_answers=caches_answers, **mostly_answers)) as server:
        assert probe(server) == 0
    limits = read_profile("profile").limits
    assert limits.caches_answers == caches_answers
    # Answers that are not kept still take room while they run, which the probe cannot see.
    assert limits.kv_cache_tokens == pytest.approx(16_000, rel=0.05 if caches_answers else 0.1)


def test_padding_of_prompts_does_not_hide_that_answers_are_cached():
    with served(replace(SLOW, prompt_multiple=128, prompt_token_s=1e-3)) as server:
        assert probe(server) == 0
    assert read_profile("profile").limits.caches_answers


def test_it_finds_prefill_first_and_speculation_within_the_tokens_that_it_was_given(capsys):
    settings = replace(
        SLOW, prefill_first=True, prefix_caching=False, draft_tokens=3, acceptance=0.7, has_metrics=True
    )
    with served(settings) as server:
        assert probe(server, *QUICK, "--max-tokens", "30000") == 0
    assert 15_000 < tokens_asked(server) <= 30_000
    profile = read_profile("profile")
    assert profile.limits.prefill_first and not profile.limits.prefix_caching
    assert profile.accept_length == pytest.approx(1 + 0.7 + 0.7**2 + 0.7**3, rel=0.1)
    assert "It has no prefix cache. It speculates" in capsys.readouterr().out


def test_a_server_that_only_chats_one_at_a_time_and_silently_cuts_prompts_is_profiled(capsys):
    class Desktop(BatchingServer):
        async def _generate(self, request, body):
            if "messages" not in body:
                raise web.HTTPNotFound
            return await super()._generate(request, body)

        def _ids(self, body):
            return super()._ids(body)[-700:]

    with served(replace(SLOW, max_running=1, context_len=None), Desktop) as server:
        assert probe(server, *QUICK) == 0
    profile, said = read_profile("profile"), capsys.readouterr().out
    assert profile.tokens_per_word == 1 and profile.covered.sequence_tokens < 700
    step_s = profile.costs.step_s(Work().with_chunk(0, 300))
    assert step_s == pytest.approx(SLOW.cost_s(0, 0, 300, 0), rel=0.1)  # all of which a queue waits for
    assert "It serves one request at a time" in said and said.count("client=chat") == 2


def test_it_finds_a_full_kv_cache_although_the_stall_is_short_beside_a_step_of_prompts():
    costs = {"step_s": 0.015, "prompt_token_s": 3e-4, "decode_token_s": 2e-4, "context_token_s": 0}
    with served(replace(SLOW, token_budget=8192, kv_tokens=9000, prefill_first=True, **costs)) as server:
        assert probe(server) == 0
    assert read_profile("profile").limits.kv_cache_tokens == pytest.approx(9000, rel=0.1)


@pytest.mark.parametrize("reserves", ["chunk", "prompt"])
def test_it_finds_whether_a_prompt_must_fit_whole_although_most_prompts_fit_one_step(reserves):
    class WholePrompts(Scheduler):
        def _admit(self, sequence, budget, is_first):
            has_room = sequence.prompt_len + sequence.generated <= 16 * self.pool.free
            return super()._admit(sequence, budget, is_first) if has_room else 0

    settings = replace(SLOW, token_budget=2048, kv_tokens=7000, prompt_token_s=2e-4, prefix_caching=False)
    with served(settings) as server:
        if reserves == "prompt":
            server.scheduler = WholePrompts(settings)
        assert probe(server) == 0
    assert read_profile("profile").limits.reserves == reserves
    assert read_observations(Path("profile")).of("crowded")


@pytest.mark.parametrize("room", [2500, 2900], ids=["full at once", "so full that a load is broken off"])
def test_it_finds_a_server_that_reserves_whole_answers_and_takes_one_prompt_a_step(room):
    class Cautious(Scheduler):
        def _admit(self, sequence, budget, is_first):
            reserved = sum(each.prompt_len + each.output_len for each in (*self.running, sequence))
            has_prompt = any(not each.generated for each in self.running)
            return 0 if has_prompt or reserved > room else super()._admit(sequence, budget, is_first)

    with served() as server:
        server.scheduler = Cautious(replace(SLOW, kv_tokens=10**6, prefix_caching=False))
        assert probe(server) == 0
    limits = read_profile("profile").limits
    assert (limits.reserves, limits.max_num_prefills, limits.max_num_seqs) == ("answer", 1, 12)
    assert limits.kv_cache_tokens == pytest.approx(room, rel=0.1)
    seen = read_observations(Path("profile"))
    assert seen.of("cache") and len(seen.of("context")[-1].served) < 12


def test_chunks_that_hold_several_steps_are_not_taken_for_speculation(capsys):
    class Grouping(BatchingServer):
        def running(self, sequence, on_token):
            def every_third(time_s):
                if sequence.generated % 3 == 1 or sequence.is_finished:
                    on_token(time_s)

            return super().running(sequence, every_third)

    with served(kind=Grouping) as server:
        assert probe(server, *QUICK) == 1
    assert "the tokens of 3 steps at a time" in capsys.readouterr().out


def test_a_server_that_hangs_is_said_to_have_stopped_and_what_was_measured_is_kept(capsys):
    with served(delay_s=lambda body: 10**4 * (len(server.bodies) > 30)) as server:
        assert probe(server) == 1
    said = capsys.readouterr()
    assert "stopped answering" in said.err and "decodes" in said.out and "is kept" in said.out


def test_the_margin_for_a_server_that_counts_no_tokens_is_not_taken_for_its_count():
    ledger, asks = Ledger(), [Ask(24, 2), Ask(1000, 2)]
    ledger.enter(asks, [Record(0, 1, index=0), Record(0, 1, index=1)])
    assert ledger.tokens_per_planned == 1 and ledger.sent_tokens > 1028


@pytest.mark.parametrize(
    ("kind", "options"),
    [(RateLimited, {"rate": 2}), (RateLimited, {"rate": 0.7, "burst": 4, "silently": True}), (Gateway, {})],
)
def test_a_server_that_the_model_does_not_fit_gets_its_error_and_no_prediction(kind, options, capsys):
    with served(kind=kind, **options) as server:
        assert probe(server, *QUICK) == 1
    said = capsys.readouterr().out
    assert re.search(r"This server cannot be predicted: .*\d+%", said)
    assert "knee" not in said and "simulated" not in said
    assert cli.run(["engine=simulated", "engine.profile=profile"]) == 2
    assert "cannot be predicted" in capsys.readouterr().err
    light = read_observations(folder := Path("profile")).loads[0].served * 8
    with pytest.raises(ConfigError, match="cannot be predicted"):
        add_loads(folder, [light], folder)


@pytest.mark.parametrize(("slower", "is_ruled_out"), [(1.1, False), (1.3, True)])
def test_a_drift_within_the_step_error_is_no_misfit_although_a_queue_multiplies_it(slower, is_ruled_out):
    costs, limits = Costs([Terms(fixed_ms=100)]), Limits(max_num_seqs=1)
    profile = Profile(identity={"model": "m"}, costs=costs, limits=limits, step_error=0.1)
    back_to_back = [Served(n, 8, 0, 10, [n]) for n in range(12)]
    measured = replay(replace(profile, costs=costs.scaled(slower, slower)), back_to_back)[0]
    assert worst_misfit([Comparison.of(profile, measured)], [], 0.1)
    assert bool(worst_misfit([Comparison.within_error(profile, measured)], [], 0.1)) == is_ruled_out


def test_a_load_of_under_a_second_cannot_rule_a_server_out():
    def misfit_of(seconds):
        measured, modelled = ([Served(0, 8, 0, 2, [last_s / 2, last_s])] for last_s in (seconds, seconds / 2))
        return worst_misfit([], [Comparison(measured, modelled)], step_error=0.02)

    assert misfit_of(0.8) is None and "50%" in misfit_of(8)


def test_an_interrupted_probe_keeps_what_it_measured_and_goes_on_from_there(tmp_path, monkeypatch, capsys):
    def press_ctrl_c(*arguments):
        raise KeyboardInterrupt

    with served() as server:
        with monkeypatch.context() as patch:
            patch.setattr(loads, "long_prompts", press_ctrl_c)
            assert probe(server, *QUICK) == 130
        assert "decodes" in (said := capsys.readouterr().out) and "--out profile" in said
        kept = read_observations(tmp_path / "profile").loads
        assert cli.run(["engine=simulated", "engine.profile=profile"]) == 2
        assert probe(server, *QUICK) == 0
    whole = read_observations(tmp_path / "profile").loads
    assert whole[: len(kept)] == kept
    assert {load.stage for load in kept}.isdisjoint(load.stage for load in whole[len(kept) :])


def test_results_of_the_same_server_add_to_a_profile_and_those_of_another_are_refused(tmp_path, capsys):
    load = ["dataset.input_len=300", "dataset.output_len=12", "dataset.num_prompts=60", "load.rate=2"]
    for name in ("scripted", "another"):
        with served(model=name) as server:
            assert name == "another" or probe(server, *QUICK) == 0
            run = ["engine=remote", f"engine.url={server.url}", f"output_dir={name}", "tracking.uri=null"]
            assert cli.run(run + load) == 0
    file = tmp_path / "profile" / "profile.yaml"
    file.write_text(re.sub(r"prompt_token_ms: .*", "prompt_token_ms: 0.3", file.read_text()))

    assert cli.main(["probe", "--out", "profile", "--add", "another"]) == 2
    assert "the profile is of the model 'scripted'" in (error := capsys.readouterr().err)
    assert "'another'" in error
    assert cli.main(["probe", "--out", "profile", "--add", "scripted"]) == 0
    step_s = read_profile(file).costs.step_s(Work().with_chunk(0, 300))
    assert step_s == pytest.approx(SLOW.cost_s(0, 0, 300, 0), rel=0.06)
    assert read_profile("profile/earlier/1").costs.step[0].prompt_token_ms == 0.3


@pytest.mark.parametrize("answer", [None, "n", "y"])
def test_a_hosted_api_gets_no_load_unless_the_user_agrees(answer, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: answer is not None)
    monkeypatch.setattr("builtins.input", lambda *prompt: answer)
    monkeypatch.setenv("KEY", key := "sk-0123456789abcdefghij")
    with served(kind=RateLimited, rate=0.1, burst=6, model="gpt-5-mini", api_key=key) as server:
        status = probe(server, "engine.api_key_env=KEY")
    said = "".join(capsys.readouterr())
    assert "may be a hosted API" in said and "at most 200,000 tokens" in said
    assert (status, bool(server.bodies)) == ((1, True) if answer == "y" else (2, False))
    assert key not in said and not files_holding(key, ".")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the server's address"),
        (["localhost:1", "localhost:2"], "one replica"),
        (["localhost:1", "--seconds", "3"], "--seconds must be 40 or more"),
        (["localhost:1", "--max-tokens", "10"], "--max-tokens must be"),
        (["localhost:1", "--add", "nowhere"], "no sweep's folder"),
        (["localhost:1", "model=a,b"], "give model one value"),
        (["ftp://localhost"], "must be the server's address"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(arguments, message, capsys):
    assert cli.main(["probe", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_it_does_not_deny_a_prefix_cache_that_it_had_no_time_to_look_for(monkeypatch, capsys):
    send = Prober.send
    monkeypatch.setattr(
        Prober, "send", lambda self, stage, *rest: None if stage == "cache" else send(self, stage, *rest)
    )
    with served() as server:
        assert probe(server, *QUICK) == 0
    said = capsys.readouterr().out
    assert "too little time to look for a prefix cache" in said and "no prefix cache" not in said
