"""How a server spells a flag that is on or off, as its `--help` tells."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inferlab import ConfigError

WORDS_FOR_ON_AND_OFF = (("on", "off"), ("true", "false"), ("yes", "no"), ("enabled", "disabled"), ("1", "0"))
# A description may mention a flag at the start of a line, but then it is indented further.
_ENTRY_START = re.compile(r"^(?=[ │]{0,8}--?[A-Za-z\[])", re.MULTILINE)
# A gap ends an entry's head, unless it only lines up the next flag or the value, as in a table.
_DESCRIPTION_START = re.compile(r"\n|\t|: |(?<![,/ ]) {2,}(?![- ]|(?:[A-Z]{3,}|[<\[{]\S+[>\]}])\s\s)")
_FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")
_EITHER_WAY = re.compile(r"--\[(no-?)\]([\w-]+)")
_IS_ON = re.compile(r"\b(on|enabled|true) by default|defaults?( is| to)?\W+(on|enabled|true|yes)\b", re.I)
_POSSIBLE_VALUES = re.compile(r"possible values:([^\]]*)", re.IGNORECASE)


@dataclass(frozen=True)
class _Entry:
    """What the help says of one flag."""

    flag: str
    value: str  # as in {on,off}; empty for a switch, which takes none
    description: str


def spell(name: str, is_on: bool, help_text: str, argv: Sequence[str]) -> list[str]:
    """The arguments that turn `name` on or off when they follow `argv`."""
    entries = {_plain(entry.flag): entry for entry in _entries(help_text)}
    switches = {key: entry for key, entry in entries.items() if not entry.value}
    own = entries.get(_plain(name))
    if own and own.value:
        if words := _words_for_on_and_off(own):
            word = words[0] if is_on else words[1]
            return [f"{own.flag}={word}"] if own.value.startswith(("=", "[=")) else [own.flag, word]
        raise _unknown(name, is_on, f"the server's --help says that {own.flag} takes a value")

    opposite = next((switches[key] for key in _opposites(_plain(name)) if key in switches), None)
    wanted, unwanted = (own, opposite) if is_on else (opposite, own)
    if wanted:
        return [wanted.flag]
    if not unwanted:
        raise _unknown(name, is_on, f"the server's --help lists no --{name}")
    if unwanted.flag in argv:
        raise _unknown(name, is_on, f"engine.argv holds {unwanted.flag}, which has no opposite")
    if not is_on and _IS_ON.search(unwanted.description):
        raise _unknown(name, is_on, f"the server's --help says that --{name} is on unless it is turned off")
    return []


def _entries(help_text: str) -> Iterator[_Entry]:
    """Each begins a line with its flags and their value, which a gap parts from the description."""
    for block in _ENTRY_START.split(_EITHER_WAY.sub(r"--\2, --\1\2", help_text))[1:]:
        head, *description = _DESCRIPTION_START.split(block.lstrip(" │"), maxsplit=1)
        value = _FLAG.split(head)[-1].strip()
        for flag in _FLAG.findall(head):
            yield _Entry(flag, value, " ".join("".join(description).split()))


def _words_for_on_and_off(entry: _Entry) -> tuple[str, str] | None:
    listed = " ".join([entry.value, *_POSSIBLE_VALUES.findall(entry.description)])
    words = {word.lower(): word for word in re.findall(r"\w+", listed)}
    if words.keys() & {"bool", "boolean"}:
        return "true", "false"
    return next(
        ((words[on], words[off]) for on, off in WORDS_FOR_ON_AND_OFF if {on, off} <= set(words)), None
    )


def _opposites(name: str) -> list[str]:
    first, _, rest = name.partition("-")
    if first in ("no", "disable"):
        return [f"no-{name}", rest, f"enable-{rest}"]
    subject = rest if first == "enable" else name
    return [f"no-{name}", f"no{name}", f"disable-{subject}"]


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def _unknown(name: str, is_on: bool, why: str) -> ConfigError:
    key, state = f"engine.flags.{name}", "on" if is_on else "off"
    by_switch = "" if is_on else f"engine.flags.no-{name}=true for a switch of its own, "
    return ConfigError(
        f"{key}: cannot tell how to turn it {state}, as {why}. Write it as the server does: "
        f"{key}={state} for a value, {by_switch}or {key}=null to leave it out."
    )
