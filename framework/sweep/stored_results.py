"""Reads conf/stored_results.yaml, which explains each field."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml


@dataclass(frozen=True)
class StoredResults:
    packages: list[str]
    later_keys: dict[str, dict[str, Any]]
    servers_with_another_context: list[str]
    metrics_with_other_rules: list[str]
    clients_with_other_chats: list[str]


STORED = StoredResults(**yaml.safe_load((files("inferlab.conf") / "stored_results.yaml").read_bytes()))
