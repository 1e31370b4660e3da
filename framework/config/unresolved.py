"""Finds what a command, its environment and a header take from environment variables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers import oc

OPTIONS = ("engine.argv", "engine.flags", "engine.env", "client.headers")


@dataclass(frozen=True)
class Unresolved:
    """The options that hold such values, with each of those as it was written, and the variables' names."""

    options: dict[str, Any] = field(default_factory=dict)
    variables: frozenset[str] = frozenset()


def find_unresolved(config: DictConfig) -> Unresolved:
    """Only resolving tells, as a value may get there through other keys and resolvers."""
    options: dict[str, Any] = {}
    with _noting_variables() as read:
        for option in OPTIONS:
            group, _, name = option.partition(".")
            if OmegaConf.is_dict(config.get(group)) and name in config[group]:
                before, shown = len(read), _shown(config[group], name, read)
                options |= {option: shown} if len(read) > before else {}
    return Unresolved(options, frozenset(read))


def is_kept_unresolved(key: str, written: Any) -> bool:
    return ".".join(key.split(".")[:2]) in OPTIONS and "${" in str(written)


def _shown(parent: DictConfig | ListConfig, key: Any, read: list[str]) -> Any:
    written: Any = OmegaConf.to_container(parent)
    if isinstance(written[key], dict):
        return {name: _shown(parent[key], name, read) for name in written[key]}
    if isinstance(written[key], list):
        return [_shown(parent[key], place, read) for place in range(len(written[key]))]
    if not OmegaConf.is_interpolation(parent, key):
        return written[key]
    before, value = len(read), parent[key]
    value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return written[key] if len(read) > before else value


@contextmanager
def _noting_variables() -> Iterator[list[str]]:
    read: list[str] = []

    def noted(name: str, *default: Any) -> str | None:
        read.append(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", noted, replace=True)
    try:
        yield read
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
