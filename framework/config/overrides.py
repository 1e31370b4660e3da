"""Overrides, from the command line or an experiment, in Hydra's grammar."""

import json
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from inferlab.config.catalog import KINDS
from inferlab.config.schema import DOTTED_METRIC
from inferlab.contracts.errors import ConfigError


@dataclass(frozen=True)
class Setting:
    """One key with one value."""

    key: str
    value: Any
    typed: bool = False  # on the command line, rather than in an experiment
    sign: str = ""  # Hydra's + or ~

    @property
    def is_choice(self) -> bool:
        """Whether it picks a plugin or preset, rather than setting an option."""
        return self.key in KINDS and not isinstance(self.value, dict)

    @property
    def adds_metrics(self) -> bool:
        return self.is_choice and self.key == "metric" and self.sign == "+"

    @property
    def option(self) -> str:
        """The key down to the plugin's option: engine.env for engine.env.HOME."""
        return ".".join(self.key.split(".")[:2])

    @property
    def names(self) -> list[str]:
        return [str(name) for name in (self.value if isinstance(self.value, list) else [self.value])]

    @property
    def choice(self) -> str:
        """As Hydra takes it. Only metrics add up: any other choice replaces the one before."""
        if self.sign == "~" or self.value is None:
            raise ConfigError(f"a run needs its {self.key}: choose one with {self.key}=NAME")
        if self.key != "metric":
            return f"{self.key}={json.dumps(str(self.value))}"
        return f"{self.sign}metric={json.dumps(self.names)}"


def parse(text: str, loader: ConfigLoader) -> Override:
    key, equals, value = text.partition("=")
    # Hydra wants quotes around a path such as ~/données.csv, which can mean nothing else.
    if equals and re.search(r"[^ -~]|[=~!#&;<>^]", value) and not re.search(r"""[][{}(),'"\\]""", value):
        text = f"{key}='{value}'"
    elif key.endswith(".template") and "{" in value and not value.startswith(("'", '"', "${")):
        text = f"{key}={quoted(value)}"  # the shell has taken its quotes
    elif key.endswith("baseline.case") and not value.startswith(("'", '"', "${")):
        text = f"{key}={quoted(value)}"
    stand_in = DOTTED_METRIC.sub(".metric", key)  # Hydra's grammar has no such key
    try:
        override: Override = OverridesParser.create(loader).parse_override(stand_in + text[len(key) :])
    except HydraException:
        # The value is left out, as it may be a secret.
        raise ConfigError(
            f"cannot read the override '{key}'. Write KEY=VALUE, and put text that holds a comma or "
            f"a bracket in two kinds of quotes: \"{key}='a,b'\""
        ) from None
    if stand_in != key:
        override.key_or_group = key.lstrip("+~")
    return override


def quoted(text: str) -> str:
    """As Hydra's grammar reads it back."""
    return QuotedString(text, Quote.single).with_quotes()


def setting_of(override: Override, *, typed: bool) -> Setting:
    sign = "~" if override.is_delete() else "+" if override.is_add() or override.is_force_add() else ""
    return Setting(override.key_or_group, override.value(), typed, sign)
