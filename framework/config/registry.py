"""Finds the installed plugins. A package that is broken stops only the runs that need it."""

from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pluggy

from inferlab.config.schema import NAME_KEY, suggestion
from inferlab.contracts import hookspecs
from inferlab.contracts.errors import ConfigError

METHOD_OF_KIND = {"dataset": "requests", "client": "connect", "engine": "start", "metric": "measure"}
KINDS = tuple(METHOD_OF_KIND)
SINGLE_KINDS = ("dataset", "client", "engine")  # a point has one of each, but any number of metrics


@dataclass(frozen=True)
class Offer:
    """One plugin, as a package offers it."""

    kind: str
    name: str
    package: str
    cls: type

    @property
    def prefix(self) -> str:
        """The key that holds its options."""
        return f"metric.{self.name}" if self.kind == "metric" else self.kind


@dataclass(frozen=True)
class Registry:
    """Everything that the installed packages offer."""

    offers: list[Offer]
    folders: list[Path]  # each may hold experiments/ and conf/
    broken: list[str]  # a sentence on each package that did not load

    def of_kind(self, kind: str) -> dict[str, type]:
        return {offer.name: offer.cls for offer in self.offers if offer.kind == kind}

    def find(self, kind: str, name: str) -> type:
        offers = self._offers_of(kind, name)
        if not offers:
            raise self.unknown(kind, name, self.of_kind(kind))
        if len(offers) > 1:
            raise ConfigError(_clash(offers))
        return offers[0].cls

    def options(self, kind: str, name: str) -> set[str]:
        return {option.name for offer in self._offers_of(kind, name) for option in fields(offer.cls)}

    def unknown(self, group: str, name: str, choices: Collection[str]) -> ConfigError:
        """The error for a choice that nothing offers, perhaps because its package is broken."""
        message = f"there is no {group} '{name}'.{suggestion(name, choices)}"
        return ConfigError("\n".join([f"{message} The choices: {', '.join(sorted(choices))}.", *self.broken]))

    def problems(self) -> list[str]:
        rivals = (self._offers_of(offer.kind, offer.name) for offer in self.offers)
        return self.broken + sorted({_clash(offers) for offers in rivals if len(offers) > 1})

    def _offers_of(self, kind: str, name: str) -> list[Offer]:
        return [offer for offer in self.offers if (offer.kind, offer.name) == (kind, name)]


def discover() -> Registry:
    """Load every `inferlab` entry point, the built-in one among them."""
    registry = Registry([], [], [])
    for entry in entry_points(group="inferlab"):
        package = entry.dist.name if entry.dist else entry.name
        try:
            offers, folders = _load(entry, package)
        except (Exception, SystemExit) as error:  # a stranger's code may raise anything
            registry.broken.append(f"The package {package} did not load: {type(error).__name__}: {error}")
        else:
            registry.offers.extend(offers)
            registry.folders.extend(folders)
    return registry


def _load(entry: EntryPoint, package: str) -> tuple[list[Offer], list[Path]]:
    hooks = pluggy.PluginManager("inferlab")
    hooks.add_hookspecs(hookspecs)
    module = entry.load()
    hooks.register(module)
    hooks.check_pending()
    offers = [
        Offer(kind, name, package, cls)
        for kind in KINDS
        for answer in getattr(hooks.hook, f"inferlab_{kind}s")()
        for name, cls in answer.items()
    ]
    for offer in offers:
        method = METHOD_OF_KIND[offer.kind]
        if not (is_dataclass(offer.cls) and hasattr(offer.cls, method)):
            raise TypeError(f"the {offer.kind} '{offer.name}' must be a dataclass with a method {method}")
        if any(option.name == NAME_KEY for option in fields(offer.cls)):
            raise TypeError(f"the {offer.kind} '{offer.name}' may not have an option called {NAME_KEY}")
    return offers, [Path(folder) for folder in getattr(module, "__path__", [])]


def _clash(offers: list[Offer]) -> str:
    packages = " and ".join(sorted(offer.package for offer in offers))
    return f"The {offers[0].kind} '{offers[0].name}' is offered by {packages}: uninstall or rename one."
