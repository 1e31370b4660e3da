"""Every call into what Hydra keeps private, so that a new version of it breaks this file alone."""

import copy
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

__all__ = ["LAUNCHER", "FileConfigSource", "bare_hydra", "new_loader", "offer_launcher"]

# Hydra starts a launcher only if its name begins like this, wherever the class lives.
LAUNCHER = "hydra_plugins.inferlab.SweepLauncher"


def new_loader(places: Iterable[str]) -> ConfigLoader:
    """A loader of its own, so that a program that uses Hydra itself can call inferlab."""
    setup_globals()
    search_path = create_config_search_path("pkg://inferlab.conf")
    for place in places:  # before the plugins' defaults, which Hydra wants last
        search_path.prepend("inferlab", place, SearchPathQuery("schema"))
    return _loader_of(search_path)


def offer_launcher(launcher: type[Launcher]) -> None:
    """Under the name LAUNCHER."""
    home = LAUNCHER.rpartition(".")[0]
    sys.modules[home] = sys.modules[launcher.__module__]
    launcher.__module__ = home
    Plugins.instance().register(launcher)


def bare_hydra(folder: Path, **nodes: Any) -> tuple[HydraContext, DictConfig]:
    """A config that holds Hydra's own keys alone, and makes it write no file of its own."""
    loader = _loader_of(create_config_search_path(None))
    overrides = [f"hydra.sweep.dir={json.dumps(str(folder), ensure_ascii=False)}", "hydra.sweep.subdir=."]
    overrides += ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    config = loader.load_configuration(None, [*overrides, "hydra.job.name=inferlab"], RunMode.MULTIRUN)
    with open_dict(config):
        for name, node in nodes.items():
            OmegaConf.update(config, f"hydra.{name}", node, merge=False)
    return HydraContext(loader, Callbacks()), config


def _loader_of(search_path: ConfigSearchPath) -> ConfigLoader:
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _LightRepository(search_path)
    return loader


class _LightRepository(ConfigRepository):
    """Hydra copies its repository for each composition, and with it every stored config, which is slow.

    It only ever replaces the copy's list of sources, so a shallow copy keeps the original as it is.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)
