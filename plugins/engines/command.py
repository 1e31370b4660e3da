"""A server that the run starts from an argument list."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from pydantic import PositiveFloat

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.attaching import ForeignServer
from inferlab.plugins.engines.child import ChildExited, free_port, output_of, serve
from inferlab.plugins.engines.remote import read_api_key
from inferlab.plugins.engines.switches import spell

FULL_HELP = "--help=all"  # vLLM's plain help lists no flags, and points to this

Value = str | bool | int | float


@dataclass(frozen=True)
class CommandEngine(ForeignServer):
    """Any OpenAI-compatible server. `{port}` and `{model}` are filled in wherever they stand."""

    argv: list[Value] = field(default_factory=list)
    """The command that starts the server, as a list of arguments. `{port}` and `{model}` are filled in."""
    flags: dict[str, Value | None] = field(default_factory=dict)
    """Flags to add to the command as `--NAME VALUE`, so that each can be swept. Null leaves a flag out, and
    true and false are spelled as the server's `--help` says."""
    env: dict[str, Value] = field(default_factory=dict, repr=False)
    """Environment variables to set for the server. `{port}` and `{model}` are filled in."""
    api_key_env: str | None = None
    """The environment variable that holds the server's API key. Null sends no key."""
    startup_timeout_s: PositiveFloat = 1800.0
    """How many seconds to wait for the server to answer after it is started."""

    def __post_init__(self) -> None:
        if not self.argv or not any(
            "{port}" in text for text in (*self._arguments({}), *map(str, self.env.values()))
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
        # Reading the help takes some servers many seconds, and `--NAME` is either on or refused.
        has_false = any(value is False for value in self.flags.values())
        arguments = self._arguments(self._switches(launch) if has_false else {})
        with ExitStack() as stack:
            try:
                handle = stack.enter_context(self._serve(arguments, launch))
            except ChildExited as exited:
                if has_false or not (respelled := self._respelled(exited, launch)):
                    raise
                handle = stack.enter_context(self._serve(respelled, launch))
            yield self._with_options(handle)

    def _serve(self, arguments: list[str], launch: Launch) -> AbstractContextManager[Handle]:
        argv, url, env = self._filled(arguments, launch)
        api_key = read_api_key(self.api_key_env)
        return serve(argv, url, launch, env=env, api_key=api_key, timeout_s=self.startup_timeout_s)

    def _arguments(self, switches: Mapping[str, list[str]]) -> list[str]:
        arguments = list(map(_as_text, self.argv))
        for name, value in self.flags.items():
            if isinstance(value, bool):
                arguments += switches.get(name, [f"--{name}"])
            elif value is not None:
                arguments += [f"--{name}", str(value)]
        return arguments

    def _switches(self, launch: Launch) -> dict[str, list[str]]:
        """The arguments for each flag that is true or false, by the server's help."""
        argv = list(map(_as_text, self.argv))
        help_text = output_of(*self._filled([*argv, "--help"], launch), self.startup_timeout_s)
        if FULL_HELP in help_text:
            help_text = output_of(*self._filled([*argv, FULL_HELP], launch), self.startup_timeout_s)
        switches = {}
        for name, value in self.flags.items():
            if value is False:
                switches[name] = spell(name, False, help_text, argv)
            elif value is True:
                with suppress(ConfigError):  # the server itself will say if it refuses `--NAME`
                    switches[name] = spell(name, True, help_text, argv)
        return switches

    def _respelled(self, exited: ChildExited, launch: Launch) -> list[str] | None:
        """Other arguments to try, if the server refused a `--NAME` that its help spells otherwise."""
        if not any(value is True and name in exited.output for name, value in self.flags.items()):
            return None
        arguments = self._arguments(self._switches(launch))
        return None if arguments == self._arguments({}) else arguments

    def _filled(self, arguments: list[str], launch: Launch) -> tuple[list[str], str, dict[str, str]]:
        """The arguments, the address and the environment, for a port that is free."""
        port = free_port()

        def filled(value: Value) -> str:
            return _as_text(value).replace("{port}", str(port)).replace("{model}", launch.model)

        env = {name: filled(value) for name, value in self.env.items()}
        return list(map(filled, arguments)), f"http://127.0.0.1:{port}", env


def _as_text(value: Value) -> str:
    """As it was typed: few servers take Python's `False`."""
    return str(value).lower() if isinstance(value, bool) else str(value)
