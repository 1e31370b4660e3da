"""Keeps API keys, passwords and the values of headers out of all that is stored."""

import os
import re
from collections.abc import Collection
from typing import Any

HIDDEN = "<hidden>"
SHORTEST = 6  # a shorter value, such as a header's "1", stands in other texts by chance
_SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|authorization)$", re.IGNORECASE)
_HARMLESS_NAME = re.compile(
    r"(cache|routing|affinity|partition|shard)[-_]?key$|(^|[._-])(bos|eos|pad|unk|stop|start|end)[-_]token$",
    re.I,
)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|credential|signature|jwt", re.IGNORECASE)
_OPAQUE = re.compile(r"(bearer|basic|token) .+|(?=.*\d)\S{16,}", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"--?[\w-]*(?:api[-_]?key|hf[-_]token|secret|password)(?:=(.+))?", re.IGNORECASE)
_URL_SECRET = re.compile(
    r"://(?:[^/@\s:]*:)?([^/\s]+)@|[?&][\w-]*(?:key|token|passw|secret|auth|sig|code|credential|jwt)\w*=([^&\s]+)",
    re.I,
)


class Secrets:
    """The secret values that `hide` has met, so that `scrub` finds them in logs and errors too."""

    def __init__(self, declared_keys: Collection[str] = ()) -> None:
        self._declared = tuple(f".{key}." for key in declared_keys)
        self._values: set[str] = set()
        self._credentials: set[str] = set()  # all but the values of ordinary headers

    def hide(self, value: Any, key: str = "") -> Any:
        """A copy of a config, or of its value at the dotted `key`, with no secret in it."""
        if isinstance(value, dict):
            return {name: self.hide(inner, f"{key}.{name}") for name, inner in value.items()}
        if value is None or isinstance(value, bool):
            return value
        if is_secret(key) or f"{key}.".startswith(self._declared):
            is_ordinary = _is_header(key) and not _CREDENTIAL_HEADER.search(key)
            return self._remember(
                str(value), is_credential=not is_ordinary or bool(_OPAQUE.fullmatch(str(value)))
            )
        if isinstance(value, list):
            return [
                self._hide_argument(before, item, key)
                for before, item in zip(["", *value], value, strict=False)
            ]
        if not isinstance(value, str):
            return value
        if key.endswith("_env"):
            self._remember(os.environ.get(value, ""))
        return _URL_SECRET.sub(lambda found: self._hide_part(found[0], found[1] or found[2]), value)

    def scrub(self, text: str) -> str:
        return _without(self._values, text)

    def scrub_credentials(self, value: Any) -> Any:
        """For JSON from a model or a server, in which a header's "research" is only a word."""
        if isinstance(value, dict):
            return {name: self.scrub_credentials(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.scrub_credentials, value))
        return _without(self._credentials, value) if isinstance(value, str) else value

    def _hide_argument(self, before: Any, argument: Any, key: str) -> Any:
        if (flag := _SECRET_FLAG.fullmatch(str(before))) and not flag[1]:
            return self._remember(str(argument))
        if (flag := _SECRET_FLAG.fullmatch(str(argument))) and flag[1]:
            return self._hide_part(argument, flag[1])
        return self.hide(argument, key)

    def _hide_part(self, text: str, secret: str) -> str:
        before, _, after = text.rpartition(secret)
        return before + self._remember(secret) + after

    def _remember(self, secret: str, *, is_credential: bool = True) -> str:
        # A server may quote "Bearer abc" without its first word.
        parts = {part for part in (secret, secret.partition(" ")[2]) if len(part) >= SHORTEST}
        self._values |= parts
        if is_credential:
            self._credentials |= parts
        return HIDDEN


def is_secret(key: str) -> bool:
    """Whether the value at a dotted key is one: a header, or anything named like a key or password."""
    return _is_header(key) or names_a_credential(key)


def names_a_credential(key: str) -> bool:
    return bool(_SECRET_NAME.search(key)) and not _HARMLESS_NAME.search(key)


def _is_header(key: str) -> bool:
    return "headers" in key.split(".")[:-1]


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
