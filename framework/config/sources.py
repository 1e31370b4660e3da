"""Tells Hydra where configs come from: plugins' dataclasses, conf/ folders and experiments/ folders."""

from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from inferlab.config.hydra_internals import FileConfigSource, new_loader
from inferlab.config.interpolation import as_written
from inferlab.config.options import SweepOptions
from inferlab.config.registry import KINDS, SINGLE_KINDS, Registry
from inferlab.config.schema import NAME_KEY, defaults_of, set_key
from inferlab.contracts.errors import ConfigError
from inferlab.measure.point import Point

POINT_KEYS = ("model", "tokenizer", "seed", "request", "load")  # those that belong to no plugin
# The keys that hold other keys, by their last part.
SECTIONS = {*KINDS, "defaults", "request", "load", "extra_body", "headers", "flags", "env", "cases"}
SECTIONS |= {"columns", "capacity", "plan", "limits", "tracking", "tags", "hydra", "sweeper", "params"}
FREE_FORM = ("extra_body", "flags", "env", "cases", "params", "baseline")
_TEXT_TAG, _MERGE_TAG = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Composition:
    """What Hydra makes of an experiment and a choice of plugins."""

    keys: dict[str, Any]  # ours, with their interpolations left in
    hydra: DictConfig


class Sources:
    """The configs of the installed plugins and of the working directory."""

    def __init__(self, registry: Registry) -> None:
        version.setbase("1.3")
        _store_defaults(registry)
        Plugins.instance().register(ExperimentSource)
        homes = [Path.cwd(), *registry.folders]
        experiments = [home / "experiments" for home in homes]
        experiments.insert(1, Path(str(files("inferlab.experiments"))))
        places = [f"file://{home / 'conf'}" for home in homes if (home / "conf").is_dir()]
        places += [f"experiments://{folder}" for folder in experiments if folder.is_dir()]

        def experiment_file(name: str) -> str:
            paths = [folder / name for folder in experiments]
            return str(next(filter(Path.exists, paths), paths[0]))

        OmegaConf.register_new_resolver("experiment_file", experiment_file, replace=True)
        self.loader = new_loader(places)
        self._registry = registry

    def compose(self, *overrides: str) -> Composition:
        try:
            config = self.loader.load_configuration("config", list(overrides), RunMode.RUN)
        except MissingConfigException as error:
            raise self._missing(error.missing_cfg_file or "") from None
        except (HydraException, yaml.YAMLError) as error:
            raise ConfigError(str(error) or str(error.__cause__)) from None
        keys = {key: value for key, value in as_written(config).items() if key != "hydra"}
        for kind in KINDS:
            if not isinstance(keys.get(kind), dict) or (kind in SINGLE_KINDS and NAME_KEY not in keys[kind]):
                raise _not_chosen(kind)
        return Composition(keys, config.hydra)

    def _missing(self, config_path: str) -> ConfigError:
        group, _, name = config_path.rpartition("/")
        if group.startswith("experiment/"):
            return _not_chosen(group.removeprefix("experiment/"))
        if group == "experiment" and Path("experiments", f"{name}.yml").exists():
            return ConfigError(f"experiments/{name}.yml must be named {name}.yaml")
        return self._registry.unknown(group, name, self.loader.get_group_options(group))


class ExperimentSource(FileConfigSource):
    """Shows a folder as the config group `experiment`, whose files set keys from the root."""

    PREFIX = "experiment/"

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removeprefix(self.PREFIX)
        try:
            keys = _read_experiment(Path(self.path, name.removesuffix(".yaml") + ".yaml"))
        except (yaml.YAMLError, OSError, UnicodeError) as error:
            raise ConfigError(f"the experiment {name} in {self.path} cannot be read: {error}") from error
        if not isinstance(keys, dict) or not keys:
            raise ConfigError(f"the experiment {name} in {self.path} must hold keys and values")
        # `request.n: 4` is how cases and grids spell a key, so it works at the top too.
        config = OmegaConf.create()
        for key, value in _without_empty_sections(keys).items():
            set_key(config, str(key), value)
        return ConfigResult(self.provider, self.full_path(), config, {"package": "_global_"})

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "experiment")

    def is_config(self, config_path: str) -> bool:
        name = config_path.removeprefix(self.PREFIX)
        return name != config_path and super().is_config(name)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [file.stem for file in Path(self.path).glob("*.yaml")] if config_path else ["experiment"]


def point_defaults() -> dict[str, Any]:
    defaults = {key: value for key, value in defaults_of(Point).items() if key in POINT_KEYS}
    defaults["request"]["beam_width"] = None  # a width of 1 that is set overrules the model's own
    return defaults


def _store_defaults(registry: Registry) -> None:
    """Hydra has one store for the whole process, so the plugins of an earlier call are taken out first."""
    configs = ConfigStore.instance()
    for kind in KINDS:
        for name, stored in list(configs.repo.get(kind, {}).items()):
            if isinstance(stored, ConfigNode) and stored.provider == "inferlab":
                del configs.repo[kind][name]
    store = partial(configs.store, provider="inferlab")
    store("inferlab_options", point_defaults() | defaults_of(SweepOptions))
    for offer in registry.offers:
        if offer.kind == "metric":
            store(offer.name, defaults_of(offer.cls), group="metric", package=offer.prefix)
        else:
            store(offer.name, {NAME_KEY: offer.name} | defaults_of(offer.cls), group=offer.kind)


def _not_chosen(kind: str) -> ConfigError:
    return ConfigError(
        f"no {kind} is chosen. Under `defaults:`, an experiment needs `- override /{kind}: NAME`, "
        "and a preset `- NAME`"
    )


def _read_experiment(path: Path) -> Any:
    """Any text is a case's name, so names such as `on`, `1.10` and `null` stay as they are written."""
    with path.open(encoding="utf-8") as file:
        tree = yaml.compose(file, yaml.SafeLoader)
    names: list[yaml.Node | None] = [name for name, _ in _pairs(_value_of("cases", tree))]
    names += [_value_of("case", _value_of("baseline", tree)), _value_of("baseline.case", tree)]
    plain = [n for n in names if isinstance(n, yaml.ScalarNode) and not n.style and n.tag != _MERGE_TAG]
    misread = [name for name in plain if name.tag != _TEXT_TAG or not name.value[:1].isalpha()]
    for name in misread:
        name.tag, name.style = _TEXT_TAG, '"'
    # Where it can, OmegaConf reads the file itself, so that its errors give the file's own lines.
    return as_written(OmegaConf.create(yaml.serialize(tree)) if tree and misread else OmegaConf.load(path))


def _value_of(key: str, node: yaml.Node | None) -> yaml.Node | None:
    return next((value for name, value in _pairs(node) if name.value == key), None)


def _pairs(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return list(node.value) if isinstance(node, yaml.MappingNode) else []


def _without_empty_sections(keys: dict[Any, Any]) -> dict[Any, Any]:
    """YAML reads a heading with nothing under it as null. Among free-form keys, null has a meaning."""
    return {
        key: _without_empty_sections(value) if isinstance(value, dict) and key not in FREE_FORM else value
        for key, value in keys.items()
        if value is not None or key not in SECTIONS
    }
