"""A real router in front of the replicas, such as vllm-router. Only the load goes through it."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from pydantic import PositiveFloat

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines import child
from inferlab.plugins.engines.attaching import attach
from inferlab.plugins.engines.settings import Value, as_text, check_url


@dataclass(frozen=True)
class RouterOptions:
    argv: list[Value] = field(default_factory=list, hash=False)
    """The command that starts a router in front of the replicas. `{port}` is filled in, and `{urls}` with
    the replicas' addresses: each as an argument, or parted by commas inside a longer one."""
    url: str | None = None
    """The address of a router that is already running in front of the replicas in `engine.url`."""
    startup_timeout_s: PositiveFloat = 120.0
    """How many seconds to wait for the router to answer after it is started."""

    def __post_init__(self) -> None:
        if self.argv and self.url:
            raise ConfigError("engine.router.argv and engine.router.url both give the router: set only one")
        if self.url is not None:
            check_url(self.url, "engine.router.url")
        if self.argv and not all(name in str(self.argv) for name in ("{port}", "{urls}")):
            raise ConfigError(
                "engine.router.argv must be a command that listens on {port} and routes to {urls}, such as "
                """'engine.router.argv=[vllm-router, --port, "{port}", --worker-urls, "{urls}"]'"""
            )

    def check_installed(self) -> None:
        """Replicas may take minutes to start, and only then would the router be tried."""
        if self.argv and not shutil.which(program := as_text(self.argv[0])):
            raise ConfigError(f"cannot run '{program}'. Install it, or give its path in engine.router.argv.")

    @contextmanager
    def before(self, fleet: Handle, launch: Launch) -> Iterator[Handle]:
        """The fleet's handle, with the router's address if there is one."""
        with ExitStack() as stack:
            if self.argv:
                port, log_path = child.free_port(), launch.log_path.with_name("router.log")
                url, argv = f"http://127.0.0.1:{port}", self._filled(port, fleet)
                command = child.Command(argv, url, timeout_s=self.startup_timeout_s, key="engine.router.argv")
                pid = stack.enter_context(child.running(command, log_path))
                fleet = _behind(Handle(fleet.model, url=url, pid=pid), fleet)
            elif self.url:
                fleet = _behind(attach(self.url, replace(launch, model=fleet.model), fleet.api_key), fleet)
            yield fleet

    def _filled(self, port: int, fleet: Handle) -> list[str]:
        urls, argv = [str(server.url) for server in fleet.servers], []
        for argument in map(as_text, self.argv):
            filled = argument.replace("{port}", str(port)).replace("{model}", fleet.model)
            argv += urls if filled == "{urls}" else [filled.replace("{urls}", ",".join(urls))]
        return argv


@dataclass(frozen=True)
class RoutedEngine:
    router: RouterOptions = field(default_factory=RouterOptions, kw_only=True)


def _behind(router: Handle, fleet: Handle) -> Handle:
    return replace(fleet, url=router.url, api_url=router.api_url, router=router, replicas=fleet.servers)
