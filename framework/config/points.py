"""Builds a point from its resolved config."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt

from inferlab.config.options import SWEEP_KEYS
from inferlab.config.registry import KINDS, SINGLE_KINDS, Registry
from inferlab.config.schema import NAME_KEY, as_shown, build, defaults_of, flatten, plain, suggestion
from inferlab.config.sources import POINT_KEYS, point_defaults
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.measure.metering import automatic_metrics, specs_of
from inferlab.measure.point import Point, Question
from inferlab.measure.sizing import first_size


def build_point(config: Mapping[str, Any], registry: Registry, question: Question | None = None) -> Point:
    """The point, or a ConfigError on its first wrong key."""
    for group in (*KINDS, "request", "load"):
        if not isinstance(config.get(group), Mapping):
            raise ConfigError(f"{group} is a group of keys: set {group}.KEY=VALUE")
    plugins = {kind: registry.find(kind, config[kind].get(NAME_KEY)) for kind in SINGLE_KINDS}
    metrics = {name: registry.find("metric", name) for name in config["metric"]}
    known = point_defaults() | {kind: defaults_of(cls) | {NAME_KEY: None} for kind, cls in plugins.items()}
    known["metric"] = {name: defaults_of(cls) for name, cls in metrics.items()}
    check_keys(config, known | dict.fromkeys([*SWEEP_KEYS, "case"]), registry)

    def options(kind: str) -> Any:
        return build(plugins[kind], {k: v for k, v in config[kind].items() if k != NAME_KEY}, f"{kind}.")

    root = build(_Root, {key: config[key] for key in ("model", "tokenizer", "seed") if key in config}, "")
    request = {key: value for key, value in config["request"].items() if (key, value) != ("beam_width", None)}
    return Point(
        dataset=options("dataset"),
        client=options("client"),
        engine=options("engine"),
        metrics={
            name: build(cls, config["metric"][name] or {}, f"metric.{name}.") for name, cls in metrics.items()
        },
        request=build(RequestOptions, request, "request."),
        width_is_set="beam_width" in request,
        load=build(LoadOptions, config["load"], "load."),
        automatic_metrics=automatic_metrics(registry.of_kind("metric")),
        question=question or Question(),
        **vars(root),
    )


def config_of(point: Point, config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as the point understood it: defaults filled in, and every value of its own type."""
    understood = {key: plain(getattr(point, key)) for key in POINT_KEYS}
    understood["model"] = point.model_name
    for kind in SINGLE_KINDS:
        understood[kind] = {NAME_KEY: config[kind][NAME_KEY]} | as_shown(getattr(point, kind))
    if point.sizes_itself:
        understood["dataset"]["num_prompts"] = point.prompts_for(first_size(point))
    return understood | {"metric": plain(dict(point.metrics))}


def add_percentiles(wanted: Sequence[str], config: dict[str, Any], registry: Registry) -> None:
    """Makes the chosen plugins give each wanted percentile. Their specs say which option lists them."""
    percents = {name: float(match[1]) for name in wanted if (match := re.match(r"p(\d+(\.\d+)?)_", name))}
    chosen = config.get("metric")
    for plugin, cls in registry.of_kind("metric").items():
        if percents and isinstance(chosen, dict) and isinstance(options := chosen.get(plugin), dict):
            specs = specs_of(cls, {}).values()
            for name, percent in percents.items():
                listed = options.get(next((spec.number_in for spec in specs if spec.is_like(name)), None))
                if isinstance(listed, list) and percent not in listed:
                    listed.append(percent)


def check_keys(config: Mapping[str, Any], known: Mapping[str, Any], registry: Registry | None = None) -> None:
    """Refuse a key that `known` lacks. A node with no defaults, such as a client's headers, takes any key."""

    def check(node: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str) -> None:
        for name, value in node.items():
            if name not in defaults:
                key = next(iter(flatten({name: value}, prefix)))
                owner = f" of {prefix[:-1]}={node[NAME_KEY]}" if NAME_KEY in node else ""
                keys = f" The keys{owner}: {', '.join(k for k in defaults if k != NAME_KEY)}."
                owners = _owners(key, registry)
                advice = owners + suggestion(key, flatten(defaults, prefix) if owners else flatten(known))
                raise ConfigError(f"unknown key {key}.{advice or keys}")
            if isinstance(value, Mapping) and isinstance(defaults[name], Mapping) and defaults[name]:
                check(value, defaults[name], f"{prefix}{name}.")

    check(config, known, "")


def _owners(key: str, registry: Registry | None) -> str:
    """An option of another plugin than the chosen one is no misspelling: the choice is missing."""
    kind, option, *_ = f"{key}.".split(".")
    if registry is None or kind not in SINGLE_KINDS:
        return ""
    owners = [f"{kind}={name}" for name in registry.of_kind(kind) if option in registry.options(kind, name)]
    return f" Add {' or '.join(owners)}, which has it." if owners else ""


@dataclass(frozen=True)
class _Root:
    model: str | None = None
    tokenizer: str | None = None
    seed: NonNegativeInt = 0
