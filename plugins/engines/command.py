"""A server that the run starts from an argument list."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from pydantic import PositiveFloat

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.attaching import ForeignServer
from inferlab.plugins.engines.child import ChildExited, Command, free_port, output_of, serve
from inferlab.plugins.engines.fleet import Replica, ReplicatedEngine
from inferlab.plugins.engines.hardware import VISIBLE_GPUS, visible_gpus
from inferlab.plugins.engines.settings import Value, as_text, read_api_key
from inferlab.plugins.engines.switches import spell

FULL_HELP = "--help=all"  # vLLM's plain help lists no flags, and points to this


@dataclass(frozen=True)
class CommandEngine(ReplicatedEngine, ForeignServer):
    """Any OpenAI-compatible server. `{port}`, `{model}` and `{replica}` are filled in wherever they stand."""

    argv: list[Value] = field(default_factory=list)
    """The command that starts the server, as a list of arguments. `{port}`, `{model}` and the number of
    the `{replica}` are filled in."""
    flags: dict[str, Value | None] = field(default_factory=dict)
    """Flags to add to the command as `--NAME VALUE`, so that each can be swept. Null leaves a flag out, and
    true and false are spelled as the server's `--help` says."""
    env: dict[str, Value] = field(default_factory=dict, repr=False)
    """Environment variables to set for the server. They are filled in as `engine.argv` is."""
    api_key_env: str | None = None
    """The environment variable that holds the server's API key. Null sends no key."""
    startup_timeout_s: PositiveFloat = 1800.0
    """How many seconds to wait for the server to answer after it is started."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.argv or not any(
            "{port}" in text for text in (*self._arguments({}), *map(str, self.env.values()))
        ):
            raise ConfigError(
                "engine.argv must be a command that listens on {port}, "
                """such as 'engine.argv=[my-server, --port, "{port}", "{model}"]'"""
            )
        read_api_key(self.api_key_env)

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        if launch.in_process:
            raise ConfigError("engine=command cannot run in this process. Use client=completions or chat.")
        return self._start_fleet(launch, self._start_one, self._gpus())

    def _gpus(self) -> list[str]:
        named = self.env.get(VISIBLE_GPUS)
        if "{replica}" in str(named):  # the user has shared them out
            return [str(named).replace("{replica}", str(number)) for number in range(self.replicas)]
        return visible_gpus(named) if self.replicas > 1 else []

    @contextmanager
    def _start_one(self, launch: Launch, replica: Replica) -> Iterator[Handle]:
        command = partial(self._command, launch=launch, replica=replica)
        api_key = read_api_key(self.api_key_env)
        # Reading the help takes some servers many seconds, and `--NAME` is either on or refused.
        has_false = any(value is False for value in self.flags.values())
        arguments = self._arguments(self._switches(command) if has_false else {})
        with ExitStack() as stack:
            try:
                handle = stack.enter_context(serve(command(arguments), launch, api_key))
            except ChildExited as exited:
                if has_false or not (respelled := self._respelled(exited, command)):
                    raise
                handle = stack.enter_context(serve(command(respelled), launch, api_key))
            yield self._with_options(handle)

    def _arguments(self, switches: Mapping[str, list[str]]) -> list[str]:
        arguments = list(map(as_text, self.argv))
        for name, value in self.flags.items():
            if isinstance(value, bool):
                arguments += switches.get(name, [f"--{name}"])
            elif value is not None:
                arguments += [f"--{name}", str(value)]
        return arguments

    def _switches(self, command: Callable[[list[str]], Command]) -> dict[str, list[str]]:
        """The arguments for each flag that is true or false, by the server's help."""
        argv = list(map(as_text, self.argv))
        help_text = output_of(command([*argv, "--help"]))
        if FULL_HELP in help_text:
            help_text = output_of(command([*argv, FULL_HELP]))
        switches = {}
        for name, value in self.flags.items():
            if value is False:
                switches[name] = spell(name, False, help_text, argv)
            elif value is True:
                with suppress(ConfigError):  # the server itself will say if it refuses `--NAME`
                    switches[name] = spell(name, True, help_text, argv)
        return switches

    def _respelled(self, exited: ChildExited, command: Callable[[list[str]], Command]) -> list[str] | None:
        """Other arguments to try, if the server refused a `--NAME` that its help spells otherwise."""
        if not any(value is True and name in exited.output for name, value in self.flags.items()):
            return None
        arguments = self._arguments(self._switches(command))
        return None if arguments == self._arguments({}) else arguments

    def _command(self, arguments: list[str], launch: Launch, replica: Replica) -> Command:
        """For a port that is free."""
        port = free_port()

        def filled(value: Value) -> str:
            text = as_text(value).replace("{port}", str(port)).replace("{replica}", str(replica.number))
            return text.replace("{model}", launch.model)

        env = {**replica.share.env, **{name: filled(value) for name, value in self.env.items()}}
        if VISIBLE_GPUS in replica.share.env:  # what the user names is for all replicas together
            env[VISIBLE_GPUS] = replica.share.env[VISIBLE_GPUS]
        argv, url = list(map(filled, arguments)), f"http://127.0.0.1:{port}"
        return Command(argv, url, env, self.startup_timeout_s, given_up=replica.given_up)
