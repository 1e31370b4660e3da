"""Reads the command line, an experiment's grid and its cases into Hydra's overrides."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from inferlab.config.options import is_sweep_key
from inferlab.config.registry import KINDS
from inferlab.config.schema import DOTTED_METRIC, flatten, suggestion
from inferlab.config.secrets import is_secret
from inferlab.config.sources import POINT_KEYS
from inferlab.contracts.errors import ConfigError

_PARSER = OverridesParser.create()
_FOR_HYDRA = re.compile(r"[+~]*(experiment(=|$)|hydra[./])")
# Any text is a case's name, so Hydra's grammar does not get to read these two. In a definition, the name
# ends where one of a point's keys begins.
_CASE_CHOICE = re.compile(r"\+*case=(?P<names>.*)", re.DOTALL)
_CASE_DEFINITION = re.compile(
    rf"\+*cases\.(?P<name>.+?)\.(?P<override>({'|'.join(POINT_KEYS + KINDS)})(\.[\w.-]+)?=.*)", re.DOTALL
)


@dataclass(frozen=True)
class CommandLine:
    for_hydra: list[str]  # the experiment, and Hydra's own keys such as its launcher
    overrides: list[Override]


def read_command_line(arguments: Sequence[str]) -> CommandLine:
    return CommandLine(
        [_read_for_hydra(argument) for argument in arguments if _FOR_HYDRA.match(argument)],
        [read_override(argument) for argument in arguments if not _FOR_HYDRA.match(argument)],
    )


def read_grid(params: Mapping[str, Any]) -> list[Override]:
    """An experiment's `hydra.sweeper.params`. A YAML list means the same as values between commas."""

    def as_text(values: Any) -> Any:
        if not isinstance(values, list):
            return values
        return ",".join(_quoted(value) if isinstance(value, str) else json.dumps(value) for value in values)

    return [read_override(f"{key}={as_text(values)}") for key, values in params.items()]


def read_case(name: str, keys: Mapping[str, Any]) -> list[Override]:
    overrides = [_setting(key, value) for key, value in flatten(keys).items()]
    for key in filter(is_sweep_key, (override.key_or_group for override in overrides)):
        raise ConfigError(f"cases.{name}: {key} holds for the whole sweep, not for one case")
    return overrides


def sweep_over_cases(cases: Collection[str], choice: Override | None) -> Override:
    """Over all cases, or over those that `case=TEXT` chooses."""
    names = _case_names(str(choice.value()), cases) if choice and not choice.is_delete() else list(cases)
    for name in names:
        if name not in cases:
            raise ConfigError(f"there is no case '{name}'.{suggestion(name, cases)} The cases: {list(cases)}")
    return _parse(f"case=choice({','.join(map(_quoted, names))})")


def read_override(text: str) -> Override:
    if choice := _CASE_CHOICE.fullmatch(text):
        return _setting("case", choice["names"])
    if definition := _CASE_DEFINITION.fullmatch(text):
        name, override = definition["name"], _parse(definition["override"])
        if override.is_sweep_override():
            raise ConfigError(f"cases.{name}: a case cannot sweep {override.key_or_group}")
        return _setting("cases", {name: {override.key_or_group: override.value()}})
    override = _parse(text)
    if override.is_sweep_override():
        _check_sweep(override)
    return override


def _parse(text: str) -> Override:
    """By Hydra's grammar, after adding the quotes that it wants around text that can mean nothing else."""
    key, _, value = text.partition("=")
    is_path = re.search(r"[^ -~]|[=~!#&;<>^]", value) and not re.search(r"""[][{}(),'"\\]""", value)
    is_text = (key.endswith(".template") and "{" in value) or key.endswith("baseline.case")
    if is_path or (is_text and not value.startswith(("'", '"', "${"))):
        text = f"{key}={_quoted(value)}"
    stand_in = DOTTED_METRIC.sub(".metric", key)  # Hydra's grammar has no such key
    try:
        override: Override = _PARSER.parse_override(stand_in + text[len(key) :])
    except HydraException:
        # The value is left out, as it may be a secret.
        raise ConfigError(
            f"cannot read the override '{key}'. Write KEY=VALUE, and put text that holds a comma or "
            f"a bracket in two kinds of quotes: \"{key}='a,b'\""
        ) from None
    if stand_in != key:
        override.key_or_group = key.lstrip("+~")
    return override


def _read_for_hydra(text: str) -> str:
    override = _parse(text)
    if override.is_sweep_override():
        raise ConfigError(f"{override.key_or_group} cannot be swept")
    if override.key_or_group == "experiment":
        name = override.value()
        return f"+experiment={json.dumps(name if isinstance(name, list) else str(name), ensure_ascii=False)}"
    return str(override.input_line)


def _check_sweep(sweep: Override) -> None:
    key = sweep.key_or_group
    if is_sweep_key(key):
        raise ConfigError(f"{key} holds for the whole sweep and cannot be swept. A list is written [a,b].")
    # A range or an interval holds numbers, and one stands for all. A choice of plugins holds no secret.
    values = sweep.sweep_string_iterator() if sweep.is_choice_sweep() and key not in KINDS else ["2"]
    if any(is_secret(key, value) for value in values):
        raise ConfigError(f"{key} is never shown, so it cannot be swept. Use cases, or quote its commas.")


def _case_names(text: str, cases: Collection[str]) -> list[str]:
    """The text is one name, or several between commas, or either in Hydra's grammar."""
    for names in ([text], text.split(",")):
        if all(name in cases for name in names):
            return names
    try:
        override = _parse(f"case={text}")
    except ConfigError:
        return [text]
    values = override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]
    return [value.text if isinstance(value, QuotedString) else str(value) for value in values]


def _setting(key: str, value: Any) -> Override:
    action = OverrideType.ADD if key.startswith("+") else OverrideType.CHANGE
    return Override(action, key.lstrip("+"), ValueType.ELEMENT, value)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
