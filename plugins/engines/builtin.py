"""inferlab's own server, with its own core or that of transformers."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, fields
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

import inferlab.engine
from inferlab import ConfigError, Handle, Launch
from inferlab.engine import EngineOptions, SetupError
from inferlab.plugins.engines import child
from inferlab.plugins.engines.attaching import FACTS, NO_IMAGES
from inferlab.plugins.engines.fleet import Replica, ReplicatedEngine
from inferlab.plugins.engines.hardware import visible_gpus
from inferlab.plugins.engines.settings import read_api_key

SERVE_PORT = 8000
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class OwnServer(ReplicatedEngine):
    """Where the server listens. Subclasses add those of EngineOptions' fields that their core obeys."""

    core: ClassVar[Literal["builtin", "transformers"]]
    version_packages: ClassVar[tuple[str, ...]] = ("inferlab", "torch")

    host: str = "127.0.0.1"
    """The address that the server listens on."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port that the server listens on. Null takes a free one, or 8000 for `inferlab serve`. Further
    replicas take the ports after it."""
    api_key_env: str | None = None
    """The environment variable that holds the API key which requests must carry. Null asks for no key."""
    allowed_origins: list[str] = field(default_factory=list, hash=False)
    """The web pages that may call the server, such as `[http://localhost:3000]`, or `['*']` for all."""
    allowed_hosts: list[str] = field(default_factory=list, hash=False)
    """The host names that the server answers to besides this machine's, or `['*']` for all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._options()

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        self._check_installed()
        if launch.in_process:
            self._refuse_fleet("a client that calls the engine in this process")
            return self._in_process(launch)
        return self._start_fleet(launch, self._as_child, self._gpus_to_share())

    def serve(self, model: str) -> None:
        """Serve in this process, until SIGTERM or Ctrl-C."""
        self._check_installed()
        self._refuse_fleet("`inferlab serve`")
        logging.basicConfig(format="%(message)s")
        logging.getLogger("inferlab.engine").setLevel(logging.INFO)
        settings, api_key = self._settings(self.port or SERVE_PORT), read_api_key(self.api_key_env)
        with _as_config_error():
            inferlab.engine.serve(model, self._options(), api_key=api_key, **settings)

    @contextmanager
    def _as_child(self, launch: Launch, replica: Replica) -> Iterator[Handle]:
        port = self.port + replica.number if self.port else child.free_port()
        api_key = read_api_key(self.api_key_env)
        settings = {"model": launch.model, "options": asdict(self._options()), **self._settings(port)}
        argv = [sys.executable, "-P", "-m", "inferlab.engine.server", json.dumps(settings)]
        host = _LOOPBACK_OF.get(self.host, self.host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        env = {**replica.share.env, "INFERLAB_SERVER_KEY": api_key or ""}
        try:
            with child.serve(
                child.Command(argv, url, env, given_up=replica.given_up), launch, api_key
            ) as handle:
                yield handle
        except child.ChildExited as exited:
            if exited.status == 2:
                raise ConfigError(exited.output.strip().splitlines()[-1]) from None
            raise

    @contextmanager
    def _in_process(self, launch: Launch) -> Iterator[Handle]:
        with _as_config_error():
            llm = inferlab.engine.LLM(launch.model, self._options(), core=self.core)

        def reset_cache() -> bool:
            llm.reset_prefix_cache()
            return True

        with llm:
            yield Handle(
                model=llm.model,
                context_len=llm.setup.context_len,
                extensions=frozenset(llm.extensions),
                reset_cache=reset_cache,
                engine=llm,
                pid=os.getpid(),
                facts={name: str(getattr(llm.setup, name)) for name in FACTS},
                notes=llm.setup.notes,
                read_counters=llm.metrics,
                image_refusal=NO_IMAGES,
                encoder_decoder=llm.setup.encoder_decoder,
                beam_width=llm.setup.beam_width,
            )

    def _gpus_to_share(self) -> list[str]:
        options = self._options()
        if self.replicas == 1 or options.device == "cpu":
            return []
        if ":" in options.device:
            raise ConfigError(
                f"engine.device={options.device} names one GPU for all replicas. Leave it unset, and choose "
                "their GPUs with the environment variable CUDA_VISIBLE_DEVICES."
            )
        gpus = visible_gpus()
        if 0 < len(gpus) < self.replicas and options.cache_gb is None:
            raise ConfigError(
                f"{self.replicas} replicas must share {len(gpus)} GPUs, and the first on each would take its "
                "memory. Set engine.cache_gb, or lower engine.replicas."
            )
        return gpus

    def _refuse_fleet(self, what: str) -> None:
        if self.replicas > 1 or self.router.argv:
            raise ConfigError(f"{what} has one engine. Leave engine.replicas and engine.router unset.")

    def _check_installed(self) -> None:
        if missing := [package for package in ("torch", "transformers") if not find_spec(package)]:
            raise ConfigError(
                f"engine={self.core} needs {' and '.join(missing)}. Run `pip install {' '.join(missing)}`, "
                "or measure a server that is already running, with engine=remote engine.url=URL."
            )

    def _settings(self, port: int) -> dict[str, Any]:
        """What `serve` takes besides the model, its options and the key."""
        names = "core", "host", "allowed_origins", "allowed_hosts"
        return {name: getattr(self, name) for name in names} | {"port": port}

    def _options(self) -> EngineOptions:
        names = [option.name for option in fields(EngineOptions) if hasattr(self, option.name)]
        with _as_config_error("engine."):
            return EngineOptions(**{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class Builtin(OwnServer, EngineOptions):
    """inferlab's engine, for Llama, Mistral, Qwen2, Qwen3, dense Qwen3.5, T5, BART and their kin."""

    core = "builtin"


@dataclass(frozen=True)
class Transformers(OwnServer):
    """`transformers.generate` behind inferlab's server, for any causal model or encoder-decoder."""

    core = "transformers"
    version_packages = (*OwnServer.version_packages, "transformers")

    device: str = EngineOptions.device
    """Where the model runs: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = EngineOptions.dtype
    """The number type of the weights. `auto` takes the one that is fastest on the device."""
    weights: Literal["pretrained", "random"] = EngineOptions.weights
    """`random` initializes the weights at random, so that only the model's config is needed."""
    max_model_len: int | None = None
    """The context length in tokens. Null takes the model's own."""
    max_batch_rows: int = EngineOptions.max_batch_rows
    """The most sequences in a batch. A sample takes one row, and a beam search one for each beam."""
    cache_gb: float | None = None
    """The most memory for a batch's KV cache, in GiB. Null chooses it for the hardware."""
    catalogs: dict[str, str] = field(default_factory=dict, hash=False)
    """The catalogs to load at start-up, each as `engine.catalogs.NAME=FILE`."""
    # These two are here to be refused. A sweep of both engines would otherwise apply them to one in silence.
    quantization: Literal["none", "int8"] = EngineOptions.quantization
    """Must be `none`, as only `engine=builtin` quantizes."""
    cache_dtype: Literal["auto", "float16"] = EngineOptions.cache_dtype
    """Must be `auto`, which keeps the KV cache in the type of `engine.dtype`."""


@contextmanager
def _as_config_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ConfigError(f"{prefix}{error}") from None
