"""What an engine is told, and what it says of itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from inferlab.contracts.clock import Clock
from inferlab.contracts.simulations import Simulation


@dataclass(frozen=True)
class Launch:
    """What an engine is told when it starts."""

    model: str  # as the user named it, or else the engine's `default_model`
    log_path: Path  # where to append its output
    in_process: bool = False  # whether the client needs `Handle.engine` rather than `Handle.url`
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # the client's, for a gateway


@dataclass(frozen=True)
class Identity:
    """The facts by which a resumed sweep recognizes an engine. Others, such as its threads, may vary."""

    model: str | None
    server: str | None  # the program that serves it
    version: str | None  # of that program
    root: str | None  # the weights behind the model's name
    context_len: str | None
    device_name: str | None
    backend: str | None
    dtype: str | None
    weights: str | None
    quantization: str | None
    cache_dtype: str | None
    speculation: str | None


@dataclass(frozen=True)
class Handle:
    """A running engine: where it is, what it is, and what it can do."""

    model: str  # the name that requests carry
    context_len: int | None = None
    extensions: frozenset[str] = frozenset()  # those of inferlab's own request fields that it obeys
    # Empties the prefix cache, and says whether it could.
    reset_cache: Callable[[], bool] | None = field(default=None, repr=False)
    url: str | None = None  # without /v1
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # for its other routes, with the key
    engine: Any = None  # the in-process object
    pid: int | None = None  # if it runs on this machine
    facts: Mapping[str, str] = field(default_factory=dict)  # Identity's, and others such as threads
    notes: Sequence[str] = ()
    api_url: str | None = field(default=None, repr=False)  # where OpenAI's routes are, if not at `url`/v1
    # What keeps earlier prompts from helping where `reset_cache` cannot: a `cache_salt`, or having no cache.
    cache: Literal["salt", "none"] | None = None
    # Gives its counters in Prometheus's text format, if they are not at `url`/metrics.
    read_counters: Callable[[], str] | None = field(default=None, repr=False)
    image_refusal: str | None = None  # if it takes no images: the error for a load that has some
    clock: Clock = field(default_factory=Clock, repr=False)  # the real one, unless the engine is simulated
    speculates: bool = False  # whether it is known to decode speculatively
    may_have_gauges: bool = True  # false if it is known to show no queue at /metrics, so it is not sampled
    # The servers of a fleet, numbered from 0. `pid` is then the first's, as `url` is if there is no router.
    replicas: Sequence["Handle"] = ()
    router: "Handle | None" = None  # what chooses among the replicas, if the load does not
    simulation: Simulation | None = field(default=None, repr=False)  # if its results are predictions
    # If true, the prompt and the answer each have a context of their own, the model takes no chats, and its
    # cache reuses only a whole prompt.
    encoder_decoder: bool = False
    beam_width: int = 1  # the model's own, for a load that sets none

    @property
    def servers(self) -> Sequence["Handle"]:
        """Those that hold the model: its replicas, or else itself."""
        return self.replicas or (self,)

    @property
    def targets(self) -> Sequence["Handle"]:
        """Those that a load sends to."""
        return (self,) if self.router else self.servers

    @property
    def pids(self) -> list[int]:
        """Of all its servers on this machine, and of its router."""
        return [each.pid for each in (*self.servers, self.router) if each and each.pid]

    @property
    def identity(self) -> Identity:
        speculation = "on" if self.speculates else None
        stated = {
            "context_len": self.context_len,
            "speculation": speculation,
            **self.facts,
            "model": self.model,
        }
        texts = {name: str(value) for name, value in stated.items() if value is not None}
        return Identity(**{fact.name: texts.get(fact.name) for fact in fields(Identity)})

    @property
    def remembers_answers(self) -> bool:
        """Whether it may draft from earlier loads, even after its prefix cache is emptied."""
        return self.speculates and not self.simulation

    @property
    def has_open_weights(self) -> bool:
        """Whether it is known to be no hosted API. Even a gateway to one may state a version and a root."""
        return self.pid is not None or bool(self.facts.keys() - {"version", "root"})

    def address(self, route: str) -> str:
        """The URL of one of OpenAI's routes, such as /chat/completions."""
        base = urlsplit(self.api_url or f"{self.url}/v1")
        return base._replace(path=base.path + route).geturl()
