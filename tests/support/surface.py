"""What the installed inferlab offers to programs, a line for each thing that a later release must keep.

python -m support.surface > releases/VERSION/surface.txt
"""

import contextlib
import inspect
import io
import json
import re
from dataclasses import fields, is_dataclass
from unittest import mock

import yaml

import inferlab
import inferlab.engine
from inferlab import cli
from inferlab.config.options import SweepOptions
from inferlab.config.schema import defaults_of, flatten
from inferlab.contracts import hookspecs
from inferlab.engine.requests.params import ChatParams, CompletionParams
from inferlab.engine.server.routes import application


def surface():
    return [*_exports(), *_config(), *_commands(), *_routes()]


def points(*overrides):
    """The config of each point of a sweep, by dotted keys."""
    return [flatten(point) for point in yaml.safe_load_all(_printed(cli.run, *overrides, "--cfg", "job"))]


def _exports():
    for module in (inferlab, inferlab.engine):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"hook {name}" for name in vars(hookspecs) if name.startswith("inferlab_"))


def _described(name, value):
    yield f"name {name}"
    if inspect.isfunction(value):
        yield from _arguments(name, value)
    if inspect.isclass(value):
        yield from (f"base {name} {base.__name__}" for base in value.__mro__[1:])
        if not getattr(value, "_is_protocol", False) and inspect.isfunction(value.__init__):
            yield from _arguments(name, value.__init__)
        attributes = [field.name for field in fields(value)] if is_dataclass(value) else []
        for member in dict.fromkeys([*attributes, *vars(value)]):
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield from _described(f"{name}.{member}", vars(value).get(member))


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name.startswith("_") or argument.name == "self":
            continue
        line = f"argument {name}({argument.name})"
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"{line} any"
            continue
        if argument.kind != argument.KEYWORD_ONLY:
            yield f"{line} at {place}"
        if argument.default is argument.empty:
            yield f"{line} required"
        elif isinstance(argument.default, str | int | float | None):
            yield f"{line} default {argument.default!r}"


def _config():
    for key, value in (points()[0] | flatten(defaults_of(SweepOptions))).items():
        yield f"key {key}={json.dumps(value)}"
    plugin = None
    for line in filter(None, _printed(cli.main, "plugins").splitlines()):
        if line.startswith(" "):
            yield f"option {plugin} {line.strip()}"
        elif listed := re.fullmatch(r"([\w ]+): (.*)", line):
            yield from (f"{listed[1]} {name}" for name in listed[2].split(", "))
        else:
            plugin = line.split()[0]
            yield f"plugin {plugin}"


def _commands():
    names = re.findall(r"^    (\w+) ", _printed(cli.main, "--help"), re.MULTILINE)
    helps = {f"inferlab {name}": _printed(cli.main, name, "--help") for name in names}
    for command, text in {"run": _printed(cli.run, "--help"), **helps}.items():
        yield from (f"flag {command} {flag}" for flag in sorted(set(re.findall(r" (--?[a-z-]+)", text))))


def _routes():
    for route in application(mock.Mock()).router.routes():
        yield f"route {route.method} {route.resource.canonical}"
    for route, kind in (("completions", CompletionParams), ("chat", ChatParams)):
        for name, field in kind.model_fields.items():
            yield f"field {route} {name} " + ("required" if field.is_required() else repr(field.default))


def _printed(command, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        command(arguments)
    return text.getvalue()


if __name__ == "__main__":
    print(*surface(), sep="\n")
