"""Turns a command line into the options of a sweep and, one by one, its points.

Hydra composes the plugins, presets and experiment, once for each set of choices. Values are laid over
that here, so that a point costs milliseconds and a wrong key gets a suggestion.
"""

import itertools
import json
import math
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from inferlab.config import cases
from inferlab.config.catalog import KINDS, SINGLE_KINDS, Catalog
from inferlab.config.hydra_internals import resolving_from
from inferlab.config.options import SWEEP_KEYS, SweepOptions
from inferlab.config.overrides import Setting, parse, quoted, setting_of
from inferlab.config.points import check_keys
from inferlab.config.schema import (
    NAME_KEY,
    build,
    defaults_of,
    flatten,
    meanings_of_unset,
    set_key,
    suggestion,
)
from inferlab.config.secrets import Secrets, is_secret
from inferlab.config.sources import config_loader
from inferlab.config.unresolved import Unresolved, find_unresolved, is_kept_unresolved
from inferlab.contracts.errors import ConfigError
from inferlab.measure.point import Point

MAX_POINTS = 10_000
PERCENTILE = re.compile(r"p(\d+(?:\.\d+)?)_(?:ttft|ttfo|tpot|itl|e2el|wait)_ms")


@dataclass(frozen=True)
class Composed:
    """One point's config, secrets included, and the values that set it apart from the other points."""

    config: dict[str, Any]
    swept: dict[str, Any]
    unresolved: Unresolved = field(default_factory=Unresolved)  # it holds no secret
    overridden: frozenset[str] = frozenset()  # the keys that the command line, the grid or a case sets


class Composer:
    """The points that a command line stands for. Later wins: experiment, grid, case, command line."""

    def __init__(self, catalog: Catalog, arguments: Sequence[str]) -> None:
        self.catalog = catalog
        self.loader = config_loader(catalog)
        self._notes: dict[str, bool] = {}  # and whether each has been taken
        self.axes: dict[str, Override] = {}  # the swept keys
        self._fixed: dict[str, Setting] = {}
        self._typed_keys: set[str] = set()
        self._chosen_cases: str | None = None  # as it was written
        self._compositions: dict[tuple[str, ...], tuple[dict[str, Any], DictConfig]] = {}

        self._for_hydra = [
            _hydra_argument(parse(argument, self.loader)) for argument in arguments if _is_for_hydra(argument)
        ]
        self.hydra = self._compose(())[1]
        self.experiment: str = self.hydra.runtime.choices.get("experiment") or "run"
        for key, values in (self.hydra.sweeper.get("params") or {}).items():
            text = ",".join(map(_as_typed, values)) if OmegaConf.is_list(values) else values
            self._add(f"{key}={text}", typed=False)
        # An experiment may set options for each of the plugins that it sweeps.
        self._swept_plugins = [
            f"{kind}={name}"
            for kind in SINGLE_KINDS
            if kind in self.axes
            for name in self.axes[kind].sweep_string_iterator()
        ]
        for argument in arguments:
            if not _is_for_hydra(argument):
                self._add(argument, typed=True)
        self.options = self._sweep_options()
        if self._chosen_cases is not None:
            names = cases.chosen(self._chosen_cases, self.options.cases, self.loader)
            self.axes["case"] = cases.axis(names, self.loader)
        elif self.options.cases:
            self.axes = {"case": cases.axis(self.options.cases, self.loader), **self.axes}

    def grid(self) -> list[list[str]]:
        """Every combination of the swept values, as overrides for `point`."""
        axes = []
        for key, override in self.axes.items():
            if not override.is_discrete_sweep():
                raise ConfigError(f"{key}: an interval needs a sweeper such as hydra/sweeper=optuna")
            texts = cases.names_of(override) if key == "case" else override.sweep_string_iterator()
            values = itertools.islice(texts, MAX_POINTS + 1)
            axes.append([f"{override.get_key_element()}={value}" for value in values])
        if not 0 < math.prod(map(len, axes)) <= MAX_POINTS:
            raise ConfigError(f"the sweep over {', '.join(self.axes)} must have 1 to {MAX_POINTS} points")
        return [list(combination) for combination in itertools.product(*axes)]

    def point(self, overrides: Sequence[str]) -> Composed:
        """The point where the swept keys have these values."""
        swept = list(map(self._swept_setting, overrides))
        settings = [s for s in [*self._fixed.values(), *swept] if s.key != "case"]
        settings += [
            setting for case in swept if case.key == "case" for setting in self._case(str(case.value))
        ]
        settings.sort(key=lambda setting: setting.typed)
        config, settings = self._choose_plugins(settings)
        config, unresolved = self._resolve_point(settings, config)
        self._add_percentiles(config)
        last = {setting.key: setting for setting in [*(s for s in swept if s.key == "case"), *settings]}
        values = {setting.key: last[setting.key].value for setting in swept if setting.key in last}
        return Composed(config, values, unresolved, frozenset(last))

    def take_notes(self) -> list[str]:
        """What composing the points so far has to tell the user, each thing once."""
        new = [note for note, taken in self._notes.items() if not taken]
        self._notes = dict.fromkeys(self._notes, True)
        return new

    def _swept_setting(self, text: str) -> Setting:
        if choice := cases.CHOICE.fullmatch(text):
            return Setting("case", cases.chosen(choice["names"], self.options.cases, self.loader)[0])
        override = parse(text, self.loader)
        return setting_of(override, typed=override.key_or_group in self._typed_keys)

    def _add(self, text: str, *, typed: bool) -> None:
        if choice := cases.CHOICE.fullmatch(text):
            self._chosen_cases = choice["names"]
            self.axes["case"] = cases.axis([""], self.loader)  # holds its place until the cases are known
        elif setting := cases.definition(text, self.loader):
            self._fixed[text] = setting
        else:
            self._add_override(parse(text, self.loader), typed=typed)

    def _add_override(self, override: Override, *, typed: bool) -> None:
        key = override.key_or_group
        if typed:
            self._typed_keys.add(key)
        if not override.is_sweep_override():
            setting = setting_of(override, typed=typed)
            if setting.adds_metrics:
                key = setting.choice  # so that the next one does not replace it
            self.axes.pop(key, None)
            self._fixed[key] = setting
        elif _is_sweep_key(key):
            raise ConfigError(
                f"{key} holds for the whole sweep and cannot be swept. A list is written [a,b]."
            )
        elif any(is_secret(key, value) for value in _some_values(override)):
            raise ConfigError(f"{key} is never shown, so it cannot be swept. Use cases, or quote its commas.")
        else:
            self._fixed.pop(key, None)
            self.axes[key] = override

    def _sweep_options(self) -> SweepOptions:
        node = _apply(list(self._fixed.values()), self._config(()))
        config = self._resolve(node, [key for key in SWEEP_KEYS if key != "cases"])
        config["cases"] = _plain(node).get("cases") or {}  # their interpolations are each point's own
        check_keys(config, defaults_of(SweepOptions))
        options = build(SweepOptions, config, "")
        baseline = flatten(options.baseline or {})
        known = [
            *self.axes,
            *KINDS,
            "case",
            *(key for key in flatten(_plain(node)) if not _is_sweep_key(key)),
        ]
        for key in baseline.keys() - set(known):
            raise ConfigError(f"baseline: unknown key {key}.{suggestion(key, known)}")
        # It is compared with the swept values as they are shown.
        written = _plain(node).get("baseline")
        written = flatten(written) if isinstance(written, dict) else {}
        baseline |= {key: value for key, value in written.items() if is_kept_unresolved(key, value)}
        baseline |= {"case": str(baseline["case"])} if "case" in baseline else {}
        return replace(options, baseline=Secrets().hide(baseline) or None)

    def _resolve_point(
        self, settings: list[Setting], config: dict[str, Any]
    ) -> tuple[dict[str, Any], Unresolved]:
        """The point's keys. OmegaConf takes milliseconds for a whole config, so it gets what it must."""
        own = {key: value for key, value in config.items() if key not in SWEEP_KEYS}
        if "${" not in str([own, settings]):
            touched = {re.split(r"[.\[]", setting.key)[0] for setting in settings}
            node = _apply(settings, {key: value for key, value in config.items() if key in touched})
            return own | self._resolve(
                node, [str(key) for key in node if key not in SWEEP_KEYS]
            ), Unresolved()
        node = _apply(settings, config)
        # An interpolation gets what an unset key means, and the key itself stays unset.
        dataset = self.catalog.find("dataset", config["dataset"][NAME_KEY])
        meanings = {("", key): value for key, value in meanings_of_unset(Point).items()}
        meanings |= {("dataset", key): value for key, value in meanings_of_unset(dataset).items()}
        raw = _plain(node)
        unset = [(group, key) for group, key in meanings if (raw[group] if group else raw).get(key) is None]
        for group, key in unset:
            (node[group] if group else node)[key] = meanings[group, key]
        resolved = self._resolve(node, [str(key) for key in node if key not in SWEEP_KEYS])
        for group, key in unset:
            (resolved[group] if group else resolved)[key] = None
        with resolving_from(self.hydra):
            found = find_unresolved(node)
        hide = Secrets().hide
        return resolved, replace(found, options={key: hide(each, key) for key, each in found.options.items()})

    def _resolve(self, node: DictConfig, keys: list[str]) -> dict[str, Any]:
        """The values of `keys`, with their interpolations filled in."""
        try:
            with resolving_from(self.hydra):
                values = {key: node[key] for key in keys if key in node}
                return {
                    key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
                    for key, value in values.items()
                }
        except OmegaConfBaseException as error:
            raise ConfigError(
                f"{error.full_key}: {str(error).splitlines()[0].split('interpolation: ')[-1]}"
            ) from None

    def _add_percentiles(self, config: dict[str, Any]) -> None:
        """Those that the sweep's limits, columns, pick and objective name."""
        options, metrics = self.options, config.get("metric")
        latency = metrics.get("latency") if isinstance(metrics, dict) else None
        if isinstance(latency, dict) and isinstance(given := latency.get("percentiles"), list):
            names = [*options.capacity.set_limits, *options.columns, *options.pick.metrics, options.objective]
            named = [float(match[1]) for name in names if (match := PERCENTILE.fullmatch(name))]
            latency["percentiles"] = list(dict.fromkeys([*given, *named])) if named else given

    def _case(self, name: str) -> list[Setting]:
        settings = [
            Setting(key.lstrip("+"), value, sign="+" * key.startswith("+"))
            for key, value in flatten(self.options.cases[name] or {}).items()
        ]
        for setting in settings:
            if _is_sweep_key(setting.key):
                raise ConfigError(f"cases.{name}: {setting.key} holds for the whole sweep, not for one case")
        return settings

    def _choose_plugins(self, settings: list[Setting]) -> tuple[dict[str, Any], list[Setting]]:
        """Compose the chosen plugins, and drop what the experiment set for those that they displace."""
        choices = [setting for setting in settings if setting.is_choice]
        last = {setting.key: setting.choice for setting in choices if not setting.adds_metrics}
        added = [setting.choice for setting in choices if setting.adds_metrics]
        config = deepcopy(self._config((*last.values(), *added)))
        stale = self._stale_keys(config, choices)
        kept = [setting for setting in settings if setting.typed or setting.option not in stale]
        for key, reason in stale.items():
            kind, _, option = key.partition(".")
            if option in config[kind] or any(s.option == key and not s.typed for s in settings):
                config[kind].pop(option, None)
                self._notes.setdefault(f"dropped the experiment's {key}: {reason}", False)
        return config, kept

    def _stale_keys(self, config: dict[str, Any], choices: list[Setting]) -> dict[str, str]:
        """The keys that only a displaced plugin has, each with the reason to give."""
        experiment = self._config(())
        stale: dict[str, str] = {}
        others = [*self._swept_plugins, *(setting.choice for setting in choices)]
        for earlier in [experiment, *(self._config((choice,)) for choice in others)]:
            for kind in SINGLE_KINDS:
                name = config[kind][NAME_KEY]
                lost = self.catalog.options(kind, earlier[kind][NAME_KEY]) - self.catalog.options(kind, name)
                stale |= {f"{kind}.{option}": f"{kind}={name} has no such option" for option in sorted(lost)}
        metrics = [setting for setting in choices if setting.key == "metric"]
        if not all(setting.adds_metrics for setting in metrics):
            chosen = {name for setting in metrics for name in setting.names}
            stale |= {
                f"metric.{name}": "it is not chosen" for name in experiment["metric"] if name not in chosen
            }
        return stale

    def _config(self, choices: tuple[str, ...]) -> dict[str, Any]:
        return self._compose(choices)[0]

    def _compose(self, choices: tuple[str, ...]) -> tuple[dict[str, Any], DictConfig]:
        """Our keys, and Hydra's own."""
        if choices not in self._compositions:
            try:
                config = self.loader.load_configuration("config", [*self._for_hydra, *choices], RunMode.RUN)
            except MissingConfigException as error:
                group, _, name = (error.missing_cfg_file or "").rpartition("/")
                if (kind := group.removeprefix("experiment/")) != group:
                    raise ConfigError(_how_to_choose(kind)) from None
                options = self.loader.get_group_options(group)
                raise ConfigError(self.catalog.unknown(group, name, options)) from None
            except (HydraException, YAMLError) as error:
                raise ConfigError(str(error) or str(error.__cause__)) from None
            for kind in KINDS:
                node = config.get(kind)
                if not OmegaConf.is_dict(node) or (kind in SINGLE_KINDS and NAME_KEY not in node):
                    raise ConfigError(_how_to_choose(kind))
            self._compositions[choices] = _plain(config), config.hydra
        return self._compositions[choices]


def _apply(settings: list[Setting], config: dict[str, Any]) -> DictConfig:
    node = OmegaConf.create(config)
    for setting in settings:
        group, _, name = setting.key.rpartition(".")
        try:
            if setting.is_choice or setting.key == "case":
                continue
            if setting.sign == "~":
                del OmegaConf.select(node, group)[name]
            else:
                set_key(node, setting.key, setting.value, merge=setting.key != "baseline")
        except (OmegaConfBaseException, TypeError, ValueError):
            raise ConfigError(f"cannot change {setting.key}: there is no such key") from None
    return node


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(
        OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    )


def _how_to_choose(kind: str) -> str:
    return (
        f"no {kind} is chosen. Under `defaults:`, an experiment needs `- override /{kind}: NAME`, "
        "and a preset `- NAME`"
    )


def _is_sweep_key(key: str) -> bool:
    return key.partition(".")[0] in SWEEP_KEYS


def _some_values(sweep: Override) -> list[Any]:
    """A range or an interval holds numbers, and one stands for all."""
    return list(sweep.sweep_string_iterator()) if sweep.is_choice_sweep() else [2]


def _as_typed(value: Any) -> str:
    return quoted(value) if isinstance(value, str) else json.dumps(value)


def _is_for_hydra(argument: str) -> bool:
    return bool(re.match(r"[+~]*(experiment(=|$)|hydra[./])", argument))


def _hydra_argument(override: Override) -> str:
    if override.is_sweep_override():
        raise ConfigError(f"{override.key_or_group} cannot be swept")
    if override.key_or_group == "experiment":
        return f"+experiment={override.get_value_element_as_str()}"
    return str(override.input_line)
