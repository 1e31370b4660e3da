"""Carries a config's secrets to another machine in the environment, as launchers write configs to disk."""

import itertools
import json
import os
from dataclasses import dataclass
from typing import Any

from inferlab.config.secrets import SEALED
from inferlab.contracts.errors import ConfigError


@dataclass(frozen=True)
class _Sealed:
    """A secret that travels in the environment, which launchers pass on and do not store."""

    variable: str


def seal(value: Any, hidden: Any) -> Any:
    if value == hidden:
        return value
    if isinstance(value, dict) and isinstance(hidden, dict):
        return {key: seal(value[key], hidden[key]) for key in value}
    text = json.dumps(value)
    variables = (f"{SEALED}{n}" for n in itertools.count())
    return _Sealed(next(name for name in variables if os.environ.setdefault(name, text) == text))


def unseal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unseal(inner) for key, inner in value.items()}
    if not isinstance(value, _Sealed):
        return value
    if value.variable not in os.environ:
        raise ConfigError(f"the config holds a secret, but the launcher did not pass {value.variable} on")
    return json.loads(os.environ[value.variable])
