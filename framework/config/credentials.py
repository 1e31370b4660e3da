"""Tells credentials from settings, by their names and their looks, and finds them in commands and URLs.

What only may be one is hidden too. It still tells points apart, as it may be a setting after all.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

Mask = Callable[[str, bool], str]  # gets a credential and whether it surely is one, and gives what to show

# Names are matched as lower-case words with underscores between.
_STRONG = (
    r"(secret|passw(or)?d|passphrase|credential|authorization|cookie|(^|_)(cred|jwt|pat|pw|hft|bearer)"
    r"|(api|access|auth|admin|master|private|license|refresh|hf|hub)_?(key|token))s?"
)
_NUMBERED = r"(_\d+|_[a-z])?$"
_SURE_NAME = re.compile(rf"({_STRONG}|key|token|(?<!by)(?<!com)pass|.pwd){_NUMBERED}")
_LIKELY_NAME = re.compile(rf"{_STRONG}_|(keys|tokens|auth(_header)?|(^|_)dsn){_NUMBERED}")
_POSSIBLE_NAME = re.compile(r"(^|_)(key|token|pass|auth|signature)s?(_|$)")
_SETTING_NAME = re.compile(
    r"_(files?|path|dir|env|mode|type|scheme|method|name|url)$|^(allow|enable|disable|no|skip|return)_"
    r"|(cache|routing|affinity|partition|shard|public)_?keys?$|(^|_)(max|min|num)_.*(tokens?|keys|pass)$"
    r"|(^|_)(bos|eos|pad|unk|sep|mask|stop|start|end|special|image|per|first|next)_tokens?$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SWITCH = re.compile(r"|true|false|on|off|none|auto|0|1|\{port\}|\{model\}", re.IGNORECASE)
_NUMBERS = re.compile(r"[-\d.,]+[kmg]?", re.IGNORECASE)
SCHEME = r"(?:(?:bearer|basic|token) )"  # what stands before the key in an Authorization header
_OPAQUE = re.compile(rf"{SCHEME}.+|(?=.*\d)\S{{16,}}", re.IGNORECASE)

# Those that their issuers mark: OpenAI and others like it, Hugging Face, GitHub, GitLab, NVIDIA, Google, AWS.
ISSUED = re.compile(
    r"(?<![\w/-])(?:(?:sk-|glpat-|nvapi-|github_pat_|AIza)[\w-]{20,}|(?:hf_|gh[pousr]_|gsk_|AKIA)[^\W_]{16,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_URL_PASSWORD = re.compile(r"://(?:[^/@\s:$]*:)?(?P<secret>[^/\s]+)@")
_URL_QUERY = re.compile(
    r"[?&][\w-]*(?:key|token|passw|secret|auth|sig|code|credential|jwt)\w*=(?P<secret>[^&\s]+)", re.IGNORECASE
)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z][a-z_-]*(=.*)?", re.DOTALL)
_QUOTED = r"""\\?"[^"]*"|'[^']*'"""
# NAME=VALUE, or NAME: VALUE as in JSON and headers. It looks ahead, as a value may hold further pairs.
_PAIR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)\\?["']?\s*(?:=|:(?!//))\s*"""
    rf"""(?=(?P<secret>{_QUOTED}|\[[^\]]*\]|{SCHEME}?(?:(?![,;&][\w.-]+=)[^\s"'])+))""",
    re.IGNORECASE,
)
_SHELL_WORD = re.compile(rf"((?:{_QUOTED}|\S)+)")
_ENDS_A_COMMAND = re.compile(r"--|[;&|<>]+")


def is_credential(name: str, value: Any) -> bool:
    words = _words(name)
    return bool(_SURE_NAME.search(words)) and not _SWITCH.fullmatch(str(value))


def may_be_credential(name: str, value: Any) -> bool:
    words, text = _words(name), str(value)
    if _SWITCH.fullmatch(text) or _NUMBERS.fullmatch(text):
        return is_credential(name, value)
    return bool(
        _SURE_NAME.search(words)
        or _LIKELY_NAME.search(words)
        or (_POSSIBLE_NAME.search(words) and is_opaque(text) and not text.startswith(("/", "{", "[")))
    )


def is_opaque(text: str) -> bool:
    """Whether it looks like a key rather than a word."""
    return bool(_OPAQUE.fullmatch(text))


def masked(value: Any, key: str, mask: Mask) -> Any:
    """The value at a dotted key, with what `mask` gives in place of each credential."""
    name = key.rpartition(".")[2]
    if isinstance(value, dict):
        return {inner: masked(each, f"{key}.{inner}", mask) for inner, each in value.items()}
    if isinstance(value, list):
        return [masked(each, key, mask) for each in _in_arguments(value, mask)]
    if may_be_credential(name, value):
        return mask(str(value), is_credential(name, value))
    if not isinstance(value, str):
        return value
    text = _in_part(_URL_QUERY, _in_part(_URL_PASSWORD, value, mask, is_sure=True), mask, is_sure=False)
    text = ISSUED.sub(lambda found: mask(found[0], True), text)
    # Elsewhere "password: ..." may be part of a prompt.
    return _in_command(text, mask) if key.lstrip(".").startswith("engine.") else text


@lru_cache(maxsize=4096)  # a sweep asks for the same names at each point
def _words(name: str) -> str:
    """Nothing for a setting that is named much like a credential."""
    words = "_".join(_WORD.findall(name)).lower()
    return "" if _SETTING_NAME.search(words) else words


def _in_arguments(arguments: Sequence[Any], mask: Mask) -> list[Any]:
    """A flag's values reach to the next flag. Only keys commonly come in numbers, so the rest is in doubt."""
    shown, flag, is_first = [], "", False
    for argument in arguments:
        text = str(argument)
        name, equals, value = text.partition("=")
        if _FLAG.fullmatch(text) or _ENDS_A_COMMAND.fullmatch(text):
            flag, is_first = name, not equals
        elif may_be_credential(flag, text):
            is_sure = is_credential(flag, text) and (is_first or flag.endswith(("key", "s")))
            shown.append(mask(text, is_sure))
            is_first = False
            continue
        is_script = "{port}" in value or _PAIR.search(value)
        if re.fullmatch(r"[\w.-]+", name) and is_credential(name, value) and not is_script:
            argument = f"{name}={mask(value, ' ' not in value)}"  # whole, though it may hold spaces or quotes
        shown.append(argument)
    return shown


def _in_command(text: str, mask: Mask) -> str:
    """One argument may be a shell's script, JSON or a header."""
    pieces = _SHELL_WORD.split(text)
    if len(pieces) > 3:
        pieces[1::2] = _in_arguments(pieces[1::2], mask)
    text, shown, end = "".join(pieces), "", 0
    for pair in _PAIR.finditer(text):
        secret = pair["secret"].strip("\\\"'")
        readings = (secret, secret.rstrip(",}"))  # in JSON, a number runs up to either
        if pair.start() >= end and all(may_be_credential(pair["name"], each) for each in readings):
            start = text.index(secret, pair.start("secret"))
            shown += text[end:start] + mask(secret, is_credential(pair["name"], secret))
            end = start + len(secret)
    return shown + text[end:]


def _in_part(pattern: re.Pattern[str], text: str, mask: Mask, *, is_sure: bool) -> str:
    def replaced(found: re.Match[str]) -> str:
        before, secret, after = found[0].rpartition(found["secret"])
        return before + mask(secret, is_sure) + after

    return pattern.sub(replaced, text)
