"""Keeps API keys, passwords and the values of headers out of all that is stored."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
SHORTEST = 6  # a shorter value, such as a header's "1", stands in other texts by chance
_SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|authorization)$", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"--?[\w-]*(?:api[-_]?key|hf[-_]token|secret|password)(?:=(.+))?", re.IGNORECASE)
_URL_SECRET = re.compile(r"://(?:[^/@\s:]*:)?([^/\s]+)@|[?&][\w-]*(?:key|token|password)=([^&\s]+)", re.I)


class Secrets:
    """The secret values that `hide` has met, so that `scrub` finds them in logs and errors too."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def hide(self, value: Any, key: str = "") -> Any:
        """A copy of a config, or of its value at the dotted `key`, with no secret in it."""
        if isinstance(value, dict):
            return {name: self.hide(inner, f"{key}.{name}") for name, inner in value.items()}
        if value is None or isinstance(value, bool):
            return value
        if is_secret(key):
            return self._remember(str(value))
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
        for secret in sorted(self._values, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text

    def _hide_argument(self, before: Any, argument: Any, key: str) -> Any:
        if (flag := _SECRET_FLAG.fullmatch(str(before))) and not flag[1]:
            return self._remember(str(argument))
        if (flag := _SECRET_FLAG.fullmatch(str(argument))) and flag[1]:
            return self._hide_part(argument, flag[1])
        return self.hide(argument, key)

    def _hide_part(self, text: str, secret: str) -> str:
        before, _, after = text.rpartition(secret)
        return before + self._remember(secret) + after

    def _remember(self, secret: str) -> str:
        # A server may quote "Bearer abc" without its first word.
        self._values.update(part for part in (secret, secret.partition(" ")[2]) if len(part) >= SHORTEST)
        return HIDDEN


def is_secret(key: str) -> bool:
    """Whether the value at a dotted key is one: a header, or anything named like a key or password."""
    return "headers" in key.split(".")[:-1] or names_a_credential(key)


def names_a_credential(key: str) -> bool:
    return bool(_SECRET_NAME.search(key))
