"""Reads conf/planning.yaml, which explains each field."""

from dataclasses import dataclass
from importlib.resources import files

import yaml


@dataclass(frozen=True)
class Names:
    engine: str
    price_keys: list[str]
    example_limit: str
    example_trace: str


NAMES = Names(**yaml.safe_load((files("inferlab.conf") / "planning.yaml").read_bytes()))
