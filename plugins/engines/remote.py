"""A server that is already running."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from urllib.parse import urlsplit

from inferlab import ConfigError, Handle, Launch
from inferlab.plugins.engines.routes import attach


@dataclass(frozen=True)
class RemoteEngine:
    """Any OpenAI-compatible server."""

    url: str | None = None  # with or without /v1
    api_key_env: str | None = None  # the environment variable that holds the key

    def __post_init__(self) -> None:
        _base_url(self.url)
        read_api_key(self.api_key_env)

    def start(self, launch: Launch) -> AbstractContextManager[Handle]:
        if launch.in_process:
            raise ConfigError("engine=remote cannot run in this process. Use client=completions or chat.")
        return nullcontext(attach(_base_url(self.url), launch, read_api_key(self.api_key_env)))


def read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        # The name is not shown, in case it is the key itself.
        raise ConfigError(
            "engine.api_key_env must be the name of an environment variable that holds the key, on one line. "
            "Export it first."
        )
    return key


def _base_url(url: str | None) -> str:
    try:
        parts = urlsplit((url or "").strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError("engine.url must be the server's address, such as http://127.0.0.1:8000")
    if parts.username or parts.query:
        raise ConfigError("engine.url may hold no password or query. Give a key through engine.api_key_env.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
