"""Fills in a config's ${...}, and notes what a command or a header takes from environment variables."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from inferlab.config.schema import flatten
from inferlab.config.secrets import Secrets, Unresolved
from inferlab.contracts.errors import ConfigError

# What these take from the environment may be a credential of any name, so it is stored as it was written.
KEPT_UNRESOLVED = ("engine.argv", "engine.flags", "engine.env", "engine.router", "client.headers")


def resolve(config: DictConfig, keys: Iterable[Any], hydra: DictConfig) -> dict[str, Any]:
    """The values of these top-level keys, as plain data."""
    with _resolvers(hydra):
        return {key: _value(config, key) for key in keys if key in config}


def resolve_with_meanings(
    config: DictConfig, keys: Iterable[Any], hydra: DictConfig, meanings: Mapping[str, Any]
) -> dict[str, Any]:
    """An interpolation of an unset key gets its value in `meanings`, and the key itself stays unset."""
    written = flatten(as_written(config))
    unset = [key for key in meanings if written.get(key) is None]
    for key in unset:
        OmegaConf.update(config, key, meanings[key])
    resolved = resolve(config, keys, hydra)
    for key in unset:
        group, _, name = key.rpartition(".")
        (resolved[group] if group else resolved)[name] = None
    return resolved


def find_unresolved(config: DictConfig, hydra: DictConfig) -> Unresolved:
    """Only resolving tells, as a variable's value may get there through other keys and resolvers."""
    options: dict[str, Any] = {}
    with _resolvers(hydra) as variables:
        for option in KEPT_UNRESOLVED:
            group, _, name = option.partition(".")
            if OmegaConf.is_dict(config.get(group)) and name in config[group]:
                before, shown = len(variables), _shown(config[group], name, variables)
                if len(variables) > before:
                    options[option] = Secrets().hide(shown, option)
    return Unresolved(options, frozenset(variables))


def as_written(config: DictConfig | ListConfig) -> Any:
    """Plain data, with its interpolations left in."""
    return OmegaConf.to_container(config)


def _value(parent: DictConfig | ListConfig, key: Any) -> Any:
    value = parent[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _shown(parent: DictConfig | ListConfig, key: Any, variables: list[str]) -> Any:
    written = as_written(parent)[key]
    if isinstance(written, dict):
        return {name: _shown(parent[key], name, variables) for name in written}
    if isinstance(written, list):
        return [_shown(parent[key], place, variables) for place in range(len(written))]
    if not OmegaConf.is_interpolation(parent, key):
        return written
    before, value = len(variables), _value(parent, key)
    return written if len(variables) > before else value


@contextmanager
def _resolvers(hydra: DictConfig) -> Iterator[list[str]]:
    """Yields the names of the variables read so far. Hydra's own ${hydra:KEY} needs a running Hydra job."""
    variables: list[str] = []

    def from_environment(name: str, *default: Any) -> str | None:
        variables.append(name)
        return oc.env(name, *default)

    def from_hydra(key: str) -> Any:
        if (value := OmegaConf.select(hydra, key)) is None:
            raise ValueError(
                f"${{hydra:{key}}} has no value, as Hydra runs no job here. Try hydra:runtime.cwd"
            )
        return value

    OmegaConf.register_new_resolver("oc.env", from_environment, replace=True)
    OmegaConf.register_new_resolver("hydra", from_hydra, replace=True)
    try:
        yield variables
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].split("interpolation: ")[-1]
        raise ConfigError(f"{error.full_key}: {cause}") from None
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        setup_globals()
