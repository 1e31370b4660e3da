"""Digests that find a point's stored measurements again, by its config and its prompts."""

import hashlib
import json
import re
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from inferlab.config.credentials import is_credential
from inferlab.config.schema import flatten, meanings_of_unset
from inferlab.config.secrets import without_credentials
from inferlab.contracts.declarations import InputFile, declared
from inferlab.measure.answer_room import is_scored
from inferlab.measure.point import Point

# Keys that some release lacked, by the plugins that have gained them, with their defaults. At those they
# stay out of a digest, so that its sweeps still resume.
LATER_KEYS: dict[tuple[str, ...], dict[str, Any]] = {
    (): {
        "load.retries": 0,
        "load.max_error_share": 0,
        "load.think_time_s": None,
        "request.beams_returned": None,
        "request.choices_path": None,
        "request.catalog": None,
    },
    ("prompts",): {
        "dataset.template": None,
        "dataset.overflow": "error",
        "dataset.sessions": False,
        "dataset.history": "live",
        "dataset.system": None,
        "dataset.reference_column": None,
        "dataset.shuffle": False,
        "dataset.label_session_id": "session_id",
    },
    ("weka",): {"dataset.max_delay_s": None},  # no pause was capped, so at its default it is another load
    ("random",): {"dataset.turns": 1, "dataset.images": 0, "dataset.image_size": 512},
    ("timed_trace",): {"dataset.label_session_id": "session_id", "dataset.history": "auto"},
    ("completions", "chat"): {"client.max_tokens_field": "max_tokens"},
    ("builtin", "transformers"): {
        "engine.catalogs": {},
        "engine.quantization": "none",
        "engine.cache_dtype": "auto",
        "engine.allowed_origins": [],
        "engine.allowed_hosts": [],
    },
    ("remote", "command"): {"engine.max_model_len": None, "engine.cache": "auto"},
    ("cost",): {"metric.cost.usd_per_million_cache_write": None},
}
API_KEY = re.compile(r"api[-_]?key$", re.IGNORECASE)
# The only credentials that releases 0.1.0 and 0.2.0 kept out of a digest.
RELEASED_CREDENTIAL = re.compile(r"(key|token|secret|passw(or)?d|credentials?|authorization)$", re.IGNORECASE)


def point_digest(
    point: Point, config: dict[str, Any], swept: dict[str, Any], *, as_released: bool = False
) -> str:
    settings = _lasting(_settings(point, config), as_released)
    # Whether another window or number of prompts gives another load is decided when a sweep resumes.
    if "load.window" not in swept:
        settings.pop("load.window", None)
    if point.sizes_itself:
        settings["dataset.num_prompts"] = meanings_of_unset(type(point.dataset))["num_prompts"]
    # Earlier releases left such a flag out, which need not have turned it off.
    for key in [key for key, value in settings.items() if key.startswith("engine.flags.") and value is False]:
        settings[f"{key}.is_off"] = True
    # An option that is set to what it means when unset still overrules each row's own.
    for name, meaning in meanings_of_unset(type(point.dataset)).items():
        if getattr(point.dataset, name) == meaning and name != "num_prompts":
            settings[f"dataset.{name}.is_set"] = True
    # Earlier releases cut such answers at the usual length.
    if is_scored(point) and getattr(point.dataset, "output_len", 0) is None:
        settings["dataset.output_len.is_open"] = True
    for key, value in settings.items():
        if _is_a_catalog(key) and (path := Path(value or "").expanduser()).is_file():
            settings[key] = file_digest(path)
    identity = json.dumps([settings, dataset_digest(point, config), swept.get("case")], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:10]


def dataset_digest(point: Point, config: dict[str, Any]) -> str:
    """A hash of the seed and the dataset's options, with a file's contents in place of its path."""
    dataset: Any = point.dataset
    digest = hashlib.sha256(f"{type(dataset).__name__} {point.seed}".encode())
    left_out, meanings = (
        flatten(config).keys() - _settings(point, config).keys(),
        meanings_of_unset(type(dataset)),
    )
    values = getattr(dataset, "__dict__", None) or {f.name: getattr(dataset, f.name) for f in fields(dataset)}
    for name, value in values.items():
        is_declared = name in declared(dataset.__class__, InputFile)
        if isinstance(value, str | Path) and (is_declared or name.endswith("path")):
            if (path := Path(value).expanduser()).is_file():
                value = file_digest(path)
            elif is_declared and path.is_dir():
                value = [file_digest(file) for file in sorted(path.rglob("*")) if file.is_file()]
        if f"dataset.{name}" not in left_out:
            digest.update(f"{name}={meanings.get(name) if value is None else value!r}".encode())
    return digest.hexdigest()


def _settings(point: Point, config: dict[str, Any]) -> dict[str, Any]:
    secret = tuple(f"{key}." for key in point.secret_keys)
    settings = {key: value for key, value in flatten(config).items() if not f"{key}.".startswith(secret)}
    for plugins, defaults in LATER_KEYS.items():
        for key, default in defaults.items():
            kind = key.partition(".")[0]  # a metric's keys hold its name
            has_gained_it = not plugins or kind == "metric" or settings[f"{kind}.plugin"] in plugins
            if has_gained_it and key in settings and settings[key] == default:
                del settings[key]
    return settings


def _is_a_catalog(key: str) -> bool:
    return key == "request.choices_path" or key.startswith("engine.catalogs.")


def _lasting(settings: dict[str, Any], as_released: bool) -> dict[str, Any]:
    """A new password is no reason to measure again. A field of the request may be one, whatever its name."""
    lasting = {}
    for key, value in settings.items():
        is_sent = key.startswith("request.") and not API_KEY.search(key)
        if is_sent or (as_released and not RELEASED_CREDENTIAL.search(key)):
            lasting[key] = value
        elif not is_credential(key.rpartition(".")[2], value):
            lasting[key] = without_credentials(value, key)
    return lasting


def file_digest(path: Path) -> str:
    state = path.stat()
    return _cached_digest(path.resolve(), state.st_size, state.st_mtime_ns, state.st_ctime_ns)


@lru_cache(maxsize=4096)  # a trace may have gigabytes, and a sweep a thousand points
def _cached_digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
