"""Tells Hydra where configs come from: plugins' dataclasses, conf/ folders and experiments/ folders."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from inferlab.config.cases import quote_names
from inferlab.config.catalog import KINDS, Catalog
from inferlab.config.hydra_internals import LAUNCHER, FileConfigSource, new_loader
from inferlab.config.options import SweepOptions
from inferlab.config.schema import NAME_KEY, defaults_of, set_key
from inferlab.contracts.errors import ConfigError
from inferlab.measure.point import Point

# The keys that hold other keys, by their last part.
SECTIONS = {*KINDS, "defaults", "request", "load", "extra_body", "headers", "flags", "env", "cases"}
SECTIONS |= {"columns", "capacity", "limits", "tracking", "tags", "hydra", "sweeper", "params"}
FREE_FORM = ("extra_body", "flags", "env", "cases", "params", "baseline")
POINT_KEYS = ("model", "tokenizer", "seed", "request", "load")


def config_loader(catalog: Catalog) -> ConfigLoader:
    version.setbase("1.3")
    _store_defaults(catalog)
    Plugins.instance().register(ExperimentSource)
    homes = [Path.cwd(), *catalog.folders]
    experiments = [home / "experiments" for home in homes]
    experiments.insert(1, Path(str(files("inferlab.experiments"))))
    places = [f"file://{home / 'conf'}" for home in homes if (home / "conf").is_dir()]
    places += [f"experiments://{folder}" for folder in experiments if folder.is_dir()]

    def experiment_file(name: str) -> str:
        paths = [folder / name for folder in experiments]
        return str(next(filter(Path.exists, paths), paths[0]))

    OmegaConf.register_new_resolver("experiment_file", experiment_file, replace=True)
    return new_loader(places)


def _store_defaults(catalog: Catalog) -> None:
    store = ConfigStore.instance().store
    point = defaults_of(Point)
    store("inferlab_options", {key: point[key] for key in POINT_KEYS} | defaults_of(SweepOptions))
    store("inferlab", {"_target_": LAUNCHER}, group="hydra/launcher")
    for offer in catalog.offers:
        if offer.kind == "metric":
            store(offer.name, defaults_of(offer.cls), group="metric", package=f"metric.{offer.name}")
        else:
            store(offer.name, {NAME_KEY: offer.name} | defaults_of(offer.cls), group=offer.kind)


class ExperimentSource(FileConfigSource):
    """Shows a folder as the config group `experiment`, whose files set keys from the root."""

    PREFIX = "experiment/"

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removeprefix(self.PREFIX)
        try:
            result = self._load(name)
        except (yaml.YAMLError, OSError, UnicodeError) as error:
            raise ConfigError(f"the experiment {name} in {self.path} cannot be read: {error}") from error
        if not OmegaConf.is_dict(result.config) or not result.config:
            raise ConfigError(f"the experiment {name} in {self.path} must hold keys and values")
        # `request.n: 4` is how cases and grids spell a key, so it works at the top too.
        keys: Any = OmegaConf.to_container(result.config)
        result.config = OmegaConf.create()
        for key, value in _without_empty_sections(keys).items():
            set_key(result.config, str(key), value)
        result.header["package"] = "_global_"
        return result

    def _load(self, name: str) -> ConfigResult:
        with Path(self.path, name.removesuffix(".yaml") + ".yaml").open(encoding="utf-8") as file:
            tree = yaml.compose(file, yaml.SafeLoader)
        if tree is None or not quote_names(tree):
            return super().load_config(name)
        config = OmegaConf.create(yaml.serialize(tree))
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, {})

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "experiment")

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(self.PREFIX) and super().is_config(
            config_path.removeprefix(self.PREFIX)
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [file.stem for file in Path(self.path).glob("*.yaml")] if config_path else ["experiment"]


def _without_empty_sections(keys: dict[Any, Any]) -> dict[Any, Any]:
    """YAML reads a heading with nothing under it as null. Among free-form keys, null has a meaning."""
    return {
        key: _without_empty_sections(value) if isinstance(value, dict) and key not in FREE_FORM else value
        for key, value in keys.items()
        if value is not None or key not in SECTIONS
    }
