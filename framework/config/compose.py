"""Turns overrides into the options of a sweep and, one by one, its points.

Hydra composes the experiment, presets and plugins. That takes it over 0.1 s, so it does so once for each
choice of plugins, and each point's values are set on a copy.
"""

import itertools
import json
import math
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from inferlab.config.interpolation import (
    KEPT_UNRESOLVED,
    as_written,
    find_unresolved,
    resolve,
    resolve_with_meanings,
)
from inferlab.config.options import SWEEP_KEYS, SweepOptions, is_sweep_key
from inferlab.config.overrides import read_case, read_command_line, read_grid, read_override, sweep_over_cases
from inferlab.config.points import add_percentiles, check_keys
from inferlab.config.registry import KINDS, SINGLE_KINDS, Registry
from inferlab.config.schema import (
    NAME_KEY,
    build,
    defaults_of,
    flatten,
    meanings_of_unset,
    set_key,
    suggestion,
)
from inferlab.config.secrets import Secrets, Unresolved
from inferlab.config.sources import Sources
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import RequestOptions
from inferlab.measure.point import Point

MAX_POINTS = 10_000


@dataclass(frozen=True)
class Composed:
    """One point's config, secrets included, and the values that set it apart from the other points."""

    config: dict[str, Any]
    swept: dict[str, Any]
    unresolved: Unresolved = field(default_factory=Unresolved)
    overridden: frozenset[str] = frozenset()  # the keys that the command line, the grid or a case sets


class Composer:
    """The points that a command line stands for. Later wins: experiment, grid, case, command line."""

    def __init__(self, registry: Registry, arguments: Sequence[str]) -> None:
        command, sources = read_command_line(arguments), Sources(registry)
        self.registry = registry
        self._notes: dict[str, bool] = {}  # and whether each has been taken
        self._compose = cache(partial(sources.compose, *command.for_hydra))
        self.hydra = self._compose().hydra
        self.experiment: str = self.hydra.runtime.choices.get("experiment") or "run"
        self.launcher: str = self.hydra.runtime.choices["hydra/launcher"]
        self.sweeper: str = self.hydra.runtime.choices["hydra/sweeper"]

        grid = read_grid(resolve(self.hydra.sweeper, ["params"], self.hydra).get("params") or {})
        self._typed_keys = {override.key_or_group for override in command.overrides}
        self._fixed_in_grid, self._typed = _fixed(grid), _fixed(command.overrides)
        self.axes: dict[str, Override] = {}  # the swept keys
        for override in [*grid, *command.overrides]:
            override.config_loader = sources.loader  # for a sweep such as engine=glob(*)
            if _is_axis(override):
                self.axes[override.key_or_group] = override
            elif not _adds_metrics(override):
                self.axes.pop(override.key_or_group, None)
        self._swept_plugins = [
            f"{sweep.key_or_group}={name}"
            for sweep in grid
            if sweep.key_or_group in SINGLE_KINDS and sweep.is_sweep_override()
            for name in sweep.sweep_string_iterator()
        ]
        self.options = self._sweep_options()
        if "case" in self.axes:
            self.axes["case"] = sweep_over_cases(self.options.cases, self.axes["case"])
        elif self.options.cases:
            self.axes = {"case": sweep_over_cases(self.options.cases, None), **self.axes}

    def grid(self) -> list[list[str]]:
        """Every combination of the swept values, as overrides for `point`."""
        axes = []
        for key, override in self.axes.items():
            if not override.is_discrete_sweep():
                raise ConfigError(f"{key}: an interval needs a sweeper such as hydra/sweeper=optuna")
            texts = override.sweep_iterator() if key == "case" else override.sweep_string_iterator()
            values = itertools.islice(texts, MAX_POINTS + 1)
            axes.append([f"{override.get_key_element()}={value}" for value in values])
        if not 0 < math.prod(map(len, axes)) <= MAX_POINTS:
            raise ConfigError(f"the sweep over {', '.join(self.axes)} must have 1 to {MAX_POINTS} points")
        return [list(combination) for combination in itertools.product(*axes)]

    def point(self, swept_values: Sequence[str]) -> Composed:
        """The point where the swept keys have these values."""
        swept = {override.key_or_group: override for override in map(read_override, swept_values)}
        from_experiment = self._fixed_in_grid + [swept[key] for key in swept if key not in self._typed_keys]
        if "case" in swept:
            name = str(swept["case"].value())
            from_experiment += read_case(name, self.options.cases[name] or {})
        typed = self._typed + [swept[key] for key in swept if key in self._typed_keys]

        choices = list(filter(_is_choice, from_experiment + typed))
        # Only metrics add up. Any other choice replaces the one before.
        last = {_for_hydra(each) if _adds_metrics(each) else each.key_or_group: each for each in choices}
        composed = self._compose(*map(_for_hydra, last.values())).keys
        config = deepcopy({key: value for key, value in composed.items() if key != "cases"})
        overrides = self._drop_displaced(config, from_experiment, choices) + typed
        config, unresolved = self._resolve_point(config, overrides)
        add_percentiles(self.options.metrics, config, self.registry)
        values = {override.key_or_group: override.value() for override in overrides}
        shown = {key: values[key] for key in swept if key in values}
        return Composed(config, shown, unresolved, frozenset(values))

    def take_notes(self) -> list[str]:
        """What composing the points so far has to tell the user, each thing once."""
        new = [note for note, taken in self._notes.items() if not taken]
        self._notes = dict.fromkeys(self._notes, True)
        return new

    def _sweep_options(self) -> SweepOptions:
        node = _apply(self._fixed_in_grid + self._typed, self._compose().keys)
        written = as_written(node)
        config = resolve(node, [key for key in SWEEP_KEYS if key != "cases"], self.hydra)
        config["cases"] = written.get("cases") or {}  # their interpolations are each point's own
        check_keys(config, defaults_of(SweepOptions))
        options = build(SweepOptions, config, "").with_one_search()

        baseline = flatten(options.baseline or {})
        known = [*self.axes, *KINDS, "case", *(key for key in flatten(written) if not is_sweep_key(key))]
        for key in baseline.keys() - set(known):
            raise ConfigError(f"baseline: unknown key {key}.{suggestion(key, known)}")
        # The baseline is compared with the swept values as they are shown.
        if isinstance(written.get("baseline"), dict):
            for key, value in flatten(written["baseline"]).items():
                if _option_of(key) in KEPT_UNRESOLVED and "${" in str(value):
                    baseline[key] = value
        if "case" in baseline:
            baseline["case"] = str(baseline["case"])
        return replace(options, baseline=Secrets().hide(baseline) or None)

    def _resolve_point(
        self, config: dict[str, Any], overrides: list[Override]
    ) -> tuple[dict[str, Any], Unresolved]:
        overrides = [override for override in overrides if _root_of(override) not in ("case", "cases")]
        own = {key: value for key, value in config.items() if key not in SWEEP_KEYS}
        if "${" not in str([own, [override.value() for override in overrides]]):
            # OmegaConf takes 10 ms for a whole config, so it gets only the groups that change.
            changed = set(map(_root_of, overrides))
            node = _apply(overrides, {key: value for key, value in config.items() if key in changed})
            return own | resolve(node, _point_keys(node), self.hydra), Unresolved()
        node = _apply(overrides, config)
        dataset = self.registry.find("dataset", config["dataset"][NAME_KEY])
        meanings = meanings_of_unset(Point) | flatten(meanings_of_unset(dataset), "dataset.")
        meanings["request.beam_width"] = RequestOptions.beam_width
        resolved = resolve_with_meanings(node, _point_keys(node), self.hydra, meanings)
        return resolved, find_unresolved(node, self.hydra)

    def _drop_displaced(
        self, config: dict[str, Any], overrides: list[Override], choices: list[Override]
    ) -> list[Override]:
        """Removes what the experiment set for a plugin that is not chosen, and returns the overrides left."""
        keys = {f"{kind}.{option}" for kind in KINDS for option in config[kind]}
        keys |= {_option_of(override.key_or_group) for override in overrides}
        dropped = set()
        for key in sorted(keys):
            kind, _, option = key.partition(".")
            if kind == "metric" and self._is_displaced_metric(option, choices):
                reason = "it is not chosen"
            elif kind in SINGLE_KINDS and self._is_displaced_option(kind, option, config, choices):
                reason = f"{kind}={config[kind][NAME_KEY]} has no such option"
            else:
                continue
            config[kind].pop(option, None)
            dropped.add(key)
            self._notes.setdefault(f"dropped the experiment's {key}: {reason}", False)
        return [override for override in overrides if _option_of(override.key_or_group) not in dropped]

    def _is_displaced_metric(self, name: str, choices: list[Override]) -> bool:
        metrics = [choice for choice in choices if choice.key_or_group == "metric"]
        is_chosen = all(map(_adds_metrics, metrics)) or any(name in _names(choice) for choice in metrics)
        return not is_chosen and name in self._compose().keys["metric"]

    def _is_displaced_option(
        self, kind: str, option: str, config: dict[str, Any], choices: list[Override]
    ) -> bool:
        """Whether the chosen plugin lacks it, and another that the experiment or command names has it."""
        if option in ("", NAME_KEY) or option in self.registry.options(kind, config[kind][NAME_KEY]):
            return False
        others = [(), *((choice,) for choice in [*self._swept_plugins, *map(_for_hydra, choices)])]
        names = (self._compose(*other).keys[kind][NAME_KEY] for other in others)
        return any(option in self.registry.options(kind, name) for name in names)


def _apply(overrides: list[Override], config: dict[str, Any]) -> DictConfig:
    """Unlike in a Hydra job, a new key needs no `+`. A wrong one is refused later, with a suggestion."""
    node = OmegaConf.create(config)
    for override in itertools.filterfalse(_is_choice, overrides):
        key = override.key_or_group
        try:
            if override.is_delete():
                group, _, name = key.rpartition(".")
                del OmegaConf.select(node, group)[name]
            else:
                set_key(node, key, override.value(), merge=key != "baseline")
        except (OmegaConfBaseException, TypeError, ValueError):
            raise ConfigError(f"cannot change {key}: there is no such key") from None
    return node


def _point_keys(node: DictConfig) -> list[Any]:
    return [key for key in node if key not in SWEEP_KEYS]


def _fixed(overrides: list[Override]) -> list[Override]:
    return list(itertools.filterfalse(_is_axis, overrides))


def _is_axis(override: Override) -> bool:
    return override.is_sweep_override() or override.key_or_group == "case"


def _is_choice(override: Override) -> bool:
    """Whether it picks a plugin or preset, rather than setting an option."""
    return override.key_or_group in KINDS and not isinstance(override.value(), dict)


def _adds_metrics(override: Override) -> bool:
    return override.get_key_element() in ("+metric", "++metric") and _is_choice(override)


def _names(choice: Override) -> list[str]:
    value = choice.value()
    return list(map(str, value if isinstance(value, list) else [value]))


def _for_hydra(choice: Override) -> str:
    kind = choice.key_or_group
    if choice.is_delete() or choice.value() is None:
        raise ConfigError(f"a run needs its {kind}: choose one with {kind}=NAME")
    value = _names(choice) if kind == "metric" else str(choice.value())
    return f"{'+' if _adds_metrics(choice) else ''}{kind}={json.dumps(value)}"


def _root_of(override: Override) -> str:
    return re.split(r"[.\[]", override.key_or_group)[0]


def _option_of(key: str) -> str:
    """The key down to the plugin's option: engine.env for engine.env.HOME."""
    return ".".join(key.split(".")[:2])
