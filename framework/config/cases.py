"""The names of cases. Any text is one, so neither YAML nor Hydra's grammar gets to read them."""

import re
from collections.abc import Collection, Iterable

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override, QuotedString

from inferlab.config.catalog import KINDS
from inferlab.config.overrides import Setting, parse, quoted, setting_of
from inferlab.config.schema import suggestion
from inferlab.contracts.errors import ConfigError

CHOICE = re.compile(r"\+*case=(?P<names>.*)", re.DOTALL)
# A name ends where one of a point's keys begins.
_ROOT_KEYS = "|".join(["model", "tokenizer", "seed", "request", "load", *KINDS])
_DEFINITION = re.compile(rf"\+*cases\.(?P<name>.+?)\.(?P<override>({_ROOT_KEYS})(\.[\w.-]+)?=.*)", re.DOTALL)
_TEXT_TAG, _MERGE_TAG = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"


def chosen(text: str, cases: Collection[str], loader: ConfigLoader) -> list[str]:
    """The cases that `case=TEXT` means: one name, several between commas, or either in Hydra's grammar."""
    for names in ([text], text.split(",")):
        if all(name in cases for name in names):
            return names
    try:
        override = parse(f"case={text}", loader)
        names = names_of(override) if override.is_discrete_sweep() else [str(override.value())]
    except ConfigError:
        names = [text]
    for name in names:
        if name not in cases:
            raise ConfigError(f"there is no case '{name}'.{suggestion(name, cases)} The cases: {list(cases)}")
    return names


def axis(names: Iterable[str], loader: ConfigLoader) -> Override:
    return parse(f"case=choice({','.join(map(quoted, names))})", loader)


def names_of(sweep: Override) -> list[str]:
    return [each.text if isinstance(each, QuotedString) else str(each) for each in sweep.sweep_iterator()]


def definition(argument: str, loader: ConfigLoader) -> Setting | None:
    """What `cases.NAME.KEY=VALUE` sets, if the argument is that."""
    if not (match := _DEFINITION.fullmatch(argument)):
        return None
    override = parse(match["override"], loader)
    if override.is_sweep_override():
        raise ConfigError(f"cases.{match['name']}: a case cannot sweep {override.key_or_group}")
    setting = setting_of(override, typed=True)
    return Setting("cases", {match["name"]: {setting.key: setting.value}}, typed=True)


def quote_names(experiment: yaml.Node) -> bool:
    """Keeps names such as `on`, `1.10` and `null` as they are written, and says whether there were any."""
    names: list[yaml.Node | None] = [name for name, _ in _pairs(_value_of("cases", experiment))]
    names += [_value_of("case", _value_of("baseline", experiment)), _value_of("baseline.case", experiment)]
    plain = [n for n in names if isinstance(n, yaml.ScalarNode) and not n.style and n.tag != _MERGE_TAG]
    misread = [name for name in plain if name.tag != _TEXT_TAG or not name.value[:1].isalpha()]
    for name in misread:
        name.tag, name.style = _TEXT_TAG, '"'
    return bool(misread)


def _value_of(key: str, node: yaml.Node | None) -> yaml.Node | None:
    return next((value for name, value in _pairs(node) if name.value == key), None)


def _pairs(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return list(node.value) if isinstance(node, yaml.MappingNode) else []
