"""Checks the options that several engines have: an API key, an address and a command's arguments."""

import os
import re
from urllib.parse import urlsplit

from inferlab import ConfigError

Value = str | bool | int | float
SEVERAL_URLS = re.compile(r"\S[,;\s]+https?://")


def as_text(value: Value) -> str:
    """As it was typed: few servers take Python's `False`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_api_key(variable: str | None, option: str = "engine.api_key_env") -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        # The name is not shown, in case it is the key itself.
        raise ConfigError(
            f"{option} must be the name of an environment variable that holds the key, on one line. "
            f"Export it first, or set {option}=null for a server that needs none."
        )
    return key


def check_url(url: str, key: str) -> None:
    if SEVERAL_URLS.search(url):
        raise ConfigError(
            f"{key} holds several addresses in one text. List replicas as 'engine.url=[URL,URL]'"
        )
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"{key} must be the server's address, such as http://127.0.0.1:8000")
    if parts.username:
        raise ConfigError(f"{key} may hold no password. Give a key through engine.api_key_env.")
