"""Keeps credentials, the values of headers and what comes from the environment out of all that is stored."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from inferlab.config.credentials import ISSUED, SCHEME, is_credential, is_opaque, masked, may_be_credential

HIDDEN = "<hidden>"
SEALED = "INFERLAB_SECRET_"  # begins the variables that carry whole options to a launcher's job
SHORTEST = 6  # a shorter value, such as a header's "1", stands in other texts by chance
SHORTEST_WORD = 3  # a credential that is shorter than SHORTEST is looked for as a whole word
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|credential|signature|jwt", re.IGNORECASE)
# With no default and no text beside it, either of which may be the secret.
_ONLY_VARIABLES = re.compile(rf"""["']?{SCHEME}?(\$\{{[\w.:]+\}}[,:]?)+["']?""", re.IGNORECASE)


@dataclass(frozen=True)
class Unresolved:
    """The options that take a value from the environment, as they were written, and the variables' names."""

    options: dict[str, Any] = field(default_factory=dict)  # with no secret in them
    variables: frozenset[str] = frozenset()


class Secrets:
    """The secret values that `hide` has met, so that `scrub` finds them in logs and errors too."""

    def __init__(self, declared_keys: Collection[str] = (), unresolved: Unresolved | None = None) -> None:
        unresolved = unresolved or Unresolved()
        self._declared = tuple(f".{key}." for key in declared_keys)
        self._unresolved = {f".{key}": value for key, value in unresolved.options.items()}
        self._values: set[str] = set()
        self._credentials: set[str] = set()  # all but ordinary headers and variables
        for name, value in os.environ.items():
            if name in unresolved.variables:
                self._remember(value, is_credential=may_be_credential(name, value) or is_opaque(value))
                masked(value, "engine.env", self._mask)
            elif is_credential(name, value) and not name.startswith(SEALED):
                self._remember(value, is_credential=False)  # a server inherits it, and may print it

    def hide(self, value: Any, key: str = "") -> Any:
        """A copy of a config, or of its value at the dotted `key`, with no secret in it."""
        hidden = self._hide(value, key)
        return self._hide(self._unresolved[key], key) if key in self._unresolved else hidden

    def scrub(self, text: str) -> str:
        for secret in sorted(self._values | self._credentials, key=len, reverse=True):
            if len(secret) >= SHORTEST:
                text = text.replace(secret, HIDDEN)
            elif secret in self._credentials:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
        return ISSUED.sub(HIDDEN, text)

    def scrub_credentials(self, value: Any) -> Any:
        """For JSON from a model or a server, in which a header's "research" is only a word."""
        if isinstance(value, dict):
            return {name: self.scrub_credentials(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.scrub_credentials, value))
        if isinstance(value, str):
            for secret in sorted(self._credentials, key=len, reverse=True):
                value = value.replace(secret, HIDDEN) if len(secret) >= SHORTEST else value
        return value

    def _hide(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: self.hide(inner, f"{key}.{name}") for name, inner in value.items()}
        if value is None or isinstance(value, bool):
            return value
        if f"{key}.".startswith(self._declared):
            return self._mask(str(value))
        if _is_header(key):
            is_ordinary = not (_CREDENTIAL_HEADER.search(key) or is_opaque(str(value)))
            return self._remember(str(value), is_credential=not is_ordinary)
        if key.endswith("_env") and isinstance(value, str):
            self._mask(os.environ.get(value, ""))
        return masked(value, key, self._mask)

    def _mask(self, secret: str, is_sure: bool = True) -> str:
        return self._remember(secret, is_credential=True)

    def _remember(self, secret: str, *, is_credential: bool) -> str:
        """Returns what to show in its place."""
        if secret == HIDDEN or _ONLY_VARIABLES.fullmatch(secret):
            return secret
        (self._credentials if is_credential else self._values).update(_as_it_may_be_quoted(secret))
        return HIDDEN


def without_credentials(value: Any, key: str) -> Any:
    """What stays the same when a credential is renewed."""
    return masked(value, key, lambda secret, is_sure: HIDDEN if is_sure else secret)


def is_secret(key: str, value: Any) -> bool:
    """Whether the whole value at a dotted key is never shown."""
    return _is_header(key) or may_be_credential(key.rpartition(".")[2], value)


def _is_header(key: str) -> bool:
    return "headers" in key.split(".")[:-1]


def _as_it_may_be_quoted(secret: str) -> set[str]:
    """A server may print "Bearer abc" without its first word, one key of several, or any of them escaped."""
    whole = secret.strip().strip("\"'")
    pieces = [piece.strip() for piece in re.split(r"""[,;"'\[\]]""", whole)]
    pieces += [whole.partition(" ")[2], *(word for word in whole.split() if not word.isalpha())]
    texts = {piece for piece in pieces if len(piece) >= SHORTEST}
    texts |= {whole} if len(whole) >= SHORTEST_WORD else set()
    escapes = (str, unquote, lambda text: repr(text)[1:-1], lambda text: json.dumps(text)[1:-1])
    return {escape(text) for text in texts for escape in escapes} | {quote(os.fsencode(t), "") for t in texts}
