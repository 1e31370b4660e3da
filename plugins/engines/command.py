"""A server that the run starts from an argument list."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import PositiveFloat

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.attaching import ForeignServer
from inferlab.plugins.engines.child import free_port, serve
from inferlab.plugins.engines.remote import read_api_key

Value = str | bool | int | float


@dataclass(frozen=True)
class CommandEngine(ForeignServer):
    """Any OpenAI-compatible server. `{port}` and `{model}` are filled in wherever they stand."""

    argv: list[Value] = field(default_factory=list)
    # Added to argv as `--NAME VALUE`, so that one can be swept; true is `--NAME`, false and null are nothing.
    flags: dict[str, Value | None] = field(default_factory=dict)
    env: dict[str, Value] = field(default_factory=dict, repr=False)
    api_key_env: str | None = None
    startup_timeout_s: PositiveFloat = 1800.0

    def __post_init__(self) -> None:
        if not self.argv or not any(
            "{port}" in text for text in (*self._arguments(), *map(str, self.env.values()))
        ):
            raise ConfigError(
                "engine.argv must be a command that listens on {port}, "
                """such as 'engine.argv=[my-server, --port, "{port}", "{model}"]'"""
            )
        read_api_key(self.api_key_env)

    @contextmanager
    def start(self, launch: Launch) -> Iterator[Handle]:
        if launch.in_process:
            raise ConfigError("engine=command cannot run in this process. Use client=completions or chat.")
        port = free_port()

        def filled(value: Value) -> str:
            return str(value).replace("{port}", str(port)).replace("{model}", launch.model)

        with serve(
            [filled(argument) for argument in self._arguments()],
            f"http://127.0.0.1:{port}",
            launch,
            env={name: filled(value) for name, value in self.env.items()},
            api_key=read_api_key(self.api_key_env),
            timeout_s=self.startup_timeout_s,
        ) as handle:
            yield self._with_options(handle)

    def _arguments(self) -> list[str]:
        arguments = [str(argument) for argument in self.argv]
        for name, value in self.flags.items():
            if value is not None and value is not False:
                arguments += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return arguments
