"""Between dataclasses and config nodes: defaults one way, checked values the other."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import cache
from typing import Any, TypeVar, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from inferlab.contracts.errors import ConfigError

NAME_KEY = "plugin"  # in a plugin's node, the key that says whose options these are
LIKE_ENOUGH = 0.65
DOTTED_METRIC = re.compile(r"\.(p\d+\.\d+_\w+)$")  # the end of a key such as pick.at_most.p99.9_ttft_ms

T = TypeVar("T")


def defaults_of(cls: type) -> dict[str, Any]:
    """A plain node of the defaults. OmegaConf's own structured configs refuse frozen dataclasses."""
    node = {}
    for option in dataclasses.fields(cls):
        default = (
            option.default if option.default_factory is dataclasses.MISSING else option.default_factory()
        )
        if option.init:
            node[option.name] = MISSING if default is dataclasses.MISSING else plain(default)
    return node


def meanings_of_unset(cls: type) -> dict[str, Any]:
    """For options that must know whether anyone set them: what users see in place of their None."""
    return {f.name: f.metadata["unset_means"] for f in dataclasses.fields(cls) if "unset_means" in f.metadata}


def as_shown(options: Any) -> dict[str, Any]:
    """A dataclass's values as JSON's types, with what each that is unset means."""
    values, meanings = plain(options), meanings_of_unset(type(options))
    return {name: meanings.get(name) if value is None else value for name, value in values.items()}


def build(cls: type[T], node: Any, prefix: str) -> T:
    """The dataclass with the values of `node`, whose keys users know as `prefix` + key."""
    if not isinstance(node, Mapping):
        raise ConfigError(f"{prefix.rstrip('.')} is a group of keys: set {prefix}KEY=VALUE")
    values = {key: value for key, value in node.items() if value != MISSING}
    try:
        built: T = _adapter(cast(Hashable, cls)).validate_python([values])[0]
    except ValidationError as error:
        raise ConfigError(_explain(error.errors(), values, prefix)) from None
    return built


def plain(value: Any) -> Any:
    """Dataclasses, tuples and paths as JSON's types."""
    return to_jsonable_python(value, fallback=str)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    return dict(_leaves(node, prefix))


def set_key(node: DictConfig, key: str, value: Any, *, merge: bool = True) -> None:
    """Dots lead into groups, but for the one in a percentile's name."""
    OmegaConf.update(node, DOTTED_METRIC.sub(r"[\1]", key), value, merge=merge)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names what was probably meant, or nothing."""

    def likeness(key: str) -> tuple[float, float]:
        # By the last part first: a group's name alone makes all of its keys look alike.
        name, other = word.rpartition(".")[2].lower(), key.rpartition(".")[2].lower()
        close = max(
            SequenceMatcher(None, name, other).ratio(), LIKE_ENOUGH * (len(name) > 3 and name in other)
        )
        return close, SequenceMatcher(None, word, key).ratio()

    nearest = max(known, key=likeness, default=None)
    return f" Did you mean {nearest}?" if nearest and likeness(nearest)[0] >= LIKE_ENOUGH else ""


def _leaves(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
def _adapter(cls: Any) -> TypeAdapter[Any]:
    # pydantic takes a config for a plain dataclass only from a type around it.
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return TypeAdapter(list[cls], config=config)


def _explain(errors: list[ErrorDetails], values: Any, prefix: str) -> str:
    """One sentence on the first wrong key. It quotes no value, as that may be a secret."""
    first = errors[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    key = prefix + _key_of(first, values)
    if first["type"] == "missing":
        return f"{key} needs a value"
    if first["type"] == "unexpected_keyword_argument":
        return f"unknown key {key}"
    # A union gives one error for each of its types.
    messages = (error["msg"] for error in errors if prefix + _key_of(error, values) == key)
    wanted = (message.removeprefix("Input should be ").partition(", unable")[0] for message in messages)
    return f"{key} must be {' or '.join(dict.fromkeys(wanted))}".replace("a valid tuple", "a list")


def _key_of(error: ErrorDetails, values: Any) -> str:
    """The error's place, without the names of a union's types that pydantic puts in it."""
    parts = []
    for part in error["loc"][1:]:
        if isinstance(values, Mapping) and part in values:
            parts.append(part)
            values = values[part]
    return ".".join(map(str, [*parts, error["loc"][-1]] if error["type"] == "missing" else parts))
