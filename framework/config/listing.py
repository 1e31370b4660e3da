"""What is installed and what a command line means, as text for people."""

import inspect
import json
from collections.abc import Sequence

import yaml

from inferlab.config.catalog import KINDS, Offer, discover
from inferlab.config.compose import Composer
from inferlab.config.points import build_point, config_of
from inferlab.config.schema import defaults_of, meanings_of_unset
from inferlab.config.secrets import Secrets
from inferlab.config.sources import config_loader


def describe_plugins() -> str:
    catalog = discover()
    loader = config_loader(catalog)
    sections: list[str] = []
    for kind in KINDS:
        offers = [offer for offer in catalog.offers if offer.kind == kind]
        sections += map(_describe, offers)
        if presets := sorted(set(loader.get_group_options(kind)) - {offer.name for offer in offers}):
            sections.append(f"{kind} presets: {', '.join(presets)}")
    sections.append(f"experiments: {', '.join(loader.get_group_options('experiment'))}")
    return "\n\n".join([*sections, *(f"warning: {problem}" for problem in catalog.problems())])


def describe_points(arguments: Sequence[str]) -> str:
    """A YAML document for each point of the grid, with no secret in it."""
    composer = Composer(discover(), arguments)
    shown = []
    for overrides in composer.grid():
        composed = composer.point(overrides)
        point = build_point(composed.config, composer.catalog, composer.options.question)
        shown.append(Secrets(point.secret_keys, composed.unresolved).hide(config_of(point, composed.config)))
    notes = "".join(f"# note: {note}\n" for note in composer.take_notes())
    return notes + yaml.safe_dump_all(shown, sort_keys=False, allow_unicode=True)


def _describe(offer: Offer) -> str:
    summary = (inspect.getdoc(offer.cls) or "").partition("\n")[0]
    prefix = f"metric.{offer.name}" if offer.kind == "metric" else offer.kind
    defaults = defaults_of(offer.cls) | meanings_of_unset(offer.cls)
    options = [f"    {prefix}.{name}={json.dumps(value)}" for name, value in defaults.items()]
    return "\n".join([f"{offer.kind}={offer.name}  ({offer.package})  {summary}", *options])
