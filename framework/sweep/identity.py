"""Digests that find a point's stored measurements again, by its config and its prompts.

They name the folders of stored results, so what goes into them must not change from release to release.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from inferlab.config.credentials import is_credential
from inferlab.config.registry import SINGLE_KINDS
from inferlab.config.schema import NAME_KEY, flatten, meanings_of_unset
from inferlab.config.secrets import without_credentials
from inferlab.measure.answer_room import is_scored
from inferlab.measure.point import Point
from inferlab.sweep.file_digests import digests_at, named_files
from inferlab.sweep.stored_results import STORED

API_KEY = re.compile(r"api[-_]?key$", re.IGNORECASE)
# The only credentials that releases 0.1.0 and 0.2.0 kept out of a digest.
RELEASED_CREDENTIAL = re.compile(r"(key|token|secret|passw(or)?d|credentials?|authorization)$", re.IGNORECASE)
CATALOG_KEY = re.compile(r"request\.choices_path$|engine\.catalogs\.")


def point_digest(
    point: Point, config: dict[str, Any], swept: dict[str, Any], *, as_released: bool = False
) -> str:
    """A hash of the point's settings. `as_released` counts the credentials that earlier releases counted."""
    settings = _without_credentials(_settings(point, config), as_released)
    options, meanings = _options(point.dataset), meanings_of_unset(type(point.dataset))
    # Whether another window or number of prompts gives another load is decided when a sweep resumes.
    if "load.window" not in swept:
        settings.pop("load.window", None)
    # So is whether an unset width is 1. In a sweep over both, each needs a folder of its own.
    if "request.beam_width" in swept and not point.width_is_set:
        settings["request.beam_width"] = None
    if point.sizes_itself:
        settings["dataset.num_prompts"] = meanings.get("num_prompts")
    # An option that is set to what it means when unset still overrules each row's own.
    for name, meaning in meanings.items():
        if options[name] == meaning and name != "num_prompts":
            settings[f"dataset.{name}.is_set"] = True
    # Earlier releases cut scored answers at the usual length.
    if is_scored(point) and options.get("output_len", 0) is None:
        settings["dataset.output_len.is_open"] = True
    for key, value in list(settings.items()):
        # Earlier releases left out a flag that is false, which need not have turned it off.
        if key.startswith("engine.flags.") and value is False:
            settings[f"{key}.is_off"] = True
        if CATALOG_KEY.match(key) and (digests := digests_at(value or "")):
            settings[key] = digests["."]
    return short_digest([settings, dataset_digest(point, config), swept.get("case")])


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def dataset_digest(point: Point, config: dict[str, Any]) -> str:
    """A hash of the seed and the dataset's options, with a file's contents in place of its path."""
    dataset = point.dataset
    digest = hashlib.sha256(f"{type(dataset).__name__} {point.seed}".encode())
    left_out = flatten(config).keys() - _settings(point, config).keys()
    meanings, options = meanings_of_unset(type(dataset)), _options(dataset)
    paths = [name for name, value in options.items() if isinstance(value, str | Path)]
    for name, digests in named_files(dataset, paths).items():
        if digests is not None:
            options[name] = digests.get(".", list(digests.values()))
    for name, value in options.items():
        if f"dataset.{name}" not in left_out:
            digest.update(f"{name}={meanings.get(name) if value is None else value!r}".encode())
    return digest.hexdigest()


def _options(dataset: Any) -> dict[str, Any]:
    """A dataclass with slots has no `__dict__`."""
    own = getattr(dataset, "__dict__", None)
    return dict(own or {option.name: getattr(dataset, option.name) for option in fields(dataset)})


def _settings(point: Point, config: dict[str, Any]) -> dict[str, Any]:
    """The config by dotted keys, without secrets, incidental options, and later keys at their defaults."""
    plugins = ["any", *(f"{kind}={config[kind][NAME_KEY]}" for kind in SINGLE_KINDS)]
    plugins += [f"metric={name}" for name in point.metrics]
    later = [default for plugin in plugins for default in STORED.later_keys.get(plugin, {}).items()]
    metrics: Mapping[str, Any] = point.metrics
    options = (
        (name, option) for name, each in metrics.items() if is_dataclass(each) for option in fields(each)
    )
    incidental = [f"metric.{name}.{each.name}" for name, each in options if each.metadata.get("incidental")]
    left_out = tuple(f"{key}." for key in (*point.secret_keys, *incidental))
    return {
        key: value
        for key, value in flatten(config).items()
        if (key, value) not in later and not f"{key}.".startswith(left_out)
    }


def _without_credentials(settings: dict[str, Any], as_released: bool) -> dict[str, Any]:
    """A new password is no reason to measure again. A new field of the request is, whatever its name."""
    kept = {}
    for key, value in settings.items():
        is_sent = key.startswith("request.") and not API_KEY.search(key)
        if is_sent or (as_released and not RELEASED_CREDENTIAL.search(key)):
            kept[key] = value
        elif not is_credential(key.rpartition(".")[2], value):
            kept[key] = without_credentials(value, key)
    return kept
