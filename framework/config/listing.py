"""What is installed and what a command line means, as text for people."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields

import yaml

from inferlab.config.compose import Composed, Composer
from inferlab.config.options import SweepOptions
from inferlab.config.points import build_point, config_of
from inferlab.config.registry import KINDS, Offer, discover
from inferlab.config.schema import defaults_of, flatten, meanings_of_unset, suggestion
from inferlab.config.secrets import Secrets
from inferlab.config.sources import Sources, point_defaults


def describe_plugins() -> str:
    registry = discover()
    loader = Sources(registry).loader
    sections: list[str] = []
    for kind in KINDS:
        sections += [_describe(offer) for offer in registry.offers if offer.kind == kind]
        if presets := sorted(set(loader.get_group_options(kind)) - set(registry.of_kind(kind))):
            sections.append(f"{kind} presets: {', '.join(presets)}")
    sections.append(f"experiments: {', '.join(loader.get_group_options('experiment'))}")
    return "\n\n".join([*sections, *(f"warning: {problem}" for problem in registry.problems())])


def describe_points(
    arguments: Sequence[str], as_run: Callable[[Composer, Composed], Composed] = lambda _, point: point
) -> str:
    """A YAML document for each point of the grid, with no secret in it."""
    composer = Composer(discover(), arguments)
    shown = []
    for overrides in composer.grid():
        composed = as_run(composer, composer.point(overrides))
        point = build_point(composed.config, composer.registry, composer.options.question)
        shown.append(Secrets(point.secret_keys, composed.unresolved).hide(config_of(point, composed.config)))
    notes = "".join(f"# note: {note}\n" for note in composer.take_notes())
    return notes + yaml.safe_dump_all(shown, sort_keys=False, allow_unicode=True)


def advice_for_flags(arguments: Sequence[str], renamed: Mapping[str, str], prefix: str) -> str:
    """Points from a flag, as other tools take them, to its key. A value may be a secret, so none is shown."""
    keys = [*point_defaults(), *KINDS, *flatten(point_defaults())]
    keys += [f"{offer.prefix}.{option.name}" for offer in discover().offers for option in fields(offer.cls)]
    keys += flatten(defaults_of(SweepOptions))
    advice = ["run takes KEY=VALUE in place of flags."]
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("-")):
        name = flag.lstrip("-").replace("-", "_").removeprefix(prefix)
        matches = (f"{key}=VALUE" for key in keys if name in (key, key.rpartition(".")[2]))
        if setting := renamed.get(name) or next(matches, None):
            advice.append(f"For {flag}, write {setting}.")
        else:
            advice.append(f"There is no key for {flag}.{suggestion(name, keys)}")
    return " ".join(advice)


def _describe(offer: Offer) -> str:
    summary = (inspect.getdoc(offer.cls) or "").partition("\n")[0]
    defaults = flatten(defaults_of(offer.cls) | meanings_of_unset(offer.cls))
    options = [f"    {offer.prefix}.{name}={json.dumps(value)}" for name, value in defaults.items()]
    return "\n".join([f"{offer.kind}={offer.name}  ({offer.package})  {summary}", *options])
