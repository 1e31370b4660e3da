"""`inferlab probe`, from its arguments to its last sentence."""

import json
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from rich.prompt import Confirm

from inferlab.config.compose import Composer
from inferlab.config.points import build_point
from inferlab.config.registry import discover
from inferlab.config.secrets import Secrets
from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.measure.point import Point
from inferlab.probe import sentences
from inferlab.probe.folder import add_loads, read_observations
from inferlab.probe.hosted import may_be_hosted
from inferlab.probe.observations import Observations
from inferlab.probe.pace import Pace
from inferlab.probe.prober import Allowance
from inferlab.probe.run import USUAL_BUDGET, NoAnswer, is_unfinished, probe_server
from inferlab.probe.settings import SETTINGS
from inferlab.probe.sweep_loads import loads_in
from inferlab.results.files import LOG
from inferlab.results.folder import read_any
from inferlab.results.terminal import print_table, say
from inferlab.results.wording import figure
from inferlab.simulation.profile import PROFILE, Profile, read_profile

HOSTED_TOKENS = 200_000
FEWEST_SECONDS, FEWEST_TOKENS = 40, 20_000
TRYING_TOKENS = 1000  # are kept back for each way to ask that a server refuses


@dataclass(frozen=True)
class ProbeCommand:
    url: str | None
    overrides: Sequence[str]
    out: Path | None
    seconds: float | None
    max_tokens: int | None
    yes: bool
    add: Sequence[Path]

    def run(self) -> int:
        """The exit status is 1 if the server cannot be predicted."""
        self._check()
        folder = (self.out or Path("outputs", "probe", f"{datetime.now():%Y-%m-%d_%H-%M-%S}")).expanduser()
        try:
            profile, way = self._probe(folder) if self.url else (read_profile(folder), [])
        except (KeyboardInterrupt, EngineError):
            if (seen := read_observations(folder)) and is_unfinished(seen):
                _say_measured(seen)
                again = f"run the same command with --out {shlex.quote(str(folder))}"
                say(f"What was measured is kept. To go on, {again}")
            raise
        if self.add:
            loads = [load for results in self.add for load in loads_in(results, profile)]
            profile = add_loads(folder, loads, folder, is_for_any_load=True)
        if seen := read_observations(folder):
            _say_measured(seen)
        if profile.unpredictable:
            say(f"This server cannot be predicted: {profile.unpredictable}.")
        else:
            for sentence in sentences.findings(profile, seen):
                say(sentence)
        say(f"\nProfile: {folder / PROFILE}")
        if seen and self.url:
            say(self._next_commands(profile, Pace(seen), folder, way))
        return int(profile.unpredictable is not None)

    def _check(self) -> None:
        if not (self.url or (self.add and self.out)):
            raise ConfigError("give the server's address, as in `inferlab probe http://127.0.0.1:8000`")
        if self.seconds is not None and not FEWEST_SECONDS <= self.seconds < float("inf"):
            raise ConfigError(f"--seconds must be {FEWEST_SECONDS} or more")
        if self.max_tokens is not None and self.max_tokens < FEWEST_TOKENS:
            raise ConfigError(f"--max-tokens must be {FEWEST_TOKENS:,} or more")
        for place in (self.out, *self.out.parents) if self.out else ():
            if place.is_file():
                raise ConfigError(f"--out must be a folder, and {place} is a file")
        for results in self.add:
            read_any(results)

    def _probe(self, folder: Path) -> tuple[Profile, list[str]]:
        """Also gives the overrides with which the server answered."""
        point = self._point([])
        with (
            tempfile.TemporaryDirectory() as logs,
            point.engine.start(point.launch(Path(logs, LOG))) as handle,
        ):
            budget, refusals = self._agreed_budget(handle), list[NoAnswer]()
            for way in SETTINGS.ways_to_ask:
                try:
                    left = replace(budget, tokens=budget.tokens - TRYING_TOKENS * len(refusals))
                    return probe_server(self._point(way), handle, folder, left), way
                except NoAnswer as refusal:
                    refusals.append(refusal)
        causes = "; then ".join(dict.fromkeys(map(str, refusals)))
        raise EngineError(f"the server refused the probe's first request: {causes}")

    def _point(self, way: list[str]) -> Point:
        composer = Composer(
            discover(), [f"engine={SETTINGS.engine}", self._url_override, *way, *self.overrides]
        )
        if composer.axes:
            raise ConfigError(f"a probe is of one server: give {', '.join(composer.axes)} one value")
        return build_point(composer.point([]).config, composer.registry)

    def _agreed_budget(self, handle: Handle) -> Allowance:
        is_hosted = may_be_hosted(handle)
        tokens = self.max_tokens or (HOSTED_TOKENS if is_hosted else USUAL_BUDGET.tokens)
        seconds = self.seconds or USUAL_BUDGET.seconds
        plan = f"at most {tokens:,.0f} tokens, prompts and answers together, in at most {seconds:g} s"
        if is_hosted and not self.yes:
            warning = (
                f"{handle.model} may be a hosted API, which charges for each token. The probe sends {plan}."
            )
            if not sys.stdin.isatty():
                raise ConfigError(f"{warning} Add --yes to go on.")
            say(warning, stderr=True)
            if not _is_confirmed():
                raise ConfigError("nothing was sent")
        say(f"Probing {handle.model} with {plan}.", stderr=True)
        return Allowance(seconds, tokens)

    def _next_commands(self, profile: Profile, pace: Pace, folder: Path, way: list[str]) -> str:
        """With lengths and a rate that suit this server, and that the probe has covered."""
        prompt = min(1024, pace.prompt_for(0.25), pace.longest_prompt)
        prompt, output = max(16, 2 ** (prompt.bit_length() - 1)), 128 if pace.step_s(1) < 0.02 else 32
        users = sentences.knee(profile)
        rate = 2 / (pace.prefill_s(prompt) + output * pace.step_s(users) / users / pace.tokens_per_step)
        own = [_shown(each) for each in (*way, *self.overrides)]
        return (SETTINGS.measuring_command if profile.unpredictable else SETTINGS.next_commands).format(
            folder=shlex.quote(str(folder)),
            engine=SETTINGS.engine,
            server=" ".join([_shown(self._url_override), *own]),
            client="".join(f" {each}" for each in own if each.startswith("client=")),
            lengths=f"dataset.input_len={prompt} dataset.output_len={output}",
            users=",".join(map(str, sorted({1, max(1, users // 4), users}))),
            rate=f"{float(f'{rate:.1g}'):g}",
            limit_ms=figure(float(f"{5000 * pace.wait_s(prompt):.1g}")).replace(",", ""),
        )

    @property
    def _url_override(self) -> str:
        url = str(self.url).strip()
        url = url if "://" in url else f"http://{url}"
        return f"engine.url={url if shlex.quote(url) == url and not {*'=,'} & {*url} else json.dumps(url)}"


def _is_confirmed() -> bool:
    with suppress(EOFError):
        return Confirm.ask("Go on?", default=False)
    return False


def _shown(override: str) -> str:
    key, _, value = override.partition("=")
    return shlex.quote(f"{key}={Secrets().hide(value, f'.{key}')}")


def _say_measured(seen: Observations) -> None:
    say(f"\n{sentences.what_it_is(seen)}\n{sentences.speed_alone(seen)}")
    print_table(sentences.speed_by_users(seen))
