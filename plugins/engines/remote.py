"""A server that is already running."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar
from urllib.parse import urlsplit

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.attaching import ForeignServer, attach
from inferlab.plugins.engines.fleet import joined


@dataclass(frozen=True)
class RemoteEngine(ForeignServer):
    """Any OpenAI-compatible server."""

    default_model: ClassVar[str] = ""  # the one that the server lists

    url: str | list[str] | None = None
    """The server's address, such as `http://127.0.0.1:8000`, or the base of its routes. It must be set. A
    list of addresses names the replicas of a fleet."""
    api_key_env: str | None = None
    """The environment variable that holds the server's API key. Null sends no key."""

    def __post_init__(self) -> None:
        for url in self._urls or [""]:
            _check_url(url)
        read_api_key(self.api_key_env)

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        if launch.in_process:
            raise ConfigError("engine=remote cannot run in this process. Use client=completions or chat.")
        api_key = read_api_key(self.api_key_env)
        return nullcontext(joined([self._with_options(attach(url, launch, api_key)) for url in self._urls]))

    @property
    def _urls(self) -> list[str]:
        return self.url if isinstance(self.url, list) else [self.url or ""]


def read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        # The name is not shown, in case it is the key itself.
        raise ConfigError(
            "engine.api_key_env must be the name of an environment variable that holds the key, on one line. "
            "Export it first, or set engine.api_key_env=null for a server that needs none."
        )
    return key


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError("engine.url must be the server's address, such as http://127.0.0.1:8000")
    if parts.username:
        raise ConfigError("engine.url may hold no password. Give a key through engine.api_key_env.")
