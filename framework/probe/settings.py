"""Reads conf/probe.yaml, which explains each field."""

from dataclasses import dataclass
from importlib.resources import files

import yaml


@dataclass(frozen=True)
class Settings:
    engine: str
    dataset: str
    chat_client: str
    ways_to_ask: list[list[str]]
    hosted_models: str
    kv_cache_use: str
    first_token: str
    each_token: str
    whole_answer: str
    shares_no_prefix: dict[str, int | None]
    next_commands: str
    measuring_command: str


SETTINGS = Settings(**yaml.safe_load(files("inferlab.conf").joinpath("probe.yaml").read_bytes()))
