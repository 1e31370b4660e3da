"""The options of the simulated engine, and the fleet of replicas behind its handle."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from random import Random
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from inferlab import ConfigError, Finding, Handle, InputFile, Launch, Run, Simulation
from inferlab.plugins.engines.simulated.doubts import Excess, excesses, held_out_error, outside_profile
from inferlab.plugins.engines.simulated.replica import SimulatedReplica
from inferlab.plugins.engines.simulated.virtual_time import VirtualTime
from inferlab.simulation.profile import Limits, Profile, read_profile

MOST_REPLICAS = 1024
MOST_WITH_GAUGES = 32  # no chart could show the lines of more


@dataclass(frozen=True)
class SimulatedEngine:
    """Predicts what a server would do, in virtual time, from the profile that `inferlab probe` made of it."""

    default_model: ClassVar[str] = ""  # the profile's
    version_packages: ClassVar[tuple[str, ...]] = ("inferlab",)

    profile: InputFile | None = None
    """The folder that `inferlab probe` wrote, or the profile.yaml in it. It must be set."""
    replicas: Annotated[int, Field(ge=1, le=MOST_REPLICAS)] = 1
    """How many such servers share the load."""
    max_num_seqs: PositiveInt | None = None
    """The most sequences that a replica runs at once. Null takes the profile's."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. Null takes the profile's."""
    kv_cache_tokens: PositiveInt | None = None
    """How many tokens a replica's KV cache holds. Null takes the profile's."""
    prefix_caching: bool | None = None
    """Whether a replica reuses the prefixes of earlier prompts. Null takes the profile's."""
    max_model_len: PositiveInt | None = None
    """The most tokens of a prompt and its answer together. Null takes the profile's."""

    def __post_init__(self) -> None:
        if not self.profile:
            raise ConfigError("engine=simulated needs engine.profile, the folder that `inferlab probe` wrote")

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        probed = read_profile(str(self.profile))
        if probed.unpredictable:
            reason = probed.unpredictable.rstrip(".")
            raise ConfigError(
                f"the server of {self.profile} cannot be predicted: {reason}. Measure it instead."
            )
        if launch.model:
            probed.check_is_of({"model": launch.model}, "this run")
        return nullcontext(_Fleet(self, probed).handle())

    def limits_in_place_of(self, probed: Limits) -> Limits:
        given = {each.name: getattr(self, each.name, None) for each in fields(Limits)}
        limits = replace(probed, **{name: value for name, value in given.items() if value is not None})
        if probed.prefix_cache_tokens and probed.kv_cache_tokens and self.kv_cache_tokens:
            share = probed.prefix_cache_tokens / probed.kv_cache_tokens
            return replace(limits, prefix_cache_tokens=max(1, round(share * self.kv_cache_tokens)))
        if self.kv_cache_tokens:  # the prefix cache's size was all that the probe saw of the KV cache
            return replace(limits, prefix_cache_tokens=None)
        return limits


class _Fleet:
    def __init__(self, engine: SimulatedEngine, probed: Profile, chance: Random | None = None) -> None:
        self._engine, self._probed, self._time = engine, probed, VirtualTime()
        self._profile = replace(probed, limits=engine.limits_in_place_of(probed.limits))
        self._context_len = engine.max_model_len or probed.context_len
        self._replicas = [
            SimulatedReplica(self._profile, self._context_len, self._time.clock, chance)
            for _ in range(engine.replicas)
        ]
        self._excesses: list[Excess] = []  # of the last load

    def handle(self) -> Handle:
        first, *others = handles = tuple(map(self._handle_of, self._replicas))
        return replace(first, replicas=handles) if others else first

    def _handle_of(self, replica: SimulatedReplica) -> Handle:
        profile = self._profile
        # Under other names than Identity's, so that nothing takes this engine for that server.
        facts = {f"profiled_{name}": value for name, value in profile.identity.items() if name != "model"}
        return Handle(
            profile.model,
            self._context_len,
            reset_cache=self._restart,
            facts={"server": "simulated", **facts},
            read_counters=replica.read_counters,
            clock=self._time.clock,
            speculates=profile.accept_length is not None,
            may_have_gauges=len(self._replicas) <= MOST_WITH_GAUGES,
            engine=replica,
            simulation=Simulation(
                replica.answer,
                profile.tokenizer,
                profile.tokens_per_word,
                self._check_run,
                lambda metric: held_out_error(metric, profile, self._excesses),
                self._at_its_slowest if profile.step_error else None,
                self._by_chance if profile.step_error else None,
                profile.chat_template,
            ),
        )

    def _restart(self) -> bool:
        """The clock too, so that a load's times owe nothing to the loads before it, down to the last bit."""
        self._time.now_s = 0.0
        for replica in self._replicas:
            replica.restart()
        return True

    def _check_run(self, run: Run) -> Iterator[Finding]:
        peaks = [replica.scheduler.take_peaks() for replica in self._replicas]
        self._excesses = excesses(peaks, self._probed, self._profile.limits)
        return outside_profile(self._excesses, run, self._probed, self._profile.limits)

    def _at_its_slowest(self) -> Handle:
        return _Fleet(self._engine, self._probed.at_its_slowest()).handle()

    def _by_chance(self, seed: int) -> Handle:
        chance = Random(seed)
        return _Fleet(self._engine, self._probed.by_chance(chance), chance).handle()
