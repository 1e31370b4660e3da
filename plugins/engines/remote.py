"""A server that is already running, or several replicas."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.attaching import ForeignServer, attach
from inferlab.plugins.engines.fleet import joined
from inferlab.plugins.engines.router import RoutedEngine
from inferlab.plugins.engines.settings import check_url, read_api_key


@dataclass(frozen=True)
class RemoteEngine(RoutedEngine, ForeignServer):
    """Any OpenAI-compatible server."""

    default_model: ClassVar[str] = ""  # the one that the server lists

    url: str | list[str] | None = field(default=None, hash=False)
    """The server's address, such as `http://127.0.0.1:8000`, or the base of its routes. It must be set. A
    list of addresses names the replicas of a fleet."""
    api_key_env: str | None = None
    """The environment variable that holds the server's API key. Null sends no key."""

    def __post_init__(self) -> None:
        for url in self._urls:
            check_url(url, "engine.url")
        read_api_key(self.api_key_env)

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        if launch.in_process:
            raise ConfigError("engine=remote cannot run in this process. Use client=completions or chat.")
        api_key = read_api_key(self.api_key_env)
        replicas = [self._with_options(attach(url, launch, api_key)) for url in self._urls]
        return self.router.before(joined(replicas), launch)

    @property
    def _urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or [""]
